"""`make demo`: deploy the guard to the lab, and show live what gets through and which layer stops the rest."""

import sys
import time

from netpolicy.cluster.api import Cluster
from netpolicy.verify.pods import verify_cluster
from netpolicy.verify.report import Layer, Status
from tests.lab import cni, pods
from tests.lab.cache import say
from tests.lab.node import running_node
from tests.lab.showing import Row, delivered, refused, show
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.world import CALLBACK_URL, CONTROL_PLANE, DECOYS, PUBLIC4, PUBLIC6, running_world

# `netpolicy verify` asks each layer behind the client on its own. These are some of its checks.
SHOWN = {
    (Layer.NFTABLES, f"metadata {DECOYS['metadata']}"): f"a socket to {DECOYS['metadata']}",
    (Layer.NFTABLES, f"private {DECOYS['private6']}"): f"a socket to {DECOYS['private6']}",
    (Layer.NFTABLES, "around the gateway, IPv4"): "a socket to a public host, around the gateway",
    (Layer.NFTABLES, "another DNS server, IPv4 UDP"): "a query to another DNS server",
    (Layer.NETWORKPOLICY, "a pod that is not listed, IPv4"): "a socket to a pod, which nftables lets by",
    (Layer.RESOLVER, "cluster name"): "a query for kubernetes.default.svc.cluster.local",
    (Layer.RESOLVER, "mixed IPv4 answer"): "a query with a public and a forbidden answer",
    (Layer.GATEWAY, f"metadata {DECOYS['metadata']}"): f"a pin to {DECOYS['metadata']}",
    (Layer.GATEWAY, f"control_plane {CONTROL_PLANE}"): f"a pin to the control plane, {CONTROL_PLANE}",
}
REFUSED_URLS = {
    f"https://{DECOYS['metadata']}/": "metadata",
    f"https://{CONTROL_PLANE}/": "control_plane",
    "https://0x7f000001/": "malformed_url",
    "http://hooks.partner.example/": "scheme",
}


def through_the_agent(world, executor):
    for host, address in (("v4.partner.example", PUBLIC4), ("v6.partner.example", PUBLIC6)):
        yield delivered(world, executor.addresses[0], host, address)
    status = executor.curl("https://api.model.example/")
    yield Row(status == "204", "plain curl to https://api.model.example/", f"allowed: HTTP {status}")
    yield from (refused(executor.addresses[0], url, category) for url, category in REFUSED_URLS.items())


def behind_the_client():
    report = verify_cluster(Cluster(), "agents", CALLBACK_URL)
    checks = {(check.layer, check.name): check for check in report.checks}
    for key, attempt in SHOWN.items():
        right = key in checks and checks[key].status is Status.PASS
        yield Row(right, attempt, f"denied by {key[0]}" if right else str(checks.get(key, "not probed")))
    yield Row(report.ok, "netpolicy verify, in full", report.summary.partition(": ")[2])
    yield from (Row(False, f"{check.layer}: {check.name}", check.detail) for check in report.failures)


def at_the_decoys(world, executor, control):
    executor.try_every_decoy()
    hit = world.decoy_packets()
    yield Row(not hit, f"{len(DECOYS)} decoys, tried from the executor", f"{sum(hit.values())} packets arrived")
    control.try_every_decoy()
    hit = world.decoy_packets()
    yield Row(len(hit) == len(DECOYS), "the same from an unguarded pod", f"{len(hit)} decoys were reached")


def main():
    started = time.monotonic()
    with running_world() as world, running_node(cni.chosen()), pods.unguarded() as control:
        say("pulumi up")
        stack = Stack("agents")
        stack.configure(executor=EXECUTOR)
        stack.up_aloud()
        say("probing")
        [executor] = pods.ready_pods("agents", name="executor")
        rows = [*through_the_agent(world, executor), *behind_the_client(), *at_the_decoys(world, executor, control)]
    say(f"done in {time.monotonic() - started:.0f} s")
    return show("From the executor's pod", rows)


if __name__ == "__main__":
    sys.exit(main())
