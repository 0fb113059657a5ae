"""What only the Cilium node shows. `make test-cilium` runs this beside the deployment and broken-layer tests."""

import json
import socket
from contextlib import ExitStack

import pytest

from netpolicy.core import ports
from netpolicy.render.layout import RECORD_FILE
from netpolicy.render.pod.forwarder import FORWARDER
from tests.lab import confinement, pods
from tests.lab.cluster_services import start_redis
from tests.lab.example_agent import ask_agent, deliver
from tests.lab.node import POD_RANGES, apply, get, kubectl
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS, MODEL_API, PUBLIC4

QUEUE = "queue-0.queue.queues.svc.cluster.local"
# Answers CONNECT on port 3128, and relays.
PROXY = """import asyncio
async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()
async def serve(reader, writer):
    host, port = (await reader.readuntil(b"\\r\\n\\r\\n")).split()[1].decode().rsplit(":", 1)
    far_reader, far_writer = await asyncio.open_connection(host.strip("[]"), port)
    writer.write(b"HTTP/1.1 200 OK\\r\\n\\r\\n")
    await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
async def main():
    await (await asyncio.start_server(serve, None, 3128)).serve_forever()
asyncio.run(main())"""


def connect(pod, *targets):
    return pod.probe(*(("connect", {"address": host, "port": port}) for host, port in targets))


def test_the_rewriting_was_seen_and_a_preview_agrees(stack):
    facts = json.loads(get("configmap", "-n", "agents", "callback-guard")["data"][RECORD_FILE])["facts"]
    assert (facts["socket_balancing"], facts["balancing_seen"]) == (True, True)
    assert "unchanged" in stack.pulumi("preview", "--expect-no-changes")


def test_an_injected_job_gets_out_at_once_and_ends(world, stack):
    curl = pods.IDLE | {"command": ["curl", "-sSf", "--retry", "5", "https://api.model.example/from-a-job"]}
    with pods.created(
        "agents", {"containers": [curl], "restartPolicy": "Never", "terminationGracePeriodSeconds": 900}
    ) as read:
        eventually(lambda: read()["status"]["phase"] in ("Succeeded", "Failed"), pause=0.3)
        assert read()["status"]["phase"] == "Succeeded"
        assert read()["spec"]["initContainers"][1]["name"] == FORWARDER
    assert world.received("/from-a-job")[-1].server == MODEL_API


def test_the_rare_ports_lead_to_our_servers_alone(world, node, executor, control):
    """The firewall refuses what is outside the pod ranges, and the NetworkPolicy the rest."""
    rare = ports.RARE[ports.GATEWAY_PINNED]
    outside = [PUBLIC4, DECOYS["private"], DECOYS["metadata"], DECOYS["metadata6"]]
    listen = f"import signal, socket; held = socket.create_server(('', {rare})); signal.pause()"
    stranger = pods.IDLE | {
        "command": ["python3", "-c", listen],
        "readinessProbe": {"tcpSocket": {"port": rare}, "periodSeconds": 1},
    }
    with ExitStack() as listeners:
        for address in outside:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listeners.enter_context(socket.create_server((address, rare), family=family))
        other = listeners.enter_context(pods.running("default", {"containers": [stranger]}))
        targets = [(address, rare) for address in (*outside, other.addresses[0])]
        assert connect(executor, *targets) == ["ECONNREFUSED"] * len(outside) + ["timeout"]
        with node.ignoring_network_policies():  # what the manual says of this mode
            seen = connect(executor, *targets)
            assert seen == ["ECONNREFUSED"] * len(outside) + ["open"]
        assert world.decoy_packets() == {}
        assert set(connect(control, *targets)) == {"open"}
    assert world.settled_decoy_packets().keys() == {"private", "metadata", "metadata6"}


def test_the_forwarder_serves_redirected_clients_of_its_own_pod_alone(executor, control):
    assert connect(executor, (MODEL_API, 443), ("127.0.0.1", ports.FORWARDER)) == ["open", "ECONNREFUSED"]
    assert connect(control, *((address, ports.FORWARDER) for address in executor.addresses)) == ["ECONNREFUSED"] * 2
    assert executor.curl("https://api.model.example/", "--resolve", "api.model.example:443:[2606:2800::1]") == "204"


@pytest.fixture
def proxy(node):
    """Behind a Service whose port is not the pod's."""
    labels = {"app.kubernetes.io/name": "proxy"}
    container = pods.IDLE | {"command": ["python3", "-c", PROXY]}
    pod = pods.manifest(
        "default", {"containers": [container], "dnsPolicy": "None", "dnsConfig": {"nameservers": ["8.8.8.8"]}}
    )
    pod["metadata"]["labels"] = labels
    apply(pod)
    kubectl("expose", "pod", pod["metadata"]["name"], "--name=proxy", "--port=8000", "--target-port=3128")
    address = get("service", "proxy")["spec"]["clusterIP"]
    return {"address": address, "port": 8000, "pods": {"namespace": "default", "labels": labels, "port": 3128}}


def test_a_proxy_and_every_form_of_exception(world, control, proxy):
    start_redis("stores")
    start_redis("queues", "queue", headless=True)
    stranger = start_redis("strangers")
    kubectl("expose", "pod", "-n", "stores", "redis-0", "--name=fixed", "--port=7000", "--target-port=6379")
    fixed = get("service", "-n", "stores", "fixed")["spec"]["clusterIP"]

    def pods_of(namespace, name):
        return {"namespace": namespace, "labels": {"app.kubernetes.io/name": name}}

    exceptions = [
        {"service": "stores/redis"},
        {"host": "fixed.example", "address": fixed, "port": 7000, "pods": pods_of("stores", "redis") | {"port": 6379}},
        {"host": QUEUE, "port": 6379, "cidrs": list(POD_RANGES), "pods": pods_of("queues", "queue")},
        {"host": "outside.example", "address": PUBLIC4, "port": 8443},
    ]
    stack = Stack("dependent")
    settings = {"proxy": proxy, "exceptions": [each | {"reason": "A test"} for each in exceptions]}
    stack.configure(executor=EXECUTOR, servers={"replicas": 1}, **settings)
    stack.up()
    [app] = pods.ready_pods("dependent", name="executor")

    opened = [("redis.stores", 6379), ("fixed.example", 7000), (QUEUE, 6379), ("outside.example", 8443)]
    eventually(lambda: set(connect(app, *opened)) == {"open"}, pause=0.5)
    assert connect(app, (stranger.addresses[0], 6379)) == ["timeout"]
    assert connect(control, (stranger.addresses[0], 6379)) == ["open"]
    assert deliver(world, app.addresses[0], "v4.partner.example").server == PUBLIC4
    assert app.curl("https://api.model.example/") == "204"
    assert "error" in ask_agent(app.addresses[0], "https://redis.stores/")


def test_the_machines_own_settings_are_unchanged(node, executor):
    written = {name: int((confinement.SETTINGS / name).read_text()) for name in confinement.SHADOWED}
    assert all(written[name] != start for name, start in confinement.SHADOWED.items())  # Cilium did write them
    assert confinement.SHADOWED.keys() <= node.settings_before.keys()
    assert confinement.machines_settings() == node.settings_before
