"""What an operator should know of a deployment, though it is no fault."""

from collections.abc import Iterator

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.obstacles import among_network_policies
from netpolicy.cluster.pod_state import live_pods, loaded_rules, why_stuck
from netpolicy.cluster.running_pods import RunningPods, is_stand_in
from netpolicy.core.version import VERSION
from netpolicy.render.guard import Guard
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.modes import first_container_of, mode_of, modes_of, what_is_left_open
from netpolicy.render.pod.spec import DIGEST_VARIABLE
from netpolicy.render.text import checksum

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


def notes_on_older_pods(cluster: Cluster, guard: Guard) -> Iterator[str]:
    """But for those from `protect()`, which Pulumi replaces by itself."""
    namespace = guard.options.namespace
    current = {None, checksum(mode_of(guard).settings(guard)), *guard.carried.equivalent_rules}
    older = (pod for pod in live_pods(cluster, namespace) if loaded_rules(pod) not in current and not is_stand_in(pod))
    if names := some_of(pod["metadata"]["name"] for pod in older if not _is_marked(pod)):
        yield f"these pods of {namespace} keep their earlier exceptions and way out until you restart them: {names}"


def _is_marked(pod: Manifest) -> bool:
    return any(each["name"] == DIGEST_VARIABLE for each in pod["spec"]["initContainers"][0].get("env", ()))


def notes_on_stuck_pods(cluster: Cluster, namespace: str) -> Iterator[str]:
    pods = (pod for pod in live_pods(cluster, namespace) if first_container_of(pod["spec"]))
    if stuck := some_of(filter(None, map(why_stuck, pods)), "; "):
        yield stuck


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
    if guard.carried.other_mode:
        yield (
            f"pods with {modes_of(guard)[1].container} are still served and admitted; once no pod or manifest has it, "
            "`pulumi up` ends that"
        )
    yield from what_is_left_open(guard)
    if not guard.intent.enforce_partners:
        yield "the partner list is on trial, and denies nothing: `netpolicy denials` shows what it would"
    for path in guard.carried.earlier_paths:
        yield (
            f"the earlier way out ({path.egress}) stays open for the pods that started with it; "
            "once they are replaced, `pulumi up` closes it"
        )
