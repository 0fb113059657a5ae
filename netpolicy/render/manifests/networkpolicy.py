"""The NetworkPolicies.

Invariants: our own servers are reached by selector, since CNIs differ on whether an ipBlock matches pods. No rule
but the gate's has an empty list of peers, which means everyone. No ipBlock is of a family that the cluster lacks,
since some CNIs then drop the whole policy.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import ip_network

from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.fields import distinct
from netpolicy.core.peers import Endpoint, MovingDependency
from netpolicy.core.ranges import WELL_KNOWN_NAT64, Network
from netpolicy.core.table import collapse
from netpolicy.render.facts import EgressPath, FoundService, Options, ServicePort
from netpolicy.render.guard import Guard
from netpolicy.render.layout import (
    CANARY,
    GATEWAY,
    MATCHES_NOTHING,
    NAME,
    NO_EGRESS,
    NO_EGRESS_LABEL,
    PREDATES_LABEL,
    RESOLVER,
    STAND_IN,
    Manifest,
    labels,
    manifest,
    servers_namespace,
)

# An update writes this twin of the resolver's policy first, and the resolver's own only once the new pods serve.
# Policies add up, so the old pods keep their upstreams meanwhile, and for good if the new ones never start.
NEXT_RESOLVER = "resolver-next"

_NODE_LOCAL_DNS = {"k8s-app": "node-local-dns"}

# Not ::/0, which would need ::ffff:0:0/96 as an exception: the API server refuses that.
_UNICAST = (ip_network("0.0.0.0/0"), ip_network("2000::/3"), WELL_KNOWN_NAT64)


def _tcp(*numbers: int) -> list[Manifest]:
    return [{"protocol": "TCP", "port": number} for number in numbers]


def _with_rare(usual: list[Manifest]) -> list[Manifest]:
    """Our servers listen on both on every cluster, so that a Service can change over between them without a gap."""
    return [*usual, *(each | {"port": ports.RARE[each["port"]]} for each in usual)]


_DNS = [{"protocol": "UDP", "port": ports.DNS}, *_tcp(ports.DNS)]
_OUR_DNS = _with_rare(_DNS)
_LISTENERS = _with_rare(_tcp(ports.GATEWAY_PINNED, ports.GATEWAY_SNI))


def network_policies(guard: Guard) -> dict[str, Manifest]:
    """By name: those of the executors' namespace, and those of the servers'."""
    options, rules = guard.options, _Rules(guard)
    executors = _pods(options.namespace) | {"podSelector": {"matchExpressions": [_lacks(NO_EGRESS_LABEL)]}}
    stand_in = rules.server(STAND_IN)
    to_resolver = _to([rules.server(RESOLVER)], _OUR_DNS)
    steered, to_gate, at_the_gate = [], [], []
    if guard.found.steering:
        steered = [each | {"port": ports.STEERED_DNS} for each in _DNS]
        to_gate = _to([rules.server(GATEWAY)], _tcp(ports.CANARY_OPEN))
        # The closed port takes everyone, so that only the caller's own policy can deny it.
        at_the_gate = [
            *_from([_pods(options.namespace), stand_in], _tcp(ports.CANARY_OPEN)),
            {"ports": _tcp(ports.CANARY_CLOSED)},
        ]
    to_servers = _to([rules.server(RESOLVER)], _OUR_DNS + steered) + to_gate
    of_executors = [
        *to_servers,
        *(rule for path in (guard.path, *guard.carried.earlier_paths) for rule in rules.way_out(path)),
        *(rule for _, opened in openings(guard) for rule in opened),
        *(rule for opened in (guard.carried.earlier_openings or {}).values() for rule in opened),
        *_to([rules.server(CANARY)], _tcp(ports.CANARY_OPEN)),
    ]
    of_resolver = {
        "ingress": _from([executors, rules.server(GATEWAY), stand_in], _OUR_DNS + steered),
        "egress": rules.to_upstreams() + rules.to_cluster_dns(),
    }
    monitoring = options.servers.monitoring_namespace
    from_monitoring = _from([_pods(monitoring)], _tcp(ports.GATEWAY_METRICS)) if monitoring else []
    home = servers_namespace(options.namespace)
    policies = [
        _policy(options.namespace, NO_EGRESS, _pods_without_egress(options), egress=to_gate),
        _policy(options.namespace, NAME, _guarded_pods(guard), egress=of_executors),
        _policy(home, "default-deny", {}, ingress=[], egress=[]),
        _policy(home, RESOLVER, _role(RESOLVER), **of_resolver),
        _policy(home, NEXT_RESOLVER, _role(RESOLVER), **of_resolver),
        _policy(
            home,
            GATEWAY,
            _role(GATEWAY),
            ingress=_from([executors, stand_in], _LISTENERS) + at_the_gate + from_monitoring,
            egress=to_resolver + rules.to_internet(),
        ),
        _policy(home, CANARY, _role(CANARY), ingress=_from([executors], _tcp(ports.CANARY_OPEN, ports.CANARY_CLOSED))),
        _policy(
            home,
            STAND_IN,
            _role(STAND_IN),
            egress=to_servers + (rules.way_out(guard.path) if options.egress != "direct" else []),
        ),
    ]
    return {policy["metadata"]["name"]: policy for policy in policies}


def openings(guard: Guard) -> Iterator[tuple[str, list[Manifest]]]:
    """Each exception's host, and its rules in the executors' policy."""
    rules = _Rules(guard)
    yield from ((peer.host, rules.to_endpoint(peer)) for peer in guard.intent.fixed_exceptions)
    yield from ((peer.host, _to_service(found, found.ports_for(peer))) for peer, found in guard.found_services)
    yield from ((peer.host, rules.to_moving(peer)) for peer in guard.intent.moving_exceptions)


@dataclass(frozen=True)
class _Rules:
    guard: Guard

    def server(self, role: str) -> Manifest:
        return _pods(servers_namespace(self.guard.options.namespace), labels(role))

    def way_out(self, path: EgressPath) -> list[Manifest]:
        if path.proxy:
            return self.to_endpoint(path.proxy)
        return _to([self.server(GATEWAY)], _LISTENERS) if path.egress == "gateway" else self.to_internet()

    def to_endpoint(self, peer: Endpoint) -> list[Manifest]:
        if peer.pods:
            return _to([_pods(peer.pods.namespace, peer.pods.labels)], _tcp(peer.pods.port or peer.port))
        return [] if peer.address.is_loopback else _to(self._blocks([ip_network(peer.address)]), _tcp(peer.port))

    def to_moving(self, peer: MovingDependency) -> list[Manifest]:
        if not (blocks := self._blocks(self.guard.policy.ranges_of(peer))):
            raise PolicyError(
                f"exceptions: this cluster speaks IPv{self.guard.found.families[0]} alone, "
                f"and the cidrs of {peer.host} have no such range"
            )
        return _to([_pods(peer.pods.namespace, peer.pods.labels)] if peer.pods else blocks, _tcp(peer.port))

    def to_cluster_dns(self) -> list[Manifest]:
        """A cache on each node may answer in the Service's place: at its address or, under Cilium, as a pod."""
        if not (service := self.guard.found.cluster_dns):
            return []
        caches = [*self._blocks(map(ip_network, service.addresses)), _pods(service.namespace, _NODE_LOCAL_DNS)]
        return _to_service(service, service.ports) + _to(caches, _DNS)

    def to_upstreams(self) -> list[Manifest]:
        if blocks := self._blocks(ip_network(upstream.address) for upstream in self.guard.intent.upstreams):
            return _to(blocks, _tcp(ports.DNS_OVER_TLS))
        raise PolicyError(
            f"upstreams: this cluster speaks IPv{self.guard.found.families[0]} alone, and none of them does"
        )

    def to_internet(self) -> list[Manifest]:
        ranges = self.guard.policy.partner_set.open_ranges
        return _to(self._public() if ranges is None else self._blocks(ranges), _tcp(ports.HTTPS))

    def _public(self) -> Iterator[Manifest]:
        for whole in self._of_cluster_families(_UNICAST):
            holes = [network for network in self.guard.policy.table.networks[whole.version] if network.overlaps(whole)]
            if all(hole.prefixlen > whole.prefixlen for hole in holes):
                yield {"ipBlock": {"cidr": str(whole), "except": [str(hole) for hole in holes]}}

    def _blocks(self, networks: Iterable[Network]) -> list[Manifest]:
        return [{"ipBlock": {"cidr": str(network)}} for network in collapse(self._of_cluster_families(networks))]

    def _of_cluster_families(self, networks: Iterable[Network]) -> Iterator[Network]:
        return (network for network in networks if network.version in self.guard.found.families)


def _to_service(service: FoundService, opened: Iterable[ServicePort]) -> list[Manifest]:
    """A NetworkPolicy sees the pods and their ports, not the Service's."""
    on = [{"protocol": protocol, "port": port} for protocol, port in distinct((p.protocol, p.target) for p in opened)]
    return _to([_pods(service.namespace, service.selector)], on) if on else []


def _guarded_pods(guard: Guard) -> Manifest:
    if not guard.options.in_force:
        return {"matchLabels": MATCHES_NOTHING}
    passed_over = [NO_EGRESS_LABEL, PREDATES_LABEL] if guard.found.adopting else [NO_EGRESS_LABEL]
    return {"matchExpressions": [_lacks(label) for label in passed_over]}


def _pods_without_egress(options: Options) -> Manifest:
    if not options.in_force:
        return {"matchLabels": MATCHES_NOTHING}
    return {"matchExpressions": [{"key": NO_EGRESS_LABEL, "operator": "Exists"}]}


def _lacks(label: str) -> Manifest:
    return {"key": label, "operator": "DoesNotExist"}


def _role(role: str) -> Manifest:
    return {"matchLabels": labels(role)}


def _policy(namespace: str, name: str, selector: Manifest, **rules: list[Manifest]) -> Manifest:
    spec = {
        "podSelector": selector,
        "policyTypes": [direction.title() for direction in rules],
        **{direction: listed for direction, listed in rules.items() if listed},
    }
    return manifest("NetworkPolicy", name, namespace, spec=spec)


def _to(peers: Iterable[Manifest], on: list[Manifest]) -> list[Manifest]:
    return [{"to": listed, "ports": on}] if (listed := list(peers)) else []


def _from(peers: list[Manifest], on: list[Manifest]) -> list[Manifest]:
    return [{"from": peers, "ports": on}]


def _pods(namespace: str, matching: dict[str, str] | None = None) -> Manifest:
    peer = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
    return peer | {"podSelector": {"matchLabels": matching}} if matching else peer
