"""Proof that a guarded pod gets through the resolver and the gateway. It needs no receiver, and dials none.

An update asks for it twice. Before it touches the executors' namespace, a stand-in beside the servers tries the new
image and rules. Afterwards, and before any executor is replaced, one tries from the executors' own namespace.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.running_pods import newest_ready
from netpolicy.core import ports
from netpolicy.core.errors import GuardError
from netpolicy.core.policy import Policy
from netpolicy.render.guard import Guard
from netpolicy.render.layers.unbound import MIXED_NAME, NOWHERE_NAME
from netpolicy.render.layout import servers_namespace
from netpolicy.render.pod.modes import mode_of
from netpolicy.verify.node_trial import is_rewritten
from netpolicy.verify.probers import has_no_room, prober_beside, stand_in, stand_in_once_admitted
from netpolicy.verify.resolver import resolve
from netpolicy.verify.session import Session
from netpolicy.verify.targets import PUBLIC

PATIENCE_SECONDS = 20  # for a CNI to let a new pod through
_ANSWERED = ("NOERROR", "NXDOMAIN")
_NAMES_TRIED = 5


class CutOff(GuardError):
    """A guarded pod does not get out."""


def prove_beside_the_servers(cluster: Cluster, guard: Guard, files: Mapping[str, str], *, with_proxy: bool) -> None:
    """A proxy may admit the executors' namespace alone, so it is tried from here only when that is worth the risk."""
    home = servers_namespace(guard.options.namespace)
    with stand_in(cluster, guard, home, files) as (_, session):
        _require_way_out(session, guard, home, with_proxy=with_proxy)


def prove_in_the_namespace(cluster: Cluster, guard: Guard, way_out_moved: bool) -> list[str]:
    """Gives a warning if there is no pod to try from.

    If `way_out_moved`, a running executor cannot take the stand-in's place: its firewall knows only the old way.
    """
    namespace = guard.options.namespace
    with ExitStack() as temporary:
        try:
            session = temporary.enter_context(stand_in_once_admitted(cluster, guard, namespace))
        except ClusterError as error:
            if way_out_moved or not has_no_room(error):
                raise
            if not (pod := newest_ready(cluster, namespace)):
                return [
                    f"no pod tried the way out from {namespace}. Run `netpolicy verify` once one is guarded: {error}"
                ]
            session = temporary.enter_context(prober_beside(cluster, pod))
        _require_way_out(session, guard, namespace, with_proxy=True)
    return []


def obstacles(session: Session, guard: Guard, *, with_proxy: bool = True) -> Iterator[str]:
    policy, mode = guard.policy, mode_of(guard)
    resolver = str(policy.resolver[0])

    def codes(*names: str) -> set[str]:
        return {
            a["code"] for a in session.run([("lookup", {"server": resolver, "name": n, "kind": "A"}) for n in names])
        }

    if (seen := codes(NOWHERE_NAME)).isdisjoint(_ANSWERED):
        yield f"the resolver at {resolver} does not answer ({seen.pop()})"
    elif (names := _public_names(policy)) and (seen := codes(*names)).isdisjoint(_ANSWERED):
        yield f"the resolver gets no answer from its upstreams for {names[0]} ({seen.pop()})"
    if policy.gateway:
        # The name has no public address, so the gateway's alert is the right answer, and nothing is dialled.
        unmodified = next(address for address in PUBLIC if address.version == policy.gateway[0].version)
        if not mode.has_firewalls:
            unmodified, steering = policy.gateway[0], mode.name_servers(guard)[0]
            if set(resolve(session, steering, MIXED_NAME)) != set(policy.gateway):
                yield f"the resolver at {steering} does not steer clients to the gateway"
        routes = {
            "the gateway": (policy.gateway[0], ports.GATEWAY_SNI),
            "the gateway, for unmodified clients,": (unmodified, ports.HTTPS),
        }
        for label, (address, port) in routes.items():
            if (result := session.one("https", via=[str(address), port], host=NOWHERE_NAME)) != "alert":
                yield f"{label} does not answer ({result})"
    elif policy.proxy and with_proxy:
        result = session.one("connect", address=str(policy.proxy.address), port=policy.proxy.port)
        if result != "open":
            yield f"the proxy at {policy.proxy.address} does not answer ({result})"


def _public_names(policy: Policy) -> list[str]:
    """Some that the resolver must ask its upstreams about. Any answer will do, since a partner's DNS may be down."""
    patterns = policy.partner_set.open_patterns
    if patterns is None:
        return ["example.com", policy.upstreams[0].tls_name]
    return [pattern.replace("*", "any") for pattern in islice(sorted(patterns), _NAMES_TRIED)]


def _require_way_out(session: Session, guard: Guard, namespace: str, *, with_proxy: bool) -> None:
    deadline, resolver = time.monotonic() + PATIENCE_SECONDS, str(guard.policy.resolver[0])
    while obstacle := next(obstacles(session, guard, with_proxy=with_proxy), None):
        if time.monotonic() > deadline:
            may_be_rewritten = mode_of(guard).has_firewalls and not guard.found.socket_balancing
            if may_be_rewritten and is_rewritten(session, resolver, ports.DNS):
                obstacle = "the CNI rewrites Services' addresses inside the socket; set socket_balancing to true"
            raise CutOff(f"a guarded pod in namespace {namespace} is cut off: {obstacle}")
        time.sleep(0.3)
