"""The registries at forbidden addresses that a guarded namespace goes on pulling from."""

from netpolicy.cluster.running_pods import RunningPods
from netpolicy.render.guard import Facts
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.registries import can_be_listed


def admitted_registries(facts: Facts, previous: Deployed | None, running: RunningPods) -> tuple[str, ...]:
    """Those that were asked for, and those that workloads used before admission came to judge them, while they do.

    A workload that was made since adds none, or whoever deploys could open a registry by waiting for an update.
    """
    in_use = set(filter(can_be_listed, running.registries))
    if previous and previous.facts.in_force and previous.facts.registries is not None:
        in_use &= set(previous.facts.registries)
    return tuple(sorted({*(facts.registries or ()), *in_use}))
