"""Asking the API server what it makes of a pod. It runs every rule of the cluster's and of ours, and stores nothing."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.pod_state import live_pods
from netpolicy.render.admission.validation import admission_name
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, PREDATES_LABEL, Manifest, manifest
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.resources import model_resources, resources

_PODS_COPIED = 10


class Answer(NamedTuple):
    stored: Manifest | None
    """The spec as it would be stored. None if the pod is refused."""
    refusal: str = ""
    is_ours: bool = False
    """Whether a policy of the guard's refused it."""
    is_for_want_of_rights: bool = False

    @property
    def passes(self) -> bool:
        """Quotas are asked last, so a pod that only finds one full has passed every rule."""
        return self.stored is not None or "exceeded quota" in self.refusal


def dry_run(cluster: Cluster, namespace: str, spec: Manifest, metadata: Manifest | None = None) -> Answer:
    own = metadata or {}
    labels = {key: value for key, value in (own.get("labels") or {}).items() if key != PREDATES_LABEL}
    pod = manifest("Pod", f"{NAME}-dry-run", namespace, labels, spec=spec | {"nodeName": "", "ephemeralContainers": []})
    pod["metadata"]["annotations"] = own.get("annotations") or {}
    try:
        return Answer(cluster.create(pod, dry_run=True)["spec"])
    except ClusterError as error:
        if error.status is None:
            raise
        refusal = str(error).split(": ", 1)[-1].removeprefix(f'pods "{NAME}-dry-run" is forbidden: ')
        return Answer(None, refusal, admission_name(namespace, "") in refusal, error.is_for_want_of_rights)


def fitting_resources(cluster: Cluster, guard: Guard, namespace: str) -> Iterator[Manifest]:
    """Resources that a LimitRange and a quota may take, the likeliest first. Its defaults fill those that are empty."""
    yield from (resources("10m", "128Mi"), {}, resources("100m", "128Mi", "100m"))
    yield from (model_resources(pod["spec"]) for pod in _examples(cluster, guard, namespace))


def ordinary_pods(cluster: Cluster, guard: Guard, namespace: str) -> Iterator[Manifest]:
    """Pods such as a team makes. Copies of its own come last, since a rule may demand what only they have."""
    for fitting in fitting_resources(cluster, guard, namespace):
        yield {"spec": plain_spec(guard.options.image or NAME, fitting)}
    yield from _examples(cluster, guard, namespace)


def plain_spec(image: str, own_resources: Manifest) -> Manifest:
    """Pod Security `restricted` takes it, and it has the lists that guarding adds to."""
    container = {
        "name": "app",
        "image": image,
        "env": [{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": unprivileged(),
        "resources": own_resources,
    }
    return {"containers": [container], "volumes": [{"name": "tmp", "emptyDir": {}}]}


def _examples(cluster: Cluster, guard: Guard, namespace: str) -> Iterator[Manifest]:
    """One running pod for each image, of those that can be guarded."""
    by_image = {pod["spec"]["containers"][0].get("image"): pod for pod in live_pods(cluster, namespace)}
    return islice((pod for pod in by_image.values() if not refusals(pod["spec"], guard)), _PODS_COPIED)
