"""Each kind of drift is named under its layer, and another version is not called drift."""

import json

import pytest

from netpolicy import Policy
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.running_pods import running_pods
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.schedule import surroundings
from netpolicy.verify.drift import drift_checks
from netpolicy.verify.notes import notes_on
from tests.unit.cluster.fake import deployed_cluster, executor_of, guard_of, node, running

DATABASE = {"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "tasks"}
BINDING = "ValidatingAdmissionPolicyBinding", "callback-guard.agents.pods"


@pytest.fixture
def cluster():
    return deployed_cluster(guard_of())


def failures(cluster, intended=None):
    checks = drift_checks(cluster, read_deployed(cluster, "agents"), intended)
    return [f"{check.layer}: {check.detail}" for check in checks if check.status == "fail"]


def notes(cluster):
    return list(notes_on(read_deployed(cluster, "agents"), running_pods(cluster, "agents")))


def mounted_by(cluster, role):
    name = cluster.get("Pod", role, "agents-guard")["spec"]["volumes"][0]["configMap"]["name"]
    return cluster.get("ConfigMap", name, "agents-guard")


def from_version(cluster, version):
    files = cluster.get("ConfigMap", "callback-guard", "agents")["data"]
    record = json.loads(files["deployment.json"])
    files["deployment.json"] = json.dumps(record | {"facts": record["facts"] | {"version": version, "new": 1}})


IN_ANY_VERSION = {
    "policy: node new has 35.1.2.3": lambda c: c.add(node("new", "35.1.2.3")),
    "nftables: plain is not guarded": lambda c: c.add(running("plain", "agents", {})),
    "nftables: old is on an older policy": lambda c: c.add(executor_of(guard_of(Policy(exceptions=[DATABASE])), "old")),
    "networkpolicy: agents/all widens it": lambda c: c.add(
        manifest("NetworkPolicy", "all", "agents", spec={"egress": [{}]})
    ),
    "networkpolicy: NetworkPolicy agents/callback-guard is missing": lambda c: c.delete(
        manifest("NetworkPolicy", "callback-guard", "agents")
    ),
    "admission: ": lambda c: c.get(*BINDING)["spec"].update(validationActions=["Audit"]),
}
IN_THIS_VERSION = {
    "networkpolicy: NetworkPolicy agents-guard/gateway was changed": lambda c: c.get(
        "NetworkPolicy", "gateway", "agents-guard"
    )["spec"].update(egress=[{}]),
    "gateway: gateway has another config": lambda c: mounted_by(c, "gateway")["data"].update({"forbidden4.map": ""}),
    "resolver: resolver runs another image": lambda c: c.get("Pod", "resolver", "agents-guard")["spec"]["containers"][
        0
    ].update(image="mine"),
    "networkpolicy: agents-guard/verify widens it": lambda c: c.add(
        manifest("NetworkPolicy", "verify", "agents-guard", spec={"podSelector": {}, "egress": [{}]})
    ),
    "resolver: Service agents-guard/resolver is missing": lambda c: c.delete(
        manifest("Service", "resolver", "agents-guard")
    ),
}


def test_what_was_rendered_has_no_drift(cluster):
    cluster.add(manifest("NetworkPolicy", "theirs", "agents", spec={"ingress": [{}]}))
    for each in surroundings("agents", [443]):
        cluster.add(each)
    assert (failures(cluster, Policy()), notes(cluster)) == ([], [])
    assert failures(cluster, Policy(deny_cidrs=["161.26.0.0/16"])) == ["policy: deny_cidrs differs"]


def test_another_way_to_the_api_server_is_no_drift_unless_it_is_not_denied(cluster):
    cluster.host = "127.0.0.1"
    assert failures(cluster, Policy()) == []
    cluster.host = "35.200.7.7"
    assert "policy: control_plane_cidrs differs" in failures(cluster, Policy())


@pytest.mark.parametrize("expected", IN_ANY_VERSION | IN_THIS_VERSION)
def test_drift(cluster, expected):
    (IN_ANY_VERSION | IN_THIS_VERSION)[expected](cluster)
    [found] = failures(cluster)
    assert found.startswith(expected)


@pytest.mark.parametrize("version", ["0.1.9", "9.0.0"])
def test_another_version_is_named_and_its_objects_are_no_drift(cluster, version):
    from_version(cluster, version)
    mounted_by(cluster, "gateway")["data"]["haproxy.cfg"] = "as that version renders it"
    cluster.get("NetworkPolicy", "gateway", "agents-guard")["spec"]["ingress"] = []
    assert failures(cluster) == []
    assert notes(cluster)[0].startswith(f"version {version} deployed this guard")


@pytest.mark.parametrize("expected", IN_ANY_VERSION)
def test_another_version_hides_no_hole(cluster, expected):
    from_version(cluster, "9.0.0")
    IN_ANY_VERSION[expected](cluster)
    [found] = failures(cluster)
    assert found.startswith(expected)


def test_users_of_other_images_are_named():
    cluster = deployed_cluster(guard_of(image="guard:2", earlier_images=["guard:1"]))
    cluster.add(executor_of(guard_of(), "behind"))
    cluster.add(executor_of(guard_of(image="guard:0"), "stranded"))
    assert failures(cluster) == []
    assert notes(cluster) == [
        "the earlier image guard:1 is still used by pod behind",
        "the image guard:0 is not admitted, so new pods are refused for pod stranded",
    ]


def test_a_guard_that_is_being_removed_does_not_hold():
    assert failures(deployed_cluster(guard_of(removing=True))) == ["admission: no: the guard is being removed"]
