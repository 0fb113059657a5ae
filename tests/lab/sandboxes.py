"""Real gVisor, and the real controller of kubernetes-sigs/agent-sandbox.

gVisor's containerd shim needs CAP_SYS_RESOURCE, which not every machine gives root. So a sandbox is started by hand,
from a container's own OCI config and in its pod's network namespace. From then on the pod's link is gVisor's.
"""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.lab import tools
from tests.lab.node import kubectl

_TASKS = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io")
_FILES = ("/etc/", "/dev/termination-log")  # gVisor brings the other mounts itself


def install():
    tools.runsc()
    tools.agent_sandbox()


@contextmanager
def under_gvisor(pod, script):
    """Yields the process of a shell that runs the script as the pod's first container would."""
    task = _TASKS / pod.manifest["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    config = json.loads((task / "config.json").read_text())
    config["process"]["args"] = ["sh", "-c", script]
    config["process"].pop("oomScoreAdj", None)
    config["root"] = {"path": str(task / "rootfs"), "readonly": True}
    config["mounts"] = [each for each in config["mounts"] if each["destination"].startswith(_FILES)]
    config["linux"] = {"namespaces": [{"type": "network", "path": f"/proc/{pod.pid}/ns/net"}, {"type": "mount"}]}
    del config["annotations"]
    with tempfile.TemporaryDirectory() as bundle:
        Path(bundle, "config.json").write_text(json.dumps(config))
        runsc = [tools.runsc(), f"--root={bundle}/state", "--ignore-cgroups", "--overlay2=none"]
        command = [*runsc, "run", f"--bundle={bundle}", "sandbox"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sandbox:
            try:
                yield sandbox
            finally:
                subprocess.run([*runsc, "delete", "--force", "sandbox"])


@contextmanager
def running_controller(node):
    kubectl("apply", "--server-side", "--filename", tools.agent_sandbox() / "crds")
    kubectl("wait", "--for=condition=Established", "crd", "--all")
    options = ("--kubeconfig=local.kubeconfig", "--leader-elect=false", "--extensions")
    node.start("agent-sandbox", *options, path=tools.agent_sandbox() / "agent-sandbox-controller")
    try:
        yield
    finally:
        node.stop("agent-sandbox")
