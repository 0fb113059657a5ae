"""What the firewall must know of a cluster that balances Services in the socket: its pods' ranges and ports."""

from collections.abc import Iterator
from ipaddress import ip_address, ip_network

from netpolicy.cluster.api import Cluster
from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Network
from netpolicy.core.table import collapse
from netpolicy.render.guard import Facts, FoundService
from netpolicy.render.layout import some_of
from netpolicy.render.manifests.pod_config import Deployed


def with_balancing(facts: Facts, intent: Policy, cluster: Cluster, previous: Deployed | None) -> Facts:
    """Unless the operator has told, what an earlier update saw still stands. If none did, it stays unknown."""
    if previous and facts.socket_balancing is None and (previous.facts.balancing_seen or facts.removing):
        facts = facts.but(**{key: getattr(previous.facts, key) for key in ("socket_balancing", "balancing_seen")})
    if not facts.socket_balancing:
        return facts
    earlier = (previous.facts.service_targets if previous else None) or {}
    targets = {
        name: earlier.get(name, ()) if facts.removing else _targets(cluster, name, service, earlier.get(name, ()))
        for name, service in (facts.dependencies or {}).items()
    }
    return facts.but(pod_cidrs=collapse(_pod_ranges(cluster, intent)), service_targets=targets or None)


def warnings_on_ranges(facts: Facts, intent: Policy) -> Iterator[str]:
    if undeclared := some_of(str(cidr) for cidr in facts.pod_cidrs or () if not intent.table.covers(cidr)):
        yield (
            f"put the cluster's whole pod range in cluster_cidrs: the firewall knows only {undeclared}, "
            "so running pods would not reach a server on a new node"
        )


def _pod_ranges(cluster: Cluster, intent: Policy) -> Iterator[Network]:
    """Nodes come and go, so each range is widened to the declared or private one that holds it."""
    for node in cluster.list("Node"):
        told = [ip_network(cidr) for cidr in node.get("spec", {}).get("podCIDRs", [])]
        yield from () if told else intent.cluster_cidrs
        for cidr in told:
            yield cidr
            yield from [rule.network] if (rule := intent.table.find(cidr[0])) else []
    for pod in cluster.list("Pod", "kube-system"):  # a CNI may have a pool of its own, and ignore the nodes' ranges
        entries = () if pod["spec"].get("hostNetwork") else pod["status"].get("podIPs", ())
        yield from (rule.network for entry in entries if (rule := intent.table.find(ip_address(entry["ip"]))))


def _targets(cluster: Cluster, name: str, service: FoundService, earlier: tuple[int, ...]) -> tuple[int, ...]:
    """The numbers of the pods' ports. One that goes by a name has a number only while there are pods."""
    namespace, _, short = name.partition("/")
    slices = cluster.endpoint_slices(short, namespace)
    told = [each for part in slices for each in part.get("ports") or () if each.get("port")]
    behind: dict[int, set[int]] = {}
    for each in (cluster.get("Service", short, namespace) or {"spec": {"ports": []}})["spec"]["ports"]:
        if each.get("protocol", "TCP") == "TCP":
            target = each.get("targetPort", each["port"])
            by_name = {port["port"] for port in told if port.get("name", "") == each.get("name", "")}
            behind[each["port"]] = {target} if isinstance(target, int) else by_name
    opened: set[int] = set()
    for port in service.ports:
        if not (numbers := behind.get(port.port) or set(earlier)):
            raise PolicyError(
                f"exceptions: Service {name} has no pod to tell the number of its port {port.target}; start one first"
            )
        opened |= numbers
    if shared := opened & behind.get(ports.HTTPS, set()):
        raise PolicyError(
            f"exceptions: port {ports.HTTPS} of Service {name} leads to port {min(shared)} too, and under socket "
            f"balancing the firewall cannot tell them apart; name a Service without port {ports.HTTPS}"
        )
    return tuple(sorted(opened))
