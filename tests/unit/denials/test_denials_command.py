"""`netpolicy denials` on a cluster in memory. tests/egress/test_denials.py runs it on a real one."""

import json
from datetime import datetime

import pytest
import yaml

from netpolicy import Policy
from netpolicy.cluster import api
from netpolicy.cluster.api import ClusterError
from netpolicy.render.layers.haproxy import entry_mark
from netpolicy.render.layout import manifest
from netpolicy.render.pod.reader import READER_PREFIX, reader
from tests.unit.cluster.fake import deployed_cluster, executor_of, guard_of

POLICY = {"partners": [{"host": "hooks.example"}], "egress_hosts": ["api.example"], "deny_domains": ["acme.example"]}
POD = "10.244.0.20"


class Rig:
    def __init__(self, netpolicy, **settings):
        self.netpolicy, self.guard = netpolicy, guard_of(Policy.parse(POLICY | settings))
        self.cluster, self.lines = deployed_cluster(self.guard), {}
        self.servers = [each for each in self.cluster.objects.values() if each["kind"] == "Pod"][:2]
        for pod in self.servers:
            self.start(pod, "10.244.0.9", "00:00")
        self.add_executor("executor", "10:00")

    def start(self, pod, address, time):
        statuses = [{"name": each["name"], "state": {"running": {}}} for each in pod["spec"]["containers"]]
        pod["status"] |= {"podIPs": [{"ip": address}], "startTime": at(time), "containerStatuses": statuses}
        return pod

    def add_executor(self, name, time):
        pod = self.start(self.cluster.add(executor_of(self.guard, name)), POD, time)
        pod["spec"]["ephemeralContainers"] = [reader(1, "guard:1")]
        pod["status"]["ephemeralContainerStatuses"] = [{"name": f"{READER_PREFIX}1", "state": {"running": {}}}]
        return pod

    def log(self, pod, *lines, time="12:00", previous=False):
        self.lines.setdefault((pod, previous), []).extend((datetime.fromisoformat(at(time)), line) for line in lines)

    def read(self, pod, container, seconds, previous=False):
        name = "reader" if container.startswith(READER_PREFIX) else pod["metadata"]["name"]
        if isinstance(lines := self.lines.get((name, previous), []), Exception):
            raise lines
        self.seconds = seconds
        return lines

    def report(self, *options):
        code, out, _ = self.netpolicy("denials", "--json", *options)
        assert code == (1 if json.loads(out)["denials"] or (json.loads(out)["trial"] or {}).get("would_deny") else 0)
        return json.loads(out)

    def rows(self, *keys):
        return [tuple(row[key] for key in keys) for row in self.report()["denials"]]


def at(time):
    return f"2026-01-01T{time}:00Z"


def by_sni(host, denial="not_partner", source=POD):
    return f"listener=by_sni from={source} to=- server=refusal denial={denial} end=-- bytes=1/7 host={host} probe=-"


def pinned(to, denial, probe="-"):
    return f"listener=pinned from=::ffff:{POD} to={to} server=refusal denial={denial} end=-- host=- probe={probe}"


def refused(host, answer="refused"):
    return f"from={POD} denial={answer} host={host}"


@pytest.fixture
def rig(netpolicy, monkeypatch, request):
    rig = Rig(netpolicy, **getattr(request, "param", {}))
    monkeypatch.setattr(api, "Cluster", lambda *_: rig.cluster)
    rig.cluster.log = rig.read
    return rig


def test_every_layer_replica_and_run_is_counted(rig):
    second = rig.cluster.add(rig.servers[1] | {"metadata": rig.servers[1]["metadata"] | {"name": "second"}})
    second["status"]["containerStatuses"][0]["lastState"] = {"terminated": {}}
    rig.log("gateway", by_sni("stranger.example"), by_sni("api.example", "-"), "[NOTICE] from=nowhere denial=x")
    rig.log("second", by_sni("stranger.example."), time="12:30")
    rig.log("second", by_sni("stranger.example"), pinned("10.0.0.7", "private"), time="11:00", previous=True)
    rig.log("resolver", refused("DB.internal"), refused("db.internal"), time="12:10")
    record = "WARNING:executor_client:stage={} category={} task='stage=delivery category=private task=' config=''"
    stages = [("registration", "metadata"), ("retry", "egress_denied"), ("delivery", "delivered")]
    rig.log("executor", *(record.format(*each) for each in stages), time="12:05")
    assert rig.rows("pod", "layer", "host", "address", "reason", "count", "last") == [
        ("executor", "gateway", "stranger.example", None, "not_partner", 3, at("12:30")),
        ("executor", "resolver", "db.internal", None, "internal_name", 1, at("12:10")),
        ("executor", "client", None, None, "metadata", 1, at("12:05")),
        ("executor", "gateway", None, "10.0.0.7", "private", 1, at("11:00")),
    ]


def test_probes_and_names_that_do_not_exist_are_left_out(rig):
    rig.log("gateway", pinned("10.0.0.7", "private", probe="1"), by_sni("not-a-partner.example.com"))
    rig.log("gateway", by_sni("nowhere.netpolicy.alt"), *(by_sni("a.b", source=own) for own in ("10.244.0.9", "::1")))
    rig.log("resolver", refused("mETADATA.gOOGLE.iNTERNAL"), refused("api.example", "nxdomain"))
    assert rig.rows() == []


def test_a_reused_address_goes_to_the_pod_that_had_it_then(rig):
    job = rig.add_executor("job", "08:00")
    job["status"]["phase"] = "Succeeded"
    job["status"]["containerStatuses"][0]["state"] = {"terminated": {"finishedAt": at("09:00")}}
    for time in ("07:00", "08:30", "09:30", "10:30"):
        rig.log("resolver", refused("a.example"), time=time)
    assert rig.rows("pod", "pod_address", "count") == [("executor", None, 1), ("job", None, 1), (None, POD, 2)]
    assert [row["pod"] for row in rig.report("--pod", "job")["denials"]] == ["job"]


@pytest.mark.parametrize("line", [refused("new.example"), refused("sub.hooks.example", "nxdomain")])
def test_the_printed_line_is_policy_that_opens_the_name_to_the_pod_alone(rig, line):
    rig.log("resolver", line)
    [printed] = [each for each in rig.netpolicy("denials")[1].splitlines() if "egress_hosts:" in each]
    partners, host = Policy.parse(POLICY | yaml.safe_load(printed)).partner_set, line.rpartition("=")[2]
    assert partners.resolves(host)
    assert not partners.admits_name(host)


@pytest.mark.parametrize(
    ("server", "line", "words"),
    [
        ("resolver", refused("metadata.google.internal"), "No setting allows it. Metadata"),
        ("resolver", refused("kubernetes.default.svc.cluster.local"), "No setting allows it. The API server"),
        ("resolver", refused("7.0.0.10.in-addr.arpa"), "No setting allows it"),
        ("resolver", refused("a???b.example"), "no hostname"),
        ("resolver", refused("db.acme.example"), "under acme.example, in deny_domains"),
        ("resolver", refused("gone.default.svc"), "An exception with this host"),
        ("resolver", refused("bare.default.svc"), "It is Service default/bare"),
        ("resolver", refused("api.example"), "allows it now"),
        ("resolver", refused("-"), "may be a callback's"),
        ("gateway", by_sni("-", "not_partner"), "needs a hostname"),
        ("gateway", by_sni("-", "no_hostname"), "No setting allows it"),
        ("gateway", by_sni("a.example", "unspecified"), "has a forbidden address"),
        ("gateway", by_sni("-", "pod_limit"), "over its limit"),
        ("gateway", pinned("93.184.216.99", "not_partner"), "to partners"),
        ("gateway", pinned("10.0.0.7", "private"), "relay"),
    ],
)
def test_where_no_line_would_do_it_says_why(rig, server, line, words):
    rig.cluster.add(manifest("Service", "bare", "default", spec={"type": "ExternalName", "externalName": "a.b"}))
    rig.log(server, line)
    [(advice, add)] = rig.rows("advice", "add_to_policy")
    assert words in advice
    assert add is None


@pytest.mark.parametrize(
    ("flow", "words", "entry"),
    [
        ("to=10.96.0.7 protocol=tcp port=6379", "It is Service cache/redis", {"service": "cache/redis", "port": 6379}),
        ("to=10.9.0.5 protocol=tcp port=5432", "a private address", {"address": "10.9.0.5", "port": 5432}),
        ("to=127.0.0.1 protocol=tcp port=9090", "asked for another name", {"host": "localhost", "port": 9090}),
        ("to=169.254.169.254 protocol=tcp port=80", "Metadata stays closed", None),
        ("to=10.9.0.5 protocol=tcp port=443", "public relay", None),
        ("to=10.9.0.5 protocol=icmp port=0", "TCP alone", None),
    ],
)
def test_what_the_firewall_refused_comes_with_its_exception_or_the_reason_for_none(rig, flow, words, entry):
    spec = {"clusterIP": "10.96.0.7", "clusterIPs": ["10.96.0.7"], "selector": {"a": "b"}, "ports": [{"port": 6379}]}
    rig.cluster.add(manifest("Service", "redis", "cache", spec=spec))
    rig.log("reader", *(f"denial=refused {flow} count={n} ago=0" for n in (3, 4)), "following the firewall")
    [row] = rig.report("--since=3650d")["denials"]
    assert (row["layer"], row["count"], words in row["advice"]) == ("nftables", 7, True)
    assert entry.items() <= row["add_to_policy"]["exceptions"][0].items() if entry else row["add_to_policy"] is None
    assert rig.rows() == []  # it is older than an hour


def test_an_overflow_is_said(rig):
    rig.log("reader", "denial=overflow count=5000 ago=0")
    assert "further destinations  overflow  (5,000," in rig.netpolicy("denials", "--since=3650d")[1]


@pytest.mark.parametrize("rig", [{"enforce_partners": False}], indirect=True)
def test_a_trial_prints_what_to_paste_and_no_name_that_is_not_one(rig):
    def tried(host, verdict="not_partner", listener="by_sni", entry="-"):
        return f"trial={verdict} listener={listener} from={POD} entry={entry} host={host}"

    assert rig.report()["trial"] == {"would_deny": {}, "egress_hosts": [], "unused": ["api.example", "hooks.example"]}
    rig.log("gateway", tried("-", "listed", "pinned", entry_mark("hooks.example")), tried("-", listener="pinned"))
    rig.log("gateway", *map(tried, ("new.example", "new.example.", "*.com.example", "a\x1b]: [b", "db.internal", "-")))
    trial = rig.report()["trial"]
    assert (trial["would_deny"]["Pod executor"]["new.example"], trial["unused"]) == (2, ["api.example"])
    printed = rig.netpolicy("denials")[1]
    block = printed[printed.index("egress_hosts:\n") : printed.index("Listed, and")]
    assert yaml.safe_load(block) == {"egress_hosts": ["api.example", "new.example"]}
    assert printed.replace("\n", "").isprintable()


def test_text_stays_text_and_a_long_list_is_cut(rig):
    rig.log("gateway", by_sni("a\x1b[2J\r\u202e.example"), time="13:00")
    rig.log("resolver", *(refused(f"n{number}.example") for number in range(30)))
    out = rig.netpolicy("denials")[1]
    assert out.replace("\n", "").isprintable()
    assert r"a\x1b[2J\r\u202e.example" in out
    assert "and 11 more" in out


def test_it_says_what_it_could_not_read(rig):
    rig.lines["gateway", False] = ClusterError("the node does not answer", 500)
    assert rig.report()["not_read"] == {"the log: the node does not answer": ["gateway"]}


def test_without_the_right_to_read_the_servers_it_does_not_say_that_all_is_well(rig):
    rig.lines["gateway", False] = ClusterError("pods/log is forbidden", 403)
    assert rig.netpolicy("denials") == (2, "", "netpolicy: cannot read the servers' logs: pods/log is forbidden\n")


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("2d", 172800)])
def test_since(rig, text, seconds):
    rig.report("--since", text)
    assert rig.seconds == seconds


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        *(("--since", text, "no length of time") for text in ("", "10", "0s", "-1h", "1.5h", "1w")),
        ("--pod", "nobody", "has no pod 'nobody'"),
        ("--namespace", "default", "is not guarded"),
    ],
)
def test_bad_input_is_one_line(rig, option, value, words):
    code, out, err = rig.netpolicy("denials", option, value)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert words in err
