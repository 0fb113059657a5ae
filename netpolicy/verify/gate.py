"""Probing a pod that has no firewall.

Nothing there could stop a probe that the NetworkPolicy lets by. So only our own canary and the operator's receiver are
dialled, and the denial of all else is inferred from those and from the policy's text.
"""

from collections.abc import Iterator, Sequence

from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.verdict import CallbackUrl
from netpolicy.render.pod.modes import Mode
from netpolicy.verify.canary import denial_check
from netpolicy.verify.report import Basis, Check, Layer, Status
from netpolicy.verify.resolver import receiver_addresses
from netpolicy.verify.session import Session


def around_the_gateway(session: Session, policy: Policy, approved: CallbackUrl, families: set[int]) -> Iterator[Check]:
    """The approved callback is the control: it shows that the receiver answers."""
    by_family: dict[int, Address] = {each.version: each for each in receiver_addresses(session, policy, approved)}
    for family in sorted(families & by_family.keys()):
        seen = session.one("connect", address=str(by_family[family]), port=ports.HTTPS)
        yield denial_check(f"the receiver, around the gateway, IPv{family}", seen)


def unprobed_controls(mode: Mode, checks: Sequence[Check]) -> Iterator[Check]:
    """What the firewall's probes would have covered, given all other checks."""
    if not mode.has_firewalls:
        sound = all(each.status is not Status.FAIL for each in checks if each.layer is Layer.NETWORKPOLICY)
        detail = "denied: the rules are the rendered ones, and are enforced" if sound else "unproven"
        status = Status.PASS if sound else Status.FAIL
        yield Check(Layer.NETWORKPOLICY, "forbidden ranges, other ports, other DNS", status, detail, Basis.INFERRED)
    yield from (Check(Layer.NFTABLES, what, Status.SKIP, why, Basis.OPEN) for what, why in mode.left_open.items())
