"""What an update keeps for the pods and workloads from before it."""

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.carry_over import earlier_images, earlier_paths, with_restarts_decided
from netpolicy.cluster.deployed import find_admitted_images, find_deployed
from netpolicy.cluster.running_pods import RunningPods, running_pods
from netpolicy.render.facts import EgressPath
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.pod_config import pod_files, read_pod_files
from netpolicy.render.text import checksum
from tests.unit.cluster.fake import deployed_cluster, executor_of, guard_of

HOOKS = {"host": "hooks.example.com", "cidrs": ["93.184.216.34"]}
DATABASE = {"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "tasks"}
BASE = {
    "partners": [HOOKS],
    "deny_cidrs": ["161.26.0.0/16"],
    "cluster_cidrs": ["35.9.0.0/16"],
    "exceptions": [DATABASE],
}
DIRECT = {"egress": "direct", "gateway": []}


def deploy(guard, previous=None):
    running = RunningPods(rules={checksum(previous.rules)} if previous else set())
    return read_pod_files(pod_files(with_restarts_decided(guard, previous, running)), "agents")


@pytest.mark.parametrize(
    ("change", "found", "with_gateway", "when_direct"),
    [
        ({}, {}, False, False),
        ({"partners": [HOOKS, {"host": "new.example.com", "cidrs": ["93.184.216.99"]}]}, {}, False, True),
        ({"partners": [HOOKS, {**HOOKS, "host": "alias.example.com"}]}, {}, False, False),
        ({"deny_cidrs": ["166.8.0.0/14"]}, {}, False, True),
        ({"deny_domains": ["corp.example.com"]}, {}, False, False),
        ({}, {"node_cidrs": ["35.1.2.3"]}, False, True),
        ({}, {"control_plane_cidrs": ["35.200.1.3"]}, False, True),
        ({"exceptions": [DATABASE | {"reason": "reworded"}]}, {}, False, False),
        ({"exceptions": [DATABASE | {"port": 6432}]}, {}, True, True),
        ({"exceptions": []}, {}, True, True),
        ({"cluster_cidrs": []}, {}, True, True),
    ],
    ids=str,
)
def test_what_restarts_executors(change, found, with_gateway, when_direct):
    for mode, restarts in (({}, with_gateway), (DIRECT, when_direct)):
        before = deploy(guard_of(Policy(**BASE), **mode))
        changed = guard_of(Policy(**BASE | change), **mode)
        after = deploy(changed.with_found(**found), before)
        assert (after.guard.carried.restart_mark != before.guard.carried.restart_mark) == restarts
        assert (checksum(before.rules) in (checksum(after.rules), *after.guard.carried.equivalent_rules)) != restarts


def test_images_in_use_are_kept_before_the_latest():
    running = RunningPods(users={"v1": ["CronJob nightly"]})
    assert earlier_images("v5", ["v4", "v3", "v2", "v1"], running, 2) == ("v4", "v1")
    assert earlier_images("v3", ["v4", "v3", "v2"], RunningPods(), 10) == ("v4", "v2")
    with pytest.raises(PolicyError, match="no room for v1, which CronJob nightly would need"):
        earlier_images("v2", ["v1"], running, 0)


def test_a_workload_without_pods_counts_as_a_user():
    cluster = deployed_cluster(guard := guard_of())
    job = {"spec": {"template": {"spec": executor_of(guard)["spec"]}}}
    cluster.add(manifest("CronJob", "nightly", "agents", spec={"jobTemplate": job}))
    assert running_pods(cluster, "agents").users == {"guard:1": ["CronJob nightly", "pod executor"]}


def test_admission_remembers_the_images_if_the_record_is_deleted():
    cluster = deployed_cluster(guard_of(earlier_images=["guard:0"]))
    cluster.delete(manifest("ConfigMap", "callback-guard", "agents"))
    assert find_admitted_images(cluster, "agents", find_deployed(cluster, "agents")) == ["guard:1", "guard:0"]


def test_an_earlier_way_out_stays_until_its_pods_are_gone():
    gateway, direct = EgressPath(egress="gateway"), EgressPath(egress="direct")
    first = deploy(guard_of())
    old_pods = RunningPods(rules={checksum(first.rules)})
    assert earlier_paths(direct, first, RunningPods()) == ()
    assert earlier_paths(direct, first, old_pods) == (gateway,)
    second = deploy(guard_of(egress="direct", earlier_paths=[gateway]), first)
    assert earlier_paths(direct, second, old_pods) == (gateway,)
    assert earlier_paths(direct, second, RunningPods(rules={checksum(second.rules)})) == ()
