"""Exceptions that name a Service, or a host whose address changes."""

import json

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.cluster.dependencies import stale_dependencies, with_dependencies
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, POLICY_FILE, RULES_FILE, manifest
from netpolicy.render.manifests import manifests
from netpolicy.render.pod import protect
from netpolicy.render.pod_config import read_pod_files
from tests.unit.cluster.fake import FakeCluster, guard_of

REDIS = {"service": "cache/redis", "reason": "tasks"}


def service(name="cache/redis", address="10.96.7.7", ports=({"port": 6379},), **spec):
    namespace, _, short = name.partition("/")
    spec = {"clusterIP": address, "clusterIPs": [address], "selector": {"app": short}, "ports": ports} | spec
    return manifest("Service", short, namespace, spec={key: value for key, value in spec.items() if value})


def cluster_with(*objects):
    cluster = FakeCluster()
    for each in objects:
        cluster.add(each)
    return cluster


def planned(cluster, *exceptions, previous=None, **facts):
    asked = guard_of(Policy(exceptions=exceptions), **facts)
    return Guard(asked.intent, with_dependencies(asked.facts, asked.intent, cluster, previous))


def files_of(guard):
    return manifests(guard).pod_config["data"]


def deployed(guard):
    return read_pod_files(files_of(guard), "agents")


def opened(guard):
    """The rules of the executors' NetworkPolicy that the exceptions add."""
    plain = manifests(guard_of()).network_policies[NAME]["spec"]["egress"]
    return [rule for rule in manifests(guard).network_policies[NAME]["spec"]["egress"] if rule not in plain]


def test_the_firewall_opens_the_service_and_the_networkpolicy_its_pods():
    guard = planned(cluster_with(service(ports=[{"port": 6379, "targetPort": "redis"}])), REDIS)
    assert "ip daddr 10.96.7.7 tcp dport 6379 accept" in files_of(guard)[RULES_FILE]
    pods = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "cache"}},
        "podSelector": {"matchLabels": {"app": "redis"}},
    }
    assert opened(guard) == [{"to": [pods], "ports": [{"protocol": "TCP", "port": "redis"}]}]


@pytest.mark.parametrize(("namespace", "bare"), [("cache", []), ("agents", ["redis"])])
def test_a_service_has_its_usual_names(namespace, bare):
    guard = planned(cluster_with(service(f"{namespace}/redis")), REDIS | {"service": f"{namespace}/redis"})
    names = [*bare, f"redis.{namespace}", f"redis.{namespace}.svc", f"redis.{namespace}.svc.cluster.local"]
    aliases = protect({"containers": []}, guard.policy, "guard")["hostAliases"]
    assert aliases == [{"ip": "10.96.7.7", "hostnames": names}]


def test_the_record_gives_the_same_guard_back():
    guard = planned(cluster_with(service()), REDIS)
    assert deployed(guard).guard.intent == guard.intent
    assert list(manifests(deployed(guard).guard)) == list(manifests(guard))
    listed = json.loads(files_of(guard)[POLICY_FILE])["exceptions"]
    assert {frozenset(each) for each in listed} == {frozenset({"host", "address", "port", "reason"})}


def test_a_missing_service_is_named():
    with pytest.raises(PolicyError, match="exceptions: Service cache/redis does not exist"):
        planned(FakeCluster(), REDIS)


def test_a_service_that_was_made_again_is_stale():
    before = deployed(planned(cluster_with(service()), REDIS))
    assert not list(stale_dependencies(cluster_with(service()), before))
    (line,) = stale_dependencies(cluster_with(service(address="10.96.8.8")), before)
    assert "has moved from 10.96.7.7 to 10.96.8.8" in line
