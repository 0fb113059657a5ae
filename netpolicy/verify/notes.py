"""What an operator should know of a deployment, though it is no fault."""

from collections.abc import Iterator

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.obstacles import among_network_policies
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.version import VERSION
from netpolicy.render.guard import Guard
from netpolicy.render.layout import some_of
from netpolicy.render.manifests.pod_config import Deployed

_SAFE_TO_DESTROY = "nothing needs the guard any more: run `pulumi destroy`"


def notes_on(deployed: Deployed, running: RunningPods) -> Iterator[str]:
    guard = deployed.guard
    if deployed.version != VERSION:
        yield (
            f"version {deployed.version} deployed this guard, and this is version {VERSION}: the probes ran, but "
            f"objects were not compared with what {VERSION} would render; use the same version for that"
        )
    for image, users in running.users.items():
        if image in guard.carried.earlier_images:
            yield f"the earlier image {image} is still used by {some_of(users)}"
        elif image != guard.options.image:
            yield f"the image {image} is not admitted, so new pods are refused for {some_of(users)}"
    yield from notes_on_what_stays(guard, running)


def notes_on_services(cluster: Cluster, namespace: str) -> Iterator[str]:
    """Admission lets a Service keep the externalIPs that it had."""
    for service in cluster.list("Service", namespace):
        if claimed := some_of(service["spec"].get("externalIPs", ())):
            yield f"Service {service['metadata']['name']} has externalIPs, and gets the gateway's traffic for {claimed}"


def notes_on_policies(cluster: Cluster, namespace: str) -> list[str]:
    """Those that came after the guard, or were there before it judged them."""
    return [f"{subject}: {reason}" for subject, reason in among_network_policies(cluster, namespace).items()]


def notes_on_what_stays(guard: Guard, running: RunningPods) -> Iterator[str]:
    """What takes another step of the operator's to go away."""
    if guard.options.removing:
        users = some_of(user for users in running.users.values() for user in users)
        yield f"the guard is being removed, and is still needed by {users}" if users else _SAFE_TO_DESTROY
    if not guard.options.enforced and not guard.options.removing:
        yield "the guard is not enforced yet: guard your workloads, then remove `enforce: false` and run `pulumi up`"
    if hosts := some_of(guard.carried.earlier_openings or ()):
        yield f"older pods still reach {hosts} as they did; once they are replaced, `pulumi up` closes that"
    for path in guard.carried.earlier_paths:
        yield (
            f"the earlier way out ({path.egress}) stays open for the pods that started with it; "
            "once they are replaced, `pulumi up` closes it"
        )
