"""A first pod, before any server: does the firewall load here, and does it see a Service's own address?

The pod's rules open the API server's Service alone, and it sends a probe there. No packet leaves either way: the
probe table stops what the rules let by, and the rules refuse what the CNI has rewritten to another address.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.admission_ready import PATIENCE_SECONDS
from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.render.admission.validation import admission_name
from netpolicy.render.guard import Facts
from netpolicy.render.layout import FIREWALL, servers_namespace
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.verify.probers import may_pass_in_a_moment, stand_in
from netpolicy.verify.session import Session

_MEANS_REWRITTEN = {"ECONNREFUSED": True, "EHOSTUNREACH": False, "EACCES": False}
_NOT_LOADED = ("the firewall rules do not load", f"container {FIREWALL} of pod")
_CRASHED = ("do not load", "CrashLoopBackOff", "was restarted")


def sees_socket_balancing(cluster: Cluster, facts: Facts) -> bool | None:
    """None if the probe tells neither way."""
    home = servers_namespace(facts.namespace)
    [service] = cluster.list("Service", "default", {"component": "apiserver"})
    address, port = service["spec"]["clusterIP"], service["spec"]["ports"][0]["port"]
    policy = Policy.parse({"resolver": facts.resolver})
    rules = executor_rules(Policy.parse({"proxy": {"address": address, "port": port}}))

    def admitted() -> Session | None:
        try:
            return temporary.enter_context(stand_in(cluster, facts, home, policy, rules))[1]
        except ClusterError as error:
            if may_pass_in_a_moment(error, admission_name(facts.namespace, "servers")):
                return None
            raise

    with naming_the_kernel(), ExitStack() as temporary:
        return is_rewritten(wait_for(f"namespace {home} to admit a pod", admitted, PATIENCE_SECONDS), address, port)


def is_rewritten(session: Session, address: str, port: int) -> bool | None:
    """For a Service that the pod's rules open by its address alone."""
    return _MEANS_REWRITTEN.get(session.one("connect", address=address, port=port, sources=list(ports.PROBE_SOURCES)))


@contextmanager
def naming_the_kernel() -> Iterator[None]:
    """Adds the likely cause to the error of a firewall container that ran and failed."""
    try:
        yield
    except ClusterError as error:
        if not all(any(sign in str(error) for sign in signs) for signs in (_NOT_LOADED, _CRASHED)):
            raise
        raise ClusterError(
            f"{error}; the guard needs nodes whose kernel has nftables, and a runtime that lets pods use it"
        ) from None
