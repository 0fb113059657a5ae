"""What would allow a denied call, or why nothing can."""

from typing import NamedTuple

from netpolicy.advice.flow import Denial, Flow
from netpolicy.advice.judge import INSTEAD, Judge
from netpolicy.cluster.api import Cluster
from netpolicy.core.category import SEEN_BY_THE_CLIENT_ALONE, Category
from netpolicy.core.names import canonical_name, domains_of
from netpolicy.denials.lines import EGRESS_DENIED, OVERFLOW, REFUSED_NAME, UNLOGGED, Denied
from netpolicy.render.guard import CLUSTER_DOMAIN, Guard
from netpolicy.render.layers.haproxy import NO_HOSTNAME, POD_LIMIT
from netpolicy.render.layers.unbound import is_under_a_public_domain
from netpolicy.render.layout import Manifest
from netpolicy.verify.report import Layer

_ALLOWED_NOW = "The policy allows it now. A pod that is older than an exception needs a restart."
_NEVER = "No setting allows it"
_RELAY = f"{_NEVER}: port 443 is open to public addresses alone. Put an authenticated public relay in front."
_METADATA, _API_SERVER = (f"{_NEVER}. {INSTEAD[each]}" for each in (Category.METADATA, Category.CONTROL_PLANE))
_MAY_BE_A_SINK = (
    "If the client asked for another name, that has a forbidden address, and needs an exception of its own."
)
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
    OVERFLOW: "The firewall's record was full, as after a scan. These packets were refused too, and only counted.",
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
        self._guard, self._policy = guard, guard.intent
        self._judge = Judge(cluster, guard, guard.found.cluster_domain or CLUSTER_DOMAIN)

    def on(self, denied: Denied) -> Advice:
        if denied.address and denied.protocol:
            return self._on_flow(Flow(denied.protocol.upper(), denied.address, denied.port or 0))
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
        if layer is Layer.RESOLVER and (denial := self._judge.denial_of_name(host)):
            return _advice(denial)
        if domain := next((each for each in domains_of(host) if each in policy.deny_domains), None):
            return Advice(f"It is under {domain}, in deny_domains. {_BY_HAND}")
        if policy.is_internal(host) or not is_under_a_public_domain(host, policy):
            return Advice(f"Only a private resolver knows this name. {_BY_HAND}")
        partners = policy.partner_set
        resolves_now = layer is Layer.RESOLVER and partners.resolves(host)
        if partners.is_egress_host(host) or not partners.restricts or resolves_now:
            return Advice(_ALLOWED_NOW)
        if self._guard.options.egress == "direct":
            return Advice("Direct egress goes by addresses alone. Add it to partners, with its cidrs.")
        return Advice("This opens it to the pod on port 443, and to no callback:", {"egress_hosts": [host]})

    def _on_flow(self, flow: Flow) -> Advice:
        if not (denial := self._judge.denial(flow)):
            return Advice(_ALLOWED_NOW)
        return _advice(denial, _MAY_BE_A_SINK if flow.address.is_loopback else "")


def _advice(denial: Denial, more: str = "") -> Advice:
    entries = [entry | {"reason": "SAY WHY"} for entry in denial.exceptions]
    opening = "This opens it to the pod, and to no callback:" if entries else ""
    words = " ".join(filter(None, (f"It is {denial.destination}.", denial.advice, more, opening)))
    return Advice(words, {"exceptions": entries} if entries else None)
