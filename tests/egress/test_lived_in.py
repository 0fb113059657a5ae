"""The manual's platform path, in a namespace that people already live in. No request and no stream fails.

It has a LimitRange, a quota that its pods fill, Pod Security `restricted`, and a pod that its own policy shuts in.
The tests run in order, each on what the one before has left.
"""

import json
import re
import shlex
import time

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import has_ended, wait_for_rollout
from netpolicy.render.layout import NO_EGRESS_LABEL, POD_SECURITY_LABEL, manifest
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.resources import resources
from tests.lab import images, manual, pods, workloads
from tests.lab.command import netpolicy
from tests.lab.example_agent import deliver
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import apply, get, guard_objects, kubectl
from tests.lab.stack import Stack
from tests.lab.streams import open_streams
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, PUBLIC4

NAMESPACE, SERVERS = "lived-in", "lived-in-guard"
MODEL = "https://api.model.example/"
SLEEP = {"command": ["timeout", "0", "sleep", "infinity"]}
SERVING = {
    "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
    "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
}
# Eight pods of 250m, which is the whole quota.
WORKLOADS = {"agent": (2, SERVING), "caller": (1, SLEEP), "shut-in": (1, SLEEP), "idle": (4, SLEEP)}


def shown(*start):
    return manual.commands("docs/cluster.md#deploy", *start, namespace=NAMESPACE, image=images.GUARD)


def deployment(name, replicas, more):
    labels = {"app.kubernetes.io/name": name}
    container = {"name": "app", "image": images.AGENT, "securityContext": unprivileged(), **more}
    container["resources"] = resources("50m", "256Mi", "250m")
    pod = {"containers": [container], "dnsPolicy": "None", "dnsConfig": {"nameservers": ["8.8.8.8"]}}
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": labels},
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": max(1, replicas // 2)}},  # the quota is full
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    return manifest("Deployment", name, NAMESPACE, spec=spec)


def one(name):
    return pods.ready_pods(NAMESPACE, name=name)[0]


def settled(guarded):
    def is_so():
        live = [pod for pod in Cluster().list("Pod", NAMESPACE) if not has_ended(pod)]
        return len(pods.ready_pods(NAMESPACE)) == 8 and {bool(first_container_of(pod["spec"])) for pod in live} == {
            guarded
        }

    eventually(is_so, 300, pause=1)


def restart(guarded):
    [command] = shown("kubectl", "rollout", "restart")
    kubectl(*command)
    settled(guarded)


def survey():
    [command] = shown(".venv/bin/netpolicy", "survey")
    return json.loads(netpolicy(*command, "--seconds=0", "--json").stdout)["refused"]


def flow(world):
    return steady_flow(world, address_of(NAMESPACE, "agent"), pause=0.5)


@pytest.fixture(scope="module")
def stack(node):
    apply(manifest("Namespace", NAMESPACE, labels={POD_SECURITY_LABEL: "restricted"}))
    apply(manifest("LimitRange", "small", NAMESPACE, spec={"limits": [{"type": "Container", "max": {"cpu": "500m"}}]}))
    apply(manifest("ResourceQuota", "share", NAMESPACE, spec={"hard": {"limits.cpu": "2", "limits.memory": "2Gi"}}))
    shut_in = {"podSelector": {"matchLabels": {"app.kubernetes.io/name": "shut-in"}}, "policyTypes": ["Egress"]}
    apply(manifest("NetworkPolicy", "shut-in", NAMESPACE, spec=shut_in))
    for name, (replicas, more) in WORKLOADS.items():
        apply(deployment(name, replicas, more))
    service = {"selector": {"app.kubernetes.io/name": "agent"}, "ports": [{"port": 8080}]}
    apply(manifest("Service", "agent", NAMESPACE, spec=service))
    settled(guarded=False)
    stack = Stack(NAMESPACE)
    for command in shown("pulumi", "config"):
        stack.pulumi(*command)
    yield stack
    kubectl("delete", "namespace", NAMESPACE, SERVERS, "--wait=false", "--ignore-not-found")


def test_what_is_in_the_way_is_named_before_any_change_with_a_way_out_that_works(stack):
    refused = survey()
    assert list(refused) == ["NetworkPolicy shut-in", f"Namespace {NAMESPACE}"]
    printed = stack.failed_up()
    assert all(reason in printed for reasons in refused.values() for reason in reasons)
    assert guard_objects(NAMESPACE) == []

    kubectl(*shlex.split(re.search(r"kubectl (label .*)", refused[f"Namespace {NAMESPACE}"][0])[1]))
    label = {NO_EGRESS_LABEL: "true"}
    kubectl("label", "pod", "-n", NAMESPACE, one("shut-in").name, f"{NO_EGRESS_LABEL}=true")
    Cluster().change(manifest("NetworkPolicy", "shut-in", NAMESPACE), {"spec": {"podSelector": {"matchLabels": label}}})
    Cluster().change(deployment("shut-in", 1, SLEEP), {"spec": {"template": {"metadata": {"labels": label}}}})
    eventually(lambda: survey() == {}, 30)
    wait_for_rollout(Cluster(), NAMESPACE, "shut-in")


def test_the_guard_goes_on_and_all_eight_pods_fit(world, stack, verify):
    stack.pulumi("config", "set", "callback_url", CALLBACK_URL)
    with flow(world):
        with open_streams(world, one("caller")):
            assert "stay outside it until they are replaced" in stack.up()
        restart(guarded=True)
    assert get("resourcequota", "-n", NAMESPACE, "share")["status"]["used"]["limits.cpu"] == "2"
    report = verify("--namespace", NAMESPACE)
    assert (report["failures"], report["notes"]) == ({}, [])


def test_a_pod_with_the_label_has_no_egress_with_or_without_a_policy_of_its_own(world, stack):
    kubectl("delete", "networkpolicy", "-n", NAMESPACE, "shut-in")
    gateway, shut_in = address_of(SERVERS, "gateway"), one("shut-in")
    probes = [
        ("connect", {"address": address_of(SERVERS, "resolver"), "port": 53}),
        ("connect", {"address": gateway, "port": 8443}),
        ("connect", {"address": PUBLIC4, "port": 443}),
    ]
    assert one("caller").probe(*probes) == ["open"] * 3
    assert "open" not in shut_in.probe(*probes)


def test_a_change_of_partners_is_a_diff_and_cuts_no_stream(world, stack):
    stack.pulumi("config", "rm", "callback_url")
    stack.pulumi("config", "set", "partners", json.dumps([{"host": "hooks.partner.example"}]))
    stack.pulumi("config", "set", "egress_hosts", json.dumps(["api.model.example"]))
    assert "api.model.example" in stack.pulumi("preview", "--diff")
    gateways = pods.uids(SERVERS, component="gateway")
    with flow(world), open_streams(world, one("caller"), 3):
        stack.up()
        assert gateways.isdisjoint(pods.uids(SERVERS, component="gateway"))
        with open_streams(world, one("caller"), 3):
            kubectl(
                "delete", "pods", "-n", SERVERS, pods.ready_pods(SERVERS, component="gateway")[0].name, "--wait=false"
            )
            time.sleep(50)  # longer than the grace that Kubernetes gives by default
    eventually(lambda: len(get("pods", "-n", SERVERS, "-l", "app.kubernetes.io/component=gateway")["items"]) == 2)


def test_a_second_sidecar_is_a_diff_that_only_an_update_applies(stack):
    def sidecars(*ports):
        listed = [{"host": "localhost", "address": "127.0.0.1", "port": each, "reason": "A sidecar"} for each in ports]
        stack.pulumi("config", "set", "exceptions", json.dumps(listed))

    sidecars(9090)
    stack.up()
    stack.pulumi("preview", "--expect-no-changes")
    sidecars(9090, 9091)
    with pytest.raises(RuntimeError, match="no changes were expected"):
        stack.pulumi("preview", "--expect-no-changes")
    # Told to touch nothing of the guard's, Pulumi runs the program as it does for `refresh --run-program`.
    before = get("configmap", "-n", NAMESPACE, "callback-guard")
    [namespace] = (urn for urn in stack.resources() if urn.endswith(":Namespace::guard-servers"))
    assert "this command does not update the guard" in stack.up("--target", namespace)
    assert get("configmap", "-n", NAMESPACE, "callback-guard") == before
    stack.pulumi("config", "rm", "exceptions")
    stack.up()


def test_after_a_plain_destroy_the_next_update_serves_the_same_pods(world, stack):
    running, caller = pods.uids(NAMESPACE), one("caller")
    stack.destroy()
    eventually(lambda: caller.curl(MODEL).startswith("curl:"), 30)
    stack.up()
    assert caller.curl(MODEL) == "204"
    assert deliver(world, address_of(NAMESPACE, "agent"), "hooks.partner.example")
    assert pods.uids(NAMESPACE) == running


def test_taking_the_guard_off_puts_back_what_was_there(world, stack):
    with flow(world):
        with open_streams(world, one("caller")):
            stack.pulumi("config", "set", "removing", "true")
            stack.up()
        assert workloads.pod_security(NAMESPACE) == "restricted"
        restart(guarded=False)
        stack.destroy()
    assert guard_objects(NAMESPACE) == []
    assert set(get("namespace", NAMESPACE)["metadata"]["labels"]) == {POD_SECURITY_LABEL, "kubernetes.io/metadata.name"}
