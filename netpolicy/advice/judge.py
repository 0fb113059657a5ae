"""Whether the guard would deny a flow, and the exception that opens it or what to do instead."""

import re
from dataclasses import replace
from ipaddress import ip_address, ip_network

from netpolicy.advice.directory import Directory, Member, Service
from netpolicy.advice.flow import EPHEMERAL_PORTS, Denial, Flow
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.core import ports
from netpolicy.core.category import Category
from netpolicy.core.document import PolicyError
from netpolicy.core.peers import Pods
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import collapse, contains
from netpolicy.render.guard import Guard
from netpolicy.render.layout import Manifest, servers_namespace
from netpolicy.render.pod.modes import mode_of

INSTEAD = {
    Category.CONTROL_PLANE: "The API server stays closed. Move what needs it to another namespace; "
    "for the pod's own facts and identity use the downward API and a projected token.",
    Category.METADATA: "Metadata stays closed. Get cloud credentials with a projected service account token "
    "(IRSA, workload identity federation), and set the region or project in the pod's variables.",
}
_UDP = "Exceptions are for TCP alone. Use the client's TCP mode, or a Unix socket shared with a sidecar."
_DNS = "DNS goes to the guard's resolver alone. Let the client use /etc/resolv.conf; private names need exceptions."
_HTTPS = (
    "Port 443 is open to public hosts alone, since a callback could use it. "
    "Serve it on another port too, or put an authenticated public relay in front."
)
_LOCALHOST = (ip_address("127.0.0.1"), ip_address("::1"))
_USUAL_POD_RANGE = {4: 16, 6: 56}  # prefix lengths. A cluster tells the ranges of today's nodes, and not the whole


class Judge:
    def __init__(self, cluster: Cluster, guard: Guard, cluster_domain: str) -> None:
        self._cluster, self._guard, self._domain = cluster, guard, cluster_domain
        self._policy, self._directory = guard.policy, Directory(cluster, guard.options.namespace)

    def is_public_https(self, flow: Flow) -> bool:
        return (flow.protocol, flow.port) == ("TCP", ports.HTTPS) and not self._policy.denial(flow.address)

    def denial(self, flow: Flow) -> Denial | None:
        """None if the policy lets it through."""
        service = self._directory.service_at.get(flow.address)
        if service and service.namespace == servers_namespace(self._guard.options.namespace):
            return None
        if rule := self._policy.never_opened(flow.address):
            advice = INSTEAD.get(rule.category, "These addresses stay closed. Put a Service in front of it.")
            return Denial(f"{f'Service {service}' if service else rule.category} ({flow})", advice)
        if self._has_fixed_opening(flow, service) or (flow.address.is_loopback and self._is_open_inside(flow)):
            return None
        if self.is_public_https(flow) and not service:
            partners = self._policy.partner_set.open_ranges
            advice = "It is no partner. Add its name to egress_hosts, or to partners if it receives callbacks."
            allowed = partners is None or contains(partners, flow.address)
            return None if allowed else Denial(f"a public host ({flow})", advice)
        if service:
            entry = {"service": str(service), "port": flow.port}
            denial: Denial | None = Denial(f"Service {service} ({flow.protocol} {flow.port})", exceptions=[entry])
            if not service.spec.get("selector"):
                advice = "It selects no pods. Dial its endpoint's own name and port instead."
                denial = Denial(f"Service {service} ({flow.protocol} {flow.port})", advice)
        else:
            denial = _to_loopback(flow) if flow.address.is_loopback else self._to_other(flow)
        if denial and (reason := self._why_no_exception(flow, denial.exceptions)):
            return Denial(denial.destination, reason)
        return denial

    def denial_of_name(self, host: str) -> Denial | None:
        """None unless it is a name by which a pod would find a Service."""
        name, namespace, kind, *_ = [*host.split("."), "", ""]
        service = f"{namespace or self._guard.options.namespace}/{name}"
        if kind not in ("", "svc") or service not in self._directory.services:
            return None
        reason = self._objection_to([{"service": service}])
        return Denial(f"Service {service}", reason, [] if reason else [{"service": service}])

    def _has_fixed_opening(self, flow: Flow, service: Service | None) -> bool:
        """A NetworkPolicy never sees a Service's address, so an opening for one has to name its pods."""
        intent = self._guard.intent
        peers = [peer for peer in (intent.proxy, *intent.fixed_exceptions) if peer and (peer.pods or not service)]
        opened = {(peer.address, peer.port) for peer in peers}
        for peer, found in self._guard.found_services:
            opened |= {(address, each.port) for address in found.addresses for each in found.ports_for(peer)}
        return flow.protocol == "TCP" and (flow.address, flow.port) in opened

    def _is_open_inside(self, flow: Flow) -> bool:
        ranges = (peer.ports for peer in self._policy.localhost_exceptions if flow.address in _LOCALHOST)
        in_a_range = flow.protocol == "TCP" and any(flow.port in each for each in ranges)
        return in_a_range or not mode_of(self._guard).has_firewalls

    def _opened_names(self, flow: Flow) -> set[str]:
        """The hosts of the exceptions whose ranges hold this flow."""
        return {
            peer.host
            for peer in self._guard.intent.moving_exceptions
            if (flow.protocol, flow.port) == ("TCP", peer.port)
            and contains(peer.cidrs, flow.address)
            and (not peer.pods or _selects(peer.pods, self._directory.pod_at.get(flow.address)))
        }

    def _to_other(self, flow: Flow) -> Denial | None:
        directory, opened = self._directory, self._opened_names(flow)
        node = directory.node_at.get(flow.address)
        members = [each for each in directory.members if each.address == flow.address and not node]
        members.sort(key=lambda each: (flow.port not in each.ports, str(each.service)))
        if headless := [each for each in members if each.service.headless]:
            named = any(name in opened for each in headless for name in self._names(each))
            return None if named else self._to_headless(headless[0], flow)
        if opened:
            return None
        if members and self._guard.found.socket_balancing:  # under which the firewall sees a Service as its pod
            return Denial(f"Service {members[0].service} ({flow})", exceptions=[{"service": str(members[0].service)}])
        if node:
            advice = "Nodes come and go. Dial a Service instead; internalTrafficPolicy: Local keeps it on the node."
            return Denial(f"node {node} ({flow})", advice)
        if pod := directory.pod_at.get(flow.address):
            instead = f"Service {members[0].service}" if members else "a Service (from the pod itself, localhost)"
            advice = f"A pod's address changes. Dial {instead} instead."
            return Denial(f"pod {pod['namespace']}/{pod['name']} ({flow})", advice)
        if contains(directory.pod_ranges, flow.address):
            return Denial(f"a pod that is gone ({flow})", "A pod's address changes. Dial its Service instead.")
        if service := directory.service_behind.get(flow.address):
            advice = f"Dial {service.name}.{service.namespace} instead."
            return Denial(f"the external address of Service {service} ({flow})", advice)
        advice = (
            "Replace host with the name that the client asks for. "
            "If the address can change, as a managed database's does, replace address with cidrs: [its subnets]."
        )
        whose = "a private address" if self._policy.denial(flow.address) else "a public host, not on port 443"
        return Denial(f"{whose} ({flow})", advice, [_by_address(flow)])

    def _names(self, member: Member) -> list[str]:
        whole = f"{member.service.name}.{member.service.namespace}.svc.{self._domain}"
        return [whole, f"{member.hostname}.{whole}"] if member.hostname else [whole]

    def _to_headless(self, member: Member, flow: Flow) -> Denial:
        service = member.service
        now = [ip_network(each.address) for each in self._directory.members if each.service is service]
        where: Manifest = {"cidrs": [str(each) for each in collapse(now)]}
        if selector := service.spec.get("selector"):
            ranges = collapse(map(self._widened, collapse([*now, *self._directory.pod_ranges])))
            where = {"cidrs": list(map(str, ranges)), "pods": {"namespace": service.namespace, "labels": selector}}
        entries = [{"host": name, "port": flow.port, **where} for name in self._names(member)]
        advice = "The client must ask for one of these names in full. Let cidrs hold every address that a pod may get."
        return Denial(f"headless Service {service} ({flow.protocol} {flow.port})", advice, entries)

    def _widened(self, seen: Network) -> Network:
        """To its range in `cluster_cidrs`, else to a usual pod range, and never into public addresses."""
        declared = (each.prefixlen for each in self._guard.intent.cluster_cidrs if contains([each], seen))
        widest = next(declared, _USUAL_POD_RANGE[seen.version])
        wider = (seen.supernet(new_prefix=length) for length in range(widest, seen.prefixlen))
        return next(filter(self._policy.table.covers, wider), seen)

    def _why_no_exception(self, flow: Flow, entries: list[Manifest]) -> str:
        """Empty if these entries open it."""
        if flow.port == ports.DNS or flow.protocol != "TCP":
            return _DNS if flow.port == ports.DNS else _UDP
        if flow.port == ports.HTTPS:
            return _HTTPS
        return self._objection_to(entries)

    def _objection_to(self, entries: list[Manifest]) -> str:
        """They get the checks that `pulumi up` would give them, as far as our rights allow."""
        try:
            trial = Policy.parse({"exceptions": [entry | {"reason": "a trial"} for entry in entries]})
            with_dependencies(replace(self._guard, intent=trial), self._cluster)
        except PolicyError as error:
            return str(error).partition(": ")[2]
        except ClusterError as error:
            if not error.is_for_want_of_rights:
                raise
        return ""


def _to_loopback(flow: Flow) -> Denial:
    if flow.protocol == "TCP" and flow.port in EPHEMERAL_PORTS and flow.address in _LOCALHOST:
        every_port = {"host": "localhost", "address": str(_LOCALHOST[0]), "port": "1024-65535"}
        return Denial("the pod itself, on a port chosen at random", exceptions=[every_port])
    return Denial(f"the pod itself ({flow})", exceptions=[_by_address(flow)])


def _by_address(flow: Flow) -> Manifest:
    return {"host": _stand_in_name(flow.address), "address": str(flow.address), "port": flow.port}


def _stand_in_name(address: Address) -> str:
    return "localhost" if address in _LOCALHOST else f"address-{re.sub('[.:]', '-', address.exploded)}.internal"


def _selects(pods: Pods, metadata: Manifest | None) -> bool:
    if not metadata or metadata["namespace"] != pods.namespace:
        return False
    return all(metadata.get("labels", {}).get(key) == value for key, value in pods.labels.items())
