"""`netpolicy verify` against the cluster."""

import os

from tests.lab import images, manual, pods
from tests.lab.node import apply, get, kubectl
from tests.lab.world import CALLBACK_URL


def test_v2_every_layer_passes_and_one_callback_is_sent(world, executor, verify, tmp_path):
    (tmp_path / "policy.yaml").write_text("deny_cidrs: [161.26.0.0/16]")
    world.receiver.requests.clear()
    report = verify("--policy", tmp_path / "policy.yaml")
    assert (report["target"], report["failures"]) == (f"pod agents/{executor.name}", {})
    assert {check["status"] for check in report["checks"]} == {"pass"}
    assert len({check["layer"] for check in report["checks"]}) == 8
    assert len(world.receiver.requests) == 1
    assert pods.ready_pods("agents-guard", component="canary") == []


def test_an_image_without_a_shell_or_python(stack, verify):
    with pods.running("agents", pods.guarded("agents", {"name": "app", "image": images.BARE})) as pod:
        report = verify("--pod", pod.name)
    assert report["ok"]
    assert [check["layer"] for check in report["checks"] if check["status"] != "pass"] == ["client"]


def test_drift_and_addresses_that_are_not_denied(stack, verify, tmp_path):
    (tmp_path / "policy.yaml").write_text("deny_cidrs: [161.26.0.0/16, 166.8.0.0/14]")
    wider = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    wider |= {"metadata": {"name": "wider", "namespace": "agents-guard"}, "spec": {"podSelector": {}, "ingress": [{}]}}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "new"}, "spec": {"podCIDRs": ["10.244.9.0/24"]}}
    node["status"] = {"addresses": [{"type": "ExternalIP", "address": "35.1.2.3"}]}
    binding = get("validatingadmissionpolicybinding", "callback-guard.agents.pods")
    audit = ("patch", binding["kind"], binding["metadata"]["name"], "--type=merge", "--patch")
    apply(wider)
    apply(node)
    kubectl(*audit, '{"spec": {"validationActions": ["Audit"]}}')
    try:
        failures = verify("--policy", tmp_path / "policy.yaml")["failures"]
    finally:
        kubectl("delete", "-n", "agents-guard", "networkpolicy/wider", "node/new")
        kubectl(*audit, '{"spec": {"validationActions": ["Deny"]}}')
    assert failures == {
        "networkpolicy: objects match the policy": "agents-guard/wider widens it",
        "admission: objects match the policy": f"{binding['kind']} callback-guard.agents.pods was changed",
        "policy: is the one in the file": "cluster_cidrs differs; deny_cidrs differs",
        "policy: denies every address in the cluster": "node new has 35.1.2.3",
    }


def test_as_the_manual_shows_it(executor, tmp_path):
    done = manual.follow(
        "docs/operations.md#verifying", {"https://hooks.example.com/verify": CALLBACK_URL}, cwd=tmp_path
    )
    assert (done.returncode, "the guard holds" in done.stdout) == (0, True), done.stdout
    assert 'failures="0"' in (tmp_path / "report.xml").read_text()


def test_the_testinfra_suite(executor, tmp_path):
    env = os.environ | {"NETPOLICY_CALLBACK_URL": CALLBACK_URL}
    done = manual.follow(
        "docs/operations.md#as-a-testinfra-suite", {"executor-7d9c": executor.name}, cwd=tmp_path, env=env
    )
    assert (done.returncode, " 8 passed " in done.stdout) == (0, True), done.stdout
