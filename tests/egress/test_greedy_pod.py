"""While one pod takes all that it can, the others are served, and the operator can watch."""

import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.deployed import read_deployed
from netpolicy.core import ports
from netpolicy.render.layers.capacity import KIB, MIB
from netpolicy.render.layers.pod_limits import TABLE
from netpolicy.render.manifests.networkpolicy import network_policies
from netpolicy.verify.gateway import proxy_header
from tests.lab import greedy, pods
from tests.lab.cache import run
from tests.lab.flow import address_of, steady_flow
from tests.lab.gateway import client_hello, parse_metrics, socket_memory
from tests.lab.network import own, within
from tests.lab.node import apply, kubectl
from tests.lab.waiting import eventually

pytestmark = pytest.mark.long

SERVERS, DOWNLOADS = "agents-guard", "93.184.216.201"
REFUSED = 'denials_total{reason="pod_limit"}'


@contextmanager
def endless_downloads():
    """Yields the connections that it is sending to."""
    own(DOWNLOADS)
    stop, connections = threading.Event(), []

    def serve():
        while not stop.wait(0.1):
            with suppress(BlockingIOError):
                while True:
                    connections.append(server.accept()[0])
            for connection in connections:
                with suppress(OSError):
                    connection.send(bytes(MIB), socket.MSG_DONTWAIT)

    with socket.create_server((DOWNLOADS, 443), backlog=1024) as server:
        server.setblocking(False)
        (thread := threading.Thread(target=serve)).start()
        try:
            yield connections
        finally:
            stop.set()
            thread.join()
            for connection in connections:
                connection.close()


def metrics_url(gateway):
    return f"http://{gateway.addresses[0]}:{ports.GATEWAY_METRICS}/metrics"


def metrics(gateway):
    """As the node may read them, whatever the NetworkPolicy says."""
    return parse_metrics(within("node", run, "curl", "-sS", "--max-time", "30", metrics_url(gateway)))


def restarts():
    return {
        pod.name: pod.manifest["status"]["containerStatuses"][0]["restartCount"] for pod in pods.ready_pods(SERVERS)
    }


def drops_queries(resolver):
    return re.search(r'packets [1-9].* comment "queries"', resolver.nft("list", "chain", "inet", TABLE, "each_pod"))


def refused_addresses():
    log = kubectl("logs", "-n", SERVERS, "-l", "app.kubernetes.io/component=gateway", "--tail=5000")
    return {line.split()[1] for line in log.splitlines() if " denial=pod_limit " in line}


def test_one_pod_at_its_worst_costs_the_others_nothing(world, deployed, executor, verify):
    before, gateways = restarts(), pods.ready_pods(SERVERS, component="gateway")
    resolvers = pods.ready_pods(SERVERS, component="resolver")

    def total(name):
        return sum(metrics(each)[name] for each in gateways)

    def buffered():
        return sum(socket_memory(f"/proc/{each.pid}/ns/net") for each in gateways)

    opened = total("connections_total")
    plan = {
        "gateway": deployed["gateway"],
        "listeners": [ports.GATEWAY_PINNED, ports.GATEWAY_SNI],
        "resolver": deployed["resolver"],
        "download": (proxy_header(DOWNLOADS).encode() + client_hello(b"downloads.example")).hex(),
    }
    with pods.running("agents", pods.guarded("agents")) as pod, endless_downloads() as downloads:
        eventually(lambda: all(pod.curl("https://api.model.example/") == "204" for _ in range(4)))
        with steady_flow(world, address_of("agents")):
            command = ("sh", "-c", 'python3 -c "$0" "$1" >/dev/null 2>&1 &', Path(greedy.__file__).read_text())
            kubectl("exec", "-n", "agents", pod.name, "--", *command, json.dumps(plan))
            eventually(lambda: len(downloads) == greedy.DOWNLOADS)
            eventually(lambda: total("connections_total") > opened + greedy.IDLE_CONNECTIONS, pause=1)
            eventually(lambda: all(metrics(each)[REFUSED] for each in gateways), pause=1)
            eventually(lambda: any(map(drops_queries, resolvers)), pause=1)
            eventually(lambda: buffered() > 10 * MIB, pause=1)
            arrived = len(world.receiver.requests)
            eventually(lambda: len(world.receiver.requests) > arrived + 60)
            assert executor.curl("https://api.model.example/", "--max-time", "60") == "204"
            assert buffered() < greedy.DOWNLOADS * 544 * KIB
            assert restarts() == before
        assert eventually(refused_addresses, pause=1) <= {f"from={address}" for address in pod.addresses}
    eventually(lambda: all(metrics(each)["busiest_pod_connections"] < 100 for each in gateways), pause=1)
    assert verify("--namespace", "agents")["failures"] == {}


def test_the_log_names_the_pod_whose_curl_was_denied(stack, executor):
    gateways = pods.ready_pods(SERVERS, component="gateway")
    without_the_chooser = [metrics(each)["fallback_lookups_total"] for each in gateways]
    assert executor.curl("https://v4.partner.example/") == "204"
    assert executor.curl("https://metadata.attacker.example/", "--connect-to", "::v4.partner.example:") != "204"

    def logged():
        log = kubectl("logs", "-n", SERVERS, "-l", "app.kubernetes.io/component=gateway", "--tail=50")
        return [line.split() for line in log.splitlines() if line.endswith(" host=metadata.attacker.example")]

    assert eventually(logged, pause=1)[-1][1] == f"from={executor.addresses[0]}"
    assert [metrics(each)["fallback_lookups_total"] for each in gateways] == without_the_chooser


def test_the_metrics_are_open_to_the_monitoring_namespace_alone(stack, control, executor):
    gateway, guard = pods.ready_pods(SERVERS, component="gateway")[0], read_deployed(Cluster(), "agents").guard

    def open_to(namespace):
        """Adds the gateway's policy as that setting renders it. The setting changes nothing else."""
        policy = network_policies(guard.with_options(servers={"monitoring_namespace": namespace}))["gateway"]
        policy["metadata"]["name"] = "monitored"
        apply(policy)

    def reads(pod, url):
        return pod.curl(url, "--connect-timeout", "2") == "200"

    assert not reads(control, metrics_url(gateway))
    try:
        open_to(control.namespace)
        eventually(lambda: reads(control, metrics_url(gateway)))
        assert not reads(control, f"http://{gateway.addresses[0]}:{ports.GATEWAY_HEALTH}/healthz")
        assert not reads(executor, metrics_url(gateway))
        open_to("monitoring")
        eventually(lambda: not reads(control, metrics_url(gateway)))
    finally:
        kubectl("delete", "networkpolicy", "-n", SERVERS, "monitored")
