"""What a deployment reads from its cluster. `pulumi up` and `netpolicy render --discover` both start here."""

import re
from contextlib import suppress

from netpolicy.cluster.addresses import addresses_of
from netpolicy.cluster.adoption import is_adopting, is_enforced
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.balancing import with_balancing
from netpolicy.cluster.carry_over import admitted_registries, earlier_images, earlier_paths, keeps_the_other_mode
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.cluster.deployed import find_admitted_images
from netpolicy.cluster.discovery import with_cluster_addresses
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.document import PolicyError
from netpolicy.render.guard import Guard
from netpolicy.render.layout import INJECTION_VERSIONS
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.modes import modes_of, roles_of
from netpolicy.render.pod.security import GVISOR


def planned_guard(cluster: Cluster, asked: Guard, previous: Deployed | None, running: RunningPods) -> Guard:
    """What was asked for, completed by the cluster and by the guard that it replaces."""
    options, namespace, earlier = asked.options, asked.options.namespace, previous.guard if previous else None
    if not options.enforced and not options.removing and is_enforced(cluster, namespace):
        raise PolicyError("enforce: the guard is enforced already; to take it off, set removing")
    admitted = find_admitted_images(cluster, namespace, previous)
    guard = asked.with_carried(
        earlier_images=earlier_images(options.image, admitted, running, options.keep_images),
        earlier_paths=earlier_paths(asked.path, previous, running),
        other_mode=keeps_the_other_mode(asked, earlier, running),
        registries=admitted_registries(options, earlier, running),
    )
    guard = with_dependencies(with_cluster_addresses(guard, cluster), cluster, earlier)
    if any(mode.has_firewalls for mode in modes_of(guard)):
        guard = with_balancing(guard, cluster, earlier)
    return guard.with_found(
        injection=injection_version(cluster) if options.inject else "",
        adopting=options.in_force and is_adopting(cluster, namespace),
        gvisor_classes=gvisor_classes(cluster),
        **{
            role: addresses_of(cluster, namespace, role, earlier, running)
            for role in roles_of(guard)
            if not asked.found.has_address(role)
        },
    )


def gvisor_classes(cluster: Cluster) -> list[str]:
    """None for whoever may not list them. Admission then knows gVisor by a class's name alone."""
    with suppress(ClusterError):
        classes = cluster.list("RuntimeClass")
        return sorted(each["metadata"]["name"] for each in classes if re.search(GVISOR, each["handler"]))
    return []


def injection_version(cluster: Cluster) -> str:
    """The API version in which the cluster serves MutatingAdmissionPolicy. Empty if it serves none."""
    return next((each for each in INJECTION_VERSIONS if cluster.serves("MutatingAdmissionPolicy", each)), "")
