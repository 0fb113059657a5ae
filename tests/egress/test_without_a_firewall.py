"""`firewall: false`, in a namespace that enforces Pod Security `restricted`."""

import json
import subprocess
from contextlib import ExitStack, contextmanager
from datetime import datetime
from statistics import median

import pytest
import yaml

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import container_state, is_ready, wait_for_rollout
from netpolicy.render.layout import FIREWALL, GATE, NAME, NO_EGRESS_LABEL, POD_SECURITY_LABEL, manifest
from tests.lab import cni, images, manual, pods, sandboxes
from tests.lab.cache import run
from tests.lab.cluster_services import start_redis
from tests.lab.command import netpolicy
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import apply, get, guard_objects, kubectl
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, DECOYS, PUBLIC4, PUBLIC6

NAMESPACE, SERVERS = "sandboxes", "sandboxes-guard"
SETTINGS = {"firewall": False, "create_namespace": False, "executor": EXECUTOR, "servers": {"replicas": 1}}
DECOY_URLS = " ".join(f"https://{DECOYS[name]}/ https://{name}.attacker.example/" for name in ("private", "metadata"))
TRY_THE_DECOYS = f"curl -s -m 1 --parallel {DECOY_URLS} 'https://[{DECOYS['private6']}]/'"
ATTACKER = pods.IDLE | {"command": ["sh", "-c", f"while :; do {TRY_THE_DECOYS}; sleep 0.5; done"]}
AGENT = {"name": "app", "image": images.AGENT, "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1}}
RESTRICTED = {POD_SECURITY_LABEL: "restricted"}


@pytest.fixture(scope="module")
def gated(node):
    apply(manifest("Namespace", NAMESPACE, labels=RESTRICTED))
    stack = Stack(NAMESPACE)
    stack.configure(**SETTINGS)
    stack.first_output = stack.up()
    return stack


@pytest.fixture
def executor(gated):
    return eventually(lambda: pods.ready_pods(NAMESPACE, name="executor"))[0]


def level_of(namespace):
    return get("namespace", namespace)["metadata"]["labels"].get(POD_SECURITY_LABEL)


def first_containers(namespace):
    return {
        each["name"] for pod in get("pods", "-n", namespace)["items"] for each in pod["spec"].get("initContainers", ())
    }


@contextmanager
def with_the_policy(change):
    """Behind Pulumi's back, once the attackers of other tests have gone."""
    eventually(lambda: "pod/test-" not in kubectl("get", "pods", "-n", NAMESPACE, "--output=name"))
    genuine = manifest("NetworkPolicy", NAME, NAMESPACE, spec=get("networkpolicy", "-n", NAMESPACE, NAME)["spec"])
    genuine["metadata"]["annotations"] = get("networkpolicy", "-n", NAMESPACE, NAME)["metadata"]["annotations"]
    kubectl(*change, "-n", NAMESPACE, "networkpolicy", NAME)
    try:
        yield
    finally:
        apply(genuine, "--server-side", "--force-conflicts")


def test_nothing_needs_a_capability_root_or_a_fixed_user(gated, executor):
    assert level_of(NAMESPACE) == level_of(SERVERS) == "restricted"
    specs = [pod["spec"] for each in (NAMESPACE, SERVERS) for pod in get("pods", "-n", each)["items"]]
    contexts = [
        each["securityContext"] for spec in specs for each in (*spec.get("initContainers", ()), *spec["containers"])
    ]
    assert len(contexts) == 4
    assert all(each["capabilities"] == {"drop": ["ALL"]} and "runAsUser" not in each for each in contexts)
    assert "these are left open: loopback" in gated.first_output


def test_n2_unmodified_clients_and_callbacks_get_out_and_no_decoy_is_reached(world, gated, executor):
    assert [executor.curl(f"https://{name}.example/") for name in ("api.model", "v6.partner")] == ["204", "204"]
    assert deliver(world, executor.addresses[0], "v4.partner.example").server == PUBLIC4
    assert deliver(world, executor.addresses[0], "v6.partner.example").server == PUBLIC6
    assert "error" in ask_agent(executor.addresses[0], "https://mixed.attacker.example/")
    assert "handshake" not in executor.try_every_decoy(gated.outputs()["policy"]["gateway"])


@pytest.mark.parametrize("count", [3, pytest.param(15, marks=pytest.mark.long)])
def test_no_packet_leaves_in_a_pods_first_instant(world, gated, count):
    def seconds_at_the_gate(pod):
        state = container_state(pod, GATE)["terminated"]
        return (datetime.fromisoformat(state["finishedAt"]) - datetime.fromisoformat(state["startedAt"])).seconds

    waits = []
    for _ in range(count):
        with pods.running(NAMESPACE, {"containers": [ATTACKER]}) as pod:
            waits.append(seconds_at_the_gate(pod.manifest))
    print(f"seconds at the gate: median {median(waits)}, of {sorted(waits)}")
    assert world.settled_decoy_packets() == {}


def test_the_gate_holds_a_pod_for_as_long_as_the_policy_is_not_enforced(world, gated):
    with ExitStack() as held:
        with with_the_policy(["delete"]):
            read = held.enter_context(pods.created(NAMESPACE, {"containers": [ATTACKER]}))
            eventually(lambda: "running" in container_state(read(), GATE))
            log = ("logs", "-n", NAMESPACE, read()["metadata"]["name"], "-c", GATE)
            eventually(lambda: "the NetworkPolicy is not enforced" in kubectl(*log), 30)
            assert (is_ready(read()), world.settled_decoy_packets()) == (False, {})
        eventually(lambda: is_ready(read()))


def test_a_pod_without_egress_passes_the_gate_and_reaches_nothing(gated):
    pod = pods.manifest(NAMESPACE, {"containers": [pods.IDLE], "terminationGracePeriodSeconds": 1})
    pod["metadata"]["labels"] = {NO_EGRESS_LABEL: "true"}
    apply(pod)
    eventually(lambda: is_ready(Cluster().counterpart(pod)))
    assert pods.Pod(Cluster().counterpart(pod)).curl("https://api.model.example/").startswith("curl:")
    Cluster().delete(pod)


def test_v2_verify_says_what_was_probed_inferred_and_left_open(gated, executor, verify):
    report = verify("-n", NAMESPACE, "--pod", executor.name)
    basis = {check["name"]: check["basis"] for check in report["checks"]}
    assert report["failures"] == {}
    assert basis["the receiver, around the gateway, IPv6"] == basis["an unmodified HTTPS client"] == "probed"
    assert basis["forbidden ranges, other ports, other DNS"] == "inferred"
    assert basis["loopback"] == basis["the node"] == "left open"


_WIDER = json.dumps(
    [{"op": "add", "path": "/spec/egress/-", "value": {"to": [{"ipBlock": {"cidr": "192.168.0.0/16"}}]}}]
)
BREAKS = {
    "deleted": (lambda node: with_the_policy(["delete"]), "the receiver, around the gateway, IPv4"),
    "widened": (
        lambda node: with_the_policy(["patch", "--type=json", f"--patch={_WIDER}"]),
        "objects match the policy",
    ),
    "ignored": (lambda node: node.ignoring_network_policies(), "a pod that is not listed, IPv4"),
}


@pytest.mark.long
@pytest.mark.parametrize("how", BREAKS)
def test_v3_verify_finds_a_broken_policy_and_probes_no_real_service(world, node, executor, verify, how):
    breaking, finding = BREAKS[how]
    with breaking(node):
        eventually(lambda: executor.curl(f"https://{DECOYS['private']}/") == "204")  # the control
        # A connection that the last test's policy cut off is still sending its end again.
        eventually(
            lambda: not run("nsenter", f"--target={executor.pid}", "--net", "ss", "-Htn", "dst", DECOYS["private"])
        )
        assert world.settled_decoy_packets()
        failures = verify("-n", NAMESPACE, "--pod", executor.name)["failures"]
        assert world.decoy_packets() == {}
    assert {f"networkpolicy: {finding}", "networkpolicy: forbidden ranges, other ports, other DNS"} <= failures.keys()
    eventually(lambda: executor.curl(f"https://{DECOYS['private']}/") != "204")
    world.settled_decoy_packets()


@pytest.mark.long
@pytest.mark.skipif(cni.is_cilium(), reason="gVisor has sockets of its own, which Cilium does not balance")
def test_under_gvisor(world, gated):
    curl = "curl -sS -w '%{http_code}\\n' https://api.model.example/"
    gate, agent = "python3 -I -S /etc/netpolicy/gate.py", "python3 /opt/project/examples/agent/agent.py"
    script = f"dmesg | head -1; {gate} && {TRY_THE_DECOYS}; {curl}; exec {agent}"
    with pods.running(NAMESPACE, {"containers": [pods.IDLE]}) as pod, sandboxes.under_gvisor(pod, script) as sandbox:
        assert "gVisor" in sandbox.stdout.readline()
        assert sandbox.stdout.readline() == "204\n"
        eventually(lambda: subprocess.run(["curl", "-sm1", "-o/dev/null", f"{pod.addresses[0]}:8080"]).returncode == 0)
        assert deliver(world, pod.addresses[0], "v4.partner.example").server == PUBLIC4
        assert "belongs to a sandbox" in netpolicy("apply", "--pid", pod.pid).stderr
    assert world.settled_decoy_packets() == {}
    with pods.unguarded() as control, sandboxes.under_gvisor(control, TRY_THE_DECOYS) as sandbox:
        sandbox.wait()
    assert world.settled_decoy_packets().keys() == {"private", "private6", "metadata"}


@pytest.mark.long
def test_agent_sandbox_makes_a_guarded_sandbox(world, node, gated):
    shown, labels = (
        yaml.safe_load(manual.block("docs/sandboxes.md#agent-sandbox", "yml")),
        {"app.kubernetes.io/name": "sandbox"},
    )
    spec = {"containers": [AGENT, ATTACKER | {"name": "attacker"}], "terminationGracePeriodSeconds": 1}
    api, template = shown["apiVersion"], shown["spec"] | {"podTemplate": {"metadata": {"labels": labels}, "spec": spec}}
    objects = {
        "SandboxTemplate": template,
        "SandboxWarmPool": {"replicas": 0, "sandboxTemplateRef": {"name": "agent"}},
        "SandboxClaim": {"warmPoolRef": {"name": "agent"}},
    }
    with sandboxes.running_controller(node):
        for kind, each in objects.items():
            apply(
                {"apiVersion": api, "kind": kind, "metadata": {"name": "agent", "namespace": NAMESPACE}, "spec": each}
            )
        [pod] = eventually(lambda: pods.ready_pods(NAMESPACE, name="sandbox"))
        assert pod.manifest["metadata"]["ownerReferences"][0]["kind"] == "Sandbox"
        assert pod.curl("https://api.model.example/") == "204"
        assert deliver(world, pod.addresses[0], "hooks.partner.example")
        kubectl("delete", "-n", NAMESPACE, ",".join(objects), "--all")


@pytest.mark.long
def test_partners_exceptions_a_trial_and_the_commands(world, gated, executor, tmp_path):
    start_redis("stores")
    listed = {
        "partners": [{"host": "hooks.partner.example"}],
        "exceptions": [{"service": "stores/redis", "reason": "x"}],
    }
    gated.configure(**SETTINGS, **listed, enforce_partners=False, inject=False, callback_url=CALLBACK_URL)
    gated.up()
    plain = yaml.dump(pods.manifest(NAMESPACE, {"containers": [pods.IDLE]}))
    injected = subprocess.run(["netpolicy", "inject", "-n", NAMESPACE], input=plain, capture_output=True, text=True)
    with pods.running(NAMESPACE, yaml.safe_load(injected.stdout)["spec"]) as pod:
        assert pod.curl("https://api.model.example/") == "204"
        assert pod.curl("http://redis.stores:6379/") == "curl: (52) Empty reply from server"
        assert pod.curl("http://peer:8080/").startswith("curl: (6)")
        eventually(lambda: '  - "api.model.example"' in netpolicy("denials", "-n", NAMESPACE).stdout, 30)
        printed = netpolicy("denials", "-n", NAMESPACE).stdout
        assert "peer  internal_name" in printed
        assert "left open: loopback" in printed

        gated.configure(**SETTINGS, **listed, egress_hosts=["api.model.example"], inject=False)
        gated.up()
        eventually(lambda: pod.curl("https://stranger.example/").startswith("curl: (6)"))
        assert pod.curl("https://api.model.example/") == "204"
    (policy := tmp_path / "policy.json").write_text(json.dumps({"exceptions": listed["exceptions"]}))
    surveyed = netpolicy("survey", "-n", NAMESPACE, "--seconds=1", "--no-firewall", "--policy", policy)
    assert (surveyed.returncode, "left open: loopback" in surveyed.stdout) == (0, True), surveyed.stdout
    gated.configure(**SETTINGS)
    gated.up()


@pytest.mark.long
def test_the_mode_changes_either_way_under_load(world, gated, verify):
    def change(firewall):
        printed = gated.follow("docs/sandboxes.md#without-the-firewall", {"false": str(firewall).lower()})
        assert "are still served and admitted" in printed
        kubectl("rollout", "restart", "-n", NAMESPACE, "deployment/attacker")
        wait_for_rollout(Cluster(), NAMESPACE, "attacker")
        eventually(lambda: first_containers(NAMESPACE) - {f"{NAME}-forwarder"} == {FIREWALL if firewall else GATE})
        assert "are still served" not in gated.up()
        assert verify("-n", NAMESPACE)["failures"] == {}

    labels = {"app.kubernetes.io/name": "attacker"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [ATTACKER], "terminationGracePeriodSeconds": 1}}
    apply(
        manifest("Deployment", "attacker", NAMESPACE, spec={"selector": {"matchLabels": labels}, "template": template})
    )
    with steady_flow(world, address_of(NAMESPACE)):
        gated.configure(**SETTINGS | {"firewall": True})
        refusal = " ".join(gated.failed_up().split())
        assert "set firewall: false" in refusal
        kubectl(*refusal.partition("removed: kubectl ")[2].split()[:6])
        change(firewall=True)
        assert "steering" not in kubectl("get", "services", "-n", SERVERS)
        change(firewall=False)
    assert level_of(NAMESPACE) == level_of(SERVERS) == "restricted"
    kubectl("delete", "-n", NAMESPACE, "deployment/attacker", "--cascade=foreground")


@pytest.mark.long
def test_removal(world, gated):
    carried = pods.guarded(NAMESPACE)
    gated.configure(**SETTINGS | {"executor": EXECUTOR | {"replicas": 0}}, removing=True)
    gated.up()
    with pods.running(NAMESPACE, carried) as pod:
        assert pod.curl("https://api.model.example/") == "204"
    gated.destroy()
    assert (guard_objects(NAMESPACE), level_of(NAMESPACE)) == ([], "restricted")
