"""A stack that the released version deployed is upgraded in place."""

import secrets

import pytest

from tests.lab import images, pods, release, workloads
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import get, import_image, kubectl
from tests.lab.sealed import SCRATCH
from tests.lab.stack import Stack
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL

pytestmark = pytest.mark.long

HOOKS = {"host": "hooks.partner.example"}
CONFIG = {
    "executor": {"image": release.AGENT, "replicas": 1},
    "partners": [HOOKS],
    "deny_cidrs": ["161.26.0.0/16"],
    "callback_url": CALLBACK_URL,
}


def released_command(*arguments):
    return release.python("-m", "netpolicy", *arguments)


def addresses(namespace):
    return {each["metadata"]["name"]: each["spec"]["clusterIPs"] for each in get("services", "-n", namespace)["items"]}


def test_an_upgrade_under_a_flow_of_callbacks_and_the_way_back(world, node, verify):
    import_image(images.agent(SCRATCH / "released.tar", release.source(), release.AGENT))
    stack = Stack("released")
    stack.configure(**CONFIG)
    with stack.as_released():
        stack.up()
    workloads.apply_agent("released", image=release.AGENT, patch_from=released_command)
    services, resources, running = (
        addresses("released-guard"),
        stack.resources(),
        pods.uids("released", name=workloads.NAME),
    )
    deployment = get("deployment", "-n", "released", "executor")["metadata"]["uid"]

    report = verify("--namespace", "released")
    assert report["failures"] == {}
    assert report["notes"][0].startswith("version 0.2.0 deployed this guard")

    with steady_flow(world, address_of("released")):
        with steady_flow(world, address_of("released", workloads.NAME)):
            stack.pulumi("preview")
            assert "the guard holds" in stack.up()
        assert addresses("released-guard") == services
        assert stack.resources() >= resources
        assert pods.uids("released", name=workloads.NAME) == running
        assert workloads.pod_security("released") == workloads.pod_security("released-guard") == "privileged"
        assert "handshake" not in workloads.replace_agent(world, "released").try_every_decoy()

        # The released client follows the policy file of this version.
        executors = pods.uids("released", name="executor")
        stack.configure(**CONFIG | {"partners": [HOOKS, {"host": "v4.partner.example"}]})
        assert "the guard holds" in stack.up()
        assert pods.uids("released", name="executor") == executors
        eventually(lambda: "result" in ask_agent(address_of("released"), "https://v4.partner.example/"), pause=1)
        assert deliver(world, address_of("released"), "v4.partner.example")

        with stack.as_released():
            stack.configure(**{key: value for key, value in CONFIG.items() if key != "callback_url"})
            stack.up("--refresh")
        assert addresses("released-guard") == services
        assert workloads.pod_security("released") == workloads.pod_security("released-guard") == "privileged"
        workloads.replace_agent(world, "released")
    assert get("deployment", "-n", "released", "executor")["metadata"]["uid"] == deployment
    stack.destroy()


@pytest.mark.parametrize("commit", [release.FIRST, release.LAST])
@pytest.mark.parametrize("made_by_the_guard", [True, False], ids=["its own namespace", "the user's namespace"])
def test_the_first_update_after_an_upgrade_deletes_nothing(node, made_by_the_guard, commit):
    name = f"kept-{secrets.token_hex(2)}"
    stack = Stack(name)
    if not made_by_the_guard:
        kubectl("create", "namespace", name)
    stack.configure(create_namespace=made_by_the_guard, direct_egress=True)
    with stack.as_released(commit):
        stack.up()
    survive = [workloads.keep_secret(each) for each in (name, f"{name}-guard")]

    stack.configure(namespace="default", create_namespace=False, direct_egress=True)
    assert f"this stack guards {name}, and cannot move" in stack.failed_up()
    stack.configure(create_namespace=False, direct_egress=True)
    stack.up()
    assert workloads.pod_security(name) == ("privileged" if made_by_the_guard else None)
    stack.destroy()
    assert [is_there() for is_there in survive] == [True, True]
    assert workloads.pod_security(name) is workloads.pod_security(f"{name}-guard") is None
