"""From a database URL, as people write it, to an engine.

Invariant: no error quotes the URL, and a URL in which a password could be taken for a host or a name is refused.
"""

import re

import aiosqlite  # noqa: F401 - SQLAlchemy imports the drivers too late to say which extra is missing
import asyncpg  # type: ignore[import-untyped]  # noqa: F401
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from executor_client.sql.errors import StoreMisconfigured

CONNECTIONS = 4  # and one that is `express`

# A named statement lives in one server session, and behind PgBouncer each transaction may get another.
_UNNAMED_STATEMENTS = {
    "statement_cache_size": 0,
    "prepared_statement_cache_size": 0,
    "prepared_statement_name_func": lambda: "",
}

_HOST = r"(\[[^\]@]+\]|[^:,/?#@\[\]]*)(:[0-9]{1,5})?"
_POSTGRESQL = re.compile(rf"([^/?#@\[\]]*@)?{_HOST}(,{_HOST})*([/?][^#@]*)?")


def create_engine(url: str) -> AsyncEngine:
    """Connects to nothing yet. Each statement commits by itself, unless a transaction is asked for."""
    if dsn := postgresql_dsn(url):
        return create_async_engine(
            "postgresql+asyncpg://",
            connect_args={"dsn": dsn, **_UNNAMED_STATEMENTS},
            isolation_level="AUTOCOMMIT",
            pool_size=CONNECTIONS,
            max_overflow=0,
        )
    scheme, rest = _split(url)
    if scheme != "sqlite":
        raise StoreMisconfigured("the callback store's URL must start with postgresql://, postgres:// or sqlite:///")
    return _sqlite(rest)


def postgresql_dsn(url: str) -> str | None:
    """As asyncpg takes it. None for another kind of URL."""
    scheme, rest = _split(url)
    if scheme not in ("postgresql", "postgres"):
        return None
    if not _POSTGRESQL.fullmatch(rest):
        raise StoreMisconfigured(
            "the callback store's URL is not postgresql://user:password@host:port/database;"
            " percent-encode any of @ / ? # [ ] in its parts"
        )
    # asyncpg reads libpq's URLs, sslmode and all, but for a timeout, which we set ourselves. SQLAlchemy says `ssl`.
    place, _, query = rest.partition("?")
    options = [
        re.sub("^ssl=", "sslmode=", each) for each in query.split("&") if not each.startswith("connect_timeout=")
    ]
    return f"postgresql://{place}?{'&'.join(options)}"


def _split(url: str) -> tuple[str, str]:
    scheme, _, rest = (url or "").strip().partition("://")
    return scheme.lower().partition("+")[0], rest


def _sqlite(rest: str) -> AsyncEngine:
    if not rest.startswith("/") or rest.partition("?")[0] in ("/", "/:memory:"):
        raise StoreMisconfigured("the callback store's URL must name a file: sqlite:///relative or sqlite:////absolute")
    return create_async_engine(make_url(f"sqlite+aiosqlite://{rest}"), pool_size=1, max_overflow=0)
