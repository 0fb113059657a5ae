"""The facts that a deployment reads from its cluster. `pulumi up` and `netpolicy render --discover` both start here."""

from collections.abc import Sequence

from netpolicy.cluster.adoption import is_adopting, is_enforced
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.balancing import with_balancing
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.cluster.deployed import find_admitted_images
from netpolicy.cluster.discovery import with_cluster_addresses
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.cluster.registries import admitted_registries
from netpolicy.cluster.carry_over import earlier_images, earlier_paths
from netpolicy.core.document import PolicyError
from netpolicy.render.guard import PLACEHOLDERS, Facts, Guard, services_for
from netpolicy.render.layout import INJECTION_VERSIONS, servers_namespace
from netpolicy.render.manifests.pod_config import Deployed


def found_facts(
    cluster: Cluster, asked: Guard, previous: Deployed | None, running: RunningPods, *, keep_images: int, inject: bool
) -> Facts:
    """What was asked for, completed by the cluster and by the guard that it replaces."""
    facts, namespace = asked.facts, asked.facts.namespace
    if not facts.enforced and not facts.removing and is_enforced(cluster, namespace):
        raise PolicyError("enforce: the guard is enforced already; to take it off, set removing")
    paths = earlier_paths(asked.path, previous, running)
    roles = services_for(facts.egress, *(path.egress for path in paths))
    admitted = find_admitted_images(cluster, namespace, previous)
    facts = with_cluster_addresses(facts, asked.intent, cluster)
    # The pod ranges come last, and no policy can be joined for socket balancing without them.
    facts = with_dependencies(facts.but(socket_balancing=None), asked.intent, cluster, previous)
    facts = facts.but(socket_balancing=asked.facts.socket_balancing)
    return with_balancing(facts, asked.intent, cluster, previous).but(
        earlier_images=earlier_images(facts.image, admitted, running, keep_images),
        earlier_paths=paths,
        registries=admitted_registries(facts, previous, running),
        injection=injection_version(cluster) if inject else "",
        adopting=facts.in_force and is_adopting(cluster, namespace),
        **{role: _addresses(cluster, namespace, role, previous) for role in roles if not facts.has_address(role)},
    )


def injection_version(cluster: Cluster) -> str:
    """The API version in which the cluster serves MutatingAdmissionPolicy. Empty if it serves none."""
    return next((each for each in INJECTION_VERSIONS if cluster.serves("MutatingAdmissionPolicy", each)), "")


def _addresses(cluster: Cluster, namespace: str, role: str, previous: Deployed | None) -> Sequence[str]:
    """Pods and patched workloads hold a Service's address, so it never moves."""
    home = servers_namespace(namespace)
    recorded = [str(address) for address in previous.facts.services.get(role, ())] if previous else []
    live: list[str] = (cluster.get("Service", role, home) or {"spec": {"clusterIPs": []}})["spec"]["clusterIPs"]
    if recorded and live and recorded[0] != live[0]:
        raise PolicyError(
            f"Service {home}/{role} is at {live[0]}, and guarded pods look for it at {recorded[0]}. To put it back, "
            f"run: kubectl delete service --namespace {home} {role} && pulumi up --refresh"
        )
    return live or recorded or PLACEHOLDERS[role]
