"""What a guarded namespace's pods and workloads still use, and so what an update must not take away."""

from dataclasses import dataclass, field

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.workloads import has_ended, is_ready, live_pods, loaded_rules
from netpolicy.render.layout import STAND_IN, Manifest, has_role
from netpolicy.render.pod.spec import DIGEST_VARIABLE, firewall_of
from netpolicy.render.pod.registries import registries_in
from netpolicy.render.workloads.templates import pod_specs

_WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet", "CronJob", "Job")


@dataclass
class RunningPods:
    users: dict[str, list[str]] = field(default_factory=dict)
    """By the guard's image: the workloads that name it, then the pods that run it."""
    rules: set[str | None] = field(default_factory=set)
    """The checksums of the rules that pods have loaded. None stands for a pod that is about to load some."""
    restartable: dict[tuple[str, ...], Manifest] = field(default_factory=dict)
    """One ready pod of `EgressGuard.protect()` for each set of the application's images."""
    registries: set[str] = field(default_factory=set)
    """Those that images name by address."""


def running_pods(cluster: Cluster, namespace: str, *, workloads: bool = True) -> RunningPods:
    found = RunningPods()
    for kind in _WORKLOADS if workloads else ():
        for workload in cluster.list(kind, namespace):
            [spec] = pod_specs(workload)
            found.registries |= registries_in(spec)
            if (firewall := firewall_of(spec)) and not _has_finished(workload):
                found.users.setdefault(firewall["image"], []).append(f"{kind} {workload['metadata']['name']}")
    for pod in cluster.list("Pod", namespace):  # one that is shutting down still sends its last events
        found.registries |= registries_in(pod["spec"])
        if (firewall := firewall_of(pod["spec"])) and not has_ended(pod) and not is_stand_in(pod):
            found.users.setdefault(firewall["image"], []).append(f"pod {pod['metadata']['name']}")
            found.rules.add(loaded_rules(pod))
            serving = is_ready(pod) and "deletionTimestamp" not in pod["metadata"]
            if serving and any(variable["name"] == DIGEST_VARIABLE for variable in firewall.get("env", [])):
                found.restartable[tuple(container["image"] for container in pod["spec"]["containers"])] = pod
    return found


def newest_ready(cluster: Cluster, namespace: str) -> Manifest | None:
    """Among the guarded ones."""
    guarded = (pod for pod in live_pods(cluster, namespace) if firewall_of(pod["spec"]) and not is_stand_in(pod))
    ready = filter(is_ready, guarded)
    return max(ready, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)


def is_stand_in(pod: Manifest) -> bool:
    return has_role(pod, STAND_IN)


def _has_finished(job: Manifest) -> bool:
    conditions = job.get("status", {}).get("conditions", ())
    return any(each["type"] in ("Complete", "Failed") and each["status"] == "True" for each in conditions)
