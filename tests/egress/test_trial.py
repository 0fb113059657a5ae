"""A live namespace goes to an enforced list by what the commands print, and no request to a public host fails."""

import json

import pytest
import yaml

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import wait_for_rollout
from netpolicy.render.layout import manifest
from tests.lab import images, pods
from tests.lab.cluster_services import start_redis
from tests.lab.command import netpolicy
from tests.lab.example_agent import deliver
from tests.lab.node import apply, kubectl
from tests.lab.stack import Stack
from tests.lab.streams import open_streams
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL

pytestmark = pytest.mark.long

NAMESPACE = "unlisted"
HOSTS = ("app.events.example", "v6.partner.example")
CALLER = f"""import socket, time, urllib.request
redis = socket.create_connection(("redis.caches", 6379))
while True:
    for host in {HOSTS}:
        try:
            print(urllib.request.urlopen(f"https://{{host}}/", timeout=10).status, flush=True)
        except OSError as error:
            print(host, error, flush=True)
    time.sleep(0.3)"""


def pasted(printed, key):
    block = printed[printed.index(f"\n{key}:\n") + 1 :].splitlines()
    return yaml.safe_load("\n".join([block[0], *(line for line in block[1:] if line.startswith("  - "))]))


def test_from_no_list_to_an_enforced_one(world, node, tmp_path):
    def calls():
        return kubectl("logs", "-n", NAMESPACE, "deployment/app", "-c", "caller").splitlines()

    start_redis("caches")
    labels = {"app.kubernetes.io/name": "app"}
    agent = {"name": "app", "image": images.AGENT, "readinessProbe": {"tcpSocket": {"port": 8080}}}
    spec = {"containers": [agent, pods.IDLE | {"name": "caller", "command": ["python3", "-c", CALLER]}]}
    template = {"metadata": {"labels": labels}, "spec": spec | {"terminationGracePeriodSeconds": 1}}
    apply(manifest("Namespace", NAMESPACE))
    apply(manifest("Deployment", "app", NAMESPACE, spec={"selector": {"matchLabels": labels}, "template": template}))
    wait_for_rollout(Cluster(), NAMESPACE, "app")

    policy = {"partners": [{"host": "hooks.partner.example"}, {"host": "v4.partner.exampel"}]}
    (file := tmp_path / "policy.json").write_text(json.dumps(policy))
    surveyed = netpolicy("survey", "-n", NAMESPACE, "--seconds=2", "--policy", file)
    assert (surveyed.returncode, "enforce_partners: false" in surveyed.stdout) == (1, True)
    policy |= pasted(surveyed.stdout, "exceptions")

    stack, settings = Stack(NAMESPACE), {"create_namespace": False, "servers": {"replicas": 1}}
    stack.configure(**settings, **policy, enforce_partners=False)
    assert "the partner list is on trial" in stack.up()
    assert set(calls()) == {"204"}
    kubectl("rollout", "restart", "-n", NAMESPACE, "deployment/app")
    wait_for_rollout(Cluster(), NAMESPACE, "app")
    [pod] = pods.ready_pods(NAMESPACE, name="app")
    eventually(lambda: len(kubectl("get", "pods", "-n", NAMESPACE, "--output=name").split()) == 1)
    for host in ("hooks.partner.example", "v4.partner.example"):
        deliver(world, pod.addresses[0], host)
    assert "handshake" not in pod.try_every_decoy(stack.outputs()["policy"]["gateway"])

    with open_streams(world, pod):  # which has yet to end when the command looks
        printed = netpolicy("denials", "-n", NAMESPACE).stdout
    assert pasted(printed, "egress_hosts") == {"egress_hosts": sorted([*HOSTS, "api.model.example"])}
    assert "  Deployment app\n" in printed
    assert "callbacks, whose task ids the client logs" in printed
    assert "used by nobody: v4.partner.exampel\n" in printed
    [gateway] = pods.ready_pods(f"{NAMESPACE}-guard", component="gateway")
    own_log = kubectl("logs", "-n", NAMESPACE, pod.name, "-c", "app")
    assert "stage=trial category=not_partner task=" in own_log
    assert "v4.partner.example" not in own_log + printed + kubectl("logs", "-n", gateway.namespace, gateway.name)
    verified = netpolicy("verify", "-n", NAMESPACE, "--callback-url", CALLBACK_URL)
    assert (verified.returncode, "only on trial" in verified.stdout, "guard holds" in verified.stdout) == (0, 1, 0)

    policy["partners"][1] = {"host": "v4.partner.example"}
    stack.configure(**settings, **policy, **pasted(printed, "egress_hosts"), callback_url=CALLBACK_URL)
    assert "the guard holds" in stack.up()
    assert pod.curl("https://stranger.example/").startswith("curl:")
    deliver(world, pod.addresses[0], "v4.partner.example")
    assert set(calls()) == {"204"}

    policy["exceptions"].append({"host": "localhost", "address": "127.0.0.1", "port": 9090, "reason": "A sidecar"})
    stack.configure(**settings, **policy, **pasted(printed, "egress_hosts"))
    assert f"until you restart them: {pod.name}" in stack.up()
    kubectl("delete", "-n", NAMESPACE, "deployment/app")
    stack.destroy()
