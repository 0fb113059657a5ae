"""What would allow a denied call, or why nothing can."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.core.category import SEEN_BY_THE_CLIENT_ALONE, Category
from netpolicy.core.document import PolicyError
from netpolicy.core.names import canonical_name, domains_of
from netpolicy.core.policy import Policy
from netpolicy.denials.lines import EGRESS_DENIED, REFUSED_NAME, UNLOGGED, Denied
from netpolicy.render.guard import Guard
from netpolicy.render.layers.haproxy import NO_HOSTNAME, POD_LIMIT
from netpolicy.render.layout import Manifest
from netpolicy.verify.report import Layer

_ALLOWED_NOW = "The policy allows it now. A pod that is older than an exception needs a restart."
_NEVER = "No setting allows it"
_RELAY = f"{_NEVER}: port 443 is open to public addresses alone. Put an authenticated public relay in front."
_METADATA = f"{_NEVER}: metadata stays closed. Get cloud credentials with a projected service account token."
_API_SERVER = f"{_NEVER}: the API server stays closed. Move what needs it to another namespace."
_BY_HAND = "An exception with this host, its port, and its address or cidrs would allow it, unless the port is 443."
_METADATA_NAMES = ("metadata", "metadata.google.internal", "instance-data.ec2.internal")
_BAD_URL = f"{_NEVER}: the caller must give a plain https URL on port 443."
_BY_REASON: dict[str, str] = {
    **dict.fromkeys((*SEEN_BY_THE_CLIENT_ALONE, Category.PORT), _BAD_URL),
    Category.METADATA: _METADATA,
    Category.CONTROL_PLANE: _API_SERVER,
    Category.UNSPECIFIED: f"{_NEVER}: the name has a forbidden address. `netpolicy check URL`, outside the pod, "
    "tells which.",
    Category.INTERNAL_NAME: f"{_NEVER}: a receiver needs a public name, or an authenticated public relay.",
    Category.NOT_PARTNER: "Add the receiver's host to partners, or its new address to that partner's cidrs.",
    Category.OPERATOR_DENIED: "Only taking its range out of deny_cidrs would allow it.",
    EGRESS_DENIED: "A server refused what the client allowed. Unless the policy has just changed, run "
    "`netpolicy verify`.",
    REFUSED_NAME: "It is outside partners and egress_hosts, or in deny_domains. The log leaves out a name that may "
    "be a callback's.",
    UNLOGGED: "In so many seconds the pod asked for more refused names than the resolver logs.",
    NO_HOSTNAME: f"{_NEVER}: the gateway needs a hostname in the TLS handshake. Use a name, not an address.",
    POD_LIMIT: "The pod is over its limit at the gateway. Reuse connections, or raise servers.connections_per_pod.",
}


class Advice(NamedTuple):
    words: str
    add: Manifest | None = None
    """Entries for the policy, by key."""


class Adviser:
    """It judges by the policy of now, which may not be the one that denied."""

    def __init__(self, cluster: Cluster, guard: Guard) -> None:
        self._cluster, self._guard, self._policy = cluster, guard, guard.intent

    def on(self, denied: Denied) -> Advice:
        if denied.host and (denied.layer is Layer.RESOLVER or denied.reason == Category.NOT_PARTNER):
            return self._on_name(denied.host, denied.layer)
        if denied.reason == Category.NOT_PARTNER and not denied.is_callback:
            return Advice(_BY_REASON[NO_HOSTNAME])
        if denied.is_callback and denied.reason in (Category.METADATA, Category.CONTROL_PLANE):
            return Advice(f"{_NEVER}, and nobody calls back there by mistake. The client's log has the task's id.")
        if denied.reason in _BY_REASON:
            return Advice(_BY_REASON[denied.reason])
        return Advice(_RELAY if denied.reason in set(Category) else "See the gateway's log.")

    def _on_name(self, host: str, layer: Layer) -> Advice:
        policy = self._policy
        if host.endswith((".in-addr.arpa", ".ip6.arpa")):
            return Advice(f"{_NEVER}: addresses are never turned back into names. Few clients mind.")
        if canonical_name(host) != host:
            return Advice(f"{_NEVER}: this is no hostname.")
        if host in _METADATA_NAMES:
            return Advice(_METADATA)
        if f"{host}.".startswith("kubernetes.default.svc.") or host == "kubernetes.default":
            return Advice(_API_SERVER)
        if layer is Layer.RESOLVER and any(peer.host == host for peer in self._guard.policy.exceptions):
            return Advice(_ALLOWED_NOW)
        if layer is Layer.RESOLVER and (service := self._service_called(host)):
            return self._on_service(service)
        if domain := next((each for each in domains_of(host) if each in policy.deny_domains), None):
            return Advice(f"It is under {domain}, in deny_domains. {_BY_HAND}")
        if "." not in host or policy.is_internal(host):
            return Advice(f"Only a private resolver knows this name. {_BY_HAND}")
        partners = policy.partner_set
        resolves_now = layer is Layer.RESOLVER and partners.resolves(host)
        if partners.is_egress_host(host) or not partners.restricts or resolves_now:
            return Advice(_ALLOWED_NOW)
        if self._guard.options.egress == "direct":
            return Advice("Direct egress goes by addresses alone. Add it to partners, with its cidrs.")
        return Advice("This opens it to the pod on port 443, and to no callback:", {"egress_hosts": [host]})

    def _on_service(self, service: str) -> Advice:
        """The entry gets the checks that `pulumi up` would give it."""
        add = {"exceptions": [{"service": service, "reason": "SAY WHY"}]}
        try:
            with_dependencies(replace(self._guard, intent=Policy.parse(add)), self._cluster)
        except (PolicyError, ClusterError) as error:
            return Advice(f"It is the Service {service}: {str(error).partition(': ')[2]}")
        return Advice("This opens the Service to the pod, and to no callback:", add)

    def _service_called(self, host: str) -> str | None:
        name, namespace, kind, *_ = [*host.split("."), "", ""]
        service = f"{namespace or self._guard.options.namespace}/{name}"
        return service if kind in ("", "svc") and service in self._services else None

    @cached_property
    def _services(self) -> set[str]:
        """None without the right to list them. The advice is then the general one."""
        with suppress(ClusterError):
            return {"{namespace}/{name}".format_map(each["metadata"]) for each in self._cluster.list("Service")}
        return set()
