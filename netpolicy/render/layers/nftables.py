"""The firewall inside a pod's own network namespace, and on a host the one that stands a hop outside it.

Invariants: a file replaces our tables in one transaction and touches no other. No rule accepts a flow for being
established, so a flow that a new policy forbids is cut. A refusal is a reset or an ICMP error, never a silence.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.peers import Dependency, LocalhostPorts, MovingDependency, ServiceDependency
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address, Network
from netpolicy.core.table import FAMILIES, Span
from netpolicy.render.layers.balancing import LOOPBACK, BalancedPolicy
from netpolicy.render.layout import EXECUTOR, GATEWAY, RESOLVER, UPLINK
from netpolicy.render.text import HEADER, address_text, block, network_text, port_range, socket_text

TABLE = "netpolicy"
PROBE_TABLE = "netpolicy_probe"
# Raise it when the rules of an unchanged policy must replace those of running pods, as when a hole is closed.
RULES_REVISION = 1

_IP = {4: "ip", 6: "ip6"}
_ELEMENTS_A_LINE = 6
_RECORDED, _RECORDED_FOR = 1024, "1h"  # destinations in each family, and for how long after the last packet
_INBOUND = "0x10000000"  # one bit of the conntrack mark
_PROBE = (
    f"meta priority 0:{ports.PROBE_PRIORITY} meta l4proto {{ tcp, udp }} th sport {port_range(ports.PROBE_SOURCES)}"
)
_IPV6_ITSELF = (
    'icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-solicit } ip6 hoplimit 255 accept comment "IPv6"',
    'icmpv6 type mld2-listener-report ip6 daddr ff02::16 accept comment "IPv6"',
)
_SAFETY_CHECK = f'oif lo {_PROBE} th dport {ports.SAFETY_CHECK} accept comment "verification: is {PROBE_TABLE} loaded?"'


def executor_rules(policy: Policy) -> str:
    """An executor reaches the resolver, its egress path and its declared exceptions."""
    require_enforceable(policy)
    openings = [*_resolver(policy), *_egress_path(policy), *_exceptions(policy), *_verification(policy)]
    table = _table(policy, openings, dials_out=policy.egress == "direct", more=_redirect(policy))
    return HEADER + table + _probe_table()


def gateway_rules(policy: Policy) -> str:
    """The gateway reaches the resolver and public HTTPS."""
    listeners = f"{{ {ports.GATEWAY_PINNED}, {ports.GATEWAY_SNI} }}"
    itself = f'oif lo tcp dport {listeners} accept comment "verification: this replica"'
    return HEADER + _table(policy, [*_resolver(policy), _SAFETY_CHECK, itself], dials_out=True) + _probe_table()


def node_rules(policy: Policy, name_servers: Sequence[Address], later_addresses: Iterable[Address]) -> str:
    """The same verdicts again on the far end of each link, where no process behind it can change or avoid them.

    `later_addresses` are those that the host has gained since the gateway started.
    """
    asked = [(each.address, "tcp", ports.DNS_OVER_TLS) for each in policy.upstreams]
    asked += [(address, protocol, ports.DNS) for address in name_servers for protocol in ("udp", "tcp")]
    openings = {
        EXECUTOR: [*_resolver(policy), *_egress_path(policy), *_exceptions(policy)],
        GATEWAY: [*_resolver(policy), *(f"{_to(address)} goto refuse" for address in later_addresses)],
        RESOLVER: [f"{_to(address)} {protocol} dport {port} accept" for address, protocol, port in asked],
    }
    chains = (
        f"  chain from_{link} {{\n{block(_verdicts(policy, rules, dials_out=link == GATEWAY), 4)}\n  }}\n"
        for link, rules in openings.items()
    )
    return f"""{HEADER}{_replace(TABLE)} {{
{block(_sets(policy, dials_out=True))}
{_refusal()}
{block(chains)}
  chain forward {{
    type filter hook forward priority filter; policy drop;
    ct direction reply accept
{block((f'iifname "{link}" goto from_{link}' for link in openings), 4)}
  }}

  chain inbound {{
    type filter hook input priority filter; policy drop;
    ct direction reply accept comment "to the relay of a published port"
    iifname {{ "lo", "{UPLINK}" }} accept
{block(_IPV6_ITSELF, 4)}
    goto refuse
  }}

  chain leave {{
    type nat hook postrouting priority 100; policy accept;
    oifname "{UPLINK}" masquerade
  }}
}}
"""


def publishing_rules(published: Sequence[int]) -> str:
    """An addition to an executor's firewall, for servers that listen on 127.0.0.1 alone."""
    return f"""
{_replace(f"{TABLE}_published")} {{
  chain to_loopback {{
    type nat hook prerouting priority -100; policy accept;
{block((f"meta nfproto ipv4 tcp dport {port} dnat ip to {LOOPBACK[4]}" for port in published), 4)}
  }}
}}
"""


def require_enforceable(policy: Policy) -> None:
    """With direct egress only the firewall stands between the pod and a stranger, and it sees no names."""
    if policy.egress == "direct" and policy.partner_set.restricts and policy.partner_set.open_ranges is None:
        raise PolicyError(
            "partners: direct egress can enforce addresses alone; "
            "give every partner cidrs and remove egress_hosts, or use the gateway"
        )


def _table(policy: Policy, openings: list[str], dials_out: bool, more: str = "") -> str:
    return f"""{_replace(TABLE)} {{
{block(_sets(policy, dials_out))}
  # Only a connection whose SYN came in here counts as inbound. Conntrack's direction alone would not do:
  # it guesses for flows that are older than these rules.
  chain inbound {{
    type filter hook input priority filter; policy accept;
    tcp flags & (syn | ack) == syn ct state new ct mark set ct mark | {_INBOUND}
  }}

{_refusal()}{more}
  chain egress {{
    type filter hook output priority filter; policy drop;
    ct direction reply ct mark & {_INBOUND} != 0 accept comment "replies to inbound requests and kubelet probes"
    oif lo tcp flags & rst == rst accept comment "our own refusals"
    oif lo ct state related meta l4proto {{ icmp, icmpv6 }} accept comment "our own refusals"
{block(_IPV6_ITSELF, 4)}

{block(_verdicts(policy, openings, dials_out), 4)}
  }}
}}
"""


def _sets(policy: Policy, dials_out: bool) -> Iterator[str]:
    yield from (_set(f"forbidden{f}", f, list(_elements(policy.table.spans[f]))) for f in FAMILIES)
    if isinstance(policy, BalancedPolicy):
        yield from (_set(f"pods{f}", f, [f"{n}," for n in policy.pod_ranges if n.version == f]) for f in FAMILIES)
    if dials_out and (ranges := policy.partner_set.open_ranges) is not None:
        yield from (_set(f"partners{f}", f, [f"{n}," for n in ranges if n.version == f]) for f in FAMILIES)


def _verdicts(policy: Policy, openings: list[str], dials_out: bool) -> Iterator[str]:
    yield from (*openings, "")
    yield from (f'{_IP[f]} daddr @forbidden{f} counter goto refuse comment "forbidden range"' for f in FAMILIES)
    if dials_out and policy.partner_set.open_ranges is not None:
        yield from (f'{_IP[f]} daddr @partners{f} tcp dport {ports.HTTPS} accept comment "partners"' for f in FAMILIES)
    elif dials_out:
        yield f'tcp dport {ports.HTTPS} accept comment "public HTTPS"'
    yield 'counter goto refuse comment "everything else"'


def _refusal() -> str:
    """`log_firewall.py` reads the sets and the counter."""
    key, bounds = "inet_proto . inet_service", f"flags dynamic, timeout; timeout {_RECORDED_FOR}; size {_RECORDED}"
    sets = (f"set refused{f} {{ type ipv{f}_addr . {key}; {bounds}; }}" for f in FAMILIES)
    updates = (
        f"meta l4proto {protocols} update @refused{f} {{ {_IP[f]} daddr . meta l4proto . {port} counter }} return"
        for protocols, port in (("{ tcp, udp }", "th dport"), ("!= { tcp, udp }", "th dport & 0"))
        for f in FAMILIES
    )
    return f"""  # Where refused flows were going. A scan fills these and no more, and the rest is only counted.
{block(sets, 2)}
  counter overflow {{ }}
  chain record {{
    {_PROBE} return
{block(updates, 4)}
    counter name overflow
  }}

  chain refuse {{
    ct state new jump record
    meta l4proto tcp reject with tcp reset
    reject with icmpx port-unreachable
  }}
"""


def _probe_table() -> str:
    return f"""
# Stops every verification probe that the table above lets through, with an error of its own.
{_replace(PROBE_TABLE)} {{
  chain egress {{
    type filter hook output priority 500; policy accept;
    {_PROBE} reject with icmpx admin-prohibited
  }}
}}
"""


def _replace(table: str) -> str:
    """Declaring a table first lets the deletion succeed on the first load too."""
    return f"table inet {table}\ndelete table inet {table}\ntable inet {table}"


def _set(name: str, family: int, elements: list[str]) -> str:
    listed = f"    elements = {{\n{block(elements, 6)}\n    }}\n" if elements else ""
    return f"  set {name} {{\n    type ipv{family}_addr; flags interval;\n{listed}  }}\n"


def _elements(spans: Iterable[Span]) -> Iterator[str]:
    """A line for each run of ranges that have the same reason, broken where it gets long."""
    for reason, run in groupby(spans, _reason):
        elements = [_element(span) for span in run]
        for start in range(0, len(elements), _ELEMENTS_A_LINE):
            line = " ".join(elements[start : start + _ELEMENTS_A_LINE])
            yield line if start else f"{line:<32} # {reason}"


def _reason(span: Span) -> str:
    return f"{span.rule.category}: {'behind NAT64' if span.rule.source.endswith('behind NAT64') else span.rule.source}"


def _element(span: Span) -> str:
    first, *others = span.networks()
    return f"{address_text(span.first)}-{address_text(span.last)}," if others else f"{network_text(first)},"


def _to(address: Address) -> str:
    return f"{_IP[address.version]} daddr {address}"


def _to_pods(policy: Policy, match: str, comment: str) -> Iterator[str]:
    """Under socket balancing, the twin of a rule that opens a Service."""
    for family in FAMILIES if isinstance(policy, BalancedPolicy) else ():
        yield f'{_IP[family]} daddr @pods{family} {match} accept comment "{comment}"'


def _resolver(policy: Policy) -> Iterator[str]:
    for address in policy.resolver:
        yield f'{_to(address)} meta l4proto {{ tcp, udp }} th dport {ports.DNS} accept comment "resolver"'
    yield from _to_pods(policy, f"meta l4proto {{ tcp, udp }} th dport {ports.RARE[ports.DNS]}", "resolver")


def _egress_path(policy: Policy) -> Iterator[str]:
    for address in policy.gateway:
        yield f'{_to(address)} tcp dport {{ {ports.GATEWAY_PINNED}, {ports.GATEWAY_SNI} }} accept comment "gateway"'
    if policy.gateway and isinstance(policy, BalancedPolicy):
        rare = f"{{ {ports.RARE[ports.GATEWAY_PINNED]}, {ports.RARE[ports.GATEWAY_SNI]} }}"
        yield from _to_pods(policy, f"tcp dport {rare}", "gateway")
        for family, address in LOOPBACK.items():
            yield f'{_IP[family]} daddr {address} tcp dport {ports.FORWARDER} ct status dnat accept comment "forwarder"'
    if policy.proxy:
        yield f'{_to(policy.proxy.address)} tcp dport {policy.proxy.port} accept comment "CONNECT proxy"'


def _exceptions(policy: Policy) -> Iterator[str]:
    for peer in policy.exceptions:
        if isinstance(peer, ServiceDependency):
            raise PolicyError(
                f"exceptions: Service {peer.service} means nothing outside a cluster; give its host, address and port"
            )
        reason = _comment(f"{peer.host}: {peer.reason}")
        yield from (f'{each} tcp dport {peer.port} accept comment "{reason}"' for each in _destinations(policy, peer))
    for port, owner in policy.pod_ports if isinstance(policy, BalancedPolicy) else ():
        yield from _to_pods(policy, f"tcp dport {port}", _comment(f"the pods of {owner}"))


def _destinations(policy: Policy, peer: Dependency | MovingDependency | LocalhostPorts) -> Iterator[str]:
    if isinstance(peer, MovingDependency):
        return _into(policy.ranges_of(peer))
    return map(_to, [peer.address] if isinstance(peer, Dependency) else LOOPBACK.values())


def _comment(text: str) -> str:
    """nftables cannot escape a quote, and takes 128 bytes."""
    return re.sub(r"[^A-Za-z0-9 .,:/()'_-]", "?", text)[:120]


def _into(ranges: Iterable[Network]) -> Iterator[str]:
    for family, networks in groupby(ranges, lambda network: network.version):
        yield f"{_IP[family]} daddr {{ {', '.join(map(str, networks))} }}"


def _verification(policy: Policy) -> Iterator[str]:
    yield _SAFETY_CHECK
    sources, canary = port_range(ports.CANARY_SOURCES), f"{{ {ports.CANARY_OPEN}, {ports.CANARY_CLOSED} }}"
    for address in policy.canary:
        yield f'{_to(address)} tcp sport {sources} tcp dport {canary} accept comment "verification: canary"'
    yield from _to_pods(policy, f"tcp sport {sources} tcp dport {canary}", "verification: canary")


def _redirect(policy: Policy) -> str:
    if not policy.gateway:
        return ""
    rules = [
        f"{_IP[f]} daddr != @forbidden{f} tcp dport {ports.HTTPS} dnat {_IP[f]} to {_next_hop(policy, address)}"
        for f, address in {address.version: address for address in policy.gateway[::-1]}.items()
    ]
    return f"""
  # Sends unmodified HTTPS clients to the gateway. Without this chain they are refused.
  chain to_gateway {{
    type nat hook output priority -100; policy accept;
    {_PROBE} return comment "probes meet the filter unchanged"
{block(sorted(rules), 4)}
  }}
"""


def _next_hop(policy: Policy, gateway: Address) -> str:
    if isinstance(policy, BalancedPolicy):
        return socket_text(LOOPBACK[gateway.version], ports.FORWARDER)
    return socket_text(gateway, ports.GATEWAY_SNI)
