"""Exceptions that name a Service, or a host whose address changes."""

import json
from ipaddress import ip_address, ip_network

import pytest
from typer.testing import CliRunner

from netpolicy import Policy, PolicyError
from netpolicy.cli.app import app
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.cluster.dependencies import stale_dependencies, with_dependencies
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, POLICY_FILE, PREDATES_LABEL, RULES_FILE, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.manifests.pod_config import read_pod_files
from netpolicy.render.pod.spec import protect
from netpolicy.render.text import checksum
from netpolicy.verify.drift import drift_checks
from netpolicy.verify.notes import notes_on_what_stays
from netpolicy.verify.report import Status
from tests.unit.cluster.fake import FakeCluster, deployed_cluster, guard_of, running
from tests.unit.render.pod_cases import guard_with

REDIS = {"service": "cache/redis", "reason": "tasks"}
DATABASE = {"host": "db.acme.example", "port": 5432, "cidrs": ["10.20.0.0/16"], "reason": "tasks"}


def service(name="cache/redis", address="10.96.7.7", ports=({"port": 6379},), **spec):
    namespace, _, short = name.partition("/")
    spec = {"clusterIP": address, "clusterIPs": [address], "selector": {"app": short}, "ports": ports} | spec
    return manifest("Service", short, namespace, spec={key: value for key, value in spec.items() if value})


def cluster_dns():
    return service("kube-system/kube-dns", "10.96.0.10", [{"port": 53}, {"port": 53, "protocol": "UDP"}])


def endpoints(address, port=6379):
    body = {"endpoints": [{"addresses": [address]}], "ports": [{"port": port}]}
    return manifest("EndpointSlice", "redis-1", "cache", {"kubernetes.io/service-name": "redis"}, **body)


def cluster_with(*objects):
    cluster = FakeCluster()
    for each in objects:
        cluster.add(each)
    return cluster


def planned(cluster, *exceptions, previous=None, **facts):
    asked = guard_of(Policy(exceptions=exceptions), **facts)
    return with_dependencies(asked, cluster, previous and previous.guard)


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
    aliases = protect({"containers": []}, guard)["hostAliases"]
    assert aliases == [{"ip": "10.96.7.7", "hostnames": names}]


def test_a_cluster_with_a_domain_of_its_own():
    corefile = {"Corefile": ".:53 {\n  kubernetes k8s.acme.example in-addr.arpa {\n  }\n}"}
    guard = planned(cluster_with(service(), manifest("ConfigMap", "coredns", "kube-system", data=corefile)), REDIS)
    assert "redis.cache.svc.k8s.acme.example" in guard.cluster_names.services


def test_the_record_gives_the_same_guard_back():
    guard = planned(cluster_with(service(), cluster_dns()), DATABASE, REDIS)
    assert (deployed(guard).guard.intent, deployed(guard).guard.policy) == (guard.intent, guard.policy)
    assert list(manifests(deployed(guard).guard)) == list(manifests(guard))


def test_no_exception_reaches_the_clients_file():
    assert "exceptions" not in files_of(planned(cluster_with(service()), DATABASE, REDIS))[POLICY_FILE]


def test_closed_ports_of_a_service_stay_closed():
    ports = [{"port": 6379}, {"port": 9121}, {"port": 443, "targetPort": 8443}, {"port": 8443, "targetPort": 443}]
    cluster = cluster_with(service(ports=[*ports, {"port": 53}, {"port": 8125, "protocol": "UDP"}]))
    for entry, expected in ((REDIS, [6379, 9121]), (REDIS | {"port": 9121}, [9121])):
        guard = planned(cluster, entry)
        assert [peer.port for peer in guard.firewall_policy.exceptions] == expected
        assert [each["port"] for rule in opened(guard) for each in rule["ports"]] == expected


ON_THE_NODE = running("redis", "cache", {"hostNetwork": True}, {"app": "redis"})


@pytest.mark.parametrize(
    ("objects", "change", "error"),
    [
        ([], {}, "cache/redis does not exist"),
        ([service(ports=[{"port": 443}, {"port": 53}])], {}, "has no port to open: port 443 is never an exception"),
        ([service(ports=[{"port": 80, "targetPort": "tls"}]), endpoints("10.244.0.5", 443)], {}, "80 leads to 443"),
        ([service(ports=[{"port": 8125, "protocol": "UDP"}])], {}, "none is TCP"),
        ([service()], {"port": 6380}, "has no TCP port 6380; it has 6379"),
        ([service(selector=None), endpoints("169.254.169.254")], {}, r"\(metadata\), which is never opened"),
        ([service(), endpoints(FakeCluster.host)], {}, r"\(control_plane\), which is never opened"),
        ([service(), ON_THE_NODE], {}, "on their nodes' own network"),
        ([service(address=None, clusterIPs=None, type="ExternalName", externalName="a.example")], {}, "for a.example"),
    ],
)
def test_a_service_that_cannot_be_opened(objects, change, error):
    with pytest.raises(PolicyError, match=f"^exceptions: Service.*{error}"):
        planned(cluster_with(*objects), REDIS | change)


@pytest.mark.parametrize(
    ("unusual", "rule"),
    [(service(address="None"), "{ 10.0.0.0/8 } tcp dport 6380"), (service(selector=None), "10.244.0.5 tcp dport 6380")],
)
def test_the_error_for_another_kind_of_service_holds_an_entry_that_works(unusual, rule):
    cluster = cluster_with(unusual, endpoints("10.244.0.5", 6380), cluster_dns())
    with pytest.raises(PolicyError, match="write instead") as error:
        planned(cluster, REDIS)
    entry = json.loads(str(error.value).partition("spells it: ")[2])
    assert entry["host"] == "redis.cache.svc.cluster.local"
    assert f"ip daddr {rule} accept" in files_of(planned(cluster, entry))[RULES_FILE]


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        (REDIS | {"service": "redis"}, "is not namespace/name"),
        (REDIS | {"port": 443}, "port 443 is never an exception"),
        (REDIS | {"host": "redis"}, "unknown key 'host'"),
        (DATABASE | {"port": 53}, "port 53 is never an exception"),
        (DATABASE | {"address": "10.0.0.5"}, "exactly one of the keys service, address and cidrs"),
        (DATABASE | {"host": "*.acme.example"}, "is not a hostname"),
        (DATABASE | {"cidrs": []}, "cidrs: .* at least 1"),
        (DATABASE | {"cidrs": ["169.254.169.254"]}, "only addresses that are never opened"),
        (DATABASE | {"cidrs": ["127.0.0.0/8"]}, "only addresses that are never opened"),
        (DATABASE | {"cidrs": ["fd20::/64"]}, "speaks IPv4 alone"),
        (DATABASE | {"host": "db.internal"}, "only the cluster's DNS knows db.internal"),
    ],
)
def test_a_bad_entry(entry, error):
    with pytest.raises(PolicyError, match=error):
        manifests(planned(FakeCluster(), Policy.parse({"exceptions": [entry]}).exceptions[0]))


def test_no_range_opens_metadata_or_the_control_plane():
    guard = planned(FakeCluster(), DATABASE | {"cidrs": ["0.0.0.0/0", "::/0"]}, families=[4, 6])
    [peer] = guard.firewall_policy.exceptions
    blocks = [ip_network(each["ipBlock"]["cidr"]) for rule in opened(guard) for each in rule["to"]]
    closed = ["169.254.169.254", "168.63.129.16", "fd00:ec2::254", "64:ff9b::a9fe:a9fe", "127.0.0.1", FakeCluster.host]
    for ranges in (guard.firewall_policy.ranges_of(peer), guard.policy.moving_ranges[peer.host], blocks):
        held = [each for each in ("10.20.0.5", *closed) if any(ip_address(each) in network for network in ranges)]
        assert held == ["10.20.0.5"]


def test_a_name_that_now_moves_loses_its_alias_and_skips_the_proxy():
    policy = Policy(exceptions=[DATABASE], proxy={"address": "10.30.0.8", "port": 3128})
    aliases = [{"ip": "10.20.0.5", "hostnames": [DATABASE["host"]]}]
    spec = protect({"containers": [{"name": "app"}], "hostAliases": aliases}, guard_with(policy))
    assert spec["hostAliases"] == []
    assert {"name": "NO_PROXY", "value": "localhost,db.acme.example"} in spec["containers"][0]["env"]


@pytest.mark.parametrize("entry", [REDIS, DATABASE | {"host": "db.internal"}])
def test_what_only_a_cluster_knows_is_not_rendered_without_one(entry):
    with pytest.raises(PolicyError, match="has to be read from the cluster; add --discover"):
        manifests(Guard.for_review(Policy(exceptions=[entry]), "agents", "guard"))


@pytest.mark.parametrize(
    ("now", "line"),
    [
        ([service(address="10.96.8.8")], "has moved from 10.96.7.7 to 10.96.8.8: run pulumi up, then restart the pods"),
        ([service(ports=[{"port": 6380}])], "has other ports now: run pulumi up, then restart the pods"),
        ([service(selector={"app": "valkey"})], "selects other pods now: run pulumi up"),
        ([], "does not exist; create it first, or remove its exception"),
    ],
)
def test_a_service_that_has_changed_is_stale(now, line):
    before = deployed(planned(cluster_with(service()), REDIS))
    assert stale_dependencies(cluster_with(service()), before.guard) == []
    assert stale_dependencies(cluster_with(*now), before.guard) == [f"Service cache/redis {line}"]


def test_verify_sees_a_stale_service_and_one_that_is_not_deployed():
    guard = planned(cluster_with(service()), REDIS)
    cluster = deployed_cluster(guard)

    def failures(intended):
        return [each.detail for each in drift_checks(cluster, deployed(guard), intended) if each.status is Status.FAIL]

    cluster.add(service())
    assert failures(guard.intent) == []
    assert failures(Policy(exceptions=[REDIS, REDIS | {"service": "cache/other"}])) == ["exceptions differs"]
    assert failures(Policy(exceptions=[REDIS, DATABASE])) == ["exceptions differs"]
    cluster.add(service(selector={"app": "valkey"}))
    assert failures(None) == ["Service cache/redis selects other pods now: run pulumi up"]


def test_a_service_that_is_gone_does_not_hold_up_the_removal():
    before = deployed(planned(cluster_with(service()), REDIS))
    assert planned(FakeCluster(), REDIS, previous=before, removing=True).policy == before.guard.policy


def updated(previous, cluster, *exceptions, pods=None):
    """`pods` are the guards under which the running pods started."""
    rules = {checksum(files_of(each)[RULES_FILE]) for each in (filter(None, [previous]) if pods is None else pods)}
    guard = planned(cluster, *exceptions)
    return with_restarts_decided(guard, previous and deployed(previous), RunningPods(rules=rules))


@pytest.mark.parametrize(
    ("now", "exceptions", "restarts"),
    [
        (service(), [DATABASE | {"reason": "reworded"}, REDIS], False),
        (service(), [REDIS, DATABASE, DATABASE | {"host": "replica.acme.example"}], False),
        (service(selector={"app": "valkey"}), [REDIS, DATABASE], False),
        (service(address="10.96.8.8"), [REDIS, DATABASE], True),
        (service(), [REDIS, DATABASE | {"cidrs": ["10.20.0.0/15"]}], True),
        (service(), [DATABASE], True),
    ],
)
def test_what_restarts_pods(now, exceptions, restarts):
    before = updated(None, cluster_with(service()), REDIS, DATABASE)
    after = updated(before, cluster_with(now), *exceptions)
    assert (after.carried.restart_mark != before.carried.restart_mark) == restarts


def test_a_changed_exception_serves_the_older_pods_until_they_are_gone():
    def ports(guard):
        return [each["port"] for rule in opened(deployed(guard).guard) for each in rule["ports"]]

    cluster, pooled = FakeCluster(), DATABASE | {"port": 6432}
    first = updated(None, cluster, DATABASE)
    second = updated(first, cluster, pooled)
    assert ports(second) == ports(updated(second, cluster, pooled, pods=[first, second])) == [6432, 5432]
    assert "older pods still reach db.acme.example" in next(notes_on_what_stays(second, RunningPods()))
    assert ports(updated(second, cluster, pooled)) == ports(updated(first, cluster, pooled, pods=[])) == [6432]
    assert ports(updated(first, cluster)) == ports(updated(second, cluster, pods=[first])) == []


def test_pods_from_before_the_guard_are_held_by_no_policy_and_no_ingress_is_closed():
    policies = manifests(planned(cluster_with(service()), REDIS, adopting=True)).network_policies.values()
    without_egress, spec = [each["spec"] for each in policies if each["metadata"]["namespace"] == "agents"]
    assert spec["policyTypes"] == without_egress["policyTypes"] == ["Egress"]
    assert {"key": PREDATES_LABEL, "operator": "DoesNotExist"} in spec["podSelector"]["matchExpressions"]


def test_a_followed_name_may_be_asked_of_the_cache_on_the_node():
    rules = manifests(planned(cluster_with(cluster_dns()), DATABASE)).network_policies["resolver"]["spec"]["egress"]
    assert {"matchLabels": {"k8s-app": "node-local-dns"}} in [peer.get("podSelector") for peer in rules[-1]["to"]]


@pytest.mark.parametrize(
    ("target", "category", "layers"),
    [
        ("https://redis.cache/", "cluster", "client nftables networkpolicy gateway"),
        ("https://redis.cache.svc.cluster.local/", "internal_name", "client nftables networkpolicy gateway"),
        ("https://DB.acme.example./", "private", "client nftables networkpolicy gateway"),
        ("10.20.0.5", "private", "client nftables networkpolicy gateway"),
        ("https://db.acme.example:5432/", "port", "client gateway"),
        ("https://10.20.0.5:5433/", "port", "client nftables networkpolicy gateway"),
    ],
)
def test_check_credits_only_the_layers_that_stay_closed(target, category, layers, tmp_path):
    (file := tmp_path / "policy.json").write_text(json.dumps({"exceptions": [REDIS, DATABASE]}))
    done = CliRunner().invoke(app, ["check", "--json", "--offline", "--policy", str(file), target])
    [finding] = json.loads(done.stdout)
    assert (done.exit_code, finding["category"], finding["layers"]) == (1, category, layers.split())
    assert "to the pod, never to a callback" in finding["rule"]
