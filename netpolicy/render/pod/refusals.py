"""Why admission would refuse a pod even after it has been guarded."""

from netpolicy.render.layout import FIREWALL, Manifest
from netpolicy.render.pod.registries import Registries, registry_ban
from netpolicy.render.pod.security import EXECUTOR_CONTAINER_BANS, EXECUTOR_POD_BANS, Ban, values_at


def refusals(spec: Manifest, metadata: Manifest | None = None, registries: Registries | None = None) -> list[str]:
    """One line for each thing that the pod's author must change. Empty if guarding the pod is enough.

    Without a deployment's `registries`, an image is refused only where every deployment would refuse it.
    """
    found = _broken([*EXECUTOR_POD_BANS, registry_ban(registries)], {"metadata": metadata, "spec": spec}, "the pod")
    early = (each for each in values_at(spec, "initContainers[]") if each.get("name") != FIREWALL)
    for container in (*early, *values_at(spec, "containers[]")):
        found += _broken(EXECUTOR_CONTAINER_BANS, container, f"container {container.get('name')}")
    return found


def _broken(bans: list[Ban], holder: Manifest, subject: str) -> list[str]:
    offences = {ban.reason: [each for check in ban.checks for each in check.offences(holder)] for ban in bans}
    return [f"{subject} has {' and '.join(found)} ({reason})" for reason, found in offences.items() if found]
