"""Partner sets, exceptions and the other egress paths. One stack is changed from each to the next, and verified."""

import socket

import pytest

from netpolicy.verify.gateway import proxy_header
from tests.lab import pods
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import apply, get, kubectl
from tests.lab.squid import running_squid
from tests.lab.stack import EXECUTOR
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, CDN, DECOYS, PUBLIC4, PUBLIC6, STRANGER

HOOKS = "hooks.partner.example"
PROXY = {"address": "10.30.0.8", "port": 3128}


@pytest.fixture
def deploy(changing):
    def deploy(**config):
        changing.configure(executor=EXECUTOR, callback_url=CALLBACK_URL, **config)
        assert "the guard holds" in changing.up()
        [executor] = pods.ready_pods("changing", name="executor")
        return executor

    return deploy


def refusal(executor, host):
    return ask_agent(executor.addresses[0], f"https://{host}/")["error"]["message"]


def test_n4_partners(world, changing, deploy, control):
    partners = [{"host": HOOKS, "cidrs": ["93.184.216.32/29", PUBLIC6]}, {"host": "*.events.example"}]
    executor = deploy(partners=partners, egress_hosts=["api.model.example"])
    assert deliver(world, executor.addresses[0], HOOKS).server in (PUBLIC4, PUBLIC6)
    assert deliver(world, executor.addresses[0], "app.events.example").server == CDN
    assert executor.curl("https://api.model.example/") == "204"
    assert "not_partner" in refusal(executor, "api.model.example")
    assert "not_partner" in refusal(executor, "stranger.example")

    assert control.curl("https://stranger.example/") == "204"
    assert executor.curl("https://stranger.example/").startswith("curl: (6)")
    at_a_partner = ("--resolve", f"stranger.example:443:{PUBLIC4}")
    assert executor.curl("https://stranger.example/", *at_a_partner).startswith("curl: (35)")
    via = [changing.outputs()["policy"]["gateway"][0], 8443]
    pairs = [(HOOKS, PUBLIC4), (HOOKS, STRANGER), ("stranger.example", PUBLIC4)]
    probes = [("https", {"via": via, "host": host, "preamble": proxy_header(address)}) for host, address in pairs]
    assert executor.probe(*probes) == ["handshake", "alert", "alert"]


@pytest.fixture
def collector(node):
    """A Service in another namespace, whose pod listens on another port."""
    listen = {**pods.IDLE, "command": ["python3", "-m", "http.server", "--bind=::", "--directory=/tmp", "14317"]}
    listen["readinessProbe"] = {"tcpSocket": {"port": 14317}, "periodSeconds": 1}
    with pods.running("default", {"containers": [listen]}) as pod:
        kubectl("label", "pod", pod.name, "app=collector")
        spec = {"selector": {"app": "collector"}, "ports": [{"port": 4317, "targetPort": 14317}]}
        apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "collector"}, "spec": spec})
        yield get("service", "collector")["spec"]["clusterIP"]
        kubectl("delete", "service", "collector")


def test_n5_an_exception_opens_one_port_to_the_pod_and_nothing_to_a_callback(world, deploy, control, collector):
    database = {"host": "db.example.com", "address": DECOYS["shared"], "port": 5432, "reason": 'Zoë\'s "tasks" 🐘'}
    behind = {"namespace": "default", "labels": {"app": "collector"}, "port": 14317}
    telemetry = {"host": "otel.internal", "address": collector, "port": 4317, "reason": "traces", "pods": behind}
    executor = deploy(exceptions=[database, telemetry])
    assert executor.curl("http://otel.internal:4317/") == "200"
    assert executor.curl("https://db.example.com/").startswith("curl: (7)")
    assert refusal(executor, "db.example.com")
    assert "(port)" in refusal(executor, "db.example.com:5432")
    assert world.decoy_packets() == {}
    with socket.create_server((DECOYS["shared"], 5432)):
        assert executor.probe(("connect", {"address": "db.example.com", "port": 5432})) == ["open"]
    assert control.curl(f"https://{DECOYS['shared']}/") == "204"
    assert list(world.settled_decoy_packets()) == ["shared"]


def test_n2_an_existing_proxy(world, changing, deploy, control):
    """The gateway stays for the pods that know no other way out, until an update finds none."""
    changing.configure(executor=EXECUTOR)
    changing.up()
    with running_squid(PROXY["address"], PROXY["port"]):
        with pods.running("changing", pods.guarded("changing")) as older, steady_flow(world, address_of("changing")):
            changing.configure(executor=EXECUTOR, proxy=PROXY)
            assert "the earlier way out (gateway) stays open" in changing.up()
            assert older.curl("https://api.model.example/") == "204"
        eventually(lambda: len(get("pods", "-n", "changing")["items"]) == 1, pause=1)
        executor = deploy(proxy=PROXY)
        request = deliver(world, executor.addresses[0], "v4.partner.example")
        assert request.client not in executor.addresses
        assert executor.curl(f"https://{PUBLIC4}/") == "204"
        assert executor.curl(f"https://{PUBLIC4}/", "--noproxy", "*").startswith("curl: (7)")
        assert refusal(executor, "metadata.attacker.example")
        assert "handshake" not in executor.try_every_decoy()
    assert pods.ready_pods("changing-guard", component="gateway") == []


def test_n4_direct_egress_to_partner_cidrs(world, deploy, control):
    executor = deploy(direct_egress=True, partners=[{"cidrs": ["93.184.216.32/29", PUBLIC6]}])
    for host, source in zip(("v4.partner.example", "v6.partner.example"), executor.addresses, strict=True):
        assert deliver(world, executor.addresses[0], host).client == source
    assert control.curl("https://stranger.example/") == "204"
    assert executor.curl("https://stranger.example/").startswith("curl: (7)")
    assert "not_partner" in refusal(executor, "stranger.example")
    assert executor.try_every_decoy() == {"ECONNREFUSED"}
