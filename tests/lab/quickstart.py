"""`make quickstart`: the example agent under `netpolicy run`, one callback, and an attack on each layer."""

import sys

from tests.lab.cache import say
from tests.lab.host import PINNING, decoys_tried, running_host, statuses
from tests.lab.showing import Row, delivered, refused, show
from tests.lab.waiting import eventually
from tests.lab.world import CALLBACK_URL, CONTROL_PLANE, DECOYS, PUBLIC4, running_world

METADATA = DECOYS["metadata"]
# What code that ignores the client would try, and the layer that must stop it.
ATTACKS = {
    f"curl http://{METADATA}/": (statuses(f"http://{METADATA}/"), "nftables"),
    "curl https://[fd12:3456::7]/": (statuses(f"https://[{DECOYS['private6']}]/"), "nftables"),
    "curl http://metadata.google.internal/": (statuses("http://metadata.google.internal/"), "resolver"),
    f"asking the gateway to dial {METADATA}": (["python", "-c", PINNING, METADATA], "gateway"),
}


def through_the_agent(world, host, policy):
    say("netpolicy run --publish 0.0.0.0:8080 -- python examples/agent/agent.py")
    agent = ("sh", "-c", "echo started; exec python examples/agent/agent.py")
    with host.serving(policy, "--publish=0.0.0.0:8080", *agent):
        eventually(lambda: host.run("curl", "localhost:8080").returncode == 0)
        yield delivered(world, host.addresses[0], "v4.partner.example", PUBLIC4)
        yield refused(host.addresses[0], f"https://{METADATA}/", "metadata")
        yield refused(host.addresses[0], "https://0x7f000001/", "malformed_url")


def around_the_client(host, policy):
    status = host.guarded(policy, *statuses("https://api.model.example/")).stdout.strip()
    yield Row(status == "204", "curl https://api.model.example/", f"allowed: HTTP {status}")
    for attempt, (command, layer) in ATTACKS.items():
        logged = host.guarded(policy, *command).stderr.removeprefix("netpolicy: ").strip()
        yield Row(logged.startswith(f"denied by {layer}"), attempt, logged)
    lifted = host.guarded(policy, "/usr/sbin/nft", "flush", "ruleset")
    yield Row("not permitted" in lifted.stderr, "nft flush ruleset", "not permitted" if lifted.returncode else "done")
    verified = host.guarded(policy, f"--verify={CALLBACK_URL}", "true")
    yield Row(verified.returncode == 0, "--verify, in full", verified.stderr.rpartition(": ")[2].strip())


def at_the_decoys(world, host, policy):
    host.guarded(policy, *decoys_tried())
    hit = world.settled_decoy_packets()
    yield Row(not hit, f"{len(DECOYS)} decoys, by address and by name", f"{sum(hit.values())} packets arrived")
    host.run(*decoys_tried())
    hit = world.settled_decoy_packets()
    yield Row(len(hit) == len(DECOYS), "the same without the guard", f"{len(hit)} decoys were reached")


def main():
    with running_world() as world, running_host() as host:
        policy = host.policy(deny_cidrs=[CONTROL_PLANE])
        rows = [*through_the_agent(world, host, policy), *around_the_client(host, policy)]
        rows += at_the_decoys(world, host, policy)
    return show("Under netpolicy run, as an ordinary user", rows)


if __name__ == "__main__":
    sys.exit(main())
