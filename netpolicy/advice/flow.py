"""A question to the judge, and its answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from netpolicy.core.ranges import Address
from netpolicy.render.layout import Manifest
from netpolicy.render.text import socket_text

EPHEMERAL_PORTS = range(32768, 61000)  # Linux's default


class Flow(NamedTuple):
    """A destination of a pod's."""

    protocol: str
    address: Address
    port: int

    def __str__(self) -> str:
        return f"{self.protocol} {socket_text(self.address, self.port)}"


@dataclass
class Denial:
    destination: str
    advice: str = ""
    exceptions: list[Manifest] = field(default_factory=list)
    """The entries that open it, without their reasons. Empty if it can have none."""
    workloads: list[str] = field(default_factory=list)
