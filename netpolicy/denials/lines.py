"""The denial that a line of a log tells of, if any. Verification's probes are none."""

import re
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import NamedTuple

from netpolicy.core.category import Category
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.render.layers.unbound import NOWHERE_NAME
from netpolicy.verify.report import Layer
from netpolicy.verify.targets import STRANGER

EGRESS_DENIED = "egress_denied"  # the client's word for a denial by one of the servers
REFUSED_NAME = "refused_name"  # one that the resolver's log leaves out
UNLOGGED = "unlogged"

_CLIENT_RECORD = re.compile(r"\bstage=(\w+) category=(\w+) task=")
_CLIENT_DENIALS = {*Category, EGRESS_DENIED}


class Denied(NamedTuple):
    layer: Layer
    reason: str
    host: str | None = None
    """Never a callback's."""
    address: Address | None = None
    is_callback: bool = False


def from_gateway(line: str, _: Policy) -> tuple[Address, Denied] | None:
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
    if host and (policy.is_internal(host) or ("." not in host and answer != "nxdomain")):
        return source, Denied(Layer.RESOLVER, Category.INTERNAL_NAME, host)
    partners = policy.partner_set
    if answer == "nxdomain" and (partners.resolves(host) if host else not partners.restricts_names):
        return None  # there really is no such name
    if not host:
        return source, Denied(Layer.RESOLVER, UNLOGGED if answer == UNLOGGED else REFUSED_NAME)
    return source, Denied(Layer.RESOLVER, Category.NOT_PARTNER if partners.restricts else REFUSED_NAME, host)


def from_client(line: str) -> Denied | None:
    """In whatever format the application logs. Only the category is taken: ids are the caller's own text."""
    record = _CLIENT_RECORD.search(line)
    if record and record[1] != "retry" and record[2] in _CLIENT_DENIALS:
        return Denied(Layer.CLIENT, record[2], is_callback=True)
    return None


def _fields(line: str) -> dict[str, str]:
    pairs = (word.partition("=") for word in line.split(" "))
    return {key: value for key, _, value in pairs if value not in ("", "-")}


def _address(text: str | None) -> Address | None:
    with suppress(ValueError):
        address = ip_address(text or "")
        return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    return None
