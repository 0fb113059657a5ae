"""`netpolicy denials` explains real denials."""

import json
import secrets
from dataclasses import replace
from ipaddress import ip_address

import pytest
import yaml

from netpolicy import Policy
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.dependencies import with_dependencies
from netpolicy.cluster.deployed import read_deployed
from netpolicy.core import ports
from netpolicy.render.pod.reader import READER_PREFIX
from netpolicy.verify.gateway import proxy_header
from tests.lab import manual, pods
from tests.lab.command import netpolicy
from tests.lab.example_agent import ask_agent
from tests.lab.node import STATE, apply, get, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, PUBLIC4


def denials(*options):
    done = netpolicy("denials", "--json", *options)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def rows_of(pod, at_least):
    """A line takes a moment to reach its node's file."""

    def rows():
        found = {(row["layer"], row["reason"]): row for row in denials("--pod", pod.name)["denials"]}
        return found.keys() >= at_least and found

    return eventually(rows, 60, pause=1)


@pytest.fixture
def service(node):
    spec = {"selector": {"app": "orders"}, "ports": [{"port": 5432}]}
    apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "orders", "namespace": "default"}, "spec": spec})
    yield get("service", "-n", "default", "orders")["spec"]["clusterIP"]
    kubectl("delete", "service", "-n", "default", "orders")


def test_a_denied_curl_and_a_refused_name_are_explained_and_no_probe_is(stack, service, verify):
    name, curled = "orders.default.svc.cluster.local", "private.attacker.example"
    with pods.running("agents", pods.guarded("agents")) as pod:
        assert verify("--pod", pod.name)["failures"] == {}
        assert pod.curl("https://hooks.partner.example/") == "204"
        assert pod.curl(f"https://{curled}/", "--resolve", f"{curled}:443:{PUBLIC4}").startswith("curl: (35)")
        assert pod.curl(f"http://{name}:5432/").startswith("curl: (6)")
        assert {pod.curl(f"http://{service}:5432/")[:9] for _ in range(2)} == {"curl: (7)"}
        expected = {
            ("gateway", "unspecified"): curled,
            ("resolver", "internal_name"): name,
            ("nftables", "cluster"): None,
        }
        rows = rows_of(pod, expected.keys())
        printed = netpolicy("denials", "--pod", pod.name)

    assert {key: row["host"] for key, row in rows.items()} == expected
    assert rows["gateway", "unspecified"]["count"] == 1
    assert rows["gateway", "unspecified"]["advice"].startswith("No setting allows it")
    assert (printed.returncode, printed.stdout.count(" resolver "), "Not read" in printed.stdout) == (1, 1, False)

    refused = rows["nftables", "cluster"]
    assert (refused["protocol"], refused["port"], refused["count"]) == ("tcp", 5432, 2)
    assert refused["add_to_policy"]["exceptions"][0]["service"] == "default/orders"

    line = next(line for line in printed.stdout.splitlines() if line.lstrip().startswith("exceptions:"))
    intent, cluster = Policy.parse(yaml.safe_load(line)), Cluster()
    guard = with_dependencies(replace(read_deployed(cluster, "agents").guard, intent=intent), cluster)
    opened = {(peer.host, peer.address, peer.port) for peer in guard.policy.fixed_exceptions}
    assert (name, ip_address(service), 5432) in opened


def test_nobody_may_enter_the_reader(executor):
    assert denials("--pod", executor.name)["not_read"] == {}
    for verb, *command in (("exec", "--", "nft", "flush", "ruleset"), ("attach",)):
        with pytest.raises(RuntimeError, match="nobody may enter it"):
            kubectl(verb, "-n", "agents", executor.name, "-c", f"{READER_PREFIX}1", *command)


def test_a_team_sees_its_own_denials_with_the_roles_and_can_change_nothing(world, executor, tmp_path):
    team = "--as=system:serviceaccount:default:team"
    for command in manual.commands("docs/operations.md#for-a-team", "kubectl"):
        kubectl(*command)
    config = json.loads((STATE / "kubeconfig").read_text())
    kubectl("create", "serviceaccount", "team", "-n", "default")
    config["users"][0]["user"] = {"token": kubectl("create", "token", "team", "-n", "default").strip()}
    for namespace in ("agents", "agents-guard"):
        kubectl("set", "subject", "rolebinding", "team", "-n", namespace, "--serviceaccount=default:team")
    (own := tmp_path / "kubeconfig").write_text(json.dumps(config))

    denials("--pod", executor.name)  # which gives the pod its reader
    assert executor.curl("http://peer:8080/").startswith("curl: (6)")
    assert executor.curl("http://10.9.0.5:5432/").startswith("curl: (7)")

    def destinations():
        return {row["destination"] for row in denials("--kubeconfig", own, "--pod", executor.name)["denials"]}

    eventually(lambda: destinations() >= {"peer", "tcp 10.9.0.5:5432"}, 30)
    assert [name for name, _ in world.dns.queries if name == "peer"] == []
    with pods.running("agents", pods.guarded("agents")) as new:
        [cause] = denials("--kubeconfig", own, "--pod", new.name)["not_read"]
    assert "it has no reader yet" in cause
    for namespace in ("agents", "agents-guard"):
        rules = kubectl("auth", "can-i", "--list", "--no-headers", "-n", namespace, team).splitlines()
        verbs = (rule.rpartition("[")[2].strip("] ").split() for rule in rules if "selfsubject" not in rule)
        assert set().union(*verbs) <= {"get", "list", "watch"}
    with pytest.raises(RuntimeError, match="Forbidden"):
        kubectl("get", "pods", "-n", "default", team)


def test_a9_a_denied_callbacks_hostname_appears_nowhere(world, executor, deployed):
    secret = secrets.token_hex(8)
    host = f"{secret}.attacker.example"
    world.dns.records[host] = [DECOYS["private"]]
    assert "unspecified" in ask_agent(executor.addresses[0], f"https://{host}/")["error"]["message"]
    pin = {"via": [deployed["gateway"][0], ports.GATEWAY_PINNED], "preamble": proxy_header("192.168.7.8")}
    assert executor.probe(("https", {"host": host, **pin})) == ["alert"]

    def both_are_told():
        rows = [row for row in denials("--pod", executor.name)["denials"] if row["callback"]]
        told = {(row["layer"], row["reason"], row["address"]) for row in rows}
        return told >= {("client", "unspecified", None), ("gateway", "private", "192.168.7.8")}

    eventually(both_are_told, 60, pause=1)
    logs = [kubectl("logs", "-n", pod.namespace, pod.name) for pod in (executor, *pods.ready_pods("agents-guard"))]
    told, audit = (
        manual.follow(f"docs/operations.md#{each}").stdout for each in ("why-a-call-failed", "the-audit-log")
    )
    assert "a callback to 192.168.7.8" in told
    assert "to=192.168.7.8" in audit
    assert secret not in "".join([*logs, told, audit, json.dumps(denials())]).lower()
