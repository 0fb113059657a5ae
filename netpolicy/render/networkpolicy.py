"""The NetworkPolicies.

Invariants: our own servers are reached by selector, since CNIs differ on whether an ipBlock matches pods. No rule
has an empty list of peers, which would mean everyone.
"""

from collections.abc import Iterable, Iterator
from ipaddress import ip_network

from netpolicy.core import ports
from netpolicy.core.peers import Endpoint
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import WELL_KNOWN_NAT64, Network
from netpolicy.core.table import collapse
from netpolicy.render.layout import CANARY, GATEWAY, NAME, RESOLVER, Manifest, labels, servers_namespace

# Not ::/0, which would need ::ffff:0:0/96 as an exception: the API server refuses that.
_UNICAST = (ip_network("0.0.0.0/0"), ip_network("2000::/3"), WELL_KNOWN_NAT64)


def network_policies(policy: Policy, namespace: str) -> list[Manifest]:
    """The executors' policy first, then those of the servers' namespace."""
    servers = servers_namespace(namespace)
    executors = _pods(namespace)
    resolver, gateway, canary = (_pods(servers, labels(role)) for role in (RESOLVER, GATEWAY, CANARY))
    dns = [{"protocol": "UDP", "port": ports.DNS}, *_tcp(ports.DNS)]
    listeners = _tcp(ports.GATEWAY_PINNED, ports.GATEWAY_SNI)
    to_resolver = _to([resolver], dns)
    to_internet = _to(_public(policy), _tcp(ports.HTTPS))
    to_upstreams = _to(_blocks(ip_network(u.address) for u in policy.upstreams), _tcp(ports.DNS_OVER_TLS))

    way_out = {"gateway": _to([gateway], listeners), "direct": to_internet, "proxy": []}[policy.egress]
    fixed = [rule for peer in (policy.proxy, *policy.exceptions) if peer for rule in _to_endpoint(peer)]
    canary_ports = _tcp(ports.CANARY_OPEN, ports.CANARY_CLOSED)
    return [
        _policy(namespace, NAME, None, egress=to_resolver + way_out + fixed + _to([canary], canary_ports[:1])),
        _policy(servers, "default-deny", None, ingress=[], egress=[]),
        _policy(servers, RESOLVER, RESOLVER, ingress=_from([executors, gateway], dns), egress=to_upstreams),
        _policy(servers, GATEWAY, GATEWAY, ingress=_from([executors], listeners), egress=to_resolver + to_internet),
        _policy(servers, CANARY, CANARY, ingress=_from([executors], canary_ports)),
    ]


def _policy(namespace: str, name: str, role: str | None, **rules: list[Manifest]) -> Manifest:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "podSelector": {"matchLabels": labels(role)} if role else {},
            "policyTypes": [direction.title() for direction in rules],
            **{direction: listed for direction, listed in rules.items() if listed},
        },
    }


def _to(peers: Iterable[Manifest], on: list[Manifest]) -> list[Manifest]:
    return [{"to": listed, "ports": on}] if (listed := list(peers)) else []


def _from(peers: list[Manifest], on: list[Manifest]) -> list[Manifest]:
    return [{"from": peers, "ports": on}]


def _tcp(*numbers: int) -> list[Manifest]:
    return [{"protocol": "TCP", "port": number} for number in numbers]


def _pods(namespace: str, matching: dict[str, str] | None = None) -> Manifest:
    peer = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}
    return peer | {"podSelector": {"matchLabels": matching}} if matching else peer


def _blocks(networks: Iterable[Network]) -> list[Manifest]:
    return [{"ipBlock": {"cidr": str(network)}} for network in collapse(networks)]


def _to_endpoint(peer: Endpoint) -> list[Manifest]:
    if peer.pods:
        return _to([_pods(peer.pods.namespace, peer.pods.labels)], _tcp(peer.pods.port or peer.port))
    return [] if peer.address.is_loopback else _to(_blocks([ip_network(peer.address)]), _tcp(peer.port))


def _public(policy: Policy) -> Iterator[Manifest]:
    if (ranges := policy.partner_set.open_ranges) is not None:
        yield from _blocks(ranges)
        return
    for whole in _UNICAST:
        holes = [network for network in policy.table.networks[whole.version] if network.overlaps(whole)]
        if all(hole.prefixlen > whole.prefixlen for hole in holes):
            yield {"ipBlock": {"cidr": str(whole), "except": [str(hole) for hole in holes]}}
