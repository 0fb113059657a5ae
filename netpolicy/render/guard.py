"""The two values from which everything is rendered.

The intent is the operator's `Policy`: where callbacks may go. The `Facts` are what a deployment finds or is told:
its image, its Services' addresses, the cluster's ranges, and what earlier updates left running. A `Guard` holds
both, and joins them into the policy that the layers enforce.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from netpolicy.core.document import PolicyError
from netpolicy.core.fields import Addresses, Cidrs
from netpolicy.core.names import canonical_name
from netpolicy.core.peers import Dependency, Endpoint, MovingDependency, ServiceDependency
from netpolicy.core.policy import Egress, Policy
from netpolicy.core.table import FAMILIES
from netpolicy.core.version import VERSION
from netpolicy.render.layers.balancing import balanced, declared_pod_ports
from netpolicy.render.layout import CANARY, GATEWAY, RESOLVER, SERVICES, Manifest
from netpolicy.render.server_options import ServerOptions
from netpolicy.render.layers.unbound import ClusterNames

CLUSTER_DOMAIN = "cluster.local"  # unless the cluster tells another

# From the documentation ranges. They stand in for Services that do not exist yet.
PLACEHOLDERS = {
    RESOLVER: ("192.0.2.53", "2001:db8::53"),
    GATEWAY: ("192.0.2.44", "2001:db8::44"),
    CANARY: ("192.0.2.99", "2001:db8::99"),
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


class Facts(_Value):
    namespace: str
    image: str
    egress: Egress
    version: str = VERSION
    owns_namespace: bool = True
    """Whether the guard made the executors' namespace. It labels no other."""
    removing: bool = False
    """The guard is being taken off: guarded pods are still served, and others are let in and out."""
    enforced: bool = True
    """False before the guard is first enforced. Guarded pods are served already, and others are left alone."""
    adopting: bool = False
    """Pods from before the guard are running, and the NetworkPolicy passes over them."""
    injection: str = ""
    """The API version of the MutatingAdmissionPolicy that guards new pods. Empty if there is none."""
    socket_balancing: bool | None = None
    """Whether the CNI turns a Service's address into a pod's before the pod's firewall sees it. None: find out."""
    balancing_seen: bool | None = None
    """True if an update found that out, and no operator told it."""
    pod_cidrs: Cidrs | None = None
    """Under socket balancing: where a Service's pods may be. If no cluster was read, `cluster_cidrs` stand in."""
    service_targets: dict[str, tuple[int, ...]] | None = None
    """Under socket balancing: the pods' ports behind each of `dependencies`."""
    pull_secrets: tuple[str, ...] = ()
    """The Secrets with which nodes pull `image`. They have these names in both namespaces."""
    registries: tuple[str, ...] | None = None
    """Those at forbidden addresses that pods may pull from. None in the record of a guard that judged no image."""
    servers: ServerOptions = Field(default_factory=ServerOptions)

    resolver: Addresses = ()
    gateway: Addresses = ()
    """Also set while the gateway only serves pods from before a change of `egress`."""
    canary: Addresses = ()

    families: tuple[int, ...] = FAMILIES
    """The IP versions that the cluster speaks."""
    service_cidrs: Cidrs = ()
    control_plane_cidrs: Cidrs = ()
    node_cidrs: Cidrs = ()
    """The nodes' addresses and pod ranges, where they look public. They change as nodes come and go."""

    dependencies: dict[str, FoundService] | None = None
    """The Services that exceptions name, by namespace/name, with the ports that are opened."""
    cluster_dns: FoundService | None = None
    """Only if an exception has a name to follow. It also knows the cloud's private zones."""
    cluster_domain: str | None = None
    offline: bool = Field(default=False, exclude=True)
    """No cluster was read, and none will be before these manifests are applied."""

    earlier_images: tuple[str, ...] = ()
    """Deployed before, and still admitted. The latest comes first."""
    earlier_paths: tuple[EgressPath, ...] = ()
    """Kept open for pods whose firewall knows no other."""
    earlier_openings: dict[str, list[Manifest]] | None = None
    """By the host of an exception that has changed: the NetworkPolicy's rules for the pods that started before."""
    equivalent_rules: tuple[str, ...] = ()
    """The checksums of earlier firewall rules that pods still run, and that have the effect of today's."""
    restart_mark: str = ""
    """Goes into the pods of `EgressGuard.protect()`, and changes only when those must be replaced."""

    @property
    def in_force(self) -> bool:
        """Whether pods without the guard are kept out."""
        return self.enforced and not self.removing

    def has_address(self, role: str) -> bool:
        """Whether that Service has a real one."""
        return not {str(address) for address in getattr(self, role)} <= set(PLACEHOLDERS[role])

    @property
    def images(self) -> tuple[str, ...]:
        return self.image, *self.earlier_images

    @property
    def services(self) -> dict[str, Addresses]:
        """The addresses of each Service that is deployed."""
        return {role: addresses for role in SERVICES if (addresses := getattr(self, role))}


@dataclass(frozen=True)
class Guard:
    intent: Policy
    facts: Facts

    @classmethod
    def for_review(cls, policy: Policy, namespace: str, image: str, *, direct: bool = False) -> Self:
        """From a policy alone. One that names its resolver is taken as it is, and any other as it would be deployed."""
        addresses: dict[str, Any] = {role: getattr(policy, role) for role in SERVICES}
        intent = policy.model_copy(update=dict.fromkeys(SERVICES, ())) if any(addresses.values()) else policy
        egress = egress_of(policy, direct=direct)
        families = tuple(sorted({address.version for address in policy.resolver})) or FAMILIES
        if not policy.resolver:
            addresses = {role: addresses[role] or PLACEHOLDERS[role] for role in services_for(egress)}
        facts = Facts(namespace=namespace, image=image, egress=egress, families=families, offline=True, **addresses)
        return cls(intent, facts)

    @cached_property
    def policy(self) -> Policy:
        """What pods are made from. A Service is there as an exception for each of its names, addresses and ports."""
        return self._joined(self.intent.settings(), *self.facts.node_cidrs, every_name=True)

    @cached_property
    def firewall_policy(self) -> Policy:
        """What the executors' firewall is rendered from.

        A pod loads its firewall once. Behind a gateway or a proxy, that firewall refuses every public address
        anyway, so it is spared the lists that change often. A change to them then needs no restart.
        """
        if self.facts.egress == "direct":
            return self.policy
        changing = {"partners", "egress_hosts", "deny_cidrs"}
        settings = self.intent.model_dump(mode="json", exclude_defaults=True, exclude=changing)
        return self._joined(settings, every_name=False)

    @cached_property
    def server_policy(self) -> Policy:
        """What the servers are rendered from. A gateway on its way out must still know its own addresses."""
        if self.facts.egress == "gateway" or not self.facts.gateway:
            return self.policy
        settings = {key: value for key, value in self.policy.settings().items() if key != "proxy"}
        return self.for_this_cni(Policy.parse({**settings, GATEWAY: self.facts.gateway}))

    def for_this_cni(self, policy: Policy) -> Policy:
        facts = self.facts
        if not facts.socket_balancing:
            return policy
        found = [(port, name) for name, targets in (facts.service_targets or {}).items() for port in targets]
        declared = declared_pod_ports(self.intent, facts.service_cidrs or self.intent.cluster_cidrs)
        return balanced(policy, facts.pod_cidrs or self.intent.cluster_cidrs, [*found, *declared])

    @property
    def cluster_names(self) -> ClusterNames:
        facts = self.facts
        return ClusterNames(
            services={name: found.addresses for peer, found in self.found_services for name in self._names_of(peer)},
            dns=facts.cluster_dns.addresses if facts.cluster_dns else (),
            search=(f"{facts.namespace}.svc.{self._domain}", f"svc.{self._domain}", self._domain),
        )

    @property
    def path(self) -> EgressPath:
        return EgressPath(egress=self.facts.egress, proxy=self.intent.proxy)

    @property
    def found_services(self) -> list[tuple[ServiceDependency, FoundService]]:
        """A Service is missing only in a preview that has no cluster, or while the guard is taken off."""
        found = self.facts.dependencies or {}
        return [(peer, found[peer.service]) for peer in self.intent.service_exceptions if peer.service in found]

    @property
    def _domain(self) -> str:
        return self.facts.cluster_domain or CLUSTER_DOMAIN

    def _names_of(self, peer: ServiceDependency) -> list[str]:
        """Those under which an unguarded pod of this namespace finds the Service, the longest first."""
        names = [f"{peer.host}.svc.{self._domain}", f"{peer.host}.svc", peer.host]
        name, _, namespace = peer.host.partition(".")
        return list(filter(canonical_name, [*names, name] if namespace == self.facts.namespace else names))

    def _at_services(self, *, every_name: bool) -> Iterator[Dependency]:
        for peer, found in self.found_services:
            hosts = self._names_of(peer)[: None if every_name else 1]
            for host, address, each in product(hosts, found.addresses, found.ports_for(peer)):
                yield Dependency(host=host, address=address, port=each.port, reason=peer.reason)

    def _joined(self, settings: dict[str, Any], *node_cidrs: object, every_name: bool) -> Policy:
        intent, facts = self.intent, self.facts
        at_services = self._at_services(every_name=every_name)
        found = {
            "exceptions": [*intent.fixed_exceptions, *at_services, *intent.moving_exceptions],
            "cluster_cidrs": [*intent.cluster_cidrs, *facts.service_cidrs, *node_cidrs],
            "control_plane_cidrs": [*intent.control_plane_cidrs, *facts.control_plane_cidrs],
            **{role: getattr(facts, role) for role in services_for(facts.egress)},
        }
        return self.for_this_cni(Policy.parse(settings | found))


def is_private(peer: MovingDependency, policy: Policy) -> bool:
    """Whether it is plain that no public resolver knows its name."""
    return bool(peer.pods) or "." not in peer.host or ".svc." in peer.host or policy.is_internal(peer.host)


def require_found(guard: Guard) -> None:
    if guard.facts.offline:
        intent = guard.intent
        needed = [f"Service {peer.service}" for peer in intent.service_exceptions]
        needed += [f"the DNS server for {peer.host}" for peer in intent.moving_exceptions if is_private(peer, intent)]
        if needed:
            raise PolicyError(f"exceptions: {needed[0]} has to be read from the cluster; add --discover")


def egress_of(policy: Policy, *, direct: bool = False) -> Egress:
    """A deployed policy names its resolver, and tells its way out. An intent gets the gateway unless it opts out."""
    return policy.egress if policy.resolver or policy.proxy or direct else "gateway"


def require_intent(policy: Policy, *, direct: bool) -> None:
    for key in SERVICES:
        if getattr(policy, key):
            raise PolicyError(f"{key}: is set by the deployment; remove it")
    if direct and policy.proxy:
        raise PolicyError("direct_egress: cannot be used together with proxy")


def services_for(*paths: Egress) -> list[str]:
    return [role for role in SERVICES if role != GATEWAY or "gateway" in paths]
