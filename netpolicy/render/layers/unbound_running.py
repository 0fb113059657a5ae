"""The resolver's settings that no policy changes: its capacity, its patience with upstreams, and its log."""

from collections.abc import Mapping

from netpolicy.core.names import INTERNAL_DOMAINS
from netpolicy.render.text import HEADER, program

# With Unbound's own timeouts, from 50 ms to 3 s, a silent upstream is asked several times before it ranks below the
# others, and a client gives up meanwhile. With one second for both, its first silence puts it last.
# infra-cache-max-rtt stays high: an upstream that reaches it is shut out for as long as another answers.
RUNNING = (
    "num-queries-per-thread: 4096",  # more than the resolver's firewall lets one pod ask in a second
    "incoming-num-tcp: 500",
    "outgoing-num-tcp: 100",
    "so-sndbuf: 0",  # the system's. Newer versions ask for 4 MiB, and warn on a node that grants less
    "",
    "# An upstream that is silent for a second is passed over, and gets a new chance five seconds later.",
    "infra-cache-min-rtt: 1000",
    "tcp-auth-query-timeout: 1000",
    "infra-host-ttl: 5",
    "infra-keep-probing: yes",
)

# A file of its own, so that unbound.conf, run by hand, logs no name.
LOGGED_CONFIG = "logged.conf"
_FILTER = "log_refusals.py"
_LOGGED = f"""{HEADER}# Only for use under {_FILTER}. Without it, this logs the hostname of every callback.
include: "unbound.conf"

server:
  log-replies: yes
  log-tag-queryreply: yes
"""


def log_files() -> dict[str, str]:
    """What the resolver needs beside unbound.conf in order to log the names that it refuses."""
    return {LOGGED_CONFIG: _LOGGED, _FILTER: program(_FILTER)}


def log_launcher(files: Mapping[str, str]) -> list[str]:
    """What comes first in a server's command line, given its files."""
    return ["python3", "-I", _FILTER, ",".join(INTERNAL_DOMAINS)] if _FILTER in files else []
