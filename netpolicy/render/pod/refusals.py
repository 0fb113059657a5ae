"""Why admission would refuse a pod even after it has been guarded."""

from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIRST_CONTAINERS, Manifest
from netpolicy.render.pod.modes import mode_of
from netpolicy.render.pod.registries import Registries, registry_ban
from netpolicy.render.pod.security import Ban, executor_container_bans, executor_pod_bans, values_at


def bans_on_pods(guard: Guard, registries: Registries | None) -> list[Ban]:
    return [*executor_pod_bans(guard.options.allow_root), *mode_of(guard).bans(guard), registry_ban(registries)]


def refusals(
    spec: Manifest, guard: Guard, metadata: Manifest | None = None, registries: Registries | None = None
) -> list[str]:
    """One line for each thing that the pod's author must change. Empty if guarding the pod is enough.

    Without a deployment's `registries`, an image is refused only where every deployment would refuse it.
    """
    found = broken(bans_on_pods(guard, registries), {"metadata": metadata, "spec": spec}, "the pod")
    early = (each for each in values_at(spec, "initContainers[]") if each.get("name") not in FIRST_CONTAINERS)
    bans = executor_container_bans(guard.options.allow_root)
    for container in (*early, *values_at(spec, "containers[]")):
        found += broken(bans, container, f"container {container.get('name')}")
    return found


def broken(bans: list[Ban], holder: Manifest, subject: str) -> list[str]:
    offences = {
        ban.reason: [each for condition in ban.conditions for each in condition.offences(holder)] for ban in bans
    }
    return [f"{subject} has {' and '.join(found)} ({reason})" for reason, found in offences.items() if found]
