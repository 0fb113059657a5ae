"""A stack takes over nothing of the user's, deletes nothing of theirs, and works on one cluster."""

import pytest

from netpolicy import Policy
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.discovery import with_cluster_addresses
from netpolicy.render.guard import Guard
from tests.lab import images, workloads
from tests.lab.apiserver import ADDRESS, SERVICE_RANGE, running_api_server
from tests.lab.node import STATE, get, guard_objects, kubectl
from tests.lab.stack import EXECUTOR, Stack

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def other_cluster(node):
    with running_api_server(emulating="1.32") as kubeconfig:
        yield kubeconfig


def test_what_exists_is_refused_before_any_change(node):
    stack = Stack("taken")
    kubectl("create", "namespace", "taken")
    is_there = workloads.keep_secret("taken")
    stack.configure()
    assert "namespace taken exists, and this stack did not make it; set create_namespace to false" in stack.failed_up()

    kubectl("create", "deployment", "-n", "taken", "executor", f"--image={images.BARE}", "--replicas=0")
    stack.configure(create_namespace=False, executor=EXECUTOR)
    assert "Deployment taken/executor exists, and this stack did not make it" in stack.failed_up()

    kubectl("label", "namespace", "taken", "pod-security.kubernetes.io/enforce=baseline")
    stack.configure(create_namespace=False)
    assert "Namespace taken: its Pod Security level refuses the firewall container" in stack.failed_up()
    assert guard_objects("taken") == []

    kubectl("create", "namespace", "taken-guard")
    assert "namespace taken-guard exists, and this stack did not make it" in stack.failed_up()
    stack.destroy()
    assert is_there()
    assert get("deployment", "-n", "taken", "executor")
    assert (workloads.pod_security("taken"), workloads.pod_security("taken-guard")) == ("baseline", None)


def test_namespaces_outlive_every_change_and_can_be_guarded_again(node, other_cluster, monkeypatch):
    stack = Stack("lasting")
    stack.configure(direct_egress=True)
    with monkeypatch.context() as patch:
        patch.setenv(
            "KUBECONFIG", f"{STATE / 'kubeconfig'}:{other_cluster}"
        )  # for kubectl and Pulumi, the first counts
        stack.up()
    assert SERVICE_RANGE not in stack.outputs()["policy"]["cluster_cidrs"]
    survive = [workloads.keep_secret(each) for each in ("lasting", "lasting-guard")]

    rival = Stack("rival")
    rival.configure(namespace="lasting")
    assert "was made by the stack a2a-callback-guard/lasting" in rival.failed_up()
    rival.destroy()

    with monkeypatch.context() as patch:
        patch.setenv("KUBECONFIG", str(other_cluster))
        stack.configure(direct_egress=True, cluster_cidrs=["10.244.0.0/16"])
        assert f"the cluster at {ADDRESS} lacks the namespace lasting-guard that this stack made" in stack.failed_up()
        assert guard_objects("lasting") == []

    stack.configure(direct_egress=True, create_namespace=False)
    stack.up("--expect-no-changes")
    stack.destroy()
    assert [is_there() for is_there in survive] == [True, True]
    assert workloads.pod_security("lasting") is workloads.pod_security("lasting-guard") is None
    assert guard_objects("lasting") == []

    stack.configure(direct_egress=True)
    stack.up()
    assert workloads.pod_security("lasting") == "privileged"
    stack.destroy()
    assert [is_there() for is_there in survive] == [True, True]


def test_the_providers_cluster_option_is_followed(node, other_cluster, monkeypatch):
    """The lab's credentials mean nothing to the other cluster, so getting there shows as a refusal."""
    monkeypatch.setenv("KUBECONFIG", f"{STATE / 'kubeconfig'}:{other_cluster}")
    stack = Stack("elsewhere")
    stack.configure()
    stack.pulumi("config", "set", "kubernetes:cluster", "other")
    assert "Unauthorized" in stack.failed_up()
    assert guard_objects("elsewhere") == []


def test_a_cluster_without_service_cidr_objects_still_tells_its_range(other_cluster):
    cluster = Cluster(str(other_cluster))
    assert list(cluster.list("ServiceCIDR")) == []
    found = with_cluster_addresses(
        Guard.for_review(Policy(cluster_cidrs=["10.244.0.0/16"]), "agents", "guard"), cluster
    ).found
    assert ([str(cidr) for cidr in found.service_cidrs], found.families) == ([SERVICE_RANGE], (4,))
