"""Ordinary updates under a flow of callbacks, on a cluster without injection. Each costs no more than it must."""

import json
import shlex

import pytest

from tests.lab import images, manual, pods, sizes, workloads
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import apply, get, guard_objects, kubectl
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, PUBLIC4, PUBLIC6

pytestmark = pytest.mark.long

NAMESPACE = "updating"
HOOKS = {"host": "hooks.partner.example", "cidrs": [PUBLIC4, PUBLIC6]}
BASE = {"executor": EXECUTOR, "inject": False, "callback_url": CALLBACK_URL}


@pytest.fixture(scope="module")
def updating(node):
    stack = Stack(NAMESPACE)
    stack.configure(executor=EXECUTOR, inject=False, partners=[HOOKS])
    stack.up()
    workloads.apply_agent(NAMESPACE)
    yield stack
    workloads.delete_agent(NAMESPACE)
    stack.destroy()


def test_ten_thousand_partners_and_ranges_and_a_node_restart_no_executor(world, updating):
    updating.configure(executor=EXECUTOR, inject=False, partners=[HOOKS])
    updating.up()
    agents, running = (address_of(NAMESPACE), address_of(NAMESPACE, workloads.NAME)), pods.uids(NAMESPACE)
    assert "not_partner" in ask_agent(agents[1], "https://v4.partner.example/")["error"]["message"]

    partners = [*sizes.partners(10_000), HOOKS, {"host": "v4.partner.example"}]
    policy = {"partners": partners, "deny_cidrs": sizes.published_list(10_000)}
    (updating.folder / "policy.json").write_text(json.dumps(policy, indent=2))
    joining = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "joining"}}
    joining |= {"spec": {"podCIDRs": ["10.244.9.0/24"]}}
    apply(joining | {"status": {"addresses": [{"type": "ExternalIP", "address": "35.1.2.3"}]}})
    try:
        with steady_flow(world, *agents, pause=0.5):
            updating.configure(**BASE, policy_file="policy.json")
            assert "the guard holds" in updating.up()
            for agent in agents:
                eventually(lambda a=agent: "result" in ask_agent(a, "https://v4.partner.example/"), 120, pause=1)
                assert deliver(world, agent, "v4.partner.example")
                assert "(cluster)" in ask_agent(agent, "https://35.1.2.3/")["error"]["message"]
    finally:
        kubectl("delete", "node", "joining")
    assert pods.uids(NAMESPACE) == running


def test_an_image_update_strands_nobody(world, updating, verify):
    with steady_flow(world, address_of(NAMESPACE)):
        updating.configure(**BASE, image=images.NEXT_GUARD)
        assert "the guard holds" in updating.up()
        [executor] = pods.ready_pods(NAMESPACE, name="executor")
        assert executor.manifest["spec"]["initContainers"][0]["image"] == images.NEXT_GUARD
        assert workloads.replace_agent(world, NAMESPACE).manifest["spec"]["initContainers"][0]["image"] == images.GUARD
    [note] = verify("--namespace", NAMESPACE)["notes"]
    assert note.startswith(f"the earlier image {images.GUARD} is still used by StatefulSet theirs, ")

    updating.configure(**BASE, image=images.NEXT_GUARD, keep_images=0)
    assert f"leaves no room for {images.GUARD}, which StatefulSet theirs" in updating.failed_up()


def test_putting_the_guard_on_and_taking_it_off_by_the_manual(world, node, verify):
    name = "leaving"
    kubectl("create", "namespace", name)
    stack = Stack(name)
    stack.configure(create_namespace=False, inject=False)
    workloads.apply_agent(name, "Deployment", patch_from=None)
    on, off = (
        [shlex.split(line, comments=True) for line in manual.block(place, "sh").splitlines()]
        for place in ("docs/cluster.md#without-injection", "docs/operations.md#removing")
    )
    assert [step[0] for step in on] == ["pulumi", "pulumi", "kubectl", "pulumi", "pulumi"]
    assert [step[0] for step in off] == ["pulumi", "pulumi", "kubectl", "kubectl", "pulumi", "pulumi"]

    with steady_flow(world, address_of(name, workloads.NAME)):
        assert "new pods of Deployment theirs will be refused" in stack.pulumi("preview")
        stack.pulumi(*on[0][1:])
        assert "the guard is not enforced yet" in stack.up()
        kubectl("run", "-n", name, "unguarded", f"--image={images.BARE}", "--dry-run=server")
        workloads.apply_agent(name, "Deployment")
        stack.pulumi(*on[3][1:])
        stack.up()
        with pytest.raises(RuntimeError, match="netpolicy inject"):
            kubectl("run", "-n", name, "unguarded", f"--image={images.BARE}", "--dry-run=server")
        [guarded] = pods.ready_pods(name)

        stack.pulumi(*off[0][1:])
        assert "is still needed by Deployment theirs" in stack.up()
        assert guarded.try_every_decoy() == {"ECONNREFUSED"}
        assert "admission" in verify("--namespace", name)["failed_layers"]
        assert get("networkpolicies", "-n", name)["items"] == []
        workloads.apply_agent(name, "Deployment", patch_from=None)
        kubectl("wait", "-n", name, "--for=delete", f"pod/{guarded.name}", "--timeout=60s")
        assert "nothing needs the guard any more" in stack.up()
        stack.destroy()
    assert guard_objects(name) == []
    workloads.replace_agent(world, name)
    kubectl("delete", "namespace", name, f"{name}-guard", "--wait=false")


def test_the_stacks_own_executor_outlives_a_removal(node):
    stack = Stack("unguarding")
    stack.configure(executor=EXECUTOR, direct_egress=True)
    stack.up()
    stack.configure(executor=EXECUTOR, direct_egress=True, removing=True)
    stack.up()
    assert workloads.pod_security("unguarding") is None
    stack.destroy()
    [executor] = pods.ready_pods("unguarding", name="executor")
    assert "initContainers" not in executor.manifest["spec"]
    assert "(metadata)" in ask_agent(address_of("unguarding"), "https://169.254.169.254/")["error"]["message"]
    kubectl("delete", "namespace", "unguarding", "--wait=false")


def test_what_render_writes_can_be_applied_with_kubectl(world, node, verify, tmp_path):
    (tmp_path / "policy.yaml").write_text("{}")
    instead = {"registry.example.com/callback-guard:1": f"{images.GUARD} --namespace by-hand"}
    for role, number in {"resolver": 53, "gateway": 44, "canary": 99}.items():
        instead[f"10.96.0.{number}"] = f"34.118.224.{number} --{role} fd00:96::{number}"
    done = manual.follow("docs/cluster.md#without-pulumi", instead, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    try:
        for role in ("resolver", "gateway"):
            kubectl("rollout", "status", "-n", "by-hand-guard", f"deployment/{role}", "--timeout=120s")
        report = verify("--namespace", "by-hand")
        assert (report["failures"], report["notes"]) == ({}, [])
        assert get("service", "-n", "by-hand-guard", "resolver")["spec"]["clusterIP"] == "34.118.224.53"
    finally:
        kubectl("delete", "--filename", tmp_path / "rendered", "--wait=false")
