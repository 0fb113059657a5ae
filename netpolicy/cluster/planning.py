"""What a deployment reads from its cluster. `pulumi up` and `netpolicy render --discover` both start here."""

from netpolicy.cluster.addresses import addresses_of
from netpolicy.cluster.adoption import is_adopting, is_enforced
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.balancing import with_balancing
from netpolicy.cluster.carry_over import admitted_registries, earlier_images, earlier_paths
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.cluster.deployed import find_admitted_images
from netpolicy.cluster.discovery import with_cluster_addresses
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.document import PolicyError
from netpolicy.render.guard import Guard, services_for
from netpolicy.render.layout import INJECTION_VERSIONS
from netpolicy.render.manifests.pod_config import Deployed


def planned_guard(cluster: Cluster, asked: Guard, previous: Deployed | None, running: RunningPods) -> Guard:
    """What was asked for, completed by the cluster and by the guard that it replaces."""
    options, namespace, earlier = asked.options, asked.options.namespace, previous.guard if previous else None
    if not options.enforced and not options.removing and is_enforced(cluster, namespace):
        raise PolicyError("enforce: the guard is enforced already; to take it off, set removing")
    paths = earlier_paths(asked.path, previous, running)
    roles = services_for(options.egress, *(path.egress for path in paths))
    admitted = find_admitted_images(cluster, namespace, previous)
    guard = with_dependencies(with_cluster_addresses(asked, cluster), cluster, earlier)
    guard = with_balancing(guard, cluster, earlier).with_found(
        injection=injection_version(cluster) if options.inject else "",
        adopting=options.in_force and is_adopting(cluster, namespace),
        **{
            role: addresses_of(cluster, namespace, role, earlier, running)
            for role in roles
            if not asked.found.has_address(role)
        },
    )
    return guard.with_carried(
        earlier_images=earlier_images(options.image, admitted, running, options.keep_images),
        earlier_paths=paths,
        registries=admitted_registries(options, earlier, running),
    )


def injection_version(cluster: Cluster) -> str:
    """The API version in which the cluster serves MutatingAdmissionPolicy. Empty if it serves none."""
    return next((each for each in INJECTION_VERSIONS if cluster.serves("MutatingAdmissionPolicy", each)), "")
