"""What the firewall opens where the CNI balances Services inside the socket."""

import re
from ipaddress import ip_address

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.balancing import warnings_on_ranges
from netpolicy.cluster.planning import planned_guard
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.table import contains
from netpolicy.render.facts import Found, Options
from netpolicy.render.guard import Guard, egress_of
from netpolicy.render.layout import FIREWALL, POLICY_FILE, RULES_FILE, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.manifests.pod_config import pod_files, read_pod_files
from netpolicy.render.pod.forwarder import FORWARDER
from netpolicy.render.pod.spec import protect
from netpolicy.render.workloads.editing import container_names, merge_patch
from tests.unit.cluster.fake import SERVICES, FakeCluster, node, running

REDIS = {"service": "stores/redis", "reason": "Tasks"}
PODS = {"namespace": "stores", "labels": {"app": "any"}}


def planned(cluster=None, previous=None, balancing=True, direct=False, **settings):
    intent = Policy.parse(settings)
    egress = egress_of(intent, direct=direct)
    addresses = {role: found for role, found in SERVICES.items() if role != "gateway" or egress == "gateway"}
    options = Options(namespace="agents", image="guard:1", egress=egress, socket_balancing=balancing, inject=False)
    return planned_guard(cluster or FakeCluster(), Guard(intent, options, Found(**addresses)), previous, RunningPods())


def deployed(guard):
    return read_pod_files(pod_files(guard), "agents")


def open_to_pods(rules):
    return [found.strip("{} ") for found in re.findall(r"@pods4 .*dport (.*) accept", rules)]


def with_redis(*ports, told=None):
    cluster = FakeCluster()
    spec = {"clusterIP": "10.96.0.7", "clusterIPs": ["10.96.0.7"], "selector": {"app": "redis"}, "ports": list(ports)}
    cluster.add(manifest("Service", "redis", "stores", spec=spec))
    cluster.add(manifest("EndpointSlice", "redis-1", "stores", {"kubernetes.io/service-name": "redis"}, ports=told))
    return cluster


def test_the_pod_ranges_are_open_on_rare_ports_alone():
    rendered = manifests(planned())
    assert open_to_pods(rendered.pod_config["data"][RULES_FILE]) == ["61253", "61243, 61244", "61201, 61202"]
    assert open_to_pods(rendered.servers["gateway"].files[RULES_FILE]) == ["61253"]
    ports = [(each["port"], each["targetPort"]) for each in rendered.services["gateway"]["spec"]["ports"]]
    assert ports == [(8443, 61243), (8444, 61244)]


def test_other_clusters_get_none_of_it_and_clients_see_no_difference():
    unknown, off, on = (pod_files(planned(balancing=each)) for each in (None, False, True))
    assert unknown[RULES_FILE] == off[RULES_FILE] != on[RULES_FILE]
    assert "pods4" not in off[RULES_FILE]
    assert off[POLICY_FILE] == on[POLICY_FILE]


def test_the_record_gives_the_same_guard_back():
    guard = planned(with_redis({"port": 6379}), exceptions=[REDIS])
    assert deployed(guard).guard.policy == guard.policy
    assert pod_files(deployed(guard).guard) == pod_files(guard)


@pytest.mark.parametrize(("declared", "opened"), [([], "10.0.0.0/8"), (["10.244.0.0/16"], "10.244.0.0/16")])
def test_a_new_node_changes_nothing(declared, opened):
    cluster = FakeCluster()
    before = planned(cluster, cluster_cidrs=declared)
    cluster.add(node("second", "10.0.0.2", ["10.244.1.0/24"]))
    assert planned(cluster, cluster_cidrs=declared).found == before.found
    assert list(map(str, before.found.pod_cidrs)) == [opened]
    assert list(warnings_on_ranges(before)) == []


def test_a_range_that_looks_public_should_be_declared():
    cluster = FakeCluster()
    cluster.add(node("second", "10.0.0.2", ["2600:1f14:1::/64"]))
    guard = planned(cluster)
    [warning] = warnings_on_ranges(guard)
    assert "2600:1f14:1::/64" in warning


def test_a_cni_with_a_pool_of_its_own():
    cluster = FakeCluster()
    cluster.add(running("dns", "kube-system", {}))["status"]["podIPs"] = [{"ip": "172.20.0.4"}]
    assert contains(planned(cluster).policy.pod_ranges, ip_address("172.20.9.9"))


def test_metadata_and_the_control_plane_are_cut_out():
    cluster = FakeCluster()
    cluster.add(node("second", "10.0.0.2", ["fd00:10::/64"]))
    ranges = planned(cluster, control_plane_cidrs=["10.0.0.9"]).policy.pod_ranges
    inside = [contains(ranges, ip_address(a)) for a in ("10.0.0.8", "fd00:10::1", "10.0.0.9", "fd00:ec2::254")]
    assert inside == [True, True, False, False]


@pytest.mark.parametrize(
    ("settings", "port"),
    [
        ({"proxy": {"address": "10.96.0.8", "port": 80, "pods": PODS | {"port": 3128}}}, "3128"),
        ({"exceptions": [{"host": "db", "address": "10.96.0.8", "port": 5432, "pods": PODS, "reason": "x"}]}, "5432"),
        ({"exceptions": [{"host": "db.example", "address": "10.30.0.8", "port": 5432, "reason": "x"}]}, None),
    ],
)
def test_only_what_is_behind_a_service_opens_its_pods_port(settings, port):
    opened = {each for each in open_to_pods(deployed(planned(**settings)).rules) if not each.startswith("612")}
    assert opened == {port} - {None}


def test_a_named_port_keeps_its_number_while_there_is_no_pod():
    port = {"name": "main", "port": 80, "targetPort": "redis"}
    first = deployed(planned(with_redis(port, told=[{"name": "main", "port": 6379}]), exceptions=[REDIS]))
    assert "6379" in open_to_pods(first.rules)
    assert deployed(planned(with_redis(port), first, exceptions=[REDIS])).rules == first.rules
    with pytest.raises(PolicyError, match="no pod to tell the number of its port redis"):
        planned(with_redis(port), exceptions=[REDIS])


def test_n5_nothing_opens_a_way_for_port_443():
    both = [{"name": f"p{port}", "port": port, "targetPort": 8080} for port in (80, 443)]
    with pytest.raises(PolicyError, match="port 443 of Service stores/redis leads to port 8080 too"):
        planned(with_redis(*both), exceptions=[REDIS])
    with pytest.raises(PolicyError, match="the pods of the proxy listen on port 443"):
        manifests(planned(proxy={"address": "10.96.0.8", "port": 3128, "pods": PODS | {"port": 443}}))


def test_without_a_cluster_the_ranges_must_be_listed():
    def reviewed(**settings):
        guard = Guard.for_review(Policy.parse(settings), "agents", "guard:1")
        return deployed(guard.with_found(socket_balancing=True))

    assert list(map(str, reviewed(cluster_cidrs=["10.244.0.0/16"]).guard.policy.pod_ranges)) == ["10.244.0.0/16"]
    with pytest.raises(PolicyError, match="list them in cluster_cidrs"):
        reviewed()


def test_the_forwarder_comes_second_and_once_and_goes_when_it_is_not_needed():
    def names(spec):
        return [each["name"] for each in spec["initContainers"]]

    plain = {"containers": [{"name": "app"}], "initContainers": [{"name": "migrate"}]}
    guarded = protect(plain, planned())
    assert names(guarded) == [FIREWALL, FORWARDER, "migrate"]
    assert protect(guarded, planned()) == guarded
    for without in (planned(balancing=False), planned(direct=True)):
        assert names(protect(guarded, without)) == [FIREWALL, "migrate"]
    patch = merge_patch("Pod", {"name": "a"}, container_names(guarded), guarded, planned())
    assert patch["spec"]["initContainers"][:2] == guarded["initContainers"][:2]
