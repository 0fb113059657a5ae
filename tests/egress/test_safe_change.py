"""Under a steady flow of callbacks, a change or a lost pod loses none and opens no window."""

import os
import signal
from contextlib import contextmanager

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import wait_for_rollout
from tests.lab import pods
from tests.lab.example_agent import ask_agent
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import get, kubectl
from tests.lab.stack import EXECUTOR
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, MODEL_API

pytestmark = pytest.mark.long

SERVERS = "changing-guard"
SIDECAR = {"host": "localhost", "address": "127.0.0.1", "port": 9090, "reason": "It changes the pods' firewall"}
TRY_THE_DECOYS = "while sleep 0.2; do curl -s -m 1 {}; done".format(
    " ".join(f"https://{DECOYS[name]}/ https://{name}.attacker.example/" for name in ("private", "metadata"))
)


@pytest.fixture(scope="module")
def service(changing):
    changing.configure(executor=EXECUTOR)
    changing.up()
    return address_of("changing")


@contextmanager
def attacked_flow(world, service):
    """Tasks with callbacks, beside a pod that keeps trying the decoys. Yields that pod."""
    attacker = pods.guarded("changing", {**pods.IDLE, "command": ["sh", "-c", TRY_THE_DECOYS]})
    with pods.running("changing", attacker) as pod, steady_flow(world, service, pause=0.1):
        yield pod


def servers():
    return {pod.name for pod in pods.ready_pods(SERVERS)}


def test_a_policy_change(world, changing, service, verify):
    before, uid = servers(), get("deployment", "-n", "changing", "executor")["metadata"]["uid"]
    with attacked_flow(world, service) as older:
        assert older.curl("https://api.model.example/") == "204"
        changing.configure(executor=EXECUTOR, deny_cidrs=[MODEL_API], exceptions=[SIDECAR])
        changing.up()
        eventually(lambda: len(get("pods", "-n", SERVERS)["items"]) == 4, pause=1)
        assert older.curl("https://api.model.example/") != "204"
        failures = verify("--namespace", "changing")["failures"]
    assert failures == {
        "nftables: every pod loaded the current rules": f"{older.name} is on an older policy: restart it"
    }
    assert servers().isdisjoint(before)
    assert get("deployment", "-n", "changing", "executor")["metadata"]["uid"] == uid


def test_the_loss_of_a_pod_of_each_server(world, service):
    with attacked_flow(world, service):
        for role in ("resolver", "gateway"):
            kubectl("delete", "pod", "-n", SERVERS, pods.ready_pods(SERVERS, component=role)[0].name)
            wait_for_rollout(Cluster(), SERVERS, role)


@pytest.mark.parametrize("role", ["resolver", "gateway"])
def test_a_crash(world, service, role):
    victim = pods.ready_pods(SERVERS, component=role)[0]
    with attacked_flow(world, service):
        os.kill(victim.pid, signal.SIGKILL)
        eventually(lambda: get("pod", "-n", SERVERS, victim.name)["status"]["containerStatuses"][0]["restartCount"])
        eventually(lambda: victim.name in servers(), pause=1)


@pytest.mark.parametrize("role", ["resolver", "gateway"])
def test_with_every_replica_down_egress_fails_closed(world, service, verify, role):
    [executor], path = pods.ready_pods("changing", name="executor"), f"/down-{role}"
    url = f"https://hooks.partner.example{path}"
    assert executor.curl(url) == "204"
    kubectl("scale", "-n", SERVERS, f"deployment/{role}", "--replicas=0")
    try:
        kubectl("wait", "-n", SERVERS, "--for=delete", "pod", f"-l=app.kubernetes.io/component={role}", "--timeout=90s")
        ask_agent(service, url)
        assert executor.curl(url).startswith("curl:")
        assert "handshake" not in executor.try_every_decoy()
        assert {role, "callback"} <= set(verify("--namespace", "changing")["failed_layers"])
        assert len(world.received(path)) == 1
    finally:
        kubectl("scale", "-n", SERVERS, f"deployment/{role}", "--replicas=2")
        wait_for_rollout(Cluster(), SERVERS, role)
