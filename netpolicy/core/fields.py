"""The values that operators type, read strictly and stored in one spelling."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_interface
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator

from netpolicy.core.names import canonical_name
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import collapse

T = TypeVar("T")

KUBERNETES_NAME = "[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


def _text(value: object) -> str:
    if not isinstance(value, str | IPv4Address | IPv6Address | IPv4Network | IPv6Network):
        raise ValueError(f"expected text, not {value!r:.60}")
    return str(value).strip()


def _network(value: object) -> Network:
    text = _text(value)
    try:
        written = ip_interface(text)
    except ValueError:
        raise ValueError(f"{text!r:.60} is not an address or a CIDR") from None
    if "%" in text:
        raise ValueError(f"{text!r:.60} has a zone; leave out the % and what follows")
    if written.ip != written.network.network_address:
        raise ValueError(f"{text!r} has host bits set; write {written.network} or {written.ip}")
    if isinstance(written.ip, IPv6Address) and written.ip.ipv4_mapped:
        raise ValueError(f"{text!r} is IPv4 in an IPv6 spelling; write it as IPv4 ({written.ip.ipv4_mapped})")
    return written.network


def _address(value: object) -> Address:
    network = _network(value)
    if network.num_addresses > 1:
        raise ValueError(f"{network} is a range; one address belongs here")
    return ip_address(network.network_address)


def _hostname(value: object) -> str:
    text = _text(value)
    if "/" in text or ":" in text:
        raise ValueError(f"{text!r:.80} is not a hostname; leave out any scheme, port or path")
    if name := canonical_name(text):
        return name
    raise ValueError(f"{text!r:.80} is not a hostname")


def _pattern(value: object) -> str:
    text = _text(value)
    if text.startswith("."):
        raise ValueError(f"{text!r:.80} starts with a dot; write '*' before it for subdomains, or leave it out")
    wildcard = "*." if text.startswith("*.") else ""
    name = _hostname(text.removeprefix(wildcard))
    if "." not in name:
        raise ValueError(f"{text!r} needs a domain of at least two labels")
    return wildcard + name


def _one_line(text: str) -> str:
    if line := " ".join(text.split()):
        return line
    raise ValueError("must not be blank")


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def distinct(values: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(values))


def _from_text(read: Any) -> PlainValidator:
    return PlainValidator(read, json_schema_input_type=str)


Cidr = Annotated[Network, _from_text(_network), PlainSerializer(str)]
Cidrs = Annotated[tuple[Cidr, ...], AfterValidator(collapse)]
FixedAddress = Annotated[Address, _from_text(_address), PlainSerializer(str)]
Addresses = Annotated[tuple[FixedAddress, ...], AfterValidator(distinct)]
Hostname = Annotated[str, _from_text(_hostname)]
HostPattern = Annotated[str, _from_text(_pattern)]
Line = Annotated[str, Field(max_length=500), AfterValidator(_one_line)]
Port = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_not_a_truth_value)]
KubernetesName = Annotated[str, Field(pattern=f"^{KUBERNETES_NAME}$")]
