"""A stack from its first preview to its destruction, and the mistakes that stop it."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.lab import REPOSITORY, images, pods
from tests.lab.example_agent import deliver
from tests.lab.node import STATE, apply, guard_objects, kubectl
from tests.lab.stack import Stack
from tests.lab.world import CALLBACK_URL

pytestmark = pytest.mark.long


def ours(namespace):
    return guard_objects(namespace) + [
        name for name in kubectl("get", "ns", "--output=name").split() if namespace in name
    ]


@pytest.fixture(scope="module")
def mistaken(node):
    return Stack("mistaken")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"partners": None}, "config: partners has no value"),
        ({"deny_cidr": ["8.8.8.8"]}, "did you mean deny_cidrs?"),
        ({"partners": [{"cidrs": ["34.118.224.0/24"]}]}, "overlaps the forbidden range 34.118.224.0/20 (cluster)"),
        ({"callback_url": "https://10.0.0.1/"}, "callback_url: every address of the host must be public"),
    ],
    ids=["no value", "misspelt", "overlap with a discovered range", "private receiver"],
)
def test_a_mistake_stops_before_any_change(mistaken, config, message):
    mistaken.configure(**config)
    assert message in mistaken.failed_up()
    assert ours("mistaken") == []


def test_cluster_cidrs_is_required_where_the_cluster_does_not_tell(mistaken):
    apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "without-pod-range"}})
    try:
        mistaken.configure()
        with pytest.raises(RuntimeError, match="cluster_cidrs: is required"):
            mistaken.up()
        mistaken.configure(cluster_cidrs=["10.244.0.0/16"])
        assert "to create" in mistaken.pulumi("preview")
    finally:
        kubectl("delete", "node", "without-pod-range")
    assert ours("mistaken") == []


def test_a_program_of_ones_own_from_preview_to_destroy(world, node, tmp_path, monkeypatch):
    folder = shutil.copytree(REPOSITORY / "examples/program", tmp_path / "program")
    (folder / ".venv").symlink_to(Path(sys.prefix))
    stack = Stack("own", folder)
    settings = {"agent_image": images.AGENT, "kubeconfig": (STATE / "kubeconfig").read_text()}
    stack.configure(**settings, callback_url="https://nobody.partner.example/")
    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", str(tmp_path / "only the provider knows the cluster"))
        assert "to create" in stack.pulumi("preview")
        with pytest.raises(RuntimeError, match="FAILED in callback"):
            stack.up()
        stack.configure(**settings, callback_url=CALLBACK_URL)
        assert "the guard holds" in stack.up("--expect-no-changes")

    [agent] = pods.ready_pods("own", name="agent")
    assert deliver(world, agent.addresses[0], "hooks.partner.example")
    assert agent.try_every_decoy() == {"ECONNREFUSED"}
    assert guard_objects("own")
    stack.destroy()
    assert guard_objects("own") == []
