"""What a policy's exceptions leave to the cluster: the Services that they name, and its DNS."""

import json
import re
from collections.abc import Iterator
from ipaddress import ip_address, ip_network

from netpolicy.cluster.api import Cluster
from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.names import canonical_name
from netpolicy.core.peers import NEVER_OPENED
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.table import collapse
from netpolicy.render.facts import FoundService, ServicePort
from netpolicy.render.guard import CLUSTER_DOMAIN, Guard, is_private
from netpolicy.render.layout import Manifest

_DNS_NAMESPACE = "kube-system"


def with_dependencies(guard: Guard, cluster: Cluster, previous: Guard | None = None) -> Guard:
    intent, guard = guard.intent, guard.with_found(offline=False)
    if guard.options.removing:  # guarded pods keep what they have, and a Service that is gone must not stand in the way
        kept = ("dependencies", "cluster_dns", "cluster_domain")
        return guard.with_found(**{key: getattr(previous.found, key) for key in kept}) if previous else guard
    names = sorted({peer.service for peer in intent.service_exceptions})
    try:
        dns = _cluster_dns(cluster, intent) if intent.moving_exceptions else None
        guard = guard.with_found(cluster_domain=_cluster_domain(cluster) if names or dns else None)
        services = {name: _dependency(cluster, name, guard) for name in names}
        return guard.with_found(dependencies=services or None, cluster_dns=dns)
    except PolicyError as error:
        raise PolicyError(f"exceptions: {error}") from None


def stale_dependencies(cluster: Cluster, deployed: Guard) -> list[str]:
    """A line for each Service that is no longer as it was when the guard was deployed."""
    return [] if deployed.options.removing else list(_stale(cluster, deployed))


def _stale(cluster: Cluster, guard: Guard) -> Iterator[str]:
    for name, recorded in (guard.found.dependencies or {}).items():
        try:
            found = _dependency(cluster, name, guard)
        except PolicyError as error:
            yield str(error)
            continue
        moved = found.addresses != recorded.addresses or _numbers(found) != _numbers(recorded)
        if change := _change(recorded, found):
            yield f"Service {name} {change}: run pulumi up{', then restart the pods' if moved else ''}"
    if guard.found.cluster_dns:
        dns = next(_dns_services(cluster), None)
        if change := _change(guard.found.cluster_dns, dns) if dns else "is gone":
            yield f"the cluster's DNS {change}: run pulumi up"


def _numbers(service: FoundService) -> set[int]:
    return {each.port for each in service.ports}


def _change(recorded: FoundService, found: FoundService) -> str:
    if found.addresses != recorded.addresses:
        now, then = (", ".join(map(str, each.addresses)) for each in (found, recorded))
        return f"has moved from {then} to {now}"
    if found.selector != recorded.selector:
        return "selects other pods now"
    return "has other ports now" if found.ports != recorded.ports else ""


def _dependency(cluster: Cluster, name: str, guard: Guard) -> FoundService:
    namespace, _, short = name.partition("/")
    if not (service := cluster.get("Service", short, namespace)):
        raise PolicyError(f"Service {name} does not exist; create it first, or remove its exception")
    asked = {peer.port for peer in guard.intent.service_exceptions if peer.service == name}
    tcp = {each["port"]: each for each in service["spec"].get("ports", []) if each.get("protocol", "TCP") == "TCP"}
    slices = list(cluster.endpoint_slices(short, namespace))
    _require_ordinary(cluster, service, guard, slices)

    closed = {number: reason for number, each in tcp.items() if (reason := _why_closed(each, slices))}
    for number in sorted(filter(None, asked)):
        if number not in tcp:
            raise PolicyError(f"Service {name} has no TCP port {number}; it has {', '.join(map(str, tcp)) or 'none'}")
        if number in closed:
            raise PolicyError(f"Service {name}: {closed[number]}")
    opened = [each for number, each in tcp.items() if number not in closed and not asked.isdisjoint((None, number))]
    if not opened:
        raise PolicyError(f"Service {name} has no port to open: {next(iter(closed.values()), 'none is TCP')}")
    return _found(service, opened)


def _why_closed(port: Manifest, slices: list[Manifest]) -> str:
    """The pods' own port counts too, since that is the one that the NetworkPolicy opens."""
    told = [each for part in slices for each in part.get("ports") or () if each.get("name", "") == port.get("name", "")]
    for number in (port["port"], port.get("targetPort"), *(each.get("port") for each in told)):
        if number in NEVER_OPENED:
            subject = f"port {number}" if number == port["port"] else f"port {port['port']} leads to {number}, which"
            return f"{subject} is never an exception, since {NEVER_OPENED[number]}"
    return ""


def _require_ordinary(cluster: Cluster, service: Manifest, guard: Guard, slices: list[Manifest]) -> None:
    """Any other kind of Service has its own form of exception, which the error spells out."""
    spec, metadata, backends = service["spec"], service["metadata"], _backends(slices)
    title, selector = "Service {namespace}/{name}".format_map(metadata), spec.get("selector")
    for address in (*backends, *(ip_address(each) for each in spec.get("clusterIPs", ()) if each != "None")):
        if rule := guard.policy.never_opened(address):
            raise PolicyError(f"{title} leads to {address} ({rule.category}), which is never opened")
    where: Manifest = {"cidrs": _ranges_around(backends, guard.intent) or ["ITS RANGES"]}
    if spec.get("type") == "ExternalName":
        kind = f"is another name for {spec['externalName']}"
    elif selector and any(
        pod["spec"].get("hostNetwork") for pod in cluster.list("Pod", metadata["namespace"], selector)
    ):
        raise PolicyError(
            f"{title} leads to pods on their nodes' own network, which a NetworkPolicy cannot select; "
            "give them a headless Service, and write its name as host, with port and the nodes' cidrs"
        )
    elif spec["clusterIP"] == "None":
        kind = "is headless"
        where |= {"pods": {"namespace": metadata["namespace"], "labels": selector}} if selector else {}
    elif not selector:
        kind, where = "selects no pods", {"address": str(next(iter(backends), "ITS ENDPOINT"))}
    else:
        return
    told = [each.get("port") for part in slices for each in part.get("ports") or ()]
    listed = [each.get(key) for each in spec.get("ports") or () for key in ("targetPort", "port")]
    port = next((each for each in (*told, *listed) if isinstance(each, int) and each not in NEVER_OPENED), "ITS PORT")
    host = f"{metadata['name']}.{metadata['namespace']}.svc.{guard.found.cluster_domain}"
    entry = json.dumps({"host": host, "port": port, **where, "reason": "..."})
    raise PolicyError(f"{title} {kind}; write instead, with host as the application spells it: {entry}")


def _backends(slices: list[Manifest]) -> list[Address]:
    by_address = (part for part in slices if part.get("addressType") != "FQDN")
    return [ip_address(a) for part in by_address for each in part.get("endpoints") or () for a in each["addresses"]]


def _ranges_around(addresses: list[Address], intent: Policy) -> list[str]:
    """A cluster tells the pod ranges of today's nodes alone. So: the declared or private range that holds each."""
    around = (rule.network if (rule := intent.table.find(each)) else ip_network(each) for each in addresses)
    return list(map(str, collapse(around)))


def _cluster_dns(cluster: Cluster, intent: Policy) -> FoundService | None:
    """Without one, the upstreams are asked."""
    found = next(_dns_services(cluster), None)
    private = [peer.host for peer in intent.moving_exceptions if is_private(peer, intent)]
    if private and not found:
        raise PolicyError(
            f"only the cluster's DNS knows {private[0]}, and there is no Service {_DNS_NAMESPACE}/kube-dns"
        )
    return found


def _dns_services(cluster: Cluster) -> Iterator[FoundService]:
    """Some distributions give the Service another name, and keep its label."""
    named = cluster.get("Service", "kube-dns", _DNS_NAMESPACE)
    for service in [named] if named else cluster.list("Service", _DNS_NAMESPACE, {"k8s-app": "kube-dns"}):
        spec = service["spec"]
        served = [each for each in spec.get("ports", []) if each["port"] == ports.DNS]
        if served and spec.get("selector") and spec["clusterIP"] != "None":
            yield _found(service, served)


def _cluster_domain(cluster: Cluster) -> str:
    """No API tells it, but CoreDNS's config does."""
    corefile = (cluster.get("ConfigMap", "coredns", _DNS_NAMESPACE) or {}).get("data", {}).get("Corefile", "")
    zones = re.findall(r"^\s*kubernetes[ \t]+(\S+)", corefile, re.MULTILINE)
    return next((name for name in map(canonical_name, zones) if name and not name.endswith(".arpa")), CLUSTER_DOMAIN)


def _found(service: Manifest, opened: list[Manifest]) -> FoundService:
    listed = [ServicePort(**each, target=each.get("targetPort", each["port"])) for each in opened]
    return FoundService(
        namespace=service["metadata"]["namespace"],
        addresses=service["spec"]["clusterIPs"],
        selector=service["spec"]["selector"],
        ports=tuple(sorted(listed, key=lambda each: (each.port, each.protocol))),
    )
