"""`verify` says no more than it saw: every replica, every pod on request, and on a schedule with the least rights."""

import base64
import json
from contextlib import ExitStack, contextmanager
from copy import deepcopy

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import has_ended, is_ready, live_pods, wait_for_rollout
from netpolicy.core import ports
from netpolicy.render.layout import labels, manifest
from netpolicy.render.manifests.servers import mounted_config
from netpolicy.verify.gateway import proxy_header
from tests.lab import pods
from tests.lab.node import apply, get, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, DECOYS

pytestmark = pytest.mark.long

SERVERS = "agents-guard"


@contextmanager
def one_more_replica(role, name, edit=None):
    """Yields a function that waits for it. With `edit`, its spec names the genuine ConfigMap, and it reads another."""
    cluster, template = Cluster(), deepcopy(get("deployment", "-n", SERVERS, role)["spec"]["template"])
    spec = template["spec"] | {"terminationGracePeriodSeconds": 3}
    made = [manifest("Pod", name, SERVERS, template["metadata"]["labels"], spec=spec)]
    if edit:
        files = get("configmap", "-n", SERVERS, mounted_config(spec)["name"])["data"]
        made.insert(0, manifest("ConfigMap", name, SERVERS, data=files | edit(files)))
        spec["volumes"].append({"name": "second", "configMap": {"name": name}})
        [mount] = (each for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == "/etc/netpolicy")
        mount["name"] = "second"
    for each in made:
        apply(each)

    def ready():
        eventually(lambda: is_ready(cluster.counterpart(made[-1])), pause=0.3)
        return pods.Pod(cluster.counterpart(made[-1]))

    try:
        yield ready
    finally:
        kubectl("delete", "-n", SERVERS, "--wait=false", *(f"{each['kind']}/{name}" for each in made))


def test_one_bad_replica_among_good_ones_is_named(executor, deployed, verify):
    def careless(files):
        lines = [line for line in files["haproxy.cfg"].splitlines(keepends=True) if "use-server sink" not in line]
        return {"haproxy.cfg": "".join(lines), "forbidden4.map": "", "forbidden6.map": ""}

    with ExitStack() as stack:
        stack.callback(eventually, lambda: "extra-" not in kubectl("get", "pods", "-n", SERVERS), pause=0.5)
        edited = stack.enter_context(one_more_replica("gateway", "extra-edited", careless))
        opened = stack.enter_context(one_more_replica("gateway", "extra-opened"))
        unfiltered = stack.enter_context(one_more_replica("resolver", "extra-dns", lambda _: {"forbidden.conf": ""}))
        edited().nft("flush", "ruleset")
        opened().nft("delete", "table", "inet", "netpolicy")
        unfiltered()
        report = verify()

        # The NetworkPolicy still shields the decoys, so the replica's log tells what it was made to dial.
        def dialled_metadata():
            return f"to={DECOYS['metadata']}" in kubectl("logs", "-n", SERVERS, "extra-edited")

        assert not dialled_metadata()
        pin = {"via": [deployed["gateway"][0], ports.GATEWAY_PINNED], "preamble": proxy_header(DECOYS["metadata"])}
        eventually(lambda: executor.probe(*[("https", {"host": "a.example", **pin})] * 8) and dialled_metadata())

    failures = report["failures"]
    assert report["failed_layers"] == ["resolver", "gateway"]
    assert (
        "extra-edited: forbidden4.map: is not the rendered" in failures["gateway: each replica read the rendered files"]
    )
    assert failures["gateway: each replica denies"].startswith("extra-edited: probes are not dialled: its sink did not")
    assert failures["gateway: probes are not dialled"] == "not every replica showed that; nothing was probed"
    assert "extra-edited: probes cannot leave" in failures["gateway: each replica's firewall"]
    assert "extra-opened: private 10.255.255.254: NOT DENIED" in failures["gateway: each replica's firewall"]
    assert failures["resolver: each replica read the rendered files"].startswith("extra-dns: forbidden.conf: is not")
    assert failures["resolver: each replica denies"].startswith("extra-dns: mixed IPv4 answer: NOT DENIED")
    genuine = [pod.name for pod in pods.ready_pods(SERVERS)]
    assert [name for name in genuine if name in json.dumps(failures)] == []


def test_all_pods_while_the_servers_roll(world, executor, verify):
    cluster = Cluster()
    with pods.running("agents", pods.guarded("agents")) as other:
        other.nft("delete", "table", "inet", "netpolicy")
        kubectl("rollout", "restart", "-n", SERVERS, "deployment/gateway", "deployment/resolver")
        alone = verify("--pod", executor.name)
        world.receiver.requests.clear()
        every = verify("--pod", executor.name, "--all-pods")
        assert len(world.receiver.requests) == 1
        for role in ("gateway", "resolver"):
            wait_for_rollout(cluster, SERVERS, role)

        assert len(cluster.counterpart(other.manifest)["spec"]["ephemeralContainers"]) == 1

    assert (alone["failures"], alone["pods"]) == ({}, {"probed": 1, "running": 2})
    assert (list(every["failures"]), every["pods"]) == ([f"nftables: pod {other.name}"], {"probed": 2, "running": 2})
    assert "NOT DENIED" in every["failures"][f"nftables: pod {other.name}"]
    assert len(cluster.counterpart(executor.manifest)["spec"]["ephemeralContainers"]) == 1


def test_a_job_that_was_probed_still_completes(stack, verify):
    waiting = pods.IDLE | {"command": ["sh", "-c", "until [ -e /dev/shm/done ]; do sleep 0.2; done"]}
    with pods.running("agents", pods.guarded("agents", waiting) | {"restartPolicy": "Never"}) as pod:
        assert verify("--pod", pod.name)["ok"]
        pod.host.run("touch /dev/shm/done")
        eventually(lambda: Cluster().counterpart(pod.manifest)["status"]["phase"] == "Succeeded", pause=0.3)


def scheduled_run(name):
    """The exit code and the log of one run of the CronJob."""
    kubectl("create", "job", "-n", SERVERS, name, "--from=cronjob/verify")
    [pod] = eventually(lambda: list(filter(has_ended, Cluster().list("Pod", SERVERS, {"job-name": name}))), pause=0.5)
    log = kubectl("logs", "-n", SERVERS, pod["metadata"]["name"])
    kubectl("delete", "job", "-n", SERVERS, name)
    return pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], log


@contextmanager
def scheduled(stack):
    before = stack.file.read_text()
    never = {"17 * * * *": "0 0 30 2 *"}  # the test starts each run
    try:
        printed = stack.follow(
            "docs/operations.md#on-a-schedule", never | {"https://hooks.example.com/verify": CALLBACK_URL}
        )
        assert "the guard holds" in printed
        yield
    finally:
        stack.file.write_text(before)
        stack.up()


def test_one_key_schedules_it_with_the_least_rights(world, stack):
    with scheduled(stack):
        world.receiver.requests.clear()
        code, log = scheduled_run("sound")
        assert (code, "the guard holds" in log, "0 skipped" in log) == (0, True, True), log
        assert len(world.receiver.requests) == 1

        with pods.running("agents", pods.guarded("agents")) as newest:
            newest.nft("delete", "table", "inet", "netpolicy")
            code, log = scheduled_run("broken")
        assert (code, "FAILED in callback, nftables" in log) == (1, True), log
        assert list(live_pods(Cluster(), SERVERS, labels("canary"))) == []

        assert CALLBACK_URL not in log + json.dumps(get("cronjob", "-n", SERVERS, "verify"))
        assert base64.b64decode(get("secret", "-n", SERVERS, "verify")["data"]["callback-url"]).decode() == CALLBACK_URL

        def rights(namespace):
            return kubectl("auth", "can-i", "--list", "-n", "agents", f"--as=system:serviceaccount:{namespace}:verify")

        assert ("pods/exec" in rights(SERVERS), "pods" in rights("agents")) == (True, False)
    left = get("cronjobs,roles,secrets", "-n", SERVERS)["items"]
    assert [each["metadata"]["name"] for each in left] == ["callback-guard.agents.denials"]
