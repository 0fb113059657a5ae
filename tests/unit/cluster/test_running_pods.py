"""Which workloads still need an image of the guard."""

from netpolicy.cluster.running_pods import running_pods
from tests.unit.cli.samples import BARE, GUARD, protected, workload
from tests.unit.cluster.fake import FakeCluster


def test_a_job_needs_its_image_until_it_has_finished():
    cluster = FakeCluster()
    for state in ("Suspended", "Complete", "Failed"):
        job = workload("Job", protected(BARE), state.lower(), namespace="agents")
        cluster.add(job | {"status": {"conditions": [{"type": state, "status": "True"}]}})
    cluster.add(workload("CronJob", protected(BARE), "nightly", namespace="agents"))
    cluster.add(workload("Deployment", BARE, "unguarded", namespace="agents"))
    assert running_pods(cluster, "agents").users == {GUARD.options.image: ["CronJob nightly", "Job suspended"]}
