"""Getting the prober into a cluster: beside an executor, or in a short-lived pod that stands in for one.

It runs from the guard's image, so the executor's needs no shell or Python.
"""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.workloads import container_state, has_ended, why_stuck
from netpolicy.core.policy import Policy
from netpolicy.render.guard import Facts
from netpolicy.render.layout import FIREWALL, NAME, RULES_FILE, STAND_IN, Manifest, labels, manifest
from netpolicy.render.pod import protect, resources, unprivileged, with_pull_secrets
from netpolicy.render.servers import mounted_config
from netpolicy.verify.session import PYTHON_ARGUMENTS, Session

_LIFETIME = 600  # seconds; ends what we started, should we be killed
_PROBER = "prober"


@contextmanager
def temporary_pod(cluster: Cluster, facts: Facts, namespace: str, role: str, spec: Manifest) -> Iterator[Manifest]:
    """It runs the guard's image where the servers may. It first clears away those that a killed run left behind."""
    placement = facts.servers.placement
    if namespace == facts.namespace:  # which may have rules of its own for nodes and priorities
        placement = {"tolerations": placement.get("tolerations", [])}
    spec = with_pull_secrets(spec | placement, facts.pull_secrets)
    for left in cluster.list("Pod", namespace, labels(role)):
        if has_ended(left):
            cluster.delete(left)
    spec = {**spec, "restartPolicy": "Never", "activeDeadlineSeconds": _LIFETIME, "automountServiceAccountToken": False}
    pod = cluster.create(manifest("Pod", f"{role}-{secrets.token_hex(3)}", namespace, labels(role), spec=spec))
    try:
        yield pod
    finally:
        cluster.delete(pod)


@contextmanager
def stand_in(
    cluster: Cluster, facts: Facts, namespace: str, policy: Policy, rules: str | None = None
) -> Iterator[tuple[Manifest, Session]]:
    """A guarded pod, and the prober in it. Given `rules`, it loads those in place of the namespace's ConfigMap."""
    prober = _container(_PROBER, facts.image) | {"resources": resources("10m", "128Mi")}
    spec = protect({"containers": [prober]}, policy, facts.image)
    own_config = f"{NAME}-{STAND_IN}-{secrets.token_hex(3)}"
    if rules is not None:
        mounted_config(spec)["name"] = own_config
    with temporary_pod(cluster, facts, namespace, STAND_IN, spec) as pod:
        if rules is not None:
            config = manifest("ConfigMap", own_config, namespace, data={RULES_FILE: rules})
            owner = {"apiVersion": "v1", "kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "uid")}}
            config["metadata"]["ownerReferences"] = [owner]  # so it goes when the pod does
            cluster.create(config)
        with _attached(cluster, pod, _PROBER) as (running, session):
            yield running, session


@contextmanager
def prober_beside(cluster: Cluster, pod: Manifest) -> Iterator[Session]:
    """From the image of the pod's own firewall: the pod may lack the pull secret for a later one."""
    [image] = (each["image"] for each in pod["spec"]["initContainers"] if each["name"] == FIREWALL)
    name = f"netpolicy-verify-{secrets.token_hex(3)}"
    cluster.change(pod, {"spec": {"ephemeralContainers": [_container(name, image)]}}, "ephemeralcontainers")
    with _attached(cluster, pod, name) as (_, session):
        yield session


def _container(name: str, image: str) -> Manifest:
    """`timeout` also passes on the kubelet's SIGTERM."""
    command = ["timeout", str(_LIFETIME), "python3", *PYTHON_ARGUMENTS]
    context = unprivileged()
    return {
        "name": name,
        "image": image,
        "command": command,
        "securityContext": context,
        "stdin": True,
        "stdinOnce": True,
    }


@contextmanager
def _attached(cluster: Cluster, pod: Manifest, container: str) -> Iterator[tuple[Manifest, Session]]:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    where = f"container {container} of pod {namespace}/{name}"

    def running() -> Manifest | None:
        nonlocal pod
        pod = cluster.get("Pod", name, namespace) or {"status": {"phase": "Failed"}}
        if container_state(pod, FIREWALL).get("terminated", {}).get("exitCode"):
            raise ClusterError(f"the firewall rules do not load in pod {namespace}/{name}")
        if "terminated" in container_state(pod, container) or pod["status"]["phase"] == "Failed":
            raise ClusterError(f"{where} ended before it could be used")
        return pod if "running" in container_state(pod, container) and pod["status"].get("podIPs") else None

    try:
        wait_for(where, running)
    except ClusterError as error:
        cause = why_stuck(pod) if "metadata" in pod else None
        raise ClusterError(f"{error}: {cause}" if cause else str(error)) from None
    with closing(cluster.stream("attach", namespace, name, container, stdin=True)) as channel:
        yield pod, Session(channel.write_stdin, lambda: channel.readline_stdout(timeout=60))
