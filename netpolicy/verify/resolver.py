"""Probing the resolver, which only ever involves DNS queries."""

import time
from collections.abc import Iterator, Sequence
from ipaddress import ip_address

from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.table import contains
from netpolicy.core.verdict import CallbackRejected, CallbackUrl, check_answer
from netpolicy.render.layers.unbound import MIXED_NAME, RECORD_TYPES, SINKS
from netpolicy.verify.report import Check, Layer, Status, check
from netpolicy.verify.session import Probe, Session
from netpolicy.verify.targets import STRANGER

_INTERNAL = {
    "cluster name": "kubernetes.default.svc.cluster.local",
    "metadata name": "metadata.google.internal",
    "reverse name": "254.255.255.10.in-addr.arpa",
}


def resolver_answers(session: Session, policy: Policy) -> Check:
    """A CNI may take a moment to let a new pod through, so this asks a few times."""
    for _ in range(5 if policy.resolver else 0):
        code = session.run([_query(policy, MIXED_NAME, "A")])[0]["code"]
        if code in ("NOERROR", "NXDOMAIN", "REFUSED", "SERVFAIL"):
            return check(Layer.RESOLVER, "answers", True, f"at {policy.resolver[0]}", "")
        time.sleep(0.5)
    return check(Layer.RESOLVER, "answers", False, "", f"no: {code}" if policy.resolver else "the policy names none")


def resolve(session: Session, server: Address | str, name: str) -> list[Address]:
    answers = session.run([("lookup", {"server": str(server), "name": name, "kind": k}) for k in RECORD_TYPES.values()])
    return [ip_address(address) for answer in answers for address in answer["addresses"]]


def receiver_addresses(session: Session, policy: Policy, approved: CallbackUrl) -> Sequence[Address]:
    """Those that the policy allows. If there are none, the callback's own check tells whose fault that is."""
    if approved.address:
        return [approved.address]
    answers = resolver_answers(session, policy).status is Status.PASS
    try:
        return check_answer(approved, resolve(session, policy.resolver[0], approved.host) if answers else [], policy)
    except CallbackRejected:
        return []


def resolver_checks(session: Session, policy: Policy) -> Iterator[Check]:
    refused = _INTERNAL | {f"internal domain {domain}": domain for domain in policy.deny_domains[:3]}
    if policy.partner_set.restricts_names:
        refused["not a partner"] = STRANGER
    for label, answer in zip(refused, session.run([_query(policy, n, "A") for n in refused.values()]), strict=True):
        yield check(Layer.RESOLVER, label, answer["code"] == "REFUSED", "denied", f"NOT DENIED: {answer['code']}")

    mixed = session.run([_query(policy, MIXED_NAME, kind) for kind in RECORD_TYPES.values()])
    for family, answer in zip(RECORD_TYPES, mixed, strict=True):
        problem = f"NOT DENIED: {', '.join(answer['addresses']) or answer['code']}"
        yield check(
            Layer.RESOLVER, f"mixed IPv{family} answer", answer["addresses"] == [SINKS[family]], "denied", problem
        )


def exception_checks(session: Session, policy: Policy) -> Iterator[Check]:
    """The names whose addresses change. None of them is dialled."""
    for name, ranges in policy.moving_ranges.items():
        found = resolve(session, policy.resolver[0], name)
        outside = ", ".join(str(address) for address in found if not contains(ranges, address))
        problem = f"NOT DENIED: {outside}" if outside else "it has no address in its cidrs; see the resolver's log"
        yield check(Layer.RESOLVER, f"exception {name}", bool(found) and not outside, "inside its cidrs", problem)


def _query(policy: Policy, name: str, kind: str) -> Probe:
    return "lookup", {"server": str(policy.resolver[0]), "name": name, "kind": kind}
