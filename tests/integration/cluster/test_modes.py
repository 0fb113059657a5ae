"""Admission for the two modes, for root, and for the reader of the firewall's record."""

import pytest

from netpolicy.cluster.api import ClusterError
from netpolicy.render.layout import FIREWALL, GATE, STAND_IN, labels
from netpolicy.render.pod.containers import with_net_admin
from netpolicy.render.pod.reader import reader
from tests.integration.cluster.admitting import admitted, pod, protected, refusal
from tests.unit.render.pod_cases import APP, BARE

AS_IT_COMES = {"labels": labels(STAND_IN)}


def test_each_mode_turns_the_others_pod_into_its_own(cluster):
    for namespace, other, ours in (("gated", "simple", GATE), ("simple", "gated", FIREWALL)):
        carried = protected(other, BARE)
        wanted = admitted(cluster, "default", protected(namespace, carried))
        assert admitted(cluster, namespace, carried) == wanted
        assert [each["name"] for each in wanted["initContainers"]] == [ours]


def test_the_gate_is_refused_unless_the_operator_chose_it(cluster):
    assert f"must be {FIREWALL}" in refusal(cluster, "simple", protected("gated", BARE), **AS_IT_COMES)
    assert refusal(cluster, "gated", protected("simple", BARE), **AS_IT_COMES) == ""


def test_a_second_container_of_ours_is_refused(cluster):
    for first, second in (("gated", FIREWALL), ("simple", GATE)):
        spec = protected(first, BARE)
        spec["initContainers"].append(APP | {"name": second, "securityContext": with_net_admin()})
        assert "the first init container must be" in refusal(cluster, "gated", spec, **AS_IT_COMES)


@pytest.mark.parametrize(
    "change",
    [{"command": ["true"]}, {"args": ["x"]}, {"securityContext": with_net_admin()}, {"restartPolicy": "Always"}],
)
def test_the_gate_cannot_be_altered(cluster, change):
    spec = protected("gated", BARE)
    spec["initContainers"][0] |= change
    assert f"{GATE} must not be altered" in refusal(cluster, "gated", spec, **AS_IT_COMES)


def test_gvisor_is_known_by_its_handler_too(cluster):
    spec = BARE | {"runtimeClassName": "sandboxed"}
    assert "firewall: false" in refusal(cluster, "rooted", spec)
    assert admitted(cluster, "gated", spec)["initContainers"][0]["name"] == GATE


@pytest.mark.parametrize(
    ("context", "words"),
    [
        ({"runAsUser": 0, "capabilities": {"add": ["CHOWN", "SETUID"]}}, ""),
        *(({"capabilities": {"add": [each]}}, "add none but") for each in ("NET_RAW", "NET_ADMIN", "BPF", "net_raw")),
        ({"allowPrivilegeEscalation": True}, "remove privileged"),
    ],
)
def test_root_gets_nothing_that_touches_the_network(cluster, context, words):
    refused = refusal(cluster, "rooted", {"containers": [APP | {"securityContext": context}]})
    assert (words in refused, bool(refused)) == (True, bool(words))


def test_root_cannot_keep_net_raw(cluster):
    spec = protected("rooted", BARE)
    spec["containers"][0]["securityContext"]["capabilities"]["drop"].remove("NET_RAW")
    assert "capabilities.drop: [NET_ADMIN, NET_RAW]" in refusal(cluster, "rooted", spec, **AS_IT_COMES)


@pytest.fixture(scope="module")
def add(cluster):
    """Gives admission's refusal of an ephemeral container in a pod whose firewall has been loaded."""
    made = cluster.create(pod("simple", BARE, name="read"))
    ended = {"name": FIREWALL, "state": {"terminated": {"exitCode": 0}}}
    cluster.change(made, {"status": {"initContainerStatuses": [ended]}}, "status")

    def add(container):
        path, patch = (
            "/api/v1/namespaces/simple/pods/read/ephemeralcontainers",
            {"spec": {"ephemeralContainers": [container]}},
        )
        try:
            cluster.request("PATCH", path, patch, {"dryRun": "All"}, "application/strategic-merge-patch+json")
        except ClusterError as error:
            return str(error)
        return ""

    yield add
    cluster.delete(made)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "debugger"},
        {"image": APP["image"]},
        {"command": ["nft", "flush", "ruleset"]},
        {"args": ["x"]},
        {"env": [{"name": "PATH", "value": "/tmp"}]},
        {"targetContainerName": "app"},
        {"terminationMessagePath": "/usr/sbin/nft"},
        {"volumeMounts": [{"name": "callback-guard", "mountPath": "/usr/sbin"}]},
        {"securityContext": with_net_admin() | {"capabilities": {"add": ["NET_ADMIN"]}}},
        {"securityContext": with_net_admin() | {"seccompProfile": {"type": "Unconfined"}}},
    ],
)
def test_only_the_very_reader_gets_net_admin(add, change):
    assert add(reader(1, "guard:1")) == ""
    assert "denied request" in add(reader(1, "guard:1") | change)
