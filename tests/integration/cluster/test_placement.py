"""The real scheduler spreads a server's replicas. The nodes exist only as objects."""

import secrets
import subprocess

import pytest

from netpolicy.cluster.api import wait_for
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.objects import manifests
from tests.lab import tools
from tests.unit.cluster.fake import guard_of

ROOM = {"cpu": "64", "memory": "256Gi", "pods": "110"}


@pytest.fixture(scope="module", autouse=True)
def _scheduler(kubeconfig):
    options = (f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0")
    with subprocess.Popen([tools.cluster_programs() / "bin/kube-scheduler", *options], stderr=subprocess.DEVNULL) as it:
        yield
        it.kill()


@pytest.mark.parametrize(
    ("zones", "chosen"), [(["", "", None], {0, 1}), (["a", "a", "a", "b", None], {3})], ids=["no zones", "zones"]
)
def test_a_rollouts_replicas_part_wherever_the_old_ones_are(cluster, zones, chosen):
    """The last node runs Windows. All the old replicas are on the last Linux one."""
    pool = f"pool-{secrets.token_hex(3)}"
    cluster.create(manifest("Namespace", pool))
    names = [f"{pool}-{number}" for number in range(len(zones))]
    for name, zone in zip(names, zones, strict=True):
        labels = {
            "pool": pool,
            "kubernetes.io/hostname": name,
            "kubernetes.io/os": "windows" if zone is None else "linux",
        }
        labels |= {"topology.kubernetes.io/zone": zone} if zone else {}
        node = cluster.create(manifest("Node", name, labels=labels, status={"allocatable": ROOM}))
        cluster.change(node, {"spec": {"taints": None}})
    gateway = manifests(guard_of(servers={"node_selector": {"pool": pool}})).servers["gateway"]
    template = gateway.deployment["spec"]["template"]

    def placed(name, revision, **spec):
        labels = template["metadata"]["labels"] | {"pod-template-hash": revision}
        pod = cluster.create(manifest("Pod", name, pool, labels, spec=template["spec"] | spec))
        return names.index(wait_for("the scheduler", lambda: cluster.counterpart(pod)["spec"].get("nodeName"), 60))

    for name in ("old-1", "old-2"):
        placed(name, "old", nodeName=names[-2])
    new = {placed(name, "new") for name in ("new-1", "new-2")}
    for name in names:
        cluster.delete(manifest("Node", name))
    assert len(new) == 2
    assert chosen <= new
