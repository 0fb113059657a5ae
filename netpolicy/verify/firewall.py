"""Probing nftables without sending a packet.

Probes have reserved source ports and a priority of their own. The guard's table judges them like any other packet,
and refuses with ECONNREFUSED. Whatever it lets through is stopped by a second table with another errno: a hole.
"""

from collections.abc import Iterator
from ipaddress import ip_address
from itertools import islice

from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.table import contains
from netpolicy.render.layers.balancing import LOOPBACK, BalancedPolicy
from netpolicy.render.layers.nftables import PROBE_TABLE
from netpolicy.verify.report import Check, Layer, Status, check
from netpolicy.verify.session import Probe, Session
from netpolicy.verify.targets import PUBLIC, forbidden_addresses, last_host

_STOPPED_BY_SECOND_TABLE = {4: "EHOSTUNREACH", 6: "EACCES"}
_RANGES_A_NAME = 4


def firewall_checks(session: Session, policy: Policy, families: set[int]) -> Iterator[Check]:
    """`families` are the IP versions in which the namespace has an address."""
    tests = [(family, udp) for family in families for udp in (False, True)]
    seen = session.run([_probe(LOOPBACK[family], ports.SAFETY_CHECK, udp) for family, udp in tests])
    safe = bool(tests) and seen == [_STOPPED_BY_SECOND_TABLE[family] for family, _ in tests]
    missing = f"table {PROBE_TABLE} did not answer, so the rules are missing or altered; nothing was probed"
    yield check(Layer.NFTABLES, "probes cannot leave", safe, f"stopped by table {PROBE_TABLE}", missing)
    if not safe:
        return

    targets = [target for target in _targets(policy) if target[1].version in families]
    for (name, address, *_), result in zip(targets, session.run([_probe(*t[1:]) for t in targets]), strict=True):
        hole = result == _STOPPED_BY_SECOND_TABLE[address.version]
        problem = "NOT DENIED: the rules would let it out" if hole else f"unproven: {result}"
        yield check(Layer.NFTABLES, name, result == "ECONNREFUSED", "denied", problem)
    for family in LOOPBACK.keys() - families:
        yield Check(Layer.NFTABLES, f"IPv{family} destinations", Status.SKIP, f"there is no IPv{family} address here")


def _probe(address: Address, port: int, udp: bool) -> Probe:
    return "connect", {"address": str(address), "port": port, "udp": udp, "sources": list(ports.PROBE_SOURCES)}


def _excepted(policy: Policy) -> dict[Address, str]:
    """Some addresses of each exception, with its host. Port 443 of a public one is like that of any public host."""
    found = [(peer.address, peer.host) for peer in policy.fixed_exceptions if policy.denial(peer.address)]
    for host, ranges in policy.moving_ranges.items():
        found += [(last_host(each), host) for each in islice(filter(policy.table.covers, ranges), _RANGES_A_NAME)]
    return dict(reversed(found))


def _targets(policy: Policy) -> Iterator[tuple[str, Address, int, bool]]:
    opened = {(peer.address, peer.port) for peer in (policy.proxy, *policy.fixed_exceptions) if peer}
    opened |= {(address, ports.DNS) for address in policy.resolver}
    wanted = [(label, address, ports.HTTPS, False) for address, label in forbidden_addresses(policy).items()]
    wanted += [("metadata 169.254.169.254, port 80", ip_address("169.254.169.254"), 80, False)]
    wanted += [(f"exception {host} at {a}, port 443", a, ports.HTTPS, False) for a, host in _excepted(policy).items()]
    for address in PUBLIC:
        version = f"IPv{address.version}"
        wanted += [
            (f"public {version}, port 80", address, 80, False),
            (f"public {version}, UDP 443", address, ports.HTTPS, True),
            (f"another DNS server, {version} UDP", address, ports.DNS, True),
            (f"another DNS server, {version} TCP", address, ports.DNS, False),
            (f"another DNS server, {version} TLS", address, ports.DNS_OVER_TLS, False),
        ]
        if policy.egress != "direct":
            wanted += [(f"around the {policy.egress}, {version}", address, ports.HTTPS, False)]
        elif not policy.partner_set.admits_address(address):
            wanted += [(f"not a partner, {version}", address, ports.HTTPS, False)]
    if isinstance(policy, BalancedPolicy):
        outside = [a for a in (*PUBLIC, ip_address("169.254.169.254")) if not contains(policy.pod_ranges, a)]
        wanted += [(f"{a}, on the pods' port {port}", a, port, False) for a in outside for port in ports.RARE.values()]
    for peer in policy.moving_exceptions:
        ranges = policy.ranges_of(peer)
        opened |= {(address, peer.port) for _, address, *_ in wanted if contains(ranges, address)}
    yield from (target for target in wanted if target[1:3] not in opened)
