"""The Pod Security level of a namespace that the guard did not make.

It would refuse the firewall container. The operator lifts it, with a command that records it in a second label, and
taking the guard off puts it back.
"""

from contextlib import suppress

from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.render.layout import NAME, POD_SECURITY_LABEL, Manifest, manifest

LIFTED_LABEL = f"{NAME}/pod-security-was"  # empty where the level was the cluster's default


def command_to_lift(cluster: Cluster, namespace: str) -> str:
    level = "LEVEL"  # for whoever may not read the namespace
    with suppress(ClusterError):
        level = _labels(cluster.get("Namespace", namespace)).get(POD_SECURITY_LABEL, "")
    return f"kubectl label --overwrite namespace {namespace} {POD_SECURITY_LABEL}=privileged {LIFTED_LABEL}={level}"


def command_to_put_back(namespace: Manifest | None) -> str:
    """Empty if nothing was lifted."""
    if not namespace or (level := _labels(namespace).get(LIFTED_LABEL)) is None:
        return ""
    restored = f"{POD_SECURITY_LABEL}={level}" if level else f"{POD_SECURITY_LABEL}-"
    return f"kubectl label --overwrite namespace {namespace['metadata']['name']} {restored} {LIFTED_LABEL}-"


def put_back(cluster: Cluster, namespace: str) -> None:
    if (level := _labels(cluster.get("Namespace", namespace)).get(LIFTED_LABEL)) is not None:
        labels = {POD_SECURITY_LABEL: level or None, LIFTED_LABEL: None}
        cluster.change(manifest("Namespace", namespace), {"metadata": {"labels": labels}})


def _labels(namespace: Manifest | None) -> dict[str, str]:
    return dict(namespace["metadata"].get("labels", {})) if namespace else {}
