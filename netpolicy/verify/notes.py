"""What an operator should know of a deployment, though it is no fault."""

from collections.abc import Iterator

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.version import VERSION
from netpolicy.render.guard import Facts
from netpolicy.render.layout import some_of

_SAFE_TO_DESTROY = "nothing needs the guard any more: run `pulumi destroy`"


def notes_on(facts: Facts, running: RunningPods) -> Iterator[str]:
    if facts.version != VERSION:
        yield (
            f"version {facts.version} deployed this guard, and this is version {VERSION}: the probes ran, but objects "
            f"were not compared with what {VERSION} would render; use the same version for that"
        )
    for image, users in running.users.items():
        if image in facts.earlier_images:
            yield f"the earlier image {image} is still used by {some_of(users)}"
        elif image != facts.image:
            yield f"the image {image} is not admitted, so new pods are refused for {some_of(users)}"
    yield from notes_on_what_stays(facts, running)


def notes_on_services(cluster: Cluster, namespace: str) -> Iterator[str]:
    """Admission lets a Service keep the externalIPs that it had."""
    for service in cluster.list("Service", namespace):
        if claimed := some_of(service["spec"].get("externalIPs", ())):
            yield f"Service {service['metadata']['name']} has externalIPs, and gets the gateway's traffic for {claimed}"


def notes_on_what_stays(facts: Facts, running: RunningPods) -> Iterator[str]:
    """What takes another step of the operator's to go away."""
    if facts.removing:
        users = some_of(user for users in running.users.values() for user in users)
        yield f"the guard is being removed, and is still needed by {users}" if users else _SAFE_TO_DESTROY
    if not facts.enforced and not facts.removing:
        yield "the guard is not enforced yet: guard your workloads, then remove `enforce: false` and run `pulumi up`"
    if hosts := some_of(facts.earlier_openings or ()):
        yield f"older pods still reach {hosts} as they did; once they are replaced, `pulumi up` closes that"
    for path in facts.earlier_paths:
        yield (
            f"the earlier way out ({path.egress}) stays open for the pods that started with it; "
            "once they are replaced, `pulumi up` closes it"
        )
