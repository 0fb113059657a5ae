"""The system's name servers, read as glibc reads them.

dnspython refuses a whole file for one line that glibc passes over, even if that line is about search domains.
"""

import sys
from functools import lru_cache
from pathlib import Path

import dns.inet
import dns.resolver

_FILE = Path("/etc/resolv.conf")
_DEFAULT = ("127.0.0.1",)
_MAX_SERVERS = 3


def system_servers() -> tuple[str, ...]:
    """At least one address. A changed file counts from the next call."""
    if sys.platform == "win32":  # which keeps them in its registry
        return tuple(map(str, dns.resolver.get_default_resolver().nameservers))
    try:
        status = _FILE.stat()
        return _read((status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError:
        return _DEFAULT


@lru_cache(maxsize=1)
def _read(version: object) -> tuple[str, ...]:
    lines = (line.split() for line in _FILE.read_text("ascii", "replace").splitlines())
    named = (words[1] for words in lines if len(words) > 1 and words[0] == "nameserver")
    return tuple(filter(dns.inet.is_address, named))[:_MAX_SERVERS] or _DEFAULT
