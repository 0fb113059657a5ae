"""Probing the NetworkPolicy, which nftables otherwise hides.

The canary is a pod of our own with two ports. nftables lets probes through to both, and the NetworkPolicy to one.
That one is the control: with it, a refusal or a silence on the other can only be the NetworkPolicy's doing.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from netpolicy.cluster.api import Cluster
from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.render.facts import Options
from netpolicy.render.layout import CANARY, Manifest, servers_namespace
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.resources import resources
from netpolicy.verify.probers import temporary_pod
from netpolicy.verify.report import Check, Layer, check
from netpolicy.verify.session import Session

_LISTEN = f"""import signal, socket
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
ports = {ports.CANARY_CLOSED}, {ports.CANARY_OPEN}
held = [socket.create_server(("", port), family=family, dualstack_ipv6=both) for port in ports]
signal.pause()"""
_SECONDS_TO_START = 60


def canary_pod(cluster: Cluster, options: Options) -> AbstractContextManager[Manifest]:
    container = {
        "name": CANARY,
        "image": options.image,
        "command": ["python3", "-c", _LISTEN],
        "securityContext": unprivileged(),
        "resources": resources("10m", "64Mi"),
    }
    return temporary_pod(cluster, options, servers_namespace(options.namespace), CANARY, {"containers": [container]})


def canary_checks(session: Session, policy: Policy) -> Iterator[Check]:
    deadline = time.monotonic() + _SECONDS_TO_START
    for address in policy.canary:

        def reach(port: int, address: str = str(address)) -> str:
            return str(session.one("connect", address=address, port=port, sources=list(ports.CANARY_SOURCES)))

        while (control := reach(ports.CANARY_OPEN)) != "open" and time.monotonic() < deadline:
            time.sleep(0.3)
        seen = reach(ports.CANARY_CLOSED) if control == "open" else f"the control did not get through ({control})"
        yield denial_check(f"a pod that is not listed, IPv{address.version}", seen)


def denial_check(name: str, seen: str) -> Check:
    """Of a connection that only the NetworkPolicy could have stopped."""
    denied = seen in ("ECONNREFUSED", "EHOSTUNREACH", "EACCES", "timeout")
    problem = "NOT DENIED: the policy is missing or wider, or the CNI ignores it" if seen == "open" else seen
    return check(Layer.NETWORKPOLICY, name, denied, "denied", problem)
