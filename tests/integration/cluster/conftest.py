"""One API server for these tests, with no node."""

import pytest

from netpolicy.cluster.api import Cluster, wait_for
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.objects import manifests
from tests.integration.cluster.admitting import GUARDS, another_teams_policy, refusal
from tests.lab.apiserver import running_api_server
from tests.unit.render.pod_cases import BARE


@pytest.fixture(scope="package")
def kubeconfig():
    options = ("--allow-privileged", "--authorization-mode=RBAC", "--feature-gates=PodTopologyLabelsAdmission=true")
    with running_api_server(*options) as path:
        yield path


@pytest.fixture(scope="package")
def cluster(kubeconfig):
    """With the admission policies of `GUARDS` in force."""
    cluster = Cluster(str(kubeconfig))
    for name in ("gvisor", "sandboxed"):
        cluster.create(manifest("RuntimeClass", name, handler="runsc"))
    for namespace in ("staged", "gated", "rooted", "large", "proxied", "simple", "validated"):
        cluster.create(manifest("Namespace", namespace))
        for each in reversed(manifests(GUARDS[namespace]).admission):
            cluster.create(each)
    for each in another_teams_policy():
        cluster.create(each)
    # Policies are loaded in the order of their creation, and these two came last of their kinds.
    wait_for("validation", lambda: refusal(cluster, "validated", BARE), 60)
    wait_for("injection", lambda: not refusal(cluster, "simple", BARE), 60)
    return cluster


@pytest.fixture(scope="package")
def deployer(cluster, kubeconfig):
    """May do anything to pods, and nothing else."""
    rights, name = "/apis/rbac.authorization.k8s.io/v1", {"metadata": {"name": "deployer"}}
    rule = {"apiGroups": [""], "resources": ["pods", "pods/status", "pods/ephemeralcontainers"], "verbs": ["*"]}
    cluster.request("POST", f"{rights}/clusterroles", name | {"rules": [rule]})
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "deployer"},
        "subjects": [{"kind": "User", "name": "deployer"}],
    }
    cluster.request("POST", f"{rights}/clusterrolebindings", name | binding)
    deployer = Cluster(str(kubeconfig))
    deployer._client.set_default_header("Impersonate-User", "deployer")
    return deployer
