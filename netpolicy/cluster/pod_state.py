"""The state of pods and Deployments."""

import time
from collections.abc import Iterator

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.render.layout import Manifest, describe
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.security import WHY_NO_ROOT
from netpolicy.render.text import printable

_STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_STUCK = ("CrashLoopBackOff", "CreateContainerConfigError", "ErrImagePull", "ImagePullBackOff", "InvalidImageName")
STUCK_SECONDS = 45  # outlasts the kubelet's first two retries, so that a registry's hiccup fails no update


def live_pods(cluster: Cluster, namespace: str, labels: dict[str, str] | None = None) -> Iterator[Manifest]:
    """Those that have neither ended nor been told to."""
    pods = cluster.list("Pod", namespace, labels)
    return (pod for pod in pods if not has_ended(pod) and "deletionTimestamp" not in pod["metadata"])


def has_ended(pod: Manifest) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_ready(pod: Manifest) -> bool:
    return any(c["type"] == "Ready" and c["status"] == "True" for c in pod["status"].get("conditions", []))


def container_state(pod: Manifest, name: str) -> Manifest:
    """The `waiting`, `running` or `terminated` entry of any kind of container, by its key."""
    return next((status.get("state", {}) for status in _statuses(pod) if status["name"] == name), {})


def first_container_state(pod: Manifest) -> Manifest:
    """That of the guard's. Empty in a pod without it."""
    first = first_container_of(pod.get("spec", {}))
    return container_state(pod, first["name"]) if first else {}


def is_refused_as_root(state: Manifest) -> bool:
    return "has runAsNonRoot and image" in state.get("waiting", {}).get("message", "")


def loaded_rules(pod: Manifest) -> str | None:
    """The checksum that the guard's container reported, once it has."""
    ended = first_container_state(pod).get("terminated", {})
    return ended.get("message", "").partition(" ")[0] if ended.get("exitCode") == 0 else None


def last_words(state: Manifest) -> str:
    """What a container that failed left in its termination message."""
    return printable(" ".join(state.get("terminated", {}).get("message", "").split())[:300])


def why_stuck(pod: Manifest) -> str | None:
    """What keeps a pod from becoming ready, if waiting will hardly cure it."""
    for status in () if is_ready(pod) else _statuses(pod):
        where = f"container {status['name']} of pod {pod['metadata']['name']}"
        words = last_words(status.get("lastState", {}))
        if is_refused_as_root(status.get("state", {})) and first_container_of(pod["spec"]):
            return f"{where}: {WHY_NO_ROOT}"
        if (waiting := status.get("state", {}).get("waiting", {})).get("reason") in _STUCK:
            return f"{where}: {waiting['reason']}: {words or waiting.get('message', '')}"
        if status.get("restartCount") and not status.get("ready"):
            return f"{where} was restarted, and is not ready: {words or 'see `kubectl logs --previous`'}"
    return None


def wait_for_rollout(cluster: Cluster, namespace: str, name: str, *, impatient: bool = False) -> None:
    """Until the new pods alone serve. If `impatient`, a stuck pod ends the wait long before its deadline."""
    last_sound = time.monotonic()

    def rolled_out() -> bool:
        nonlocal last_sound
        if not (deployment := cluster.get("Deployment", name, namespace)):
            raise ClusterError(f"Deployment {namespace}/{name} is missing; run `pulumi up --refresh`")
        status, wanted = deployment["status"], deployment["spec"]["replicas"]
        counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")}
        if status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {wanted}:
            return True
        if not (cause := _obstacle(cluster, deployment, impatient)):
            last_sound = time.monotonic()
        elif time.monotonic() - last_sound > STUCK_SECONDS:
            raise ClusterError(f"{describe(deployment)} does not roll out: {cause}")
        return False

    wait_for(f"the rollout of {namespace}/{name}", rolled_out, 900)


def _obstacle(cluster: Cluster, deployment: Manifest, impatient: bool) -> str | None:
    for condition in deployment["status"].get("conditions", []):
        if condition.get("reason") == "ProgressDeadlineExceeded" or (
            impatient and condition["type"] == "ReplicaFailure"
        ):
            return str(condition.get("message"))
    if not impatient:
        return None
    pods = live_pods(cluster, deployment["metadata"]["namespace"], deployment["spec"]["selector"].get("matchLabels"))
    newest = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
    return why_stuck(newest) if newest else None


def _statuses(pod: Manifest) -> list[Manifest]:
    return [status for key in _STATUS_LISTS for status in pod["status"].get(key, [])]
