"""What a policy's exceptions leave to the cluster: the Services that they name, and its DNS."""

import re
from collections.abc import Iterator
from ipaddress import ip_address

from netpolicy.cluster.api import Cluster
from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.names import canonical_name
from netpolicy.core.peers import NEVER_OPENED
from netpolicy.core.policy import Policy
from netpolicy.render.guard import CLUSTER_DOMAIN, Facts, FoundService, Guard, ServicePort, is_private
from netpolicy.render.layout import Manifest
from netpolicy.render.pod_config import Deployed

_DNS_NAMESPACE = "kube-system"


def with_dependencies(facts: Facts, intent: Policy, cluster: Cluster, previous: Deployed | None) -> Facts:
    facts = facts.but(offline=False)
    if facts.removing:  # guarded pods keep what they have, and a Service that is gone must not stand in the way
        kept = ("dependencies", "cluster_dns", "cluster_domain")
        return facts.but(**{key: getattr(previous.facts, key) for key in kept}) if previous else facts
    names = sorted({peer.service for peer in intent.service_exceptions})
    private = [peer.host for peer in intent.moving_exceptions if is_private(peer, intent)]
    try:
        domain = _cluster_domain(cluster) if names or private else None
        guard = Guard(intent, facts.but(cluster_domain=domain))
        found = {name: _dependency(cluster, name, guard) for name in names}
        return guard.facts.but(dependencies=found or None, cluster_dns=_cluster_dns(cluster) if private else None)
    except PolicyError as error:
        raise PolicyError(f"exceptions: {error}") from None


def stale_dependencies(cluster: Cluster, deployed: Deployed) -> Iterator[str]:
    """A line for each Service that is no longer as it was when the guard was deployed."""
    facts = deployed.facts
    if facts.removing:
        return
    for name, recorded in (facts.dependencies or {}).items():
        try:
            found = _dependency(cluster, name, deployed.guard)
        except PolicyError as error:
            yield str(error)
            continue
        moved = found.addresses != recorded.addresses or _numbers(found) != _numbers(recorded)
        if change := _change(recorded, found):
            yield f"Service {name} {change}: run pulumi up{', then restart the pods' if moved else ''}"
    if facts.cluster_dns:
        try:
            if change := _change(facts.cluster_dns, _cluster_dns(cluster)):
                yield f"the cluster's DNS {change}: run pulumi up"
        except PolicyError as error:
            yield str(error)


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
    slices = list(cluster.list("EndpointSlice", namespace, {"kubernetes.io/service-name": short}))
    backends = [address for part in slices for each in part.get("endpoints") or () for address in each["addresses"]]
    _require_ordinary(service, guard, backends)
    for address in backends:
        if rule := guard.policy.never_opened(ip_address(address)):
            raise PolicyError(f"Service {name} leads to {address} ({rule.category}), which is never opened")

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


def _require_ordinary(service: Manifest, guard: Guard, backends: list[str]) -> None:
    """Any other kind of Service has its own form of exception."""
    spec, metadata = service["spec"], service["metadata"]
    title, first = "Service {namespace}/{name}".format_map(metadata), (spec.get("ports") or [{}])[0]
    host = f"{metadata['name']}.{metadata['namespace']}.svc.{guard.facts.cluster_domain}"
    target = first.get("targetPort") if isinstance(first.get("targetPort"), int) else first.get("port", "PORT")
    if spec.get("type") == "ExternalName":
        kind, instead = f"is another name for {spec['externalName']}", f"port: {target}, cidrs: [ITS RANGES]"
    elif spec["clusterIP"] == "None":
        labels = ", ".join(f'{key}: "{value}"' for key, value in spec.get("selector", {}).items())
        pods = f"[THE POD RANGE], pods: {{namespace: {metadata['namespace']}, labels: {{{labels}}}}}"
        kind, instead = "is headless", f"port: {target}, cidrs: {pods if labels else '[ITS RANGES]'}"
    elif not spec.get("selector"):
        if any(guard.policy.never_opened(ip_address(address)) for address in spec["clusterIPs"]):
            raise PolicyError(f"{title} is the control plane, which is never opened")
        kind, instead = "selects no pods", f"address: {next(iter(backends), 'ITS ENDPOINT')}, port: {target}"
    else:
        return
    raise PolicyError(f"{title} {kind}; write instead: {{host: {host}, {instead}, reason: ...}}")


def _cluster_dns(cluster: Cluster) -> FoundService:
    """Some distributions give the Service another name, and keep its label."""
    named = cluster.get("Service", "kube-dns", _DNS_NAMESPACE)
    for service in [named] if named else cluster.list("Service", _DNS_NAMESPACE, {"k8s-app": "kube-dns"}):
        spec = service["spec"]
        served = [each for each in spec.get("ports", []) if each["port"] == ports.DNS]
        if served and spec.get("selector") and spec["clusterIP"] != "None":
            return _found(service, served)
    raise PolicyError(f"a private name is asked of Service {_DNS_NAMESPACE}/kube-dns, and this cluster has none")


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
