"""Bringing the guard into a namespace whose pods are running.

Those pods lack our container and use the cluster's DNS, so the guard's NetworkPolicy would cut them off. They get a
label that it passes over. Admission keeps that label from every other pod, so it dies out as they are replaced.

Invariant: a pod that the NetworkPolicy already holds is never let go.
"""

from collections.abc import Iterator
from http import HTTPStatus

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.pod_state import has_ended
from netpolicy.cluster.workloads import workloads_of
from netpolicy.render.guard import Guard
from netpolicy.render.layout import MATCHES_NOTHING, NAME, PREDATES_LABEL, Manifest, some_of
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.refusals import refusals


def command_to_restart(namespace: str) -> str:
    return f"kubectl rollout restart --namespace {namespace} deployment,statefulset,daemonset"


def is_enforced(cluster: Cluster, namespace: str) -> bool:
    policy = cluster.get("NetworkPolicy", NAME, namespace)
    return bool(policy and policy["spec"].get("podSelector", {}).get("matchLabels") != MATCHES_NOTHING)


def is_adopting(cluster: Cluster, namespace: str) -> bool:
    """Whether the NetworkPolicy has pods to pass over."""
    pods = _unguarded_pods(cluster, namespace)
    return any(map(is_spared, pods) if is_enforced(cluster, namespace) else pods)


def is_spared(pod: Manifest) -> bool:
    return PREDATES_LABEL in pod["metadata"].get("labels", {})


def spared_pods(cluster: Cluster, namespace: str) -> Iterator[Manifest]:
    return (pod for pod in cluster.list("Pod", namespace) if is_spared(pod) and not has_ended(pod))


def spare_running_pods(cluster: Cluster, namespace: str) -> None:
    """Label the pods without the guard, and no others. Admission must be in force, or more could follow."""
    for pod in cluster.list("Pod", namespace):
        if not has_ended(pod) and is_spared(pod) != (unguarded := not first_container_of(pod["spec"])):
            # With the uid, this cannot hit a StatefulSet's next pod of the same name.
            metadata = {"uid": pod["metadata"]["uid"], "labels": {PREDATES_LABEL: "true" if unguarded else None}}
            try:
                cluster.change(pod, {"metadata": metadata})
            except ClusterError as error:
                now = cluster.counterpart(pod)
                if error.status != HTTPStatus.NOT_FOUND and now and now["metadata"]["uid"] == metadata["uid"]:
                    raise


def workloads_at_risk(cluster: Cluster, guard: Guard) -> list[str]:
    """Warnings of those whose running pods are spared, and whose next pod admission will refuse."""
    warnings, unguarded = [], []
    for workload in workloads_of(cluster, guard.options.namespace):
        spec, metadata = workload.template["spec"], workload.template.get("metadata")
        if workload.name.startswith(("Pod ", "Job ")):  # which are not replaced
            continue
        if reasons := refusals(spec, guard, metadata):
            warnings.append(f"new pods of {workload.name} will be refused: {some_of(reasons, '; ')}")
        elif not guard.found.injection and not first_container_of(spec):
            unguarded.append(workload.name)
    if unguarded:
        warnings.append(
            f"new pods of {some_of(unguarded)} will be refused, since nothing injects the guard here. Run an update "
            "with `enforce: false` first, and pass their manifests through `netpolicy inject`"
        )
    return warnings


def _unguarded_pods(cluster: Cluster, namespace: str) -> Iterator[Manifest]:
    """One that is shutting down counts, since it still answers its last requests."""
    return (pod for pod in cluster.list("Pod", namespace) if not has_ended(pod) and not first_container_of(pod["spec"]))
