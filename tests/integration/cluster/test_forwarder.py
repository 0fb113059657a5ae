"""Under socket balancing the API server adds the forwarder exactly as `protect()` does."""

import pytest

from netpolicy.cluster.api import wait_for
from netpolicy.render.layout import FIREWALL, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.forwarder import FORWARDER
from netpolicy.render.pod.spec import protect
from tests.integration.cluster.admitting import INJECTION, admitted, pod, refusal
from tests.unit.cluster.fake import guard_of
from tests.unit.render.pod_cases import APP, BARE

GUARD = guard_of(namespace="balanced", injection=INJECTION, socket_balancing=True, pod_cidrs=["10.0.0.0/8"])
RESERVED = {"resources": {"limits": {"cpu": "1", "memory": "256Mi"}}}
SPECS = {
    "bare": BARE,
    "guaranteed": {"containers": [APP | RESERVED]},
    "with resources of the pod's own": BARE | RESERVED,
    "burstable": {"containers": [APP | {"resources": {"limits": {"cpu": "500m"}, "requests": {"cpu": "1m"}}}]},
    "with one that is declared": BARE | {"initContainers": [APP | {"name": FORWARDER} | RESERVED]},
    "with an older one": BARE | {"initContainers": [APP | {"name": "first"}, APP | {"name": FORWARDER}]},
}


@pytest.fixture(scope="module")
def balanced(cluster):
    cluster.create(manifest("Namespace", "balanced"))
    for each in reversed(manifests(GUARD).admission):
        cluster.create(each)
    wait_for(
        "injection",
        lambda: not refusal(cluster, "balanced", BARE) and "dnsConfig" in admitted(cluster, "balanced", BARE),
        60,
    )
    return cluster


@pytest.mark.parametrize("case", SPECS)
def test_both_ways_give_one_pod(balanced, case):
    injected = admitted(balanced, "balanced", SPECS[case])
    assert [each["name"] for each in injected["initContainers"][:2]] == [FIREWALL, FORWARDER]
    assert injected == admitted(balanced, "default", protect(SPECS[case], GUARD))


def test_a_guaranteed_pod_stays_so(balanced):
    assert balanced.create(pod("balanced", SPECS["guaranteed"]), dry_run=True)["status"]["qosClass"] == "Guaranteed"
