"""Admission gives the reasons that `refusals()` foretells, and keeps the label of older pods from all others."""

import pytest

from netpolicy.cluster.api import ClusterError, wait_for
from netpolicy.render.layout import NAME, PREDATES_LABEL, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.refusals import refusals
from tests.integration.cluster.admitting import GUARDS, pod, refusal
from tests.unit.cluster.fake import guard_of
from tests.unit.render.pod_cases import APP, BARE, REFUSED

SPARED = {"metadata": {"labels": {PREDATES_LABEL: "true"}}}


def advice(line):
    return line[line.index(" (") + 2 : -1]


@pytest.mark.parametrize(("spec", "metadata"), [case[:2] for case in REFUSED])
def test_the_reason_is_the_same_with_and_without_injection(cluster, spec, metadata):
    [line] = refusals(spec, GUARDS["simple"], metadata)
    for namespace in ("proxied", "validated"):
        assert advice(line) in refusal(cluster, namespace, spec, **metadata).partition("denied request: ")[2]


def test_all_reasons_come_at_once(cluster):
    spec = {"hostPID": True, "containers": [APP | {"securityContext": {"runAsUser": 0, "privileged": True}}]}
    assert refusal(cluster, "simple", spec).endswith("; ".join(map(advice, refusals(spec, GUARDS["simple"]))))
    assert len(refusals(spec, GUARDS["simple"])) == 3
    assert refusal(cluster, "default", spec) == ""


@pytest.mark.parametrize("subresource", ["", "status"])
def test_not_even_an_administrator_can_spare_a_guarded_pod(cluster, subresource):
    guarded = cluster.create(pod("simple", BARE, name=f"guarded{subresource}"))
    cluster.change(guarded, {"metadata": {"labels": {"other": "true"}}}, subresource)
    with pytest.raises(ClusterError, match="remove the label"):
        cluster.change(guarded, SPARED, subresource)


@pytest.mark.parametrize("door", ["pods/{}/binding", "bindings"])
def test_the_label_cannot_come_with_the_binding_to_a_node(cluster, door):
    """The API server copies a Binding's labels to its pod."""

    def labels_once_bound(namespace, labels):
        new = cluster.create(pod(namespace, BARE, name=NAME if door == "bindings" else "unbound"))
        name = new["metadata"]["name"]
        binding = {"metadata": {"name": name, "labels": labels}, "target": {"kind": "Node", "name": "node"}}
        try:
            cluster.request("POST", f"/api/v1/namespaces/{namespace}/{door.format(name)}", binding)
            return cluster.counterpart(new)["metadata"]["labels"]
        finally:
            cluster.request("DELETE", f"/api/v1/namespaces/{namespace}/pods/{name}", query={"gracePeriodSeconds": 0})

    assert labels_once_bound("default", {PREDATES_LABEL: "true"}) == {PREDATES_LABEL: "true"}
    assert labels_once_bound("simple", {"zone": "a"}) == {"zone": "a"}
    with pytest.raises(ClusterError, match="remove the label"):
        labels_once_bound("simple", {PREDATES_LABEL: "true"})


def test_a_pod_from_before_the_guard_lives_out_its_life(cluster, deployer):
    cluster.create(manifest("Namespace", "adopted"))
    spec = {"hostPID": True, "containers": [APP | {"securityContext": {"privileged": True}}]}
    old = cluster.create(pod("adopted", spec, finalizers=["example.com/tracking"]))
    admission = manifests(guard_of(namespace="adopted", adopting=True)).executor_admission
    for each in (*admission["pod-changes"], *admission["pods"]):
        cluster.create(each)
    wait_for("admission", lambda: "remove hostPID" in refusal(cluster, "adopted", spec, name="new"), 60)

    with pytest.raises(ClusterError, match="remove the label"):
        deployer.change(old, SPARED)
    cluster.change(old, SPARED)
    deployer.change(old, {"metadata": {"labels": {"role": "primary"}, "annotations": {"seen": "yes"}}})
    deployer.change(old, {"status": {"phase": "Running"}}, "status")
    debugger = APP | {"name": "debug", "securityContext": unprivileged()}
    with pytest.raises(ClusterError, match="older than the guard"):
        deployer.change(old, {"spec": {"ephemeralContainers": [debugger]}}, "ephemeralcontainers")
    deployer.delete(old)
    assert cluster.counterpart(old)["metadata"]["labels"] == {PREDATES_LABEL: "true", "role": "primary"}
    deployer.change(old, {"metadata": {"finalizers": None}})
    assert cluster.counterpart(old) is None
