"""An update's first stage, which changes nothing: read the cluster, decide, and refuse what cannot work."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from infra.ownership import Ownership, has_only_our_label, label_managers, ownership_of, refusal, require_ours
from netpolicy import Policy
from netpolicy.cluster import obstacles
from netpolicy.cluster.adoption import is_enforced
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.cluster.deployed import find_deployed
from netpolicy.cluster.planning import planned_guard
from netpolicy.cluster.running_pods import RunningPods, running_pods
from netpolicy.cluster.workloads import workloads_of
from netpolicy.render.facts import PLACEHOLDERS, Options
from netpolicy.render.guard import Guard
from netpolicy.render.layout import NAME, RESOLVER, Manifest, servers_namespace
from netpolicy.render.manifests.objects import Manifests, manifests
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.pod.modes import mode_of, roles_of


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    stack: str
    intent: Policy
    options: Options
    """But for the image, which may not be known yet."""
    pull_secrets: dict[str, str]
    """By name: the namespace that holds the original."""


@dataclass(frozen=True)
class Plan:
    draft: Guard
    """Before it is decided which pods must restart."""
    ownership: dict[str, Ownership]
    """Of the namespaces `servers` and `executors`."""
    namespaces: dict[str, Manifest | None] = field(default_factory=dict)
    """The same two, as they are now."""
    previous: Deployed | None = None
    running: RunningPods = field(default_factory=RunningPods)
    was_in_force: bool = False
    pod_config: Manifest | None = None
    """As it is now."""

    @property
    def options(self) -> Options:
        return self.draft.options

    @cached_property
    def guard(self) -> Guard:
        return with_restarts_decided(self.draft, self.previous, self.running)

    @cached_property
    def manifests(self) -> Manifests:
        return manifests(self.guard)

    @property
    def installed(self) -> bool:
        """Whether the cluster has a guard of this stack's."""
        return self.previous is not None or self.draft.found.has_address(RESOLVER)

    @property
    def is_new_to_pods(self) -> bool:
        """Whether it has a policy, an image or rules that no pod has tried."""
        planned = self.guard.policy, self.options.image, mode_of(self.guard).settings(self.guard)
        return not self.previous or planned != (
            self.previous.guard.policy,
            self.previous.guard.options.image,
            self.previous.rules,
        )

    @property
    def changes_the_mode(self) -> bool:
        return self.previous is not None and mode_of(self.previous.guard) is not mode_of(self.draft)

    @property
    def moves_the_way_out(self) -> bool:
        return self.previous is not None and (self.changes_the_mode or self.previous.guard.path != self.guard.path)

    @property
    def comes_into_force(self) -> bool:
        return self.options.in_force and not self.was_in_force

    @property
    def has_writes_of_its_own(self) -> bool:
        """Whether the update changes something that is no resource of Pulumi's."""
        is_current = self.pod_config and self.pod_config.get("data") == self.manifests.pod_config["data"]
        return self.comes_into_force or self.options.removing or not is_current

    @property
    def labels_early(self) -> bool:
        """The executors' Pod Security label is coming off, or is there already and only changes hands."""
        live = self.namespaces.get("executors")
        return self.options.removing or bool(live and label_managers(live))

    def with_found(self, **found: object) -> Self:
        """The plan with facts that only came out on the way."""
        draft = self.draft.with_found(**found)
        return self if draft == self.draft else replace(self, draft=draft)


def plan_without_a_cluster(request: Request, image: str) -> Plan:
    """For the preview of a program that has yet to make its cluster."""
    draft = Guard(request.intent, request.options.but(image=image))
    addresses = {role: PLACEHOLDERS[role] for role in roles_of(draft)}
    draft = draft.with_found(socket_balancing=request.options.socket_balancing, **addresses)
    return Plan(draft, dict.fromkeys(("servers", "executors"), Ownership.MISSING))


def make_plan(cluster: Cluster, request: Request, image: str | None) -> Plan:
    """`image` is None in a preview that does not know it yet."""
    namespace = request.options.namespace
    live = {
        "servers": cluster.get("Namespace", servers_namespace(namespace)),
        "executors": cluster.get("Namespace", namespace),
    }
    ownership = _ownership(request, live["servers"], live["executors"])
    previous, running = find_deployed(cluster, namespace), running_pods(cluster, namespace)
    options = request.options.but(
        image=image or (previous.guard.options.image if previous else "unknown"),
        owns_namespace=request.options.owns_namespace or ownership["executors"] in (Ownership.OURS, Ownership.UNMARKED),
    )
    draft = planned_guard(cluster, Guard(request.intent, options), previous, running)
    pod_config = cluster.get("ConfigMap", NAME, namespace)
    plan = Plan(draft, ownership, live, previous, running, is_enforced(cluster, namespace), pod_config)
    rendered = plan.manifests  # refuses what is too large
    if not plan.installed:
        for each in (rendered.pod_config, *rendered.network_policies.values()):
            require_ours(cluster.counterpart(each), installed=False)
    require_room(cluster, plan)
    return plan


def require_room(cluster: Cluster, plan: Plan) -> None:
    """Only for a guard or a mode that is yet to be enforced. One that is enforced must stay free to be updated."""
    if (plan.changes_the_mode or not plan.was_in_force) and not plan.options.removing:
        policies = obstacles.among_network_policies(cluster, plan.options.namespace) if plan.comes_into_force else {}
        workloads = workloads_of(cluster, plan.options.namespace)
        obstacles.require_none(policies | obstacles.among_admission_rules(cluster, plan.draft, workloads))


def _ownership(request: Request, servers: Manifest | None, executors: Manifest | None) -> dict[str, Ownership]:
    of_servers = ownership_of(servers, request.stack, may_be_unmarked=True)
    if servers and of_servers is Ownership.FOREIGN:
        raise refusal(servers, request.stack, "the guard's servers need that name, so guard another namespace")
    ours_once = bool(executors and (request.options.owns_namespace or has_only_our_label(executors)))
    of_executors = ownership_of(
        executors, request.stack, may_be_unmarked=of_servers is Ownership.UNMARKED and ours_once
    )
    if executors and of_executors is Ownership.FOREIGN and request.options.owns_namespace:
        raise refusal(executors, request.stack, "set create_namespace to false to guard it as it is")
    return {"servers": of_servers, "executors": of_executors}
