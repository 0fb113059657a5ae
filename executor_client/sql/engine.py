"""From a database URL, as people write it, to an engine.

Invariant: no error quotes the URL, and a URL in which a password could be taken for a host or a name is refused.
"""

import re

import aiosqlite  # noqa: F401 - SQLAlchemy imports the drivers too late to say which extra is missing
import asyncpg  # type: ignore[import-untyped]  # noqa: F401
from sqlalchemy import make_url
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from executor_client.sql.errors import StoreMisconfigured

CONNECTIONS = 5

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
    scheme, _, rest = (url or "").strip().partition("://")
    match scheme.lower().partition("+")[0]:
        case "postgresql" | "postgres":
            return _postgresql(rest)
        case "sqlite":
            return _sqlite(rest)
    raise StoreMisconfigured("the callback store's URL must start with postgresql://, postgres:// or sqlite:///")


def _postgresql(rest: str) -> AsyncEngine:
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
    return create_async_engine(
        "postgresql+asyncpg://",
        connect_args={"dsn": f"postgresql://{place}?{'&'.join(options)}", **_UNNAMED_STATEMENTS},
        isolation_level="AUTOCOMMIT",
        pool_size=CONNECTIONS,
        max_overflow=0,
    )


def _sqlite(rest: str) -> AsyncEngine:
    if not rest.startswith("/") or rest.partition("?")[0] in ("/", "/:memory:"):
        raise StoreMisconfigured("the callback store's URL must name a file: sqlite:///relative or sqlite:////absolute")
    return create_async_engine(make_url(f"sqlite+aiosqlite://{rest}"), pool_size=1, max_overflow=0)
