"""Where a pod connects to, read from samples of /proc/net/{tcp,tcp6,udp,udp6}."""

import re
import struct
from collections.abc import Iterable
from ipaddress import IPv6Address, ip_address

from netpolicy.advice.flow import EPHEMERAL_PORTS, Flow
from netpolicy.core.ranges import Address

_END = r"([0-9A-F]{32}|[0-9A-F]{8}):([0-9A-F]{4})"
_ROW = re.compile(rf"\s*\d+: {_END} {_END} ([0-9A-F]{{2}}) ")
_LISTEN, _TIME_WAIT = "0A", "06"
_ANY = (ip_address("0.0.0.0"), ip_address("::"))


class Sockets:
    """The samples of one pod. Its containers share one network namespace, and so these tables."""

    def __init__(self, declared: Iterable[tuple[str, int]] = ()) -> None:
        """`declared` are the protocols and ports of its spec: a listener may have closed before the first sample."""
        self._declared = set(declared)
        self._listening: set[Flow] = set()
        self.flows: set[Flow] = set()

    def add(self, sample: str) -> None:
        """Each table follows a line with its name. A closed connection stays in one for a minute, as TIME_WAIT."""
        protocol, connected = "TCP", set()
        for line in sample.splitlines():
            if line in ("tcp", "tcp6", "udp", "udp6"):
                protocol = line[:3].upper()
            elif row := _ROW.match(line):
                near, far = (Flow(protocol, _address(row[n]), int(row[n + 1], 16)) for n in (1, 3))
                if far.port:
                    connected.add((near, far))
                    if row[5] == _TIME_WAIT and near.port < EPHEMERAL_PORTS.start <= far.port:
                        self._listening.add(near)  # though no longer
                elif row[5] == _LISTEN or protocol == "UDP":
                    self._listening.add(near)
        for near, far in connected:
            if not self._serves(near):
                self.flows.add(far)
            elif far.address.is_loopback or far.address == near.address:
                self.flows.add(near)  # the pod is its own client, and that end may be gone already

    def _serves(self, near: Flow) -> bool:
        hosts = (near.address, *_ANY)
        return (near.protocol, near.port) in self._declared or any(
            near._replace(address=host) in self._listening for host in hosts
        )


def _address(text: str) -> Address:
    """The kernel prints each 32 bits as a number, which is little-endian on all nodes but s390x."""
    words = [int(text[start : start + 8], 16) for start in range(0, len(text), 8)]
    address = ip_address(struct.pack(f"<{len(words)}I", *words))
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
