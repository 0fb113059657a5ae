"""The denial that a line of a log tells of, if any. Verification's probes are none."""

import re
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple

from netpolicy.core.category import Category
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.render.layers.haproxy import NO_HOSTNAME, POD_LIMIT
from netpolicy.render.layers.unbound import NOWHERE_NAME, is_under_a_public_domain
from netpolicy.render.layout import GATEWAY, RESOLVER
from netpolicy.render.text import socket_text
from netpolicy.verify.report import Layer
from netpolicy.verify.targets import STRANGER

EGRESS_DENIED = "egress_denied"  # the client's word for a denial by one of the servers
REFUSED_NAME = "refused_name"  # one that the resolver's log leaves out
UNLOGGED = "unlogged"
OVERFLOW = "overflow"  # the firewall refused more destinations than it keeps

_CLIENT_RECORD = re.compile(r"\bstage=(\w+) category=(\w+) task=")
_FIREWALL_RECORD = re.compile(
    r"denial=(?:overflow|refused to=(?P<to>\S+) protocol=(?P<protocol>[\w-]+) port=(?P<port>\d{1,5}))"
    r" count=(?P<count>\d{1,20}) ago=(?P<ago>\d{1,6})"
)
_WITHOUT_A_DESTINATION = {OVERFLOW: "further destinations", NO_HOSTNAME: "an address", POD_LIMIT: "a new connection"}
_CLIENT_DENIALS = {*Category, EGRESS_DENIED}


class Denied(NamedTuple):
    layer: Layer
    reason: str
    host: str | None = None
    """Never a callback's."""
    address: Address | None = None
    is_callback: bool = False
    protocol: str | None = None
    port: int | None = None

    @property
    def destination(self) -> str:
        if self.is_callback:
            return f"a callback to {self.address}" if self.address else "a callback"
        if self.address and self.protocol:
            return f"{self.protocol} {socket_text(self.address, self.port) if self.port else self.address}"
        return self.host or str(self.address or _WITHOUT_A_DESTINATION.get(self.reason, "a name that is not logged"))


class Refusals(NamedTuple):
    """Of a firewall, for one destination."""

    denied: Denied
    packets: int
    seconds_ago: int


class Tried(NamedTuple):
    """A connection that was let through while the partner list was on trial."""

    is_listed: bool
    is_callback: bool
    host: str | None
    """Never a callback's."""
    entry: str | None
    """The mark of the partner whose name it has."""


def from_trial(line: str) -> tuple[Address, Tried] | None:
    fields = _fields(line)
    if not line.startswith("trial=") or not (source := _address(fields.get("from"))):
        return None
    host, is_callback = fields.get("host", "").removesuffix(".") or None, fields.get("listener") == "pinned"
    return source, Tried(fields["trial"] == "listed", is_callback, host, fields.get("entry"))


def from_gateway(line: str, policy: Policy) -> tuple[Address, Denied] | None:
    """With the address that it came from. The client follows a denial with a probe, so that is left out too."""
    fields = _fields(line)
    source, is_callback = _address(fields.get("from")), fields.get("listener") == "pinned"
    host = None if is_callback else fields.get("host", "").removesuffix(".") or None
    if not source or "denial" not in fields or "probe" in fields or host in (NOWHERE_NAME, STRANGER):
        return None
    return source, Denied(Layer.GATEWAY, fields["denial"], host, _address(fields.get("to")), is_callback)


def from_resolver(line: str, policy: Policy) -> tuple[Address, Denied] | None:
    """With the address that it came from. Unbound does not say why it refuses, so the policy has to."""
    fields = _fields(line)
    source, answer, name = _address(fields.get("from")), fields.get("denial"), fields.get("host")
    if not source or not answer or (name and name == name.title().swapcase() != name.lower()):  # as a probe spells
        return None
    host = name.lower() if name else None
    if host and (policy.is_internal(host) or not is_under_a_public_domain(host, policy)):
        return source, Denied(Layer.RESOLVER, Category.INTERNAL_NAME, host)
    partners = policy.partner_set
    if answer == "nxdomain" and (partners.resolves(host) if host else not partners.restricts_names):
        return None  # there really is no such name
    if not host:
        return source, Denied(Layer.RESOLVER, UNLOGGED if answer == UNLOGGED else REFUSED_NAME)
    return source, Denied(Layer.RESOLVER, Category.NOT_PARTNER if partners.restricts else REFUSED_NAME, host)


def from_firewall(line: str, policy: Policy) -> Refusals | None:
    """The firewall does not say why it refuses, so the policy has to."""
    if not (found := _FIREWALL_RECORD.fullmatch(line)):
        return None
    denied = Denied(Layer.NFTABLES, OVERFLOW)
    if address := _address(found["to"]):
        reason, port = policy.denial(address) or Category.PORT, int(found["port"]) or None
        denied = Denied(Layer.NFTABLES, reason, None, address, protocol=found["protocol"], port=port)
    return Refusals(denied, int(found["count"]), int(found["ago"]))


def from_client(line: str) -> Denied | None:
    """In whatever format the application logs. Only the category is taken: ids are the caller's own text."""
    record = _CLIENT_RECORD.search(line)
    if record and record[1] in ("registration", "delivery") and record[2] in _CLIENT_DENIALS:
        return Denied(Layer.CLIENT, record[2], is_callback=True)
    return None


READERS = {GATEWAY: from_gateway, RESOLVER: from_resolver}


def _fields(line: str) -> dict[str, str]:
    pairs = (word.partition("=") for word in line.split(" "))
    return {key: value for key, _, value in pairs if value not in ("", "-")}


def _address(text: str | None) -> Address | None:
    with suppress(ValueError):
        address = ip_address(text or "")
        return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    return None
