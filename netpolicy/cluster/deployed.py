"""The guard as a namespace has it."""

from collections.abc import Sequence

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.core.document import PolicyError
from netpolicy.render.admission.validation import admission_name, admitted_images
from netpolicy.render.layout import IMAGE_FILE, NAME, POLICY_FILE, Manifest
from netpolicy.render.manifests.pod_config import Deployed, read_pod_files


class NotDeployed(ClusterError):
    """The namespace has no guard that can be read."""


def read_deployed(cluster: Cluster, namespace: str) -> Deployed:
    files = (cluster.get("ConfigMap", NAME, namespace) or {}).get("data", {})
    if not files.keys() >= {POLICY_FILE, IMAGE_FILE}:
        raise NotDeployed(f"namespace {namespace} is not guarded: its ConfigMap {NAME} is missing or incomplete")
    try:
        return read_pod_files(files, namespace)
    except PolicyError as error:
        raise NotDeployed(f"ConfigMap {namespace}/{NAME}: {error}") from None


def find_deployed(cluster: Cluster, namespace: str) -> Deployed | None:
    """None also for a ConfigMap that is damaged, which an update then writes afresh."""
    try:
        return read_deployed(cluster, namespace)
    except NotDeployed:
        return None


def find_admitted_images(cluster: Cluster, namespace: str, deployed: Deployed | None) -> Sequence[str]:
    """The latest first. Should the ConfigMap have been deleted, admission still knows them."""
    if deployed:
        return deployed.guard.images
    policy = cluster.get("ValidatingAdmissionPolicy", admission_name(namespace, "pods"))
    return admitted_images(policy) if policy else ()


def write_pod_config(cluster: Cluster, wanted: Manifest) -> None:
    """In place and in one step, so that a pod that starts meanwhile finds the old files or the new ones."""
    if not (live := cluster.counterpart(wanted)):
        cluster.create(wanted)
    elif live.get("data") != wanted["data"]:
        cluster.change(wanted, {"data": dict.fromkeys(live.get("data", {})) | wanted["data"]})
