"""An update's first stage, which changes nothing: read the cluster, decide, and refuse what cannot work."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Self

from infra.ownership import Ownership, has_only_our_label, label_managers, refusal, require_ours, ownership_of
from netpolicy import Policy, PolicyError
from netpolicy.cluster.adoption import is_enforced
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.deployed import find_deployed
from netpolicy.cluster.running_pods import RunningPods, running_pods
from netpolicy.cluster.planning import found_facts
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.core.policy import Egress
from netpolicy.render.guard import PLACEHOLDERS, Facts, Guard, services_for
from netpolicy.render.layout import POD_SECURITY_LABEL, RESOLVER, RULES_FILE, Manifest, servers_namespace
from netpolicy.render.manifests.objects import Manifests, manifests
from netpolicy.render.manifests.pod_config import Deployed
from netpolicy.render.server_options import ServerOptions
from netpolicy.verify.client import follows_its_file


@dataclass(frozen=True)
class Request:
    """What the operator asked for."""

    stack: str
    intent: Policy
    namespace: str
    egress: Egress
    create_namespace: bool
    keep_images: int
    removing: bool
    enforce: bool
    inject: bool
    socket_balancing: bool | None
    pull_secrets: dict[str, str]
    """By name: the namespace that holds the original."""
    servers: ServerOptions
    registries: tuple[str, ...] = ()

    def facts(self, image: str) -> Facts:
        return Facts(
            namespace=self.namespace,
            image=image,
            egress=self.egress,
            removing=self.removing,
            enforced=self.enforce,
            pull_secrets=tuple(self.pull_secrets),
            servers=self.servers,
            registries=self.registries,
            socket_balancing=self.socket_balancing,
        )


@dataclass(frozen=True)
class Plan:
    intent: Policy
    facts: Facts
    ownership: dict[str, Ownership]
    """Of the namespaces `servers` and `executors`."""
    namespaces: dict[str, Manifest | None] = field(default_factory=dict)
    """The same two, as they are now."""
    previous: Deployed | None = None
    running: RunningPods = field(default_factory=RunningPods)
    clients_follow: Callable[[], bool] = lambda: True
    was_in_force: bool = False

    @cached_property
    def guard(self) -> Guard:
        return with_restarts_decided(Guard(self.intent, self.facts), self.previous, self.running, self.clients_follow)

    @cached_property
    def manifests(self) -> Manifests:
        return manifests(self.guard)

    @property
    def installed(self) -> bool:
        """Whether the cluster has a guard of this stack's."""
        return self.previous is not None or self.facts.has_address(RESOLVER)

    @property
    def is_new_to_pods(self) -> bool:
        """Whether it has a policy, an image or rules that no pod has tried."""
        planned = self.guard.policy, self.facts.image, self.manifests.pod_config["data"][RULES_FILE]
        return not self.previous or planned != (self.previous.policy, self.previous.facts.image, self.previous.rules)

    @property
    def moves_the_way_out(self) -> bool:
        return self.previous is not None and self.previous.guard.path != self.guard.path

    @property
    def comes_into_force(self) -> bool:
        return self.facts.in_force and not self.was_in_force

    @property
    def labels_early(self) -> bool:
        """The executors' Pod Security label is coming off, or is there already and only changes hands."""
        live = self.namespaces.get("executors")
        return self.facts.removing or bool(live and label_managers(live))

    def but(self, **found: object) -> Self:
        """The plan with facts that only came out on the way."""
        facts = self.facts.but(**found)
        return self if facts == self.facts else replace(self, facts=facts)


def plan_without_a_cluster(request: Request, image: str) -> Plan:
    """For the preview of a program that has yet to make its cluster."""
    addresses = {role: PLACEHOLDERS[role] for role in services_for(request.egress)}
    facts = request.facts(image).but(owns_namespace=request.create_namespace, **addresses)
    return Plan(request.intent, facts, dict.fromkeys(("servers", "executors"), Ownership.MISSING))


def make_plan(cluster: Cluster, request: Request, image: str | None) -> Plan:
    """`image` is None in a preview that does not know it yet."""
    namespace = request.namespace
    live = {
        "servers": cluster.get("Namespace", servers_namespace(namespace)),
        "executors": cluster.get("Namespace", namespace),
    }
    ownership = _ownership(request, live["servers"], live["executors"])
    previous, running = find_deployed(cluster, namespace), running_pods(cluster, namespace)
    image = image or (previous.facts.image if previous else "unknown")
    asked = Guard(request.intent, request.facts(image))
    facts = found_facts(
        cluster, asked, previous, running, keep_images=request.keep_images, inject=request.inject
    ).but(owns_namespace=request.create_namespace or ownership["executors"] in (Ownership.OURS, Ownership.UNMARKED))
    clients_follow = cache(lambda: all(follows_its_file(cluster, pod) for pod in running.restartable.values()))
    plan = Plan(
        request.intent, facts, ownership, live, previous, running, clients_follow, is_enforced(cluster, namespace)
    )
    rendered = plan.manifests  # refuses what is too large
    if not plan.installed:
        for each in (rendered.pod_config, *rendered.network_policies.values()):
            require_ours(cluster.counterpart(each), installed=False)
    return plan


def _ownership(request: Request, servers: Manifest | None, executors: Manifest | None) -> dict[str, Ownership]:
    of_servers = ownership_of(servers, request.stack, may_be_unmarked=True)
    if servers and of_servers is Ownership.FOREIGN:
        raise refusal(servers, request.stack, "the guard's servers need that name, so guard another namespace")
    ours_once = bool(executors and (request.create_namespace or has_only_our_label(executors)))
    of_executors = ownership_of(executors, request.stack, may_be_unmarked=of_servers is Ownership.UNMARKED and ours_once)
    if executors and of_executors is Ownership.FOREIGN:
        if request.create_namespace:
            raise refusal(executors, request.stack, "set create_namespace to false to guard it as it is")
        level = executors["metadata"].get("labels", {}).get(POD_SECURITY_LABEL, "privileged")
        if level != "privileged" and not request.removing:
            raise PolicyError(
                f"namespace {request.namespace} enforces Pod Security {level}, which refuses the firewall container. "
                f"The guard's admission rules take its place: kubectl label namespace {request.namespace} "
                f"{POD_SECURITY_LABEL}-"
            )
    return {"servers": of_servers, "executors": of_executors}
