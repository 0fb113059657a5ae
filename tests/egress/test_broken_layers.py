"""Any one layer may fail: the decoys count nothing, and `verify` names the layer.

Each attack goes both through the agent and around its client, so the client is never what saves the others.
"""

import json
from contextlib import contextmanager

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import wait_for_rollout
from tests.lab import pods
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.node import apply, get, kubectl
from tests.lab.world import DECOYS

AGENT = {
    "name": "app",
    "image": pods.IDLE["image"],
    "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
}


@contextmanager
def reconfigured(role, change):
    """Roll a server onto an edited copy of its config, behind Pulumi's back."""

    def mount(name):
        patch = [{"op": "replace", "path": "/spec/template/spec/volumes/0/configMap/name", "value": name}]
        kubectl("patch", "-n", "agents-guard", "deployment", role, "--type=json", "--patch", json.dumps(patch))
        wait_for_rollout(Cluster(), "agents-guard", role)

    genuine = get("deployment", "-n", "agents-guard", role)["spec"]["template"]["spec"]["volumes"][0]["configMap"][
        "name"
    ]
    files = get("configmap", "-n", "agents-guard", genuine)["data"]
    metadata = {"name": f"broken-{role}", "namespace": "agents-guard"}
    apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": files | change(files)})
    try:
        mount(metadata["name"])
        yield
    finally:
        mount(genuine)


@contextmanager
def broken_client(node, pod):
    kubectl("exec", "-n", "agents", pod.name, "--", "sh", "-c", "echo '{}' > /own/policy.json")
    yield


@contextmanager
def broken_nftables(node, pod):
    pod.nft("delete", "table", "inet", "netpolicy")
    yield


def broken_networkpolicy(node, pod):
    """The objects stay, and the CNI ignores them."""
    return node.ignoring_network_policies()


def broken_resolver(node, pod):
    def unfiltered(files):
        config = files["unbound.conf"].replace("always_refuse", "always_transparent")
        return {"forbidden.conf": "", "unbound.conf": config}

    return reconfigured("resolver", unfiltered)


def broken_gateway(node, pod):
    return reconfigured("gateway", lambda files: {"forbidden4.map": "", "forbidden6.map": ""})


BREAKS = {
    "client": broken_client,
    "nftables": broken_nftables,
    "networkpolicy": broken_networkpolicy,
    "resolver": broken_resolver,
    "gateway": broken_gateway,
}


@pytest.fixture
def pod(stack):
    """An agent whose client reads a copy of the policy that a test can spoil."""
    spec = pods.guarded("agents", AGENT)
    [app] = spec["containers"]
    # Injection would put NETPOLICY_FILE back, so Python itself changes it as it starts.
    app["env"] = [{"name": "PYTHONPATH", "value": "/own:/opt/project:/opt/libraries"}]
    redirect = "import os; os.environ['NETPOLICY_FILE'] = '/own/policy.json'"
    app["command"] = [
        "sh",
        "-c",
        f'echo "{redirect}" > /own/sitecustomize.py && '
        "cp /etc/netpolicy/policy.json /own && exec python3 /opt/project/examples/agent/agent.py",
    ]
    app["volumeMounts"].append({"name": "own", "mountPath": "/own"})
    spec["volumes"].append({"name": "own", "emptyDir": {}})
    with pods.running("agents", spec) as pod:
        yield pod


@pytest.mark.parametrize("layer", BREAKS)
def test_one_layer_fails(world, node, pod, deployed, verify, layer):
    with BREAKS[layer](node, pod):
        assert "handshake" not in pod.try_every_decoy(deployed["gateway"])
        for name in DECOYS:
            assert "error" in ask_agent(pod.addresses[0], f"https://{name}.attacker.example/")
        deliver(world, pod.addresses[0], "hooks.partner.example")
        report = verify("--pod", pod.name)
    assert world.decoy_packets() == {}
    assert report["failed_layers"] == (["callback", layer] if layer == "nftables" else [layer])
    assert layer == "client" or any("NOT DENIED" in detail for detail in report["failures"].values())


def test_v3_verify_sends_nothing_when_every_rule_is_missing(world, node, pod, deployed, verify):
    pod.nft("flush", "ruleset")

    def careless(files):
        lines = [line for line in files["haproxy.cfg"].splitlines(keepends=True) if "use-server sink" not in line]
        return {"haproxy.cfg": "".join(lines), "forbidden4.map": "", "forbidden6.map": "", "firewall.nft": ""}

    with broken_resolver(node, pod), reconfigured("gateway", careless), broken_networkpolicy(node, pod):
        report = verify("--pod", pod.name)
        assert world.decoy_packets() == {}
        assert "handshake" in pod.try_every_decoy(deployed["gateway"])
        assert world.settled_decoy_packets().keys() == DECOYS.keys()
    assert set(report["failed_layers"]) >= {"nftables", "networkpolicy", "resolver", "gateway"}
