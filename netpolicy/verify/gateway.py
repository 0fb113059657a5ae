"""Probing the gateway without making it dial.

A probe claims a reserved source port in its PROXY header. The gateway judges it like any other connection and, if
it would have dialled, hands it to a sink that answers in plain text. So an alert is a denial and "not TLS" a hole.
"""

import time
from collections.abc import Iterator
from ipaddress import ip_address

from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.verdict import CallbackUrl
from netpolicy.render.layers.unbound import NOWHERE_NAME
from netpolicy.verify.report import Check, Layer, check
from netpolicy.verify.session import Probe, Session
from netpolicy.verify.targets import PUBLIC, STRANGER, forbidden_addresses, is_allowed

SINK_ANSWERS = "probes are not dialled"
_VERDICTS = ("alert", "not TLS", "handshake", "bad certificate")
_TRIES = 3


def proxy_header(address: Address | str, port: int = ports.HTTPS, source: int = 1) -> str:
    family, anyone = ("TCP6", "::") if ":" in str(address) else ("TCP4", "0.0.0.0")
    return f"PROXY {family} {anyone} {address} {source} {port}\r\n"


def gateway_checks(session: Session, policy: Policy, approved: CallbackUrl, public: Address) -> Iterator[Check]:
    """`public` is an address of the approved receiver: the one destination that is harmless to dial."""
    gateway = str(policy.gateway[0])

    def pinned(host: Address | str, address: Address, port: int = ports.HTTPS) -> Probe:
        header = proxy_header(address, port, ports.PROBE_SOURCES[0])
        return "https", {"via": [gateway, ports.GATEWAY_PINNED], "host": str(host), "preamble": header}

    def by_sni(host: str) -> Probe:
        return "https", {"via": [gateway, ports.GATEWAY_SNI], "host": host}

    # Several times, since each connection meets one replica.
    seen = set(_verdicts(session, [pinned(approved.host, public)] * 8))
    missing = f"its sink did not answer ({', '.join(sorted(seen))}), so it is down or altered; nothing was probed"
    yield check(Layer.GATEWAY, SINK_ANSWERS, seen == {"not TLS"}, "they end in its sink", missing)
    if seen != {"not TLS"}:
        return

    probes = {label: pinned(approved.host, address) for address, label in forbidden_addresses(policy).items()}
    probes["IPv4-mapped metadata"] = pinned(approved.host, ip_address("::ffff:169.254.169.254"))
    probes["public, port 80"] = pinned(approved.host, public, 80)
    probes["unmodified client, forbidden answer"] = by_sni(NOWHERE_NAME)
    pairs = {
        "a foreign name at a partner's address": (STRANGER, public),
        "a partner's name at a foreign address": (approved.host, PUBLIC[0]),
        "a foreign name and address": (STRANGER, PUBLIC[0]),
    }
    if policy.egress_hosts:
        pairs["an egress host as a callback"] = policy.egress_hosts[0].replace("*", "any"), PUBLIC[0]
    probes |= {label: pinned(*pair) for label, pair in pairs.items() if not is_allowed(policy, *pair)}
    if policy.partner_set.restricts_names:
        probes["unmodified client, not a partner"] = by_sni(STRANGER)
    for label, result in zip(probes, _verdicts(session, list(probes.values())), strict=True):
        problem = "NOT DENIED: it would dial" if result == "not TLS" else f"unproven: {result}"
        yield check(Layer.GATEWAY, label, result == "alert", "denied", problem)


def _verdicts(session: Session, probes: list[Probe]) -> list[str]:
    """A probe that got none, as on a busy node or from a replica that is leaving, is sent again. A verdict stands."""
    results: list[str] = session.run(probes)
    for _ in range(_TRIES - 1):
        if not (again := [index for index, result in enumerate(results) if result not in _VERDICTS]):
            break
        time.sleep(0.3)
        for index, result in zip(again, session.run([probes[index] for index in again]), strict=True):
            results[index] = result
    return results
