"""What an update carries over from the guard that it replaces.

A pod loads its firewall once, and a patched workload names one image. So a new guard keeps admitting earlier images,
keeps an earlier way out or exception open while pods depend on it, and has pods replaced only if their firewall no
longer does what the new one would. This file decides all that, and does no I/O.
"""

from collections.abc import Sequence

from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.document import PolicyError
from netpolicy.core.fields import distinct
from netpolicy.render.facts import EgressPath, Options
from netpolicy.render.guard import Guard
from netpolicy.render.layers.nftables import RULES_REVISION
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.manifests.networkpolicy import openings
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.modes import mode_of
from netpolicy.render.pod.registries import can_be_listed
from netpolicy.render.text import checksum


def admitted_registries(options: Options, previous: Guard | None, running: RunningPods) -> tuple[str, ...]:
    """Those that were asked for, and those that workloads used before admission came to judge them, while they do.

    A workload that was made since adds none, or whoever deploys could open a registry by waiting for an update.
    """
    in_use = set(filter(can_be_listed, running.registries))
    if previous and previous.options.in_force and previous.carried.registries is not None:
        in_use &= set(previous.carried.registries)
    return tuple(sorted({*options.image_registries, *in_use}))


def earlier_images(image: str, admitted: Sequence[str], running: RunningPods, keep: int) -> tuple[str, ...]:
    """The `keep` images to admit beside the new one: those in use, then the latest."""
    earlier = [each for each in distinct(admitted) if each != image]
    by_need = sorted(earlier, key=lambda each: each not in running.users)
    for dropped in by_need[keep:]:
        if users := running.users.get(dropped):
            raise PolicyError(
                f"keep_images: {keep} leaves no room for {dropped}, which {some_of(users)} would need in order to "
                "start; raise it, or move them to the current image first"
            )
    return tuple(each for each in earlier if each in by_need[:keep])


def earlier_paths(path: EgressPath, previous: Deployed | None, running: RunningPods) -> tuple[EgressPath, ...]:
    """The ways out, other than `path`, that running pods may have in their firewall."""
    if not previous or not running.rules:
        return ()
    behind = running.rules - previous.current_checksums
    in_use = (previous.guard.path, *(previous.guard.carried.earlier_paths if behind else ()))
    return tuple(each for each in in_use if each != path)


def with_restarts_decided(guard: Guard, previous: Deployed | None, running: RunningPods) -> Guard:
    rules = checksum(mode_of(guard).settings(guard))
    equivalent: set[str] = set()
    mark = checksum(rules + guard.policy.digest)[:12]
    if previous and _pods_still_serve(previous, guard):
        carried = previous.guard.carried
        equivalent = {checksum(previous.rules), *(each for each in carried.equivalent_rules if each in running.rules)}
        mark = carried.restart_mark
    kept = _earlier_openings(guard, previous, running) if previous else None
    return guard.with_carried(
        equivalent_rules=sorted(equivalent - {rules}), restart_mark=mark, earlier_openings=kept or None
    )


def _earlier_openings(guard: Guard, previous: Deployed, running: RunningPods) -> dict[str, list[Manifest]]:
    """Where an exception led before it changed, for as long as pods know no better. One that is removed is closed."""
    earlier: list[tuple[str, list[Manifest]]] = []
    if running.rules - previous.current_checksums:
        earlier += (previous.guard.carried.earlier_openings or {}).items()
    if running.rules and _known_to_pods(previous.guard) != _known_to_pods(guard):
        earlier += openings(previous.guard)
    declared = {peer.host for peer in (*guard.intent.exceptions, *guard.policy.exceptions)}
    known = [rule for _, rules in openings(guard) for rule in rules]
    kept: dict[str, list[Manifest]] = {}
    for host, rule in ((host, rule) for host, rules in earlier if host in declared for rule in rules):
        if rule not in known:
            known.append(rule)
            kept.setdefault(host, []).append(rule)
    return kept


def keeps_the_other_mode(guard: Guard, previous: Guard | None, running: RunningPods) -> bool:
    """Through the update that changes the mode, and then while anything has it. One that is closed stays so."""
    if previous and mode_of(previous) is not mode_of(guard):
        return True
    return (not previous or previous.carried.other_mode) and bool(running.modes - {mode_of(guard)})


def _pods_still_serve(previous: Deployed, guard: Guard) -> bool:
    mode = mode_of(guard)
    is_alike = mode is mode_of(previous.guard) and previous.rules_revision == RULES_REVISION
    return is_alike and mode.still_serves(previous.guard, guard)


def _known_to_pods(guard: Guard) -> object:
    return mode_of(guard).openings(guard)
