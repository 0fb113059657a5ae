"""From a database URL, as people write it, to what a driver takes.

Invariant: no error quotes the URL, and a URL in which a password could be taken for a host or a name is refused.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urlencode

from executor_client.sql.errors import StoreMisconfigured

_HOST = r"(?:\[[^\]@]+\]|[^:,/?#@\[\]]*)(?::[0-9]{1,5})?"
_POSTGRESQL = re.compile(rf"([^/?#@\[\]]*@)?({_HOST}(?:,{_HOST})*)(/[^?#@]*)?(?:\?([^#@]*))?")
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
# libpq's, which asyncpg would send to the server. Every call has a deadline of ours, which finds a dead peer.
_NEEDLESS = re.compile(r"connect_timeout|keepalives.*|tcp_user_timeout|fallback_application_name|sslsni|sslcompression")


@dataclass(frozen=True)
class SqliteUrl:
    path: Path


@dataclass(frozen=True)
class PostgresqlUrl:
    dsn: str = field(repr=False)
    """As asyncpg takes it."""
    uses_system_roots: bool


def parse(url: str) -> SqliteUrl | PostgresqlUrl:
    scheme, _, rest = (url or "").strip().partition("://")
    scheme = scheme.lower().partition("+")[0]
    if scheme in ("postgresql", "postgres"):
        return _postgresql(rest)
    if scheme != "sqlite":
        raise StoreMisconfigured("the callback store's URL must start with postgresql://, postgres:// or sqlite:///")
    path = rest.partition("?")[0]
    if not path.startswith("/") or path in ("/", "/:memory:"):
        raise StoreMisconfigured("the callback store's URL must name a file: sqlite:///relative or sqlite:////absolute")
    return SqliteUrl(Path(unquote(path[1:])).absolute())


def _postgresql(rest: str) -> PostgresqlUrl:
    if not (parts := _POSTGRESQL.fullmatch(rest)):
        raise StoreMisconfigured(
            "the callback store's URL is not postgresql://user:password@host:port/database;"
            " percent-encode any of @ / ? # [ ] in its parts"
        )
    user, hosts, database, query = parts.groups("")
    pairs = (map(unquote, each.partition("=")[::2]) for each in query.split("&") if each)
    options = {name: value for name, value in pairs if not _NEEDLESS.fullmatch(name)}
    if ssl := options.pop("ssl", None):
        options["sslmode"] = _SSL_MODES.get(ssl.lower(), ssl)
    if _wish(options, "gssencmode", "PGGSSENCMODE") == "require":
        raise StoreMisconfigured("the callback store cannot use gssencmode=require; use sslmode=verify-full")
    if _wish(options, "channel_binding", "PGCHANNELBINDING") == "require":
        _verify_the_server(options)
    if uses_system_roots := options.get("sslrootcert") == "system":
        del options["sslrootcert"]
        options["sslmode"] = "require"  # the driver is then given a context that verifies
    if "host" in options:  # for libpq it replaces the host before the path, and keeps that one's port
        if port := re.fullmatch(r"[^,]*:([0-9]+)", hosts):
            options.setdefault("port", port[1])
        hosts = ""
    if "," in hosts + options.get("host", ""):
        options.setdefault("target_session_attrs", "read-write")
    return PostgresqlUrl(
        f"postgresql://{user}{hosts}{database}?{urlencode(options, quote_via=quote)}", uses_system_roots
    )


def _wish(options: dict[str, str], name: str, variable: str) -> str:
    """An option that asyncpg lacks, read as libpq reads it. libpq too goes without it, unless it is required."""
    if (value := options.pop(name, os.environ.get(variable) or "prefer")) not in ("disable", "prefer", "require"):
        raise StoreMisconfigured(f"the callback store's {name} must be disable, prefer or require")
    return value


def _verify_the_server(options: dict[str, str]) -> None:
    """In place of channel binding, which keeps out the same man in the middle.

    Under the operator's own root, libpq checks the chain and not the name. Under the system's, only the name tells.
    """
    mode = options.get("sslmode") or os.environ.get("PGSSLMODE")
    if mode == "disable":
        raise StoreMisconfigured("the callback store's channel_binding=require needs TLS, which sslmode turns off")
    usual = os.path.expanduser("~/.postgresql/root.crt")  # noqa: PTH111 - pathlib raises for a user without a home
    root = (
        options.get("sslrootcert")
        or os.environ.get("PGSSLROOTCERT")
        or (usual if os.access(usual, os.R_OK) else "system")
    )
    options["sslrootcert"], options["sslmode"] = root, "verify-full" if mode == "verify-full" else "verify-ca"
