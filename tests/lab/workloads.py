"""Things of the user's own in a namespace: an agent from Kustomize, and a Secret."""

import json
import tempfile
from pathlib import Path

from tests.lab import images, pods
from tests.lab.command import netpolicy
from tests.lab.example_agent import deliver
from tests.lab.node import get, kubectl
from tests.lab.waiting import eventually

NAME = "theirs"


def current_patch(*arguments):
    done = netpolicy(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def apply_agent(namespace, kind="StatefulSet", image=images.AGENT, patch_from=current_patch):
    """With a Service, and with the guard's patch unless `patch_from` is None. Waits for the rollout."""
    labels = {"app.kubernetes.io/name": NAME}
    container = {
        "name": "app",
        "image": image,
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
    }
    # The cluster's DNS may not be running. The patch replaces this.
    pod = {"containers": [container], "dnsPolicy": "None", "dnsConfig": {"nameservers": ["8.8.8.8"]}}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    service = {"selector": labels, "ports": [{"port": 8080}]}
    files = {
        "workload.yaml": json.dumps({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": NAME}, "spec": spec}),
        "service.yaml": json.dumps(
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": NAME}, "spec": service}
        ),
    }
    kustomization = {"namespace": namespace, "resources": list(files)}
    if patch_from:
        files["patch.yaml"] = patch_from("patch", f"{kind}/{NAME}", "--container=app", f"--namespace={namespace}")
        kustomization["patches"] = [{"path": "patch.yaml"}]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**files, "kustomization.yaml": json.dumps(kustomization)}.items():
            Path(folder, name).write_text(text)
        kubectl("apply", "--kustomize", folder)
    kubectl("rollout", "status", "-n", namespace, f"{kind}/{NAME}", "--timeout=120s")


def replace_agent(world, namespace):
    """Delete its pod. The next one must be admitted, start, and deliver."""
    [old] = pods.ready_pods(namespace, name=NAME)
    kubectl("delete", "pod", "-n", namespace, old.name, "--grace-period=1")
    [new] = eventually(lambda: pods.ready_pods(namespace, name=NAME), pause=0.5)
    assert new.uid != old.uid
    assert deliver(world, new.addresses[0], "hooks.partner.example")
    return new


def delete_agent(namespace, kind="StatefulSet"):
    kubectl("delete", "-n", namespace, f"{kind}/{NAME}", f"service/{NAME}", "--cascade=foreground")


def keep_secret(namespace):
    """Gives a function that tells whether it is still there, in a namespace that is not being deleted."""
    kubectl("create", "secret", "generic", "-n", namespace, NAME, "--from-literal=key=precious")
    return lambda: bool(
        get("namespace", namespace)["status"]["phase"] == "Active" and get("secret", "-n", namespace, NAME)["data"]
    )


def pod_security(namespace):
    return get("namespace", namespace)["metadata"]["labels"].get("pod-security.kubernetes.io/enforce")
