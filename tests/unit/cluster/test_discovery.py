"""What is read from a cluster, and what is asked of the operator."""

import socket
from ipaddress import ip_address

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.api import PAGE, ClusterError
from netpolicy.cluster.discovery import addresses_in_use, with_cluster_addresses
from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard
from netpolicy.render.layout import manifest
from tests.unit.cluster.fake import FakeCluster, node, running


@pytest.fixture
def cluster():
    return FakeCluster()


def discover(cluster, deny_api_host=True, **settings):
    intent = Policy(**settings)
    return with_cluster_addresses(
        Guard(intent, Options(namespace="a", image="i", egress="direct", deny_api_host=deny_api_host)), cluster
    )


def test_a_private_node_changes_nothing_and_a_public_one_is_denied(cluster):
    before = discover(cluster)
    cluster.add(node("private", "10.0.0.2", ["10.244.1.0/24"]))
    assert discover(cluster) == before
    cluster.add(node("public", "35.1.2.3"))
    assert before.policy.denial(ip_address("35.1.2.3")) is None
    assert discover(cluster).policy.denial(ip_address("35.1.2.3")) == "cluster"
    assert before.policy.denial(ip_address(cluster.host)) == "control_plane"


def test_the_families_are_those_of_pods_and_services(cluster):
    assert discover(cluster).found.families == (4,)
    cluster.add(node("both", "10.0.0.2", ["10.244.1.0/24", "fd00:244::/64"]))
    assert discover(cluster).found.families == (4, 6)


def test_an_untold_pod_range_is_asked_for(cluster):
    cluster.add(node("untold", "10.0.0.2", []))
    with pytest.raises(PolicyError, match="does not tell its pod range"):
        discover(cluster)
    assert discover(cluster, cluster_cidrs=["10.244.0.0/16"])


def test_the_pod_range_does_not_stand_in_for_an_untold_service_range(cluster):
    cluster.delete(manifest("ServiceCIDR", "kubernetes"))
    cluster.add(manifest("Service", "web", "shop", spec={"clusterIPs": ["34.118.224.7"]}))
    with pytest.raises(PolicyError, match=r"must hold the Service range.*Service shop/web has 34\.118\.224\.7"):
        discover(cluster, cluster_cidrs=["10.244.0.0/16"])
    assert discover(cluster, cluster_cidrs=["10.244.0.0/16", "34.118.224.0/20"])


def test_pods_are_read_a_page_at_a_time(cluster):
    for number in range(2 * PAGE + 1):
        cluster.add(running(f"pod-{number}", "shop", {}))
    owners = (
        owner for owner, _ in addresses_in_use(cluster, discover(FakeCluster()).options) if owner.startswith("pod")
    )
    assert next(owners) == "pod shop/pod-0"
    assert cluster.requests.count(("GET", "/api/v1/pods")) == 1
    assert len(set(owners)) == 2 * PAGE
    assert cluster.requests.count(("GET", "/api/v1/pods")) == 3


def test_a_shared_front_end_can_be_left_out_of_the_control_plane(cluster):
    cluster.add(
        manifest(
            "EndpointSlice",
            "api",
            "default",
            {"kubernetes.io/service-name": "kubernetes"},
            endpoints=[{"addresses": ["35.200.7.7"]}],
        )
    )
    policy = discover(cluster, deny_api_host=False).policy
    assert (policy.denial(ip_address(cluster.host)), policy.denial(ip_address("35.200.7.7"))) == (None, "control_plane")


def test_a_name_that_only_a_proxy_resolves_is_one_line_with_the_key(cluster, monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(ClusterError, match="If only a proxy knows it, set deny_api_host to false"):
        discover(cluster)
    assert discover(cluster, deny_api_host=False)
