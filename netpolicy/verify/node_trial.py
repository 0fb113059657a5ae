"""A first pod, before any server: does the firewall load here, and does it see a Service's own address?

The pod's rules open the API server's Service alone, and it sends a probe there. No packet leaves either way: the
probe table stops what the rules let by, and the rules refuse what the CNI has rewritten to another address.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from netpolicy.cluster.admission_ready import BLIND_SECONDS
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.cluster.obstacles import for_an_ordinary_pod, require_none
from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.render.guard import Guard
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.render.layout import FIREWALL, RULES_FILE, servers_namespace
from netpolicy.render.pod.spec import protect
from netpolicy.verify.probers import stand_in_once_admitted
from netpolicy.verify.session import Session

_MEANS_REWRITTEN = {"ECONNREFUSED": True, "EHOSTUNREACH": False, "EACCES": False}
_NOT_LOADED = ("the firewall rules do not load", f"container {FIREWALL} of pod")
_CRASHED = ("do not load", "CrashLoopBackOff", "was restarted")
_NO_NFTABLES = (
    "the firewall needs nodes whose kernel has nftables, and a runtime that lets pods use it. "
    "Without those, set firewall: false, which is weaker"
)
_OTHER_PROCESSOR = (
    "the image is built for another processor than the node's. Build it for both, or set servers.node_selector and "
    "keep your pods to such nodes"
)


def require_room_for_the_servers(cluster: Cluster, guard: Guard) -> None:
    """A new namespace gets its service account, and a new label takes effect, a moment after it is written."""
    home, deadline = servers_namespace(guard.options.namespace), time.monotonic() + BLIND_SECONDS
    plain = plain_spec(guard.options.image, {})
    while not dry_run(cluster, home, protect(plain, guard)).passes and time.monotonic() < deadline:
        time.sleep(0.25)
    found = for_an_ordinary_pod(cluster, guard, home)
    require_none({f"{subject}, in namespace {home}": reason for subject, reason in found.items()})


def sees_socket_balancing(cluster: Cluster, guard: Guard) -> bool | None:
    """None if the probe tells neither way."""
    home = servers_namespace(guard.options.namespace)
    [service] = cluster.list("Service", "default", {"component": "apiserver"})
    address, port = service["spec"]["clusterIP"], service["spec"]["ports"][0]["port"]
    files = {RULES_FILE: executor_rules(Policy.parse({"proxy": {"address": address, "port": port}}))}

    unbalanced = guard.with_found(socket_balancing=None)
    with naming_the_cause(), stand_in_once_admitted(cluster, unbalanced, home, files) as session:
        return is_rewritten(session, address, port)


def is_rewritten(session: Session, address: str, port: int) -> bool | None:
    """For a Service that the pod's rules open by its address alone."""
    return _MEANS_REWRITTEN.get(session.one("connect", address=address, port=port, sources=list(ports.PROBE_SOURCES)))


@contextmanager
def naming_the_cause() -> Iterator[None]:
    """Adds the likely cause to the error of a firewall container that ran and failed."""
    try:
        yield
    except ClusterError as error:
        if not all(any(sign in str(error) for sign in signs) for signs in (_NOT_LOADED, _CRASHED)):
            raise
        raise ClusterError(
            f"{error}; {_OTHER_PROCESSOR if 'exec format error' in str(error) else _NO_NFTABLES}"
        ) from None
