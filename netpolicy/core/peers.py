"""The addresses that the guard itself may talk to. The callback checks never look at these."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from netpolicy.core import ports
from netpolicy.core.document import Section
from netpolicy.core.fields import KUBERNETES_NAME, Cidrs, FixedAddress, Hostname, KubernetesName, Line, Port

NEVER_OPENED = {
    ports.HTTPS: "a callback could use it; put a relay in front",
    ports.DNS: "DNS goes to the guard's resolver alone",
}


class Upstream(Section):
    """A public resolver that speaks DNS over TLS."""

    address: FixedAddress
    tls_name: Hostname
    """The name that its certificate must hold."""


class Pods(Section):
    """The pods behind a Service. A NetworkPolicy sees them, not the Service's address."""

    namespace: KubernetesName
    labels: Annotated[dict[str, str], Field(min_length=1)]
    port: Port | None = None
    """The pods' own port, if it is not the Service's."""

    def __hash__(self) -> int:
        return hash((self.namespace, *sorted(self.labels.items()), self.port))


class Endpoint(Section):
    """One TCP port at one address."""

    address: FixedAddress
    port: Port
    pods: Pods | None = None
    """Needed when `address` belongs to a Service."""


def _require_openable_port(port: int) -> int:
    if port in NEVER_OPENED:
        raise ValueError(f"port {port} is never an exception, since {NEVER_OPENED[port]}")
    return port


def _service_name(text: str) -> str:
    if not re.fullmatch(f"{KUBERNETES_NAME}/{KUBERNETES_NAME}", text.lower()):
        raise ValueError(f"{text!r:.80} is not namespace/name, such as cache/redis")
    return text.lower()


def _port_range(text: str) -> str:
    found = re.fullmatch(r"\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})\s*", text)
    if not found or not 1 <= (first := int(found[1])) <= (last := int(found[2])) <= 65535:
        raise ValueError(f"{text!r:.40} is no range of ports, such as 1024-65535")
    for closed in NEVER_OPENED.keys() & range(first, last + 1):
        _require_openable_port(closed)
    return f"{first}-{last}"


OpenPort = Annotated[Port, AfterValidator(_require_openable_port)]


class Dependency(Endpoint):
    """A database, collector or sidecar of the executor's own, at an address that never changes."""

    port: OpenPort
    host: Hostname
    """The name under which the pod finds it, through hostAliases."""
    reason: Line


class ServiceDependency(Section):
    """A Service, whose addresses, pods and ports are read from the cluster."""

    service: Annotated[str, AfterValidator(_service_name)]
    """As namespace/name."""
    port: OpenPort | None = None
    """One of the Service's ports. Absent: all its TCP ports but 443 and 53."""
    reason: Line

    @property
    def host(self) -> str:
        """The name under which every namespace finds it."""
        return ".".join(reversed(self.service.split("/")))


class MovingDependency(Section):
    """A managed database or a headless Service: one name, whose address changes within known ranges."""

    host: Hostname
    """The resolver answers this name, and only with addresses in `cidrs`."""
    port: OpenPort
    cidrs: Annotated[Cidrs, Field(min_length=1)]
    pods: Pods | None = None
    """Needed when the addresses are those of pods."""
    reason: Line

    @model_validator(mode="after")
    def _one_port(self) -> Self:
        if self.pods and self.pods.port not in (None, self.port):
            raise ValueError("pods.port: the pods are dialled directly, so give their port as port")
        return self


class LocalhostPorts(Section):
    """A range of ports on the executor's own loopback, for tools that choose theirs at random."""

    host: Literal["localhost"]
    address: FixedAddress
    """127.0.0.1 or ::1. Both are opened, since `localhost` may mean either."""
    port: Annotated[str, AfterValidator(_port_range)]
    """Such as 1024-65535."""
    reason: Line

    @property
    def ports(self) -> range:
        first, last = map(int, self.port.split("-"))
        return range(first, last + 1)

    @model_validator(mode="before")
    @classmethod
    def _only_for_localhost(cls, data: Mapping[str, object]) -> Mapping[str, object]:
        host, address = (str(data.get(key, "")).strip().lower() for key in ("host", "address"))
        if host.removesuffix(".") != "localhost" or address not in ("127.0.0.1", "::1"):
            raise ValueError("port: only host localhost, at address 127.0.0.1 or ::1, can have a range")
        return {**data, "host": "localhost"}


_FORMS: dict[str, type[Section]] = {"address": Dependency, "service": ServiceDependency, "cidrs": MovingDependency}


def _parse_exception(value: object, _: object) -> object:
    """Chosen by its keys, so that an error speaks of that form alone."""
    if isinstance(value, Section):
        return value
    keys = [key for key in _FORMS if key in value] if isinstance(value, Mapping) else ["address"]
    if len(keys) != 1:
        given = ", ".join(f"{key!r:.30}" for key in value) if isinstance(value, Mapping) else ""
        raise ValueError(f"needs exactly one of the keys service, address and cidrs; it has {given or 'none':.120}")
    is_range = isinstance(value, Mapping) and keys == ["address"] and "-" in str(value.get("port"))[1:]
    return (LocalhostPorts if is_range else _FORMS[keys[0]]).model_validate(value)


AnyDependency = Annotated[
    Dependency | ServiceDependency | MovingDependency | LocalhostPorts, WrapValidator(_parse_exception)
]
