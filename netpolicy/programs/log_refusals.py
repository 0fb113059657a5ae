"""Runs Unbound, and thins its line for every reply down to one for each refused name.

This file is copied into the resolver's ConfigMap, and runs on a Python that has only the standard library.

A callback's hostname must reach no log (A9). The client refuses most such names before it asks, but not while its
policy is older than the resolver's. So the client's questions have to be told from all others. It asks in capitals.
A name that was asked so is left out, unless it is one that no client looks up under any policy.

Invariant: no line about a reply is passed on as it is.
"""

import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator

NAMES_A_SECOND = 10  # for each pod, so that none can flush the others' lines out of the log

_REPLY = "] reply: "
_AT_ONCE = re.compile(r"(?P<pod>\S+) (?P<name>\S+)\. \S+ IN (?P<code>REFUSED|NXDOMAIN) 0\.0+ 1 (?P<size>\d+)$")
_AROUND_A_NAME = 12 + 2 + 4  # bytes: the header, the name's first length and last zero, its type and class
_EDNS_RECORD = 11


def thinned(lines: Iterable[str], never_a_callback: frozenset[str]) -> Iterator[str]:
    """A lookup is several questions, so a pod's repeats within a second make one line."""
    said: dict[str, set[str]] = {}
    second_ends = 0.0
    for line in lines:
        _, is_reply, reply = line.partition(_REPLY)
        if not is_reply:
            yield line
        elif (found := _AT_ONCE.match(reply)) and (refusal := _refusal(found, never_a_callback)):
            if (now := time.monotonic()) > second_ends:
                said, second_ends = {}, now + 1
            of_pod = said.setdefault(found["pod"], set())
            if refusal not in of_pod and len(of_pod) <= NAMES_A_SECOND:
                of_pod.add(refusal)
                yield f"from={found['pod']} {refusal if len(of_pod) <= NAMES_A_SECOND else 'denial=unlogged host=-'}\n"


def _refusal(reply: re.Match[str], never_a_callback: frozenset[str]) -> str | None:
    name = reply["name"]
    extra = int(reply["size"]) - len(name) - _AROUND_A_NAME
    if reply["code"] == "NXDOMAIN" and extra not in (0, _EDNS_RECORD):
        return None  # an upstream's, with its zone's SOA record
    may_be_the_clients = name == name.upper()
    is_internal = "." not in name or name.rpartition(".")[2].lower() in never_a_callback
    return f"denial={reply['code'].lower()} host={'-' if may_be_the_clients and not is_internal else name}"


def main(internal_domains: str, *command: str) -> int:
    """Ends when Unbound does, and ends Unbound if it fails itself."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="ascii", errors="backslashreplace") as server:
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        try:
            for line in thinned(server.stderr or (), frozenset(internal_domains.split(","))):
                print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            server.terminate()
            raise
    return server.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
