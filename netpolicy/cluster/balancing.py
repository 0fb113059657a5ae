"""What the firewall must know of a cluster that balances Services in the socket: its pods' ranges and ports."""

from collections.abc import Iterator
from ipaddress import ip_address, ip_network

from netpolicy.cluster.api import Cluster
from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Network
from netpolicy.core.table import collapse
from netpolicy.render.facts import FoundService
from netpolicy.render.guard import Guard
from netpolicy.render.layout import some_of


def with_balancing(guard: Guard, cluster: Cluster, previous: Guard | None, seen: bool | None = None) -> Guard:
    """By the operator's word, else by what a pod has `seen` now or in an earlier update. It may stay unknown."""
    options = guard.options
    if options.socket_balancing is not None:
        guard = guard.with_found(socket_balancing=options.socket_balancing)
    elif seen is not None:
        guard = guard.with_found(socket_balancing=seen, balancing_seen=True)
    elif previous and (previous.found.balancing_seen or options.removing):
        guard = guard.with_found(**previous.found.model_dump(include={"socket_balancing", "balancing_seen"}))
    if not guard.found.socket_balancing:
        return guard
    earlier = (previous.found.service_targets if previous else None) or {}
    targets = {
        name: earlier.get(name, ()) if options.removing else _targets(cluster, name, service, earlier.get(name, ()))
        for name, service in (guard.found.dependencies or {}).items()
    }
    return guard.with_found(pod_cidrs=collapse(_pod_ranges(cluster, guard.intent)), service_targets=targets or None)


def warnings_on_ranges(guard: Guard) -> Iterator[str]:
    if undeclared := some_of(str(cidr) for cidr in guard.found.pod_cidrs or () if not guard.intent.table.covers(cidr)):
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
