"""What a guarded namespace's pods and workloads still use, and so what an update must not take away."""

from dataclasses import dataclass, field

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import has_ended, is_ready, live_pods, loaded_rules
from netpolicy.render.layout import NO_EGRESS_LABEL, STAND_IN, Manifest, has_role
from netpolicy.render.pod.modes import Mode, first_container_of, mode_of_pod
from netpolicy.render.pod.registries import registries_in
from netpolicy.render.workloads.templates import pod_specs

_WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet", "CronJob", "Job")


@dataclass
class RunningPods:
    users: dict[str, list[str]] = field(default_factory=dict)
    """By the guard's image: the workloads that name it, then the pods that run it."""
    rules: set[str | None] = field(default_factory=set)
    """The checksums of the rules that pods have loaded. None stands for a pod that is about to load some."""
    registries: set[str] = field(default_factory=set)
    """Those that images name by address."""
    modes: set[Mode | None] = field(default_factory=set)
    """Those of the guarded workloads and pods."""
    has_guarded_workloads: bool = False
    """Whether a workload's template carries the guard."""


def running_pods(cluster: Cluster, namespace: str, *, workloads: bool = True) -> RunningPods:
    found = RunningPods()
    for kind in _WORKLOADS if workloads else ():
        for workload in cluster.list(kind, namespace):
            [spec] = pod_specs(workload)
            found.registries |= registries_in(spec)
            if (ours := first_container_of(spec)) and not _has_finished(workload):
                found.has_guarded_workloads = True
                found.modes.add(mode_of_pod(spec))
                found.users.setdefault(ours["image"], []).append(f"{kind} {workload['metadata']['name']}")
    for pod in cluster.list("Pod", namespace):  # one that is shutting down still sends its last events
        found.registries |= registries_in(pod["spec"])
        if (ours := first_container_of(pod["spec"])) and not has_ended(pod) and not is_stand_in(pod):
            found.users.setdefault(ours["image"], []).append(f"pod {pod['metadata']['name']}")
            found.modes.add(mode_of_pod(pod["spec"]))
            found.rules.add(loaded_rules(pod))
    return found


def newest_ready(cluster: Cluster, namespace: str) -> Manifest | None:
    """Among the guarded ones that may get out."""
    guarded = (pod for pod in live_pods(cluster, namespace) if first_container_of(pod["spec"]) and not is_stand_in(pod))
    ready = (pod for pod in guarded if is_ready(pod) and has_egress(pod))
    return max(ready, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)


def has_egress(pod: Manifest) -> bool:
    return NO_EGRESS_LABEL not in pod["metadata"].get("labels", {})


def is_stand_in(pod: Manifest) -> bool:
    return has_role(pod, STAND_IN)


def _has_finished(job: Manifest) -> bool:
    conditions = job.get("status", {}).get("conditions", ())
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)
