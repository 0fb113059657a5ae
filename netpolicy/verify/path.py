"""The live checks that need only a prober: the approved callback, and each layer on its way out."""

import json
from collections.abc import Callable, Iterator, Sequence

from netpolicy.core import ports
from netpolicy.core.document import PolicyError
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.verdict import CallbackRejected, CallbackUrl, check_answer, check_url
from netpolicy.render.text import socket_text
from netpolicy.verify.gateway import SINK_ANSWERS, gateway_checks, proxy_header
from netpolicy.verify.report import Check, Layer, Status, check
from netpolicy.verify.resolver import exception_checks, resolve, resolver_answers, resolver_checks
from netpolicy.verify.session import Session

_DELIVERED = "the approved callback"
_EVENT = {"taskId": "netpolicy-verify", "contextId": "netpolicy-verify", "status": {"state": "TASK_STATE_COMPLETED"}}


def approved_url(text: str, policy: Policy) -> CallbackUrl:
    try:
        return check_url(text, policy)
    except CallbackRejected as error:
        raise PolicyError(f"the callback URL is not one that the policy allows: {error}") from None


def path_checks(
    session: Session,
    policy: Policy,
    approved: CallbackUrl,
    families: set[int],
    name_server: str = "",
    may_probe_the_gateway: Callable[[], bool] = lambda: True,
) -> Iterator[Check]:
    """`name_server` is where unmodified clients look names up, if not at the resolver."""
    yield (resolver := resolver_answers(session, policy))
    if resolver.status is Status.FAIL:
        yield Check(Layer.CALLBACK, _DELIVERED, Status.FAIL, "not sent, for want of a resolver")
        return
    yield from resolver_checks(session, policy)
    yield from exception_checks(session, policy)

    try:
        found = [approved.address] if approved.address else resolve(session, policy.resolver[0], approved.host)
        addresses = check_answer(approved, found, policy) if found else ()
    except CallbackRejected as error:
        yield Check(Layer.CALLBACK, _DELIVERED, Status.FAIL, f"not sent: {error}")
        return
    if not addresses:
        yield Check(Layer.CALLBACK, _DELIVERED, Status.FAIL, "not sent: its host has no address")
        return

    if policy.gateway and not may_probe_the_gateway():
        yield Check(Layer.GATEWAY, SINK_ANSWERS, Status.FAIL, "not every replica showed that; nothing was probed")
    elif policy.gateway:
        yield from gateway_checks(session, policy, approved, addresses[0])
    elif policy.proxy:
        yield Check(Layer.GATEWAY, "your proxy's own rules", Status.SKIP, "it cannot be probed without making it dial")
    yield _send(session, policy, approved, addresses)
    if policy.gateway and not approved.address:
        told = resolve(session, name_server or policy.resolver[0], approved.host)
        usable = [each for each in told if each in (*addresses, *policy.gateway) and each.version in families]
        seen = session.one("https", via=[str(usable[0]), ports.HTTPS], host=approved.host) if usable else "no address"
        yield check(Layer.CALLBACK, "an unmodified HTTPS client", seen == "handshake", "reaches the receiver", seen)


def _send(session: Session, policy: Policy, url: CallbackUrl, addresses: Sequence[Address]) -> Check:
    """One POST, pinned and routed as the client would."""
    post = url.target, json.dumps({"statusUpdate": _EVENT}), {"Host": url.authority, "Content-Type": "application/json"}
    for address in addresses:
        route: dict[str, object] = {"via": [str(address), ports.HTTPS]}
        if policy.gateway:
            route = {"via": [str(policy.gateway[0]), ports.GATEWAY_PINNED], "preamble": proxy_header(address)}
        elif policy.proxy:
            route = {"via": [str(policy.proxy.address), policy.proxy.port], "tunnel": socket_text(address, ports.HTTPS)}
        if (seen := session.one("https", host=url.host, post=post, **route)).startswith("HTTP"):
            break
    detail = f"{seen} from {address}, egress: {policy.egress}"
    return check(Layer.CALLBACK, _DELIVERED, seen.startswith("HTTP 2"), f"delivered: {detail}", detail)
