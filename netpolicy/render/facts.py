"""What a guard is rendered from, beside the policy: what was asked for, what was found, and what earlier updates left.

A deployment records all three as one flat object, so a field's name is part of the stored form.
"""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from netpolicy.core.errors import GuardError
from netpolicy.core.fields import Addresses, Cidrs
from netpolicy.core.peers import Endpoint, ServiceDependency
from netpolicy.core.policy import Egress
from netpolicy.core.table import FAMILIES
from netpolicy.render.layout import CANARY, GATEWAY, RESOLVER, SERVICES, STEERING, Manifest
from netpolicy.render.server_options import ServerOptions

KEEP_IMAGES = 10

# From the documentation ranges. They stand in for Services that do not exist yet.
PLACEHOLDERS = {
    RESOLVER: ("192.0.2.53", "2001:db8::53"),
    GATEWAY: ("192.0.2.44", "2001:db8::44"),
    CANARY: ("192.0.2.99", "2001:db8::99"),
    STEERING: ("192.0.2.54", "2001:db8::54"),
}


class _Value(BaseModel):
    """Unlike an operator's settings it passes over unknown keys, since a later version may have recorded it."""

    model_config = ConfigDict(frozen=True, extra="ignore", validate_default=True)

    def but(self, **changes: Any) -> Self:
        return self.model_validate({**dict(self), **changes})


class EgressPath(_Value):
    """One way out of the executors' namespace."""

    egress: Egress
    proxy: Endpoint | None = None


class ServicePort(_Value):
    protocol: str = "TCP"
    port: int
    target: int | str
    """The pods' own port, by number or by name."""


class FoundService(_Value):
    """Somebody else's Service, as the cluster told it."""

    namespace: str
    addresses: Addresses
    selector: dict[str, str]
    ports: tuple[ServicePort, ...]

    def ports_for(self, peer: ServiceDependency) -> list[ServicePort]:
        return [each for each in self.ports if peer.port in (None, each.port)]


class Options(_Value):
    """What the operator asked for."""

    namespace: str
    image: str
    egress: Egress
    owns_namespace: bool = True
    """Whether the guard makes the executors' namespace. It labels no other."""
    removing: bool = False
    """The guard is being taken off: guarded pods are still served, and others are let in and out."""
    enforced: bool = True
    """False before the guard is first enforced. Guarded pods are served already, and others are left alone."""
    inject: bool = True
    firewall: bool = True
    """`pod.modes` has what it decides."""
    allow_root: bool = False
    keep_images: int = KEEP_IMAGES
    socket_balancing: bool | None = None
    """None: find out."""
    deny_api_host: bool = True
    """Whether the kubeconfig's server counts as the control plane. It does not if it is a shared front end."""
    pull_secrets: tuple[str, ...] = ()
    """The Secrets with which nodes pull `image`. They have these names in both namespaces."""
    image_registries: tuple[str, ...] = ()
    """Those at forbidden addresses that pods may pull from."""
    servers: ServerOptions = Field(default_factory=ServerOptions)

    @model_validator(mode="after")
    def _require_a_gateway(self) -> Self:
        if not self.firewall and self.egress != "gateway":
            raise GuardError("firewall: false needs the gateway, and so cannot go with direct_egress or proxy")
        return self

    @property
    def in_force(self) -> bool:
        """Whether pods without the guard are kept out."""
        return self.enforced and not self.removing


class Found(_Value):
    """What the cluster told."""

    offline: bool = Field(default=False, exclude=True)
    """No cluster was read, and none will be before these manifests are applied."""
    adopting: bool = False
    """Pods from before the guard are running, and the NetworkPolicy passes over them."""
    injection: str = ""
    """The API version of the MutatingAdmissionPolicy that guards new pods. Empty if there is none."""

    resolver: Addresses = ()
    gateway: Addresses = ()
    """Also set while the gateway only serves pods from before a change of `egress`."""
    canary: Addresses = ()
    steering: Addresses = ()

    families: tuple[int, ...] = FAMILIES
    """The IP versions that the cluster speaks."""
    service_cidrs: Cidrs = ()
    control_plane_cidrs: Cidrs = ()
    node_cidrs: Cidrs = ()
    """The nodes' addresses and pod ranges, where they look public. They change as nodes come and go."""

    gvisor_classes: tuple[str, ...] = ()
    """The RuntimeClasses that run gVisor."""
    socket_balancing: bool | None = None
    """Whether the CNI turns a Service's address into a pod's before the pod's firewall sees it. None: not yet known."""
    balancing_seen: bool | None = None
    """True if an update found that out, and no operator told it."""
    pod_cidrs: Cidrs | None = None
    """Under socket balancing: where a Service's pods may be. If no cluster was read, `cluster_cidrs` stand in."""
    service_targets: dict[str, tuple[int, ...]] | None = None
    """Under socket balancing: the pods' ports behind each of `dependencies`."""

    dependencies: dict[str, FoundService] | None = None
    """The Services that exceptions name, by namespace/name, with the ports that are opened."""
    cluster_dns: FoundService | None = None
    """Only if an exception has a name to follow. It also knows the cloud's private zones."""
    cluster_domain: str | None = None

    def has_address(self, role: str) -> bool:
        """Whether that Service has a real one."""
        return not {str(address) for address in getattr(self, role)} <= set(PLACEHOLDERS[role])

    @property
    def services(self) -> dict[str, Addresses]:
        """The addresses of each Service that is deployed."""
        return {role: addresses for role in (*SERVICES, STEERING) if (addresses := getattr(self, role))}


class CarriedOver(_Value):
    """What an update keeps for the pods and workloads from before it."""

    registries: tuple[str, ...] | None = None
    """Those at forbidden addresses that are admitted. None in the record of a guard that judged no image."""
    earlier_images: tuple[str, ...] = ()
    """Deployed before, and still admitted. The latest comes first."""
    earlier_paths: tuple[EgressPath, ...] = ()
    """Kept open for pods whose firewall knows no other."""
    other_mode: bool = False
    """`firewall` has changed, and pods or workloads from before may be left."""
    earlier_openings: dict[str, list[Manifest]] | None = None
    """By the host of an exception that has changed: the NetworkPolicy's rules for the pods that started before."""
    equivalent_rules: tuple[str, ...] = ()
    """The checksums of earlier firewall rules that pods still run, and that have the effect of today's."""
    restart_mark: str = ""
    """Goes into the pods of `EgressGuard.protect()`, and changes only when those must be replaced."""
