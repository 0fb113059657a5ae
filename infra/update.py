"""One `pulumi up`, stage by stage.

    check ──▶ servers ──▶ prove ──▶ switch ──▶ prove again ──▶ (executors)

`check` refuses what can be known beforehand, and changes nothing. In a first update, one pod then tries a node.
`servers` rolls the resolver and the gateway, whose old pods serve until the new ones are ready. A stand-in pod beside
them then tries the new image and rules.
Only then does `switch` touch the executors' namespace: its NetworkPolicy, admission and the pods' ConfigMap. A
second stand-in tries from there, and after that the pod specs of `EgressGuard.protect()` resolve.

Invariants: an error in any stage ends the program, and Pulumi then deletes nothing. What `switch` writes still
serves the pods and workloads from before it. A preview goes through the same stages, and waits for and probes nothing.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pulumi
from pulumi_kubernetes.core.v1 import Namespace

from infra import pull_secrets, resources
from infra.announcement import announce
from infra.namespaces import Namespaces
from infra.plan import Plan, Request, make_plan, plan_without_a_cluster, require_room
from infra.resources import GuardServer, value
from infra.steps import Steps, require_live
from infra.switch import SWITCHED, Switch
from netpolicy.cluster.addresses import remember_addresses
from netpolicy.cluster.adoption import command_to_restart, workloads_at_risk
from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.cluster.balancing import warnings_on_ranges, with_balancing
from netpolicy.cluster.pod_state import wait_for_rollout
from netpolicy.render.layout import Manifest, manifest
from netpolicy.render.manifests.servers import mounted_config
from netpolicy.render.pod.modes import mode_of
from netpolicy.verify.node_trial import naming_the_cause, require_room_for_the_servers, sees_socket_balancing
from netpolicy.verify.notes import notes_on_older_pods, notes_on_policies, notes_on_what_stays
from netpolicy.verify.way_out import prove_beside_the_servers, prove_in_the_namespace

_SECONDS_FOR_A_NAMESPACE = 30


class Update:
    plan: Plan
    _namespaces: Namespaces

    def __init__(
        self, parent: pulumi.ComponentResource, prefix: str, request: Request, image: pulumi.Input[str]
    ) -> None:
        self._parent, self._prefix, self._request, self._image = parent, prefix, request, image
        self.steps = Steps(parent, prefix)
        self.further_checks: list[Callable[[Cluster, Plan], object]] = []
        self.latest: list[pulumi.Resource] = []
        """What the guard's outputs depend on. Were a workload's spec to depend on all resources, Pulumi would
        delete that workload whenever it had to delete one of them in order to replace it."""
        self.image_known = self.addresses_known = True

    async def begin(self) -> None:
        """Check, and make the namespaces."""
        self.steps.cluster, image = await self._connect(), await value(self._image)
        self.image_known = image is not None
        if cluster := self.steps.cluster:
            self.plan = await asyncio.to_thread(make_plan, cluster, self._request, image)
            for check in self.further_checks:
                await asyncio.to_thread(check, cluster, self.plan)
            if self.plan.comes_into_force:
                self._warn(await asyncio.to_thread(workloads_at_risk, cluster, self.plan.draft))
        else:
            self.plan = plan_without_a_cluster(self._request, image or "unknown")
        await self.steps.on_cluster(self._require_a_namespace)
        self._namespaces = Namespaces(self._parent, self._prefix, self._request.stack, self.plan, cluster)
        self.latest = await self.steps.add(await self._namespaces.make())

    async def finish(self) -> None:
        steps, options = self.steps, self.plan.options
        await announce(steps, self.plan)
        await self._prepare_namespaces()
        if not options.removing:
            self.plan = await steps.on_cluster(self._try_a_node) or self.plan
        self._warn(warnings_on_ranges(self.plan.draft))
        await self._services()
        deployments = await self._servers()
        if not options.removing:  # which must work when the guard is broken, too
            await steps.on_cluster(lambda cluster: self._prove_the_servers(cluster, deployments))
        switch = Switch(steps, self._namespaces, self.plan, self.known)
        self.latest, self.plan = await switch.run(), switch.plan
        roles = self.plan.manifests.roles.items()
        await steps.add(resources.resource(f"{self._prefix}-denials-{k}", role, steps.options()) for k, role in roles)
        if not options.removing:
            moved = self.plan.moves_the_way_out
            self._warn(await steps.on_cluster(lambda cluster: prove_in_the_namespace(cluster, self.plan.guard, moved)))
        if self.plan.draft.found.adopting:
            restart = command_to_restart(options.namespace)
            self._warn([f"pods that predate the guard stay outside it until they are replaced: {restart}"])
        self._warn(await steps.on_cluster(self._namespaces.settle_pod_security))
        if self.plan.was_in_force and options.in_force:
            self._warn(await steps.on_cluster(lambda cluster: notes_on_policies(cluster, options.namespace)))
        if not options.removing and (cluster := steps.cluster) and self.known:
            self._warn(await asyncio.to_thread(list, notes_on_older_pods(cluster, self.plan.guard)))
        self._warn(notes_on_what_stays(self.plan.guard, self.plan.running))

    def _warn(self, warnings: Iterable[str] | None) -> None:
        for warning in warnings or ():
            pulumi.log.warn(warning, self._parent)

    async def _connect(self) -> Cluster | None:
        """The cluster of the guard's provider, or else of the default one. None if a preview does not know it."""
        provider, config = self._parent.get_provider("kubernetes::"), pulumi.Config("kubernetes")
        keys = ("kubeconfig", "context", "cluster")
        access = pulumi.Output.all(*(getattr(provider, key, None) if provider else config.get(key) for key in keys))
        if not await access.is_known():
            return None
        cluster = await asyncio.to_thread(Cluster, *await value(access))
        # We read and probe with a client of our own, so make sure that it sees the cluster that Pulumi changes.
        ours = await asyncio.to_thread(cluster.get, "Namespace", "kube-system")
        theirs = Namespace.get(f"{self._prefix}-cluster", "kube-system", pulumi.ResourceOptions(parent=self._parent))
        if (uid := await value(theirs.metadata.uid)) and (not ours or ours["metadata"]["uid"] != uid):
            raise ClusterError(
                f"Pulumi deploys to another cluster than the one at {cluster.host}, which the guard would read and "
                "probe; give the Kubernetes provider its kubeconfig and context explicitly"
            )
        return cluster

    def _require_a_namespace(self, cluster: Cluster) -> None:
        """Another resource of the same program may be making it."""
        name = self._request.options.namespace
        if not self.plan.options.owns_namespace:
            what = f"namespace {name}, which must exist since create_namespace is false"
            wait_for(what, lambda: cluster.get("Namespace", name), _SECONDS_FOR_A_NAMESPACE)

    async def _prepare_namespaces(self) -> None:
        steps, admission = self.steps, self.plan.manifests.server_admission
        await steps.apply({"servers": admission.policy})
        await steps.apply({"servers": admission.binding})
        await steps.add(self._namespaces.label("servers", steps.resources))
        if self.plan.labels_early:
            await steps.add(self._namespaces.label("executors", steps.resources))
        await steps.on_cluster(self._namespaces.mark)
        await pull_secrets.copy(steps, self._request.pull_secrets, self._request.options.namespace)

    def _try_a_node(self, cluster: Cluster) -> Plan:
        """Gives the plan with what a pod saw there. That is recorded, so later updates and previews need no pod."""
        plan, known = self.plan, self.plan.draft.found.socket_balancing is not None
        require_room_for_the_servers(cluster, plan.guard)
        if (plan.previous and known) or not mode_of(plan.draft).has_firewalls:
            return plan
        seen = sees_socket_balancing(cluster, plan.draft)
        if known:
            return plan
        if seen is None:
            raise ClusterError("cannot tell whether the CNI balances Services inside sockets; set socket_balancing")
        earlier = plan.previous.guard if plan.previous else None
        plan = replace(plan, draft=with_balancing(plan.draft, cluster, earlier, seen))
        if seen:  # pods then gain a forwarder
            require_room(cluster, plan)
        return plan

    async def _services(self) -> None:
        """Their addresses go into the servers' configs, so they come first."""
        made = {
            role: resources.service(
                f"{self._prefix}-{role}",
                each,
                self.steps.options(),
                has_address=self.plan.draft.found.has_address(role),
            )
            for role, each in self.plan.manifests.services.items()
        }
        await self.steps.add(made.values())
        # A preview makes up a new Service's address. Its id is unknown then.
        found = {role: await value(each.spec.cluster_ips) for role, each in made.items() if await value(each.id)}
        self.addresses_known = len(found) == len(made) and self.steps.cluster is not None
        self.plan = self.plan.with_found(
            **{role: found[role] for role in found if not self.plan.draft.found.has_address(role)}
        )
        await self.steps.on_cluster(lambda cluster: remember_addresses(cluster, self.plan.draft))
        await asyncio.to_thread(lambda: self.plan.manifests)

    async def _servers(self) -> list[Manifest]:
        """Gives their Deployments."""
        await self.steps.apply(self._server_policies, known=self.steps.cluster is not None)
        known = {"config_known": self.addresses_known, "image_known": self.image_known}
        servers = await asyncio.gather(
            *(
                GuardServer(f"{self._prefix}-{role}", self._parent).deploy(
                    server, self.steps.resources, self.steps.live, **known
                )
                for role, server in self.plan.manifests.servers.items()
            )
        )
        await self.steps.add(each for _, made in servers for each in made)
        return [deployment for deployment, _ in servers]

    @property
    def _server_policies(self) -> dict[str, Manifest]:
        return {name: each for name, each in self.plan.manifests.network_policies.items() if name not in SWITCHED}

    def _prove_the_servers(self, cluster: Cluster, deployments: Sequence[Manifest]) -> None:
        plan, rendered = self.plan, self.plan.manifests
        policies = self._server_policies.values()
        configs = [_config_of(each) for each in deployments]
        budgets = [server.budget for server in rendered.servers.values()]
        require_live(
            cluster,
            [*rendered.server_admission, *rendered.services.values(), *policies, *configs, *deployments, *budgets],
        )
        for deployment in deployments:
            with naming_the_cause():
                metadata = deployment["metadata"]
                wait_for_rollout(cluster, metadata["namespace"], metadata["name"], impatient=True)
        if plan.is_new_to_pods:
            prove_beside_the_servers(
                cluster, plan.guard, rendered.pod_config["data"], with_proxy=plan.moves_the_way_out
            )

    @property
    def known(self) -> bool:
        """False in a preview whose manifests hold placeholders."""
        return self.image_known and self.addresses_known


def _config_of(deployment: Manifest) -> Manifest:
    name = mounted_config(deployment["spec"]["template"]["spec"])["name"]
    return manifest("ConfigMap", name, deployment["metadata"]["namespace"])
