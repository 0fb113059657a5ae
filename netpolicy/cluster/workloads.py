"""Whatever makes pods in a namespace, each with the pods that it has now."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import container_state
from netpolicy.render.layout import Manifest

_KINDS = ("Deployment", "StatefulSet", "DaemonSet", "CronJob", "Job", "ReplicaSet", "Pod")


@dataclass
class Workload:
    name: str
    """Such as "Deployment agent"."""
    template: Manifest
    """The `metadata` and `spec` of its next pod."""
    pods: list[Manifest] = field(default_factory=list)
    """The newest first."""

    @property
    def running(self) -> list[Manifest]:
        return list(filter(is_running, self.pods))


def workloads_of(cluster: Cluster, namespace: str) -> list[Workload]:
    """An object counts under its topmost controller. One of a kind unknown here is judged by what it made last."""
    objects = [each for kind in _KINDS for each in cluster.list(kind, namespace)]
    by_name = {_name(each): each for each in objects}
    found: dict[str, Workload] = {}
    for each in sorted(objects, key=lambda each: each["metadata"].get("creationTimestamp", ""), reverse=True):
        top, seen = each, set()
        while (owner := _controller(top)) in by_name and owner not in seen and not owner.startswith("Pod "):
            top = by_name[owner]
            seen.add(owner)
        name = owner if owner and top["kind"] in ("Pod", "ReplicaSet") and owner not in by_name else _name(top)
        workload = found.setdefault(name, Workload(name, _template(top)))
        if each["kind"] == "Pod":
            workload.pods.append(each)
    return sorted(found.values(), key=lambda workload: workload.name)


def containers_of(spec: Manifest) -> list[Manifest]:
    return [*spec["containers"], *spec.get("initContainers", ())]


def running_containers(pod: Manifest) -> list[Manifest]:
    return [each for each in containers_of(pod["spec"]) if "running" in container_state(pod, each["name"])]


def is_running(pod: Manifest) -> bool:
    return "deletionTimestamp" not in pod["metadata"] and bool(running_containers(pod))


def declared_ports(spec: Manifest) -> Iterator[tuple[str, int]]:
    for container in containers_of(spec):
        yield from ((port.get("protocol", "TCP"), port["containerPort"]) for port in container.get("ports", ()))


def _name(found: Manifest) -> str:
    return f"{found['kind']} {found['metadata']['name']}"


def _controller(found: Manifest) -> str:
    owners = found["metadata"].get("ownerReferences", ())
    return next((f"{owner['kind']} {owner['name']}" for owner in owners if owner.get("controller")), "")


def _template(found: Manifest) -> Manifest:
    return found if found["kind"] == "Pod" else found["spec"].get("jobTemplate", found)["spec"]["template"]
