"""What an update inherits from the guard that it replaces.

A pod loads its firewall once, and a patched workload names one image. So a new guard keeps admitting earlier images,
keeps an earlier way out or exception open while pods depend on it, and has pods replaced only if their firewall no
longer does what the new one would. This file decides all that, and does no I/O.
"""

from collections.abc import Callable, Sequence

from netpolicy.cluster.running_pods import RunningPods
from netpolicy.core.document import PolicyError
from netpolicy.core.fields import distinct
from netpolicy.core.policy import Policy
from netpolicy.core.version import UNRECORDED_VERSION, VERSION
from netpolicy.render.layers.balancing import BalancedPolicy
from netpolicy.render.guard import EgressPath, Guard
from netpolicy.render.layout import Manifest, some_of
from netpolicy.render.manifests.networkpolicy import openings
from netpolicy.render.layers.nftables import executor_rules
from netpolicy.render.pod.spec import checksum
from netpolicy.render.manifests.pod_config import Deployed

KEEP_IMAGES = 10

# Given the same openings, the executors' firewalls of these versions allow the same packets.
_SAME_FIREWALL = (UNRECORDED_VERSION, VERSION)
_JUDGED_BY_THE_CLIENT = ("partners", "deny_cidrs", "deny_domains", "nat64_prefixes")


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
    in_use = (previous.guard.path, *(previous.facts.earlier_paths if behind else ()))
    return tuple(each for each in in_use if each != path)


def with_restarts_decided(
    guard: Guard, previous: Deployed | None, running: RunningPods, clients_follow: Callable[[], bool]
) -> Guard:
    """`clients_follow` tells whether the running clients notice a changed policy file. It is asked only if needed."""
    rules = checksum(executor_rules(guard.firewall_policy))
    equivalent: set[str] = set()
    mark = checksum(rules + guard.policy.digest)[:12]
    if previous and _firewall_still_serves(previous, guard):
        earlier = checksum(previous.rules)
        equivalent = {earlier, *(each for each in previous.facts.equivalent_rules if each in running.rules)} - {rules}
        same_verdicts = all(
            getattr(previous.policy, key) == getattr(guard.policy, key) for key in _JUDGED_BY_THE_CLIENT
        )
        if same_verdicts or clients_follow():
            mark = previous.facts.restart_mark or earlier[:12]  # the second is the mark of the unrecorded version
    kept = _earlier_openings(guard, previous, running) if previous else None
    facts = guard.facts.but(equivalent_rules=sorted(equivalent), restart_mark=mark, earlier_openings=kept or None)
    return Guard(guard.intent, facts)


def _earlier_openings(guard: Guard, previous: Deployed, running: RunningPods) -> dict[str, list[Manifest]]:
    """Where an exception led before it changed, for as long as pods know no better. One that is removed is closed."""
    earlier: list[tuple[str, list[Manifest]]] = []
    if running.rules - previous.current_checksums:
        earlier += (previous.facts.earlier_openings or {}).items()
    if running.rules and _firewall_openings(previous.guard.firewall_policy) != _firewall_openings(
        guard.firewall_policy
    ):
        earlier += openings(previous.guard)
    declared = {peer.host for peer in (*guard.intent.exceptions, *guard.policy.exceptions)}
    known = [rule for _, rules in openings(guard) for rule in rules]
    kept: dict[str, list[Manifest]] = {}
    for host, rule in ((host, rule) for host, rules in earlier if host in declared for rule in rules):
        if rule not in known:
            known.append(rule)
            kept.setdefault(host, []).append(rule)
    return kept


def _firewall_still_serves(previous: Deployed, guard: Guard) -> bool:
    """Whether it opens what the new one would, and refuses nothing that the new policy allows."""
    old = previous.guard.intent
    refused = [*old.cluster_cidrs, *old.control_plane_cidrs]
    if previous.facts.version == UNRECORDED_VERSION or previous.facts.equivalent_rules:
        refused += old.deny_cidrs  # pods of that version list these too
    return (
        previous.facts.version in _SAME_FIREWALL
        and _firewall_openings(previous.guard.firewall_policy) == _firewall_openings(guard.firewall_policy)
        and all(map(guard.policy.table.covers, refused))
    )


def _firewall_openings(policy: Policy) -> object:
    peers = {(peer.address, peer.port) for peer in (policy.proxy, *policy.fixed_exceptions) if peer}
    ranges = {(network, peer.port) for peer in policy.moving_exceptions for network in policy.ranges_of(peer)}
    dialled = (policy.table.networks, policy.partner_set.open_ranges) if policy.egress == "direct" else None
    pods = (policy.pod_cidrs, {port for port, _ in policy.pod_ports}) if isinstance(policy, BalancedPolicy) else None
    return policy.resolver, policy.gateway, policy.canary, policy.nat64_prefixes, peers, ranges, dialled, pods
