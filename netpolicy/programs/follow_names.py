"""Runs Unbound, and keeps it told where the exceptions' names lead.

Unbound cannot filter one name's answers by that name's own ranges, and it follows any stranger's CNAME to whatever it
forwards. So it never asks for these names. This program does, every two seconds, and hands Unbound the addresses that
lie in each name's ranges. No query from a pod ever reaches the cluster's DNS.

This file's text goes into the resolver's config, and is run there by a Python that has only the standard library and
dnspython. Its arguments are the file of names, and then Unbound's command line:

    python3 follow_names.py followed.json unbound -c unbound.conf
"""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Any

import dns.exception
import dns.message
import dns.query
import dns.rcode

SECONDS = 2  # between two rounds, and for one answer
PATIENCE_SECONDS = 15  # for a CNI to let a new pod through. After that, public names need not wait for these
_KINDS = {4: "A", 6: "AAAA"}


class Names:
    """`config` is what `netpolicy.render.layers.unbound` wrote."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._ranges = {name: [ip_network(cidr) for cidr in cidrs] for name, cidrs in config["ranges"].items()}
        self._told: dict[str, list[str]] = {}
        self._silent: set[str] = set()

    @property
    def complete(self) -> bool:
        return len(self._told) == len(self._ranges)

    def refresh(self) -> bool:
        """Whether an answer has changed. While no server answers for a name, its last answer stands."""
        before = dict(self._told)
        with ThreadPoolExecutor(16) as threads:
            answers = dict(zip(self._ranges, threads.map(self._search, self._ranges), strict=True))
        for name, told in answers.items():
            if told is None:
                if name not in self._silent:
                    _log(f"{name}: no DNS server answers, so nothing changes")
            elif told != before.get(name) or name in self._silent:
                self._told[name] = told
                outside = ", ".join(address for address in told if address not in self._inside(name))
                _log(f"{name}: {', '.join(self._inside(name)) or 'no address'}", outside and f"(withheld: {outside})")
        self._silent = {name for name, told in answers.items() if told is None}
        return self._told != before

    def write(self) -> None:
        Path(self._config["zone_file"]).write_text(self._config["zone_head"] + "".join(self._records()))

    def _records(self) -> Iterator[str]:
        for name in self._ranges:
            inside = self._inside(name)
            yield from (f"{name} {_KINDS[ip_address(address).version]} {address}\n" for address in inside)
            if not inside:
                yield f"{name} CNAME .\n"  # in a response policy zone: no such name

    def _inside(self, name: str) -> list[str]:
        return [each for each in self._told.get(name, []) if any(ip_address(each) in n for n in self._ranges[name])]

    def _search(self, name: str) -> list[str] | None:
        """Under each domain in turn, as an unguarded pod would. None if a server failed."""
        families = {network.version for network in self._ranges[name]}
        for whole in self._config["asked_as"][name]:
            answers = {family: self._ask(whole, _KINDS[family]) for family in families}
            if found := {address for answer in answers.values() for address in answer or ()}:
                unanswered = (each for each in self._told.get(name, []) if answers[ip_address(each).version] is None)
                return sorted(found.union(unanswered))
            if None in answers.values():
                return None
        return []

    def _ask(self, name: str, kind: str) -> list[str] | None:
        for address, tls_name in self._config["servers"]:
            with suppress(OSError, EOFError, dns.exception.DNSException):
                query = dns.message.make_query(name, kind)
                if tls_name:
                    response = dns.query.tls(query, address, SECONDS, server_hostname=tls_name)
                else:
                    response, _ = dns.query.udp_with_fallback(query, address, SECONDS)
                if response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
                    asked = query.question[0].rdtype
                    return [str(item) for rrset in response.answer if rrset.rdtype == asked for item in rrset]
        return None


def _log(*words: str) -> None:
    print("exception", *filter(None, words), file=sys.stderr, flush=True)


def main(config_file: str, program: str, *arguments: str) -> int:
    """Ends when Unbound does, and ends Unbound if it fails itself: the pod then starts both again."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    config = json.loads(Path(config_file).read_text())
    names, deadline = Names(config), time.monotonic() + PATIENCE_SECONDS
    names.refresh()
    while not names.complete and time.monotonic() < deadline:
        time.sleep(0.5)
        names.refresh()
    names.write()
    unbound = subprocess.Popen([program, *arguments])
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return unbound.wait(SECONDS)
            if names.refresh():
                names.write()
                reload = [f"{program}-control", *arguments, "-q", "auth_zone_reload", config["zone"]]
                while subprocess.run(reload, check=False).returncode and unbound.poll() is None:
                    time.sleep(SECONDS)  # it may still be starting
    finally:
        unbound.terminate()
        unbound.wait()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
