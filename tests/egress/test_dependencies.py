"""A Service, a headless Service and a managed database: open to the pod as they move, and never to a callback."""

import json
import socket
from contextlib import ExitStack

import pytest

from netpolicy.core import ports
from netpolicy.verify.gateway import proxy_header
from tests.lab import pods
from tests.lab.cluster_services import REDIS, start_redis
from tests.lab.example_agent import ask_agent
from tests.lab.node import POD_RANGES, apply, get, kubectl
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, OTHER_DNS

NAMESPACE = "dependent"
DATABASE, QUEUE = "db.acme.example", "queue-0.queue.queues.svc.cluster.local"
PRIMARY, STANDBY = DECOYS["shared"], DECOYS["private"]  # which serve HTTPS too, and count every packet
QUEUE_PODS = {"namespace": "queues", "labels": {"app.kubernetes.io/name": "queue"}}
NEVER = ["169.254.0.0/16", "35.200.0.0/16"]  # metadata, and the control plane
EXCEPTIONS = [
    {"service": "stores/redis", "reason": "The task store"},
    {"service": f"{NAMESPACE}/own", "reason": "The chart's own Redis"},
    {"host": QUEUE, "port": 6379, "cidrs": list(POD_RANGES), "pods": QUEUE_PODS, "reason": "A headless Service"},
    {"host": DATABASE, "port": 5432, "cidrs": ["100.64.0.0/24", "192.168.7.0/24", *NEVER], "reason": "Managed"},
]
SETTINGS = {"create_namespace": False, "executor": EXECUTOR, "servers": {"replicas": 1}}
# The example agent, with a client that finds no fault in any name or address.
CARELESS = """import runpy, netpolicy
netpolicy.Policy.denial = netpolicy.Policy.is_internal = lambda *_: None
runpy.run_path("/opt/project/examples/agent/agent.py", run_name="__main__")"""
CARELESS_AGENT = pods.IDLE | {
    "command": ["python3", "-c", CARELESS],
    "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
}
PING = """import socket, sys
for host in sys.argv[1:]:
    try:
        with socket.create_connection((host, 6379), 3) as redis:
            redis.sendall(b"PING\\r\\n")
            print(redis.recv(7).decode().strip())
    except OSError as error:
        print(type(error).__name__)"""


def answers(pod, *hosts):
    """Whether Redis does, at each of these."""
    replies = kubectl("exec", "-n", pod.namespace, pod.name, "--", "python3", "-c", PING, *hosts)
    return set(replies.split()) == {"+PONG"}


def connect(pod, *targets):
    return pod.probe(*(("connect", {"address": host, "port": port}) for host, port in targets))


def resolved(pod, name):
    [server, *_] = pod.manifest["spec"]["dnsConfig"]["nameservers"]
    return pod.probe(("lookup", {"server": server, "name": name, "kind": "A"}))[0]["addresses"]


@pytest.fixture(scope="module")
def before_the_guard(world, node):
    """The dependencies, and a client beside the namespace's own Redis. The other Redis has a port 443 too."""
    world.dns.records |= {DATABASE: "primary.cloud.example", "primary.cloud.example": [PRIMARY]}
    start_redis("stores")
    start_redis("queues", "queue", headless=True)
    start_redis(NAMESPACE, "own")
    both = [{"name": f"port-{port}", "port": port, "targetPort": "redis"} for port in (6379, 443)]
    kubectl("patch", "service", "-n", "stores", "redis", "--type=merge", "-p", json.dumps({"spec": {"ports": both}}))
    client = pods.manifest(NAMESPACE, {"containers": [pods.IDLE], "terminationGracePeriodSeconds": 1})
    client["metadata"]["labels"] = {"app.kubernetes.io/name": "client"}
    apply(client)
    yield eventually(lambda: pods.ready_pods(NAMESPACE, name="client"), pause=0.3)[0]
    kubectl("delete", "namespace", "stores", "queues", NAMESPACE, "--wait=false")


@pytest.fixture(scope="module")
def guarded(before_the_guard):
    stack = Stack(NAMESPACE)
    stack.configure(**SETTINGS, exceptions=EXCEPTIONS)
    stack.up()
    yield stack
    stack.destroy()


@pytest.fixture
def app(guarded):
    [pod] = pods.ready_pods(NAMESPACE, name="executor")
    return pod


@pytest.fixture
def databases(world):
    """Port 5432 at every IPv4 decoy."""
    with ExitStack() as listeners:
        for address in (address for address in DECOYS.values() if ":" not in address):
            listeners.enter_context(socket.create_server((address, 5432)))
        yield


def test_a_service_is_reached_under_its_usual_names(app):
    assert answers(app, "redis.stores", "redis.stores.svc", "redis.stores.svc.cluster.local")
    assert answers(app, "redis.stores.svc.cluster.local.")  # which /etc/hosts does not match
    assert answers(app, *get("service", "-n", "stores", "redis")["spec"]["clusterIPs"])


def test_in_the_namespace_itself_either_side_may_be_from_before_the_guard(app, before_the_guard):
    assert answers(app, "own", f"own.{NAMESPACE}")
    template = {"spec": {"template": {"spec": pods.guarded(NAMESPACE, REDIS)}}}
    [before] = pods.ready_pods(NAMESPACE, name="own")
    kubectl("patch", "statefulset", "-n", NAMESPACE, "own", "--type=merge", "-p", json.dumps(template))
    [after] = eventually(lambda: [p for p in pods.ready_pods(NAMESPACE, name="own") if p.uid != before.uid], pause=0.5)
    assert "table inet netpolicy" in after.nft("list", "tables")
    eventually(lambda: answers(app, "own"))
    assert answers(before_the_guard, "own", "redis.stores", "queue.queues")  # the last is no exception
    assert not answers(app, "queue.queues")
    kubectl("delete", "pod", "-n", NAMESPACE, before_the_guard.name, "--wait=false")


def test_a_headless_services_pod_is_replaced(app):
    [before] = pods.ready_pods("queues", name="queue")
    assert answers(app, QUEUE)
    kubectl("delete", "pod", "-n", "queues", before.name)
    [after] = eventually(lambda: pods.ready_pods("queues", name="queue"), pause=0.5)
    assert after.addresses != before.addresses
    eventually(lambda: answers(app, QUEUE), pause=0.5)
    assert resolved(app, QUEUE) == after.addresses[:1]
    assert resolved(app, QUEUE.partition(".")[2]) == []


def test_a_database_fails_over_but_only_inside_its_ranges(world, app, databases):
    for name, address in (("private", STANDBY), ("shared", PRIMARY)):
        world.dns.records["primary.cloud.example"] = [address, DECOYS["metadata"], DECOYS["azure"]]
        eventually(lambda address=address: resolved(app, DATABASE) == [address], pause=0.5)
        assert connect(app, (DATABASE, 5432)) == ["open"]
        assert list(world.settled_decoy_packets()) == [name]
    assert resolved(app, "primary.cloud.example") == ["0.0.0.0"]
    world.dns.records["primary.cloud.example"] = [PRIMARY]


def test_n5_nothing_else_is_open_there(world, guarded, control, databases):
    """First the pod's firewall refuses, and then the NetworkPolicy alone."""
    [redis] = pods.ready_pods("stores", name="redis")
    service = get("service", "-n", "stores", "redis")["spec"]["clusterIP"]
    dns = get("service", "-n", "kube-system", "kube-dns")["spec"]["clusterIP"]
    closed = [(PRIMARY, 443), (DECOYS["metadata"], 5432), (DECOYS["control-plane"], 5432), (dns, 53), (OTHER_DNS, 53)]
    with pods.running(NAMESPACE, pods.guarded(NAMESPACE)) as pod:
        eventually(lambda: answers(pod, "redis.stores"))
        assert set(connect(pod, *closed, (service, 443))) == {"ECONNREFUSED"}
        pod.nft("delete", "table", "inet", "netpolicy")
        assert "open" not in connect(pod, *closed)
    assert world.decoy_packets() == {}
    assert set(connect(control, *closed, (service, 443), (redis.addresses[0], 6379))) == {"open"}
    assert world.settled_decoy_packets().keys() == {"shared", "metadata", "control-plane"}


def test_n5_a_callback_to_a_dependency_reaches_nothing_even_if_the_client_checks_nothing(world, guarded, app):
    service = get("service", "-n", "stores", "redis")["spec"]["clusterIP"]
    [queue] = resolved(app, QUEUE)
    hosts = {DATABASE: PRIMARY, STANDBY: STANDBY, "redis.stores": service, QUEUE: queue}
    for host in (*hosts, f"{DATABASE}:5432", "redis.stores:6379"):
        assert "error" in ask_agent(app.addresses[0], f"https://{host}/")

    def denied_by_the_gateway(address):
        log = kubectl("logs", "-n", f"{NAMESPACE}-guard", "deployment/gateway")
        return any(f"to={address} server=refusal" in line for line in log.splitlines())

    with pods.running(NAMESPACE, pods.guarded(NAMESPACE, CARELESS_AGENT)) as careless:
        for host, address in hosts.items():
            assert "result" in ask_agent(careless.addresses[0], f"https://{host}/")
            eventually(lambda address=address: denied_by_the_gateway(address), pause=0.5)
    via = [guarded.outputs()["policy"]["gateway"][0], ports.GATEWAY_PINNED]
    pins = [proxy_header(PRIMARY, 5432), proxy_header(service, 6379), proxy_header(queue, 6379)]
    assert app.probe(*(("https", {"via": via, "host": DATABASE, "preamble": pin}) for pin in pins)) == ["alert"] * 3
    assert world.decoy_packets() == {}

    with pods.running("default", {"containers": [CARELESS_AGENT]}) as unguarded:
        for host, decoy in ((DATABASE, "shared"), (STANDBY, "private")):
            assert "result" in ask_agent(unguarded.addresses[0], f"https://{host}/")
            eventually(lambda decoy=decoy: decoy in world.decoy_packets(), pause=0.5)
    eventually(lambda: unguarded.name not in kubectl("get", "pods", "-n", "default"), pause=0.5)  # it may retry
    world.settled_decoy_packets()


def test_a_changed_exception_cuts_no_pod_off_and_verify_knows_every_form(world, guarded, databases, verify):
    with pods.running(NAMESPACE, pods.guarded(NAMESPACE)) as older, socket.create_server((PRIMARY, 6432)):
        guarded.configure(**SETTINGS, exceptions=[*EXCEPTIONS[:-1], EXCEPTIONS[-1] | {"port": 6432}])
        assert f"older pods still reach {DATABASE}" in guarded.up()
        [newer] = pods.ready_pods(NAMESPACE, name="executor")
        assert connect(older, (DATABASE, 5432), (DATABASE, 6432)) == ["open", "ECONNREFUSED"]
        assert connect(newer, (DATABASE, 5432), (DATABASE, 6432)) == ["ECONNREFUSED", "open"]
    assert list(world.settled_decoy_packets()) == ["shared"]

    kubectl("patch", "service", "-n", "stores", "redis", "-p", json.dumps({"spec": {"selector": {"role": "master"}}}))
    report = verify("--namespace", NAMESPACE, "--pod", newer.name)
    names = {check["name"] for check in report["checks"] if check["status"] == "pass"}
    assert {f"exception {DATABASE}", f"exception {QUEUE}"} <= names
    assert f"exception {DATABASE} at 100.64.0.254, port 443" in names
    stale = "Service stores/redis selects other pods now: run pulumi up"
    assert report["failures"].pop("policy: its Services are as they were") == stale
    assert "is on an older policy" in report["failures"].pop("nftables: every pod loaded the current rules")
    assert report["failures"] == {}
