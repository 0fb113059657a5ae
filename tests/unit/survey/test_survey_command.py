"""The command, against a cluster in memory whose pods answer with made-up files."""

import json
import struct
from ipaddress import ip_address
from pathlib import Path

import pytest

from infra.config import parse_stack_config
from netpolicy.cluster import api
from netpolicy.cluster.api import ClusterError
from netpolicy.render.layout import PREDATES_LABEL, manifest
from tests.unit.cluster.fake import FakeCluster, node, running

REDIS = {"app": "redis"}


class Channel:
    """Answers as the survey's script does. Without files, the container has no shell."""

    def __init__(self, files):
        self.files, self.answer = files, ""

    def write_stdin(self, line):
        for name in line.split()[1:] if self.files else ():
            self.answer += f"\n{name}\n{self.files.get(name, '')}"
        self.answer += "\nend of the answer\n"

    def is_open(self):
        return self.files is not None

    def read_all(self):
        answer, self.answer = self.answer, ""
        return answer

    def update(self, timeout):
        pass

    def close(self):
        pass


class Surveyed(FakeCluster):
    injects = True

    def __init__(self):
        super().__init__()
        self.files = {}
        self.namespace = self.add(manifest("Namespace", "agents"))
        self.service("redis", "10.96.0.7", [6379, 443], ["10.244.0.20"])
        self.service("kube-dns", "10.96.0.10", [53], namespace="kube-system")

    def serves(self, kind, version):
        return self.injects

    def create(self, new, *, dry_run=False):
        """The kubelet's verdict on a trial pod."""
        stored, image = super().create(new, dry_run=dry_run), new["spec"]["containers"][0].get("image")
        if image == "untried:1" and not dry_run:
            self.delete(stored)
            raise ClusterError("exceeded quota", 403)
        refused = {"waiting": {"message": "container has runAsNonRoot and image has non-numeric user (node)"}}
        state = refused if image == "named:1" else {"terminated": {}}
        stored["status"] = {"containerStatuses": [{"name": "trial", "state": state}]}
        return stored

    def stream(self, verb, namespace, pod, container, **options):
        return Channel(self.files[pod])

    def service(self, name, address, ports, endpoints=(), namespace="cache", target=None, selector=REDIS):
        listed = [{"name": f"p{port}", "port": port, "targetPort": target or port} for port in ports]
        spec = {"clusterIP": address, "clusterIPs": [address], "ports": listed}
        labels = {"kubernetes.io/service-name": name}
        members = [{"addresses": [each], "hostname": f"{name}-{n}"} for n, each in enumerate(endpoints)]
        served = [{"name": each["name"], "port": each["targetPort"]} for each in listed]
        self.add(
            manifest("EndpointSlice", name, namespace, labels, addressType="IPv4", endpoints=members, ports=served)
        )
        for each in endpoints if selector else ():
            pod = self.add(running(f"at-{each}", namespace, {"containers": []}, selector))
            pod["status"]["podIPs"] = [{"ip": each}]
        return self.add(manifest("Service", name, namespace, spec=spec | ({"selector": selector} if selector else {})))

    def pod(self, *flows, name="agent", uid=1000, owner=None, **spec):
        """`flows` are such as "tcp 10.96.0.7 6379"."""
        pod = self.add(running(name, "agents", {"containers": [{"name": "app", "image": f"{name}:1"}], **spec}))
        pod["status"]["containerStatuses"] = [{"name": "app", "state": {"running": {}}}]
        pod["metadata"]["ownerReferences"] = owned_by(owner) if owner else []
        files = self.files[name] = {"status": f"Uid:\t{uid}\t{uid}\n", "resolv.conf": "nameserver 10.96.0.10\n"}
        for table, address, port in map(str.split, flows):
            packed = ip_address(address).packed
            far = "".join(f"{word:08X}" for word in struct.unpack(f"<{len(packed) // 4}I", packed))
            files[table] = files.get(table, "") + f"0: 0900F40A:9C40 {far}:{int(port):04X} 01 \n"
        return pod


def owned_by(owner):
    return [dict(zip(("kind", "name"), owner.split(), strict=True), controller=True)]


@pytest.fixture
def cluster(monkeypatch):
    cluster = Surveyed()
    monkeypatch.setattr(api, "Cluster", lambda *_: cluster)
    return cluster


@pytest.fixture
def survey(netpolicy, cluster):
    def survey(**policy):
        Path("policy.json").write_text(json.dumps(policy))
        code, out, errors = netpolicy("survey", "--seconds", 0, "--json", "--policy", "policy.json")
        assert out, errors
        report = json.loads(out)
        assert code == (0 if report["ok"] else 1)
        return report

    return survey


def test_lookups_and_public_https_break_nothing(cluster, survey):
    cluster.pod("udp 10.96.0.10 53", "tcp 10.96.0.10 53", "tcp 93.184.216.34 443")
    report = survey()
    assert (report["ok"], report["watched"], report["exceptions"]) == (True, ["Pod agent"], [])
    assert report["public_https"] == {"93.184.216.34": ["Pod agent"]}
    assert "egress_hosts" in report["notes"][0]


@pytest.mark.parametrize(
    ("flow", "entry"),
    [
        ("tcp 10.96.0.7 6379", {"service": "cache/redis", "port": 6379}),
        ("tcp 127.0.0.1 9090", {"host": "localhost", "address": "127.0.0.1", "port": 9090}),
        ("tcp6 ::1 9090", {"host": "localhost", "address": "::1", "port": 9090}),
        ("tcp 10.9.0.5 5432", {"host": "address-10-9-0-5.internal", "address": "10.9.0.5", "port": 5432}),
        ("tcp 93.184.216.34 25", {"host": "address-93-184-216-34.internal", "address": "93.184.216.34", "port": 25}),
    ],
)
def test_the_exception_that_is_printed_opens_the_flow(cluster, survey, netpolicy, flow, entry):
    cluster.pod(flow)
    cluster.pod(flow, name="worker")
    report = survey()
    assert (report["ok"], report["exceptions"]) == (False, [entry | {"reason": "Used by Pod agent, Pod worker"}])
    assert survey(exceptions=report["exceptions"])["ok"]
    stack = {"guard:image": "guard:1", "guard:exceptions": json.dumps(report["exceptions"])}
    assert [peer.port for peer in parse_stack_config("guard", stack).exceptions] == [entry["port"]]

    text = netpolicy("survey", "--seconds", 0)[1]
    Path("pasted.yaml").write_text(text[text.index("exceptions:\n") :].partition("\n\n")[0])
    assert netpolicy("survey", "--seconds", 0, "--policy", "pasted.yaml")[0] == 0


def test_an_exception_opens_its_own_port_and_needs_the_pods_of_a_service(cluster, survey):
    cluster.pod("tcp 10.96.0.7 6379")
    entry = {"host": "redis.cache", "address": "10.96.0.7", "port": 6379, "reason": "cache"}
    pods = {"pods": {"namespace": "cache", "labels": REDIS}}
    assert [survey(exceptions=[each])["ok"] for each in (entry, entry | pods | {"port": 1}, entry | pods)] == [0, 0, 1]


def test_a_headless_service_is_opened_by_name_for_the_whole_pod_range(cluster, survey):
    cluster.service("peers", "None", [6379], ["10.244.0.20", "10.244.0.21"])
    cluster.pod("tcp 10.244.0.20 6379", "tcp 10.244.0.21 6379")
    whole, first, second = entries = survey()["exceptions"]
    assert [each["host"].removesuffix("peers.cache.svc.cluster.local") for each in entries] == [
        "",
        "peers-0.",
        "peers-1.",
    ]
    assert (whole["cidrs"], whole["pods"]) == (["10.244.0.0/16"], {"namespace": "cache", "labels": REDIS})
    assert survey(cluster_cidrs=["10.240.0.0/12"])["exceptions"][0]["cidrs"] == ["10.240.0.0/12"]
    assert survey(exceptions=[whole])["ok"]
    assert survey(exceptions=[first, second])["ok"]
    assert not survey(exceptions=[first])["ok"]
    assert not survey(exceptions=[whole | {"pods": {"namespace": "cache", "labels": {"app": "other"}}}])["ok"]


def test_a_pod_range_is_not_widened_into_public_addresses(cluster, survey):
    cluster.add(node("first", "10.0.0.1", ["34.1.2.0/24"]))
    cluster.service("peers", "None", [6379], ["34.1.2.3"])
    cluster.pod("tcp 34.1.2.3 6379")
    assert survey()["exceptions"][0]["cidrs"] == ["34.1.2.0/24"]


def test_a_managed_database_is_open_within_its_ranges(cluster, survey):
    cluster.pod("tcp 10.9.0.5 5432")
    entry = {"host": "db.example.com", "port": 5432, "reason": "tasks"}
    assert [survey(exceptions=[entry | {"cidrs": [cidr]}])["ok"] for cidr in ("10.9.0.0/24", "10.9.1.0/24")] == [1, 0]


@pytest.mark.parametrize(
    ("flow", "destination", "advice"),
    [
        ("tcp 10.96.0.7 443", "Service cache/redis", "another port"),
        ("tcp 10.9.0.5 443", "a private address", "another port"),
        ("tcp 127.0.0.1 443", "the pod itself", "another port"),
        ("tcp 10.96.0.8 8443", "Service cache/tls", "leads to 443"),
        ("tcp 10.96.0.7 1234", "Service cache/redis", "no TCP port 1234"),
        ("tcp 10.96.0.9 5432", "Service cache/outside", "selects no pods"),
        ("udp 8.8.8.8 53", "a public host", "/etc/resolv.conf"),
        ("udp 10.96.0.7 6379", "Service cache/redis", "TCP alone"),
        ("tcp 169.254.169.254 80", "metadata", "projected service account token"),
        ("tcp 35.200.1.2 443", "control_plane", "another namespace"),
        ("tcp 10.0.0.1 8126", "node first", "internalTrafficPolicy"),
        ("tcp 10.244.0.20 6379", "pod cache/at-10.244.0.20", "Dial Service cache/redis"),
        ("tcp 10.244.0.99 6379", "a pod that is gone", "Dial its Service"),
        ("tcp 10.9.0.80 6379", "the external address of Service cache/tls", "Dial tls.cache"),
    ],
)
def test_a_flow_that_can_have_no_exception_gets_advice(cluster, survey, flow, destination, advice):
    tls = cluster.service("tls", "10.96.0.8", [8443], target=443)
    tls["status"] = {"loadBalancer": {"ingress": [{"ip": "10.9.0.80"}, {"hostname": "lb.example.com"}]}}
    cluster.service("outside", "10.96.0.9", [5432], ["10.9.0.5"], selector=None)
    cluster.pod(flow)
    report = survey()
    [denial] = report["denied"]
    assert denial["destination"].startswith(destination)
    assert advice in denial["advice"]
    assert (report["ok"], report["exceptions"]) == (False, [])


def test_public_hosts_under_partners(cluster, survey):
    cluster.pod("tcp 93.184.216.34 443")
    assert survey(partners=[{"cidrs": ["93.184.216.0/24"]}])["ok"]
    assert "egress_hosts" in survey(partners=[{"cidrs": ["93.184.217.0/24"]}])["denied"][0]["advice"]
    by_name = {"partners": [], "egress_hosts": ["api.example.com"]}
    assert "enforce_partners: false" in survey(**by_name)["denied"][0]["advice"]
    assert survey(**by_name, enforce_partners=False)["ok"]


def test_ports_chosen_at_random_need_one_exception(cluster, survey):
    cluster.pod("tcp 127.0.0.1 40001", "tcp 127.0.0.1 40002", "tcp6 ::1 50003")
    [entry] = survey()["exceptions"]
    assert (entry["port"], survey(exceptions=[entry])["ok"]) == ("1024-65535", True)


def test_a_workload_is_named_by_its_controller_and_refused_with_the_reason(cluster, survey):
    spec = {"containers": [{"name": "app", "image": "a:1", "securityContext": {"privileged": True}}]}
    cluster.add(manifest("CronJob", "backup", "agents", spec={"jobTemplate": {"spec": {"template": {"spec": spec}}}}))
    plain = {"template": {"spec": {"containers": [{"name": "app", "image": "web-1:1"}]}}}
    cluster.add(manifest("Deployment", "web", "agents", spec=plain))
    cluster.add(manifest("ReplicaSet", "web", "agents", spec=plain))["metadata"]["ownerReferences"] = owned_by(
        "Deployment web"
    )
    cluster.pod(name="web-1", owner="ReplicaSet web", volumes=[{"name": "added", "hostPath": {"path": "/"}}])
    cluster.pod(name="box", owner="Sandbox box", uid=0)
    cluster.pod(name="old")["metadata"]["labels"] = {PREDATES_LABEL: "true"}
    report = survey()
    refused = {name: reason for name, [reason] in report["refused"].items()}
    assert list(refused) == ["CronJob backup", "Deployment web", "Sandbox box"]
    assert "privileged" in refused["CronJob backup"]
    assert refused["Deployment web"].startswith("in pod web-1: the pod has the hostPath volume added")
    assert "allow_root: true" in refused["Sandbox box"]
    assert report["not_running"] == ["CronJob backup"]


def test_an_image_whose_user_may_be_a_name_is_tried(cluster, survey):
    for name in ("numeric", "named", "untried"):
        cluster.pod(name=name)
        cluster.files[name]["passwd"] = "node:x:1000:1000::/home/node:/bin/sh\n"
    report = survey()
    assert list(report["refused"]) == ["Pod named"]
    assert "allow_root: true" in report["refused"]["Pod named"][0]
    assert report["notes"][0].startswith("no pod could try these images: untried:1.")
    assert not any("survey" in path for path in cluster.objects)


def test_what_stands_in_the_way_in_the_namespace(cluster, survey):
    cluster.pod()
    cluster.injects = False
    for name, direction in {"out": "Egress", "in": "Ingress", "callback-guard": "Egress"}.items():
        cluster.add(
            manifest("NetworkPolicy", name, "agents", spec={"policyTypes": [direction], direction.lower(): [{}]})
        )
    refused = survey()["refused"]
    assert list(refused) == ["NetworkPolicy out", "Namespace agents"]
    [injection] = refused["Namespace agents"]
    assert injection.endswith("`netpolicy inject`: Pod agent")


def test_a_pod_that_cannot_be_watched_is_no_clean_result(cluster, survey):
    cluster.pod()
    cluster.files["agent"] = None
    report = survey()
    assert (report["ok"], report["not_watched"]) == (False, {"Pod agent": "it has no shell; give --image"})


def test_a_pod_that_ends_meanwhile_is_no_fault(cluster, survey):
    pod = cluster.pod()

    def ended(*_, **__):
        pod["status"] = {"phase": "Succeeded"}
        raise ClusterError("cannot exec in a completed pod")

    cluster.stream = ended
    report = survey()
    assert (report["ok"], report["not_running"]) == (True, ["Pod agent"])


def test_every_replica_is_sampled(cluster, survey):
    for n in range(6):
        cluster.pod(f"tcp 127.0.0.1 {9000 + n}", name=f"web-{n}", owner="Rollout web")
    assert [entry["port"] for entry in survey()["exceptions"]] == list(range(9000, 9006))


def test_a_cluster_that_hides_its_pod_range_is_surveyed_all_the_same(cluster, survey):
    cluster.add(node("first", "10.0.0.1", []))
    cluster.pod("tcp 10.96.0.7 6379", "tcp 35.200.1.2 443")
    report = survey()
    assert (len(report["denied"]), len(report["exceptions"])) == (2, 1)
    assert "cluster_cidrs: is required" in report["notes"][0]


def test_no_control_character_reaches_the_terminal(cluster, netpolicy):
    cluster.pod(owner="Evil \x1b[2J")
    cluster.files["agent"] = None
    assert "  Evil \\x1b[2J: it has no shell" in netpolicy("survey", "--seconds", 0)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", "absent"], "there is no namespace absent"),
        (["-n", "No/Name"], "lower-case letters"),
        (["--seconds", "-1"], "--seconds"),
        (["--policy", "absent.yaml"], "absent.yaml"),
        (["--policy", "gone.yaml"], "Service cache/gone does not exist"),
    ],
)
def test_a_bad_call(cluster, netpolicy, arguments, cause):
    Path("gone.yaml").write_text("exceptions: [{service: cache/gone, reason: once}]")
    code, out, errors = netpolicy("survey", *arguments)
    assert (code, out) == (2, "")
    assert cause in errors
