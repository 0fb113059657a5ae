"""What `netpolicy check` says of one URL or address: the verdict, its rule, and the layers that would stop it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from ipaddress import ip_address
from socket import inet_aton
from urllib.parse import urlsplit

import dns.exception
import dns.resolver

from netpolicy.core.category import SEEN_BY_THE_CLIENT_ALONE, Category
from netpolicy.core.names import canonical_name
from netpolicy.core.peers import NEVER_OPENED, AnyDependency, Dependency, LocalhostPorts, ServiceDependency
from netpolicy.core.policy import Policy
from netpolicy.core.ports import HTTPS
from netpolicy.core.ranges import Address
from netpolicy.core.table import contains
from netpolicy.core.verdict import CallbackRejected, check_answer, check_url, parse_url
from netpolicy.render.guard import egress_of
from netpolicy.verify.report import Layer

_USUAL_PORTS = {"": HTTPS, "https": HTTPS, "wss": HTTPS, "http": 80, "ws": 80}
_IN_ORDER = Layer.CLIENT, Layer.NFTABLES, Layer.NETWORKPOLICY, Layer.RESOLVER, Layer.GATEWAY


@dataclass(frozen=True)
class Finding:
    target: str
    allowed: bool
    category: str | None
    rule: str
    layers: Sequence[Layer] = ()
    open_to_pod: bool = False
    """Whether `egress_hosts` lets the pod's other clients call it."""

    def __str__(self) -> str:
        target = self.target if self.target.isprintable() else ascii(self.target)
        if self.allowed:
            return f"allowed  {target}  {self.rule}"
        if self.open_to_pod:
            return f"pod only {target}  {self.category}: {self.rule}"
        return f"denied   {target}  {self.category}: {self.rule}; stopped by {', '.join(self.layers)}"


def finding_on(target: str, policy: Policy, offline: bool) -> Finding:
    finding, (host, port) = _judge(target, policy, offline), _destination(target)
    if host and finding.category in (*SEEN_BY_THE_CLIENT_ALONE, Category.PORT):  # the others judge where it leads
        place = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host
        there = _judge(f"https://{place}/", policy, offline)
        by_port = [] if port == HTTPS or there.category == Category.LOOPBACK else _layers(Category.PORT, policy, False)
        finding = replace(
            finding, layers=[each for each in _IN_ORDER if each in (Layer.CLIENT, *there.layers, *by_port)]
        )
    return _adjusted_for_exceptions(finding, host, port, policy)


def _destination(target: str) -> tuple[str, int | None]:
    """The host and port that a lenient client would dial. No host if it has none, or if clients would disagree."""
    with suppress(ValueError):
        return str(ip_address(target)), None
    with suppress(ValueError):
        parts = urlsplit(target if "//" in target else f"//{target}")
        host, port = parts.hostname or "", _USUAL_PORTS.get(parts.scheme) if parts.port is None else parts.port
        with suppress(OSError):
            host = str(ip_address(inet_aton(host)))  # such as 0x7f.1
        if "\\" not in parts.netloc:
            return canonical_name(host) or str(ip_address(host)), port
    return "", None


def _judge(target: str, policy: Policy, offline: bool) -> Finding:
    with suppress(ValueError):
        return _judge_address(target, ip_address(target), policy)
    if (name := canonical_name(target)) and policy.partner_set.is_egress_host(name):  # written without https://
        finding = _judge(f"https://{name}/", policy, offline)
        if not finding.allowed:
            return replace(finding, target=target)
    addresses: list[Address] = []
    try:
        url = parse_url(target)
        addresses = [url.address] if url.address else []
        check_url(target, policy)
        if category := _denial_of_exception_name(url.host, policy):
            return Finding(target, False, category, "its addresses are not public", _layers(category, policy, False))
        if offline and not addresses:
            return Finding(target, True, None, "by its text; its addresses were not looked up")
        if not (addresses := addresses or _resolve(url.host, policy)):
            return Finding(target, False, "unresolvable", "the host has no address", [Layer.CLIENT])
        return Finding(target, True, None, f"public: {', '.join(map(str, check_answer(url, addresses, policy)))}")
    except dns.exception.DNSException:
        return Finding(target, False, "unresolvable", "the lookup failed", [Layer.CLIENT])
    except CallbackRejected as error:
        if forbidden := next(filter(policy.denial, addresses), None):
            return _judge_address(target, forbidden, policy, resolved=not url.address)
        if error.category is Category.NOT_PARTNER and not url.address and policy.partner_set.is_egress_host(url.host):
            return _judge_egress_host(target, url.host, policy, offline)
        by_name = not addresses and (
            error.category is not Category.NOT_PARTNER or not policy.partner_set.resolves(url.host)
        )
        return Finding(target, False, error.category, error.reason, _layers(error.category, policy, by_name))


def _judge_egress_host(target: str, host: str, policy: Policy, offline: bool) -> Finding:
    """Still denied as a callback. Its name opens no forbidden address to the pod."""
    with suppress(dns.exception.DNSException):
        if forbidden := next(filter(policy.denial, [] if offline else _resolve(host, policy)), None):
            return _judge_address(target, forbidden, policy, resolved=True)
    rule, layers = "no callback, but open to the pod (egress_hosts)", _layers(Category.NOT_PARTNER, policy, False)
    return Finding(target, False, Category.NOT_PARTNER, rule, layers, open_to_pod=True)


def _denial_of_exception_name(host: str, policy: Policy) -> Category | None:
    """Why a callback is denied at an exception's name, which only the guard's resolver may know."""
    if any(_exception_covers(peer, host, policy) for peer in policy.service_exceptions):
        return Category.CLUSTER
    ranges = policy.moving_ranges.get(host, ())
    return policy.denial(ranges[0][0]) if ranges and all(map(policy.table.covers, ranges)) else None


def _adjusted_for_exceptions(finding: Finding, host: str, port: int | None, policy: Policy) -> Finding:
    """A denial does not credit the layers that an exception opens."""
    if finding.allowed or not (peers := [peer for peer in policy.exceptions if _exception_covers(peer, host, policy)]):
        return finding
    opened = {peer.port for peer in peers}
    passed = set() if all(isinstance(peer, Dependency | LocalhostPorts) for peer in peers) else {Layer.RESOLVER}
    in_a_range = any(port in peer.ports for peer in peers if isinstance(peer, LocalhostPorts))
    if port and port not in NEVER_OPENED and (in_a_range or not opened.isdisjoint((port, None))):
        passed |= {Layer.NFTABLES, Layer.NETWORKPOLICY}
    elif finding.category == Category.INTERNAL_NAME and passed:  # the name has an address, which the others refuse
        finding = replace(finding, layers=_layers(Category.CLUSTER, policy, False))
    what = "its ports" if None in opened else f"port {', '.join(sorted(map(str, opened)))}"
    rule = f"{finding.rule} (an exception opens {what} to the pod, never to a callback)"
    return replace(finding, rule=rule, layers=[layer for layer in finding.layers if layer not in passed])


def _exception_covers(peer: AnyDependency, host: str, policy: Policy) -> bool:
    if isinstance(peer, ServiceDependency):
        return host == peer.host or f"{host}.".startswith(f"{peer.host}.svc.")
    if isinstance(peer, LocalhostPorts):
        return host in (peer.host, "127.0.0.1", "::1")
    with suppress(ValueError):
        address = ip_address(host)
        return address == peer.address if isinstance(peer, Dependency) else contains(policy.ranges_of(peer), address)
    return host == peer.host


def _judge_address(target: str, address: Address, policy: Policy, resolved: bool = False) -> Finding:
    if rule := policy.table.find(address):
        layers = _layers(rule.category, policy, resolved)
        return Finding(target, False, rule.category, f"{address} is in {rule.network} ({rule.source})", layers)
    if policy.partner_set.admits_address(address):
        rule_text = "public, and may be a partner's" if policy.partner_set.restricts else "public"
        return Finding(target, True, None, rule_text)
    return Finding(
        target, False, Category.NOT_PARTNER, "no partner has it", _layers(Category.NOT_PARTNER, policy, False)
    )


def _layers(category: str, policy: Policy, by_name: bool) -> list[Layer]:
    """Of the deployment that the policy comes from, or else of the one that it would get."""
    egress = egress_of(policy)
    packets = [Layer.NFTABLES, Layer.NETWORKPOLICY] if egress != "proxy" else []
    gateway = [Layer.GATEWAY] if egress == "gateway" else []
    resolver = [Layer.RESOLVER] if by_name else []
    if category in SEEN_BY_THE_CLIENT_ALONE:
        return [Layer.CLIENT]
    match category:
        case Category.INTERNAL_NAME:
            return [Layer.CLIENT, Layer.RESOLVER]
        case Category.NOT_PARTNER:
            return [Layer.CLIENT, *(packets if policy.partner_set.open_ranges is not None else []), *resolver, *gateway]
        case Category.PORT:
            return [Layer.CLIENT, Layer.NFTABLES, Layer.NETWORKPOLICY, *gateway]
        case Category.LOOPBACK:  # which no NetworkPolicy sees
            return [Layer.CLIENT, Layer.NFTABLES, *resolver, *gateway]
        case _:
            return [Layer.CLIENT, Layer.NFTABLES, Layer.NETWORKPOLICY, *resolver, *gateway]


def _resolve(host: str, policy: Policy) -> list[Address]:
    resolver = dns.resolver.Resolver(configure=not policy.resolver)
    if policy.resolver:
        resolver.nameservers = [str(address) for address in policy.resolver]
    try:
        return [ip_address(address) for address in resolver.resolve_name(f"{host}.").addresses()]
    except (dns.resolver.NXDOMAIN, dns.resolver.NoAnswer):
        return []
