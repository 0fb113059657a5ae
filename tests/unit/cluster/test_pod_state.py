"""Waiting for a rollout, and saying why it does not come."""

import pytest

from netpolicy.cluster import pod_state
from netpolicy.cluster.api import ClusterError
from netpolicy.render.layout import manifest
from tests.unit.cluster.fake import FakeCluster, running


def cluster_with(status, **container):
    cluster = FakeCluster()
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}}
    counts = dict.fromkeys(("replicas", "updatedReplicas", "availableReplicas"), 2) | {"observedGeneration": 7}
    cluster.add(manifest("Deployment", "web", "shop", spec=spec, status=counts | status))["metadata"]["generation"] = 7
    pod = cluster.add(running("web-1", "shop", {}, {"app": "web"}))
    pod["status"] |= {"conditions": [], "containerStatuses": [{"name": "app", **container}]}
    return cluster


@pytest.mark.parametrize(
    ("status", "container", "cause"),
    [
        ({"replicas": 3}, {"state": {"waiting": {"reason": "ErrImagePull", "message": "no gaurd"}}}, "no gaurd"),
        ({"observedGeneration": 6}, {"restartCount": 1}, "container app of pod web-1 was restarted"),
        ({"updatedReplicas": 0, "conditions": [{"type": "ReplicaFailure", "message": "exceeded quota"}]}, {}, "quota"),
    ],
)
def test_a_stuck_rollout_gives_its_cause(monkeypatch, status, container, cause):
    monkeypatch.setattr(pod_state, "STUCK_SECONDS", -1)
    pod_state.wait_for_rollout(cluster_with({}, **container), "shop", "web", impatient=True)
    with pytest.raises(ClusterError, match=f"Deployment shop/web does not roll out: .*{cause}"):
        pod_state.wait_for_rollout(cluster_with(status, **container), "shop", "web", impatient=True)
