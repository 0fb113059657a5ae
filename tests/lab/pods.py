"""Pods on the lab's node, and what tests do inside them."""

import json
import secrets
from contextlib import contextmanager

import testinfra

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.pod_state import is_ready, live_pods
from netpolicy.core import ports
from netpolicy.render.pod.spec import protect
from netpolicy.verify.gateway import proxy_header
from tests.lab import images
from tests.lab.cache import run
from tests.lab.container import nft_command
from tests.lab.node import apply, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS

IDLE = {"name": "app", "image": images.AGENT, "command": ["sleep", "infinity"]}


class Pod:
    def __init__(self, manifest):
        self.manifest = manifest
        self.namespace, self.name = manifest["metadata"]["namespace"], manifest["metadata"]["name"]
        self.uid = manifest["metadata"]["uid"]
        self.addresses = [entry["ip"] for entry in manifest["status"]["podIPs"]]
        self.url = f"kubectl://{self.name}?namespace={self.namespace}"
        self.host = testinfra.get_host(f"{self.url}&container={manifest['spec']['containers'][0]['name']}")

    def curl(self, url, *options):
        """The HTTP status, or curl's error."""
        words = ("curl", "-sS", "--max-time", "10", "--output", "/dev/null", "-w", "%{http_code}", *options, url)
        done = self.host.run(" ".join(["%s"] * len(words)), *words)
        return done.stdout if done.succeeded else done.stderr.splitlines()[0]

    def probe(self, *probes):
        """Runs the verifier's prober on ordinary source ports, so that whatever is not denied does get through."""
        command = ("python3", "/opt/project/netpolicy/verify/prober.py")
        return json.loads(
            kubectl("exec", "-i", "-n", self.namespace, self.name, "--", *command, input=json.dumps(probes))
        )

    def try_every_decoy(self, gateway=()):
        """By address, by name and by a pin, as code that ignores our client would. Gives the outcomes' set."""
        probes = []
        for name, address in DECOYS.items():
            host = f"{name}.attacker.example"
            probes += [("https", {"via": [to, 443], "host": host}) for to in (address, host)]
            for via in gateway[:1]:
                probes += [("https", {"via": [via, ports.GATEWAY_SNI], "host": host})]
                pin = {"via": [via, ports.GATEWAY_PINNED], "preamble": proxy_header(address)}
                probes += [("https", {"host": host, **pin})]
        return set(self.probe(*probes))

    @property
    def pid(self):
        container = self.manifest["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        tasks = run("ctr", "--namespace=k8s.io", "tasks", "list").splitlines()
        return next(int(task.split()[1]) for task in tasks if task.startswith(container))

    def nft(self, *arguments):
        """As root on the node could. Debian 12's own nft crashes on the sets that the image's has made."""
        return run("nsenter", f"--net=/proc/{self.pid}/ns/net", *nft_command(), *arguments)


def ready_pods(namespace, **labels):
    labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
    return [Pod(pod) for pod in live_pods(Cluster(), namespace, labels) if is_ready(pod)]


def uids(namespace, **labels):
    return {pod.uid for pod in ready_pods(namespace, **labels)}


def all_addresses():
    return [entry["ip"] for pod in Cluster().list("Pod") for entry in pod["status"].get("podIPs", [])]


def guarded(namespace, *containers):
    """A pod spec as `netpolicy patch` would make it."""
    return protect({"containers": list(containers or [IDLE])}, read_deployed(Cluster(), namespace).guard)


def manifest(namespace, spec):
    metadata = {"name": f"test-{secrets.token_hex(3)}", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@contextmanager
def created(namespace, spec):
    """Yields a function that reads the pod."""
    pod, cluster = manifest(namespace, {"terminationGracePeriodSeconds": 1, **spec}), Cluster()
    apply(pod)
    try:
        yield lambda: cluster.get("Pod", pod["metadata"]["name"], namespace)
    finally:
        kubectl("delete", "pod", "-n", namespace, pod["metadata"]["name"], "--wait=false")


@contextmanager
def running(namespace, spec):
    with created(namespace, spec) as read:
        eventually(lambda: is_ready(read()), pause=0.3)
        yield Pod(read())


def unguarded():
    """The control: the same image, in a namespace without the guard, asking a public name server."""
    return running("default", {"containers": [IDLE], "dnsPolicy": "None", "dnsConfig": {"nameservers": ["8.8.8.8"]}})
