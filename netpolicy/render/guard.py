"""The value from which everything is rendered.

The intent is the operator's `Policy`: where callbacks may go. A `Guard` holds it with the `facts` of a deployment,
and joins them into the policy that the layers enforce.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Self

from netpolicy.core.document import PolicyError
from netpolicy.core.names import canonical_name
from netpolicy.core.peers import Dependency, MovingDependency, ServiceDependency
from netpolicy.core.policy import PARTNER_KEYS, Egress, Policy
from netpolicy.core.table import FAMILIES
from netpolicy.render.facts import PLACEHOLDERS, CarriedOver, EgressPath, Found, FoundService, Options
from netpolicy.render.layers.balancing import balanced, declared_pod_ports
from netpolicy.render.layers.unbound import ClusterNames
from netpolicy.render.layout import GATEWAY, SERVICES

CLUSTER_DOMAIN = "cluster.local"  # unless the cluster tells another


@dataclass(frozen=True)
class Guard:
    intent: Policy
    options: Options
    found: Found = field(default_factory=Found)
    carried: CarriedOver = field(default_factory=CarriedOver)

    @classmethod
    def for_review(cls, policy: Policy, namespace: str, image: str, *, direct: bool = False) -> Self:
        """From a policy alone. One that names its resolver is taken as it is, and any other as it would be deployed."""
        addresses: dict[str, Any] = {role: getattr(policy, role) for role in SERVICES}
        intent = policy.model_copy(update=dict.fromkeys(SERVICES, ())) if any(addresses.values()) else policy
        egress = egress_of(policy, direct=direct)
        families = tuple(sorted({address.version for address in policy.resolver})) or FAMILIES
        if not policy.resolver:
            addresses = {role: addresses[role] or PLACEHOLDERS[role] for role in services_for(egress)}
        options = Options(namespace=namespace, image=image, egress=egress)
        return cls(intent, options, Found(families=families, offline=True, **addresses))

    @classmethod
    def from_facts(cls, intent: Policy, facts: Mapping[str, Any]) -> Self:
        """The reverse of `facts`."""
        options, found = Options.model_validate(facts), Found.model_validate(facts)
        asked = options.but(socket_balancing=None) if found.balancing_seen else options
        return cls(intent, asked, found, CarriedOver.model_validate(facts))

    def facts(self) -> dict[str, Any]:
        """In their stored form."""
        parts = (part.model_dump(mode="json", exclude_none=True) for part in (self.options, self.found, self.carried))
        # Without the servers' defaults, so that an earlier version, which refuses their new keys, can still read it.
        return {key: value for part in parts for key, value in part.items()} | {
            "servers": self.options.servers.settings()
        }

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=self.options.but(**changes))

    def with_found(self, **changes: Any) -> Self:
        return replace(self, found=self.found.but(**changes))

    def with_carried(self, **changes: Any) -> Self:
        return replace(self, carried=self.carried.but(**changes))

    @property
    def images(self) -> tuple[str, ...]:
        """Those that admission accepts."""
        return self.options.image, *self.carried.earlier_images

    @cached_property
    def policy(self) -> Policy:
        """What pods are made from. A Service is there as an exception for each of its names, addresses and ports."""
        return self._joined(self.intent.settings(), *self.found.node_cidrs, every_name=True)

    @cached_property
    def firewall_policy(self) -> Policy:
        """What the executors' firewall is rendered from.

        A pod loads its firewall once. Behind a gateway or a proxy, that firewall refuses every public address
        anyway, so it is spared the lists that change often. A change to them then needs no restart.
        """
        if self.options.egress == "direct":
            return self.policy
        changing = {*PARTNER_KEYS, "deny_cidrs"}
        settings = self.intent.model_dump(mode="json", exclude_defaults=True, exclude=changing)
        return self._joined(settings, every_name=False)

    @cached_property
    def server_policy(self) -> Policy:
        """What the servers are rendered from. A gateway on its way out must still know its own addresses."""
        if self.options.egress == "gateway" or not self.found.gateway:
            return self.policy
        settings = {key: value for key, value in self.policy.settings().items() if key != "proxy"}
        return self.for_this_cni(Policy.parse({**settings, GATEWAY: self.found.gateway}))

    def for_this_cni(self, policy: Policy) -> Policy:
        found = self.found
        if not found.socket_balancing:
            return policy
        behind = [(port, name) for name, targets in (found.service_targets or {}).items() for port in targets]
        declared = declared_pod_ports(self.intent, found.service_cidrs or self.intent.cluster_cidrs)
        return balanced(policy, found.pod_cidrs or self.intent.cluster_cidrs, [*behind, *declared])

    @property
    def cluster_names(self) -> ClusterNames:
        return ClusterNames(
            services={name: found.addresses for peer, found in self.found_services for name in self._names_of(peer)},
            dns=self.found.cluster_dns.addresses if self.found.cluster_dns else (),
            search=(f"{self.options.namespace}.svc.{self._domain}", f"svc.{self._domain}", self._domain),
            steered_to=self.found.gateway if self.found.steering else (),
        )

    @property
    def path(self) -> EgressPath:
        return EgressPath(egress=self.options.egress, proxy=self.intent.proxy)

    @property
    def found_services(self) -> list[tuple[ServiceDependency, FoundService]]:
        """A Service is missing only in a preview that has no cluster, or while the guard is taken off."""
        found = self.found.dependencies or {}
        return [(peer, found[peer.service]) for peer in self.intent.service_exceptions if peer.service in found]

    @property
    def _domain(self) -> str:
        return self.found.cluster_domain or CLUSTER_DOMAIN

    def _names_of(self, peer: ServiceDependency) -> list[str]:
        """Those under which an unguarded pod of this namespace finds the Service, the longest first."""
        names = [f"{peer.host}.svc.{self._domain}", f"{peer.host}.svc", peer.host]
        name, _, namespace = peer.host.partition(".")
        return list(filter(canonical_name, [*names, name] if namespace == self.options.namespace else names))

    def _at_services(self, *, every_name: bool) -> Iterator[Dependency]:
        for peer, found in self.found_services:
            hosts = self._names_of(peer)[: None if every_name else 1]
            for host, address, each in product(hosts, found.addresses, found.ports_for(peer)):
                yield Dependency(host=host, address=address, port=each.port, reason=peer.reason)

    def _joined(self, settings: dict[str, Any], *node_cidrs: object, every_name: bool) -> Policy:
        intent, found = self.intent, self.found
        at_services = self._at_services(every_name=every_name)
        joined = {
            "exceptions": [
                *intent.fixed_exceptions,
                *at_services,
                *intent.moving_exceptions,
                *intent.localhost_exceptions,
            ],
            "cluster_cidrs": [*intent.cluster_cidrs, *found.service_cidrs, *node_cidrs],
            "control_plane_cidrs": [*intent.control_plane_cidrs, *found.control_plane_cidrs],
            **{role: getattr(found, role) for role in services_for(self.options.egress)},
        }
        return self.for_this_cni(Policy.parse(settings | joined))


def is_private(peer: MovingDependency, policy: Policy) -> bool:
    """Whether it is plain that no public resolver knows its name."""
    return bool(peer.pods) or "." not in peer.host or ".svc." in peer.host or policy.is_internal(peer.host)


def require_found(guard: Guard) -> None:
    if guard.found.offline:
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
    if (direct or policy.proxy) and not policy.enforce_partners:
        raise PolicyError(
            "enforce_partners: only the gateway can try a list, so it cannot go with direct_egress or proxy"
        )
    if direct and policy.proxy:
        raise PolicyError("direct_egress: cannot be used together with proxy")


def services_for(*paths: Egress) -> list[str]:
    return [role for role in SERVICES if role != GATEWAY or "gateway" in paths]
