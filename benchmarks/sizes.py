"""How a deployment's time and memory grow with the policy and with the cluster."""

import json
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

from benchmarks.stage import Memory, perform_afresh
from netpolicy import Policy
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.discovery import addresses_in_use, with_cluster_addresses
from netpolicy.render.guard import Guard
from netpolicy.render.layout import manifest
from netpolicy.render.manifests.objects import manifests
from tests.lab import sizes
from tests.lab.apiserver import running_api_server

POLICIES = {"partners": sizes.partners, "deny_cidrs": sizes.published_list}
NODES, PODS = 5_000, 50_000


def measured(action):
    memory, started = Memory(), time.process_time()
    action()
    return time.process_time() - started, memory.peak()


async def render(file):
    return measured(lambda: manifests(Guard.for_review(Policy.load(file), "agents", "guard")))


async def discover_and_render(kubeconfig):
    cluster, guard = Cluster(kubeconfig), Guard.for_review(Policy(), "agents", "guard")
    return measured(lambda: manifests(with_cluster_addresses(guard, cluster)))


async def judge_every_address(kubeconfig):
    """The part of `verify` that reads the whole cluster."""
    guard = Guard.for_review(Policy(), "agents", "guard")
    addresses = addresses_in_use(Cluster(kubeconfig), guard.options)
    return measured(lambda: deque((guard.intent.denial(address) for _, address in addresses), 0))


def add_node(cluster, number, address):
    spec = {"podCIDRs": [f"{ip_address('10.0.0.0') + 256 * number}/24"]}
    status = {"addresses": [{"type": "ExternalIP", "address": address}]}
    cluster.create(manifest("Node", f"node-{number}", spec=spec, status=status))


def add_pod(cluster, number):
    container = {"name": "app", "image": "app", "env": [{"name": f"V{n}", "value": "x" * 20} for n in range(10)]}
    pod = cluster.create(manifest("Pod", f"pod-{number}", "default", spec={"containers": [container]}))
    cluster.change(pod, {"status": {"podIPs": [{"ip": str(ip_address("10.0.0.1") + number)}]}}, "status")


def deployment_sizes(_):
    print("\nDeployment sizes, each in a fresh process")
    print(f"{'what':<34}{'count':>8}{'CPU s':>8}{'peak MiB':>10}")

    def show(what, count, function, argument):
        seconds, memory = perform_afresh(function, str(argument))
        print(f"{what:<34}{count:8}{seconds:8.2f}{memory:10.1f}")

    with tempfile.TemporaryDirectory() as folder:
        for key, make in POLICIES.items():
            for count in (1_000, 10_000):
                (file := Path(folder, "policy.json")).write_text(json.dumps({key: make(count)}))
                show(f"{key}: load and render", count, render, file)

    with running_api_server() as kubeconfig, ThreadPoolExecutor(4) as threads:
        cluster, addresses = Cluster(str(kubeconfig)), sizes.node_addresses(NODES)
        for first, last in ((0, PODS // 10), (PODS // 10, PODS)):
            list(threads.map(lambda number: add_pod(cluster, number), range(first, last)))
            show("pods: verify's check of addresses", last, judge_every_address, kubeconfig)
        for first, last in ((0, NODES // 10), (NODES // 10, NODES)):
            list(threads.map(lambda number: add_node(cluster, number, addresses[number]), range(first, last)))
            show("nodes: discover and render", last, discover_and_render, kubeconfig)
