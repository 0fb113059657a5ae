"""One node for the whole run, and on it the stack `agents`, which each test leaves as it found it."""

import json

import pytest

from tests.lab import cni, pods
from tests.lab.command import netpolicy
from tests.lab.node import running_node
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.world import CALLBACK_URL, running_world

collect_ignore = ["test_kubernetes_upgrade.py", *([] if cni.is_cilium() else ["test_cilium.py"])]


@pytest.fixture(scope="session")
def world():
    with running_world() as world:
        yield world


@pytest.fixture(scope="session")
def node(world):
    with running_node(cni.chosen()) as node:
        yield node


@pytest.fixture(autouse=True)
def _no_decoy_is_reached(world, node):
    """In every test. One with a control reads, and so resets, the counters itself."""
    yield
    assert world.decoy_packets() == {}
    node.check()


@pytest.fixture(scope="session")
def stack(node):
    stack = Stack("agents")
    stack.configure(executor=EXECUTOR, deny_cidrs=["161.26.0.0/16"], callback_url=CALLBACK_URL)
    stack.first_output = stack.up()
    return stack


@pytest.fixture(scope="session")
def deployed(stack):
    """The policy's settings, with what the deployment added."""
    return stack.outputs()["policy"]


@pytest.fixture
def executor(stack):
    [pod] = pods.ready_pods("agents", name="executor")
    return pod


@pytest.fixture(scope="session")
def control(node):
    with pods.unguarded() as pod:
        yield pod


@pytest.fixture(scope="session")
def verify():
    """`netpolicy verify`'s report, with its failures by name."""

    def verify(*options):
        done = netpolicy("verify", "--json", "--callback-url", CALLBACK_URL, *options)
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 1)
        failed = {f"{c['layer']}: {c['name']}": c["detail"] for c in report["checks"] if c["status"] == "fail"}
        return report | {"failures": failed}

    return verify


@pytest.fixture(scope="session")
def changing(node):
    """A second stack, `changing`, which each test deploys as it needs it."""
    return Stack("changing")
