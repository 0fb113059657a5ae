"""EgressGuard: every network layer for one namespace of executors. `update` has the stages of its `pulumi up`."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import pulumi
from pulumi_kubernetes.apps.v1 import Deployment
from pulumi_kubernetes.core.v1 import PodSpecArgs

from infra import pull_secrets
from infra import schedule as scheduling
from infra.errors import operator_errors
from infra.plan import Plan, Request
from infra.podspec import as_manifest
from infra.resources import value
from infra.update import Update
from netpolicy import Policy, PolicyError
from netpolicy.cluster.api import Cluster
from netpolicy.cluster.pod_state import wait_for_rollout
from netpolicy.render import layout
from netpolicy.render.admission.validation import registries_of
from netpolicy.render.facts import KEEP_IMAGES, Options
from netpolicy.render.guard import egress_of, require_intent
from netpolicy.render.pod.aliases import with_host_aliases
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.registries import checked_registries
from netpolicy.render.pod.spec import protect
from netpolicy.render.server_options import ServerOptions
from netpolicy.verify.drift import ALL_UNDER_THE_GUARD
from netpolicy.verify.path import approved_url
from netpolicy.verify.pods import verify_cluster

_UNKNOWN: Any = pulumi.UNKNOWN


class EgressGuard(pulumi.ComponentResource):
    """Guards every pod of `namespace`. Its own servers run in `<namespace>-guard`."""

    namespace: pulumi.Output[str]
    """The guarded namespace."""
    policy: pulumi.Output[dict[str, Any]]
    """The policy as deployed: yours, with the cluster's addresses and the guard's."""

    @operator_errors()
    def __init__(
        self,
        name: str,
        *,
        image: pulumi.Input[str],
        namespace: str = layout.DEFAULT_NAMESPACE,
        policy: Policy | None = None,
        direct_egress: bool = False,
        create_namespace: bool = True,
        keep_images: int = KEEP_IMAGES,
        removing: bool = False,
        enforce: bool = True,
        inject: bool = True,
        firewall: bool = True,
        allow_root: bool = False,
        socket_balancing: bool | None = None,
        deny_api_host: bool = True,
        image_pull_secrets: Sequence[str] = (),
        image_registries: Sequence[str] = (),
        servers: ServerOptions | Mapping[str, Any] | None = None,
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """
        :param image: The image built from the Containerfile.
        :param direct_egress: Leave through the cloud's NAT, with no gateway. For a proxy, see the policy's `proxy`.
        :param create_namespace: False if `namespace` exists, or is made elsewhere.
        :param keep_images: How many earlier images admission goes on accepting.
        :param removing: The first step of taking the guard off. Guarded pods go on working, and others may start.
        :param enforce: False deploys the servers and leaves pods alone, so that workloads can be guarded beforehand.
        :param inject: Guard every new pod as it is made, if the cluster serves MutatingAdmissionPolicy.
        :param firewall: False where pods cannot have nftables, as under gVisor. That is weaker.
        :param allow_root: Admit containers that run as root, or as a named user.
        :param socket_balancing: Whether the CNI balances Services inside pods' sockets. By default it is found out.
        :param deny_api_host: False if the kubeconfig's server is a shared front end, and not the control plane.
        :param image_pull_secrets: For `image`. Each is the `name` of a Secret in `namespace`, or `elsewhere/name`.
        :param image_registries: Those at forbidden addresses that pods may pull from, such as `10.0.0.5:5000`.
        :param servers: The replicas, resources and placement of the resolver and the gateway.
        """
        policy = policy or Policy()
        require_intent(policy, direct=direct_egress)
        if keep_images < 0:
            raise PolicyError("keep_images: must not be negative")
        origins = pull_secrets.origins(image_pull_secrets, namespace)
        options = Options(
            namespace=layout.checked_namespace(namespace),
            image="",
            egress=egress_of(policy, direct=direct_egress),
            owns_namespace=create_namespace,
            removing=removing,
            enforced=enforce,
            inject=inject,
            firewall=firewall,
            allow_root=allow_root,
            keep_images=keep_images,
            socket_balancing=socket_balancing,
            deny_api_host=deny_api_host,
            pull_secrets=tuple(origins),
            image_registries=checked_registries(image_registries),
            servers=ServerOptions.parse(servers or {}) if not isinstance(servers, ServerOptions) else servers,
        )
        self._request = Request(f"{pulumi.get_project()}/{pulumi.get_stack()}", policy, options, origins)
        super().__init__("a2a-callback-guard:index:EgressGuard", name, None, opts)
        self._update = update = Update(self, name, self._request, image)

        # By value: to depend on the component's own URN would be to depend on every resource in it.
        begun = self._then(pulumi.Output.from_input(value(self.urn)), update.begin)
        self._finished = self._then(begun, update.finish)
        self.namespace = begun.apply(lambda _: namespace)
        self.policy = self._finished.apply(
            lambda _: update.plan.guard.policy.settings() if update.addresses_known else _UNKNOWN
        )
        self.register_outputs({"namespace": self.namespace, "policy": self.policy})

    def protect(self, spec: pulumi.Input[PodSpecArgs | dict[str, Any]]) -> pulumi.Output[Any]:
        """A guarded copy of a pod spec, for a workload in `namespace`. It changes when the pods must be replaced."""

        @operator_errors()
        def protected(plain: Any) -> Any:
            guard = self._update.plan.guard
            policy, options = guard.policy, guard.options
            if options.removing:
                return with_host_aliases(as_manifest(plain), policy)
            registries = registries_of(guard) if options.in_force and self._update.known else None
            if reasons := refusals(as_manifest(plain), guard, registries=registries):
                raise PolicyError(f"cannot be guarded: {layout.some_of(reasons, '; ')}")
            guarded = protect(as_manifest(plain), guard, guard.carried.restart_mark)
            return guarded if self._update.known else _UNKNOWN

        return pulumi.Output.all(spec, self._finished).apply(lambda values: protected(values[0]))

    def verify(
        self, callback_url: pulumi.Input[str], after: Sequence[Deployment] = (), *, schedule: str | None = None
    ) -> None:
        """Run `netpolicy verify` in each `pulumi up`, once these have rolled out, and fail the update if it fails.

        :param schedule: Also run it as a CronJob, at these times. For example "17 * * * *".
        """
        if not self._request.options.in_force:
            return
        if isinstance(text := callback_url, str):
            self.before_any_change(lambda _, plan: approved_url(text, plan.guard.policy))
        if schedule:
            self._schedule(schedule, callback_url)

        async def verified(values: list[Any]) -> None:
            url = values[0]
            with operator_errors():
                report = await self._update.steps.on_cluster(
                    lambda it: verify_cluster(it, self._request.options.namespace, url)
                )
            if report and [each.name for each in report.failures] == [ALL_UNDER_THE_GUARD]:
                pulumi.log.warn(report.failures[0].detail, self)  # the next step is the operator's
            elif report and not report.ok:
                raise pulumi.RunError("\n".join([report.summary, *map(str, report.failures), *report.notes]))
            elif report:
                pulumi.log.info("\n".join([report.summary, *report.notes]), self)

        # Pulumi awaits it before the program ends.
        self._verification: pulumi.Output[None] = pulumi.Output.all(callback_url, self.rolled_out(after)).apply(
            verified
        )

    def _schedule(self, when: str, callback_url: pulumi.Input[str]) -> None:
        update = self._update
        self.before_any_change(lambda cluster, plan: scheduling.require_a_schedule(cluster, plan, when))
        # Pulumi awaits it before the program ends.
        self._scheduled = self._then(
            self._finished,
            lambda: scheduling.deploy(
                update.steps, update.plan.options, when, callback_url, image_known=update.image_known
            ),
        )

    def before_any_change(self, check: Callable[[Cluster, Plan], object]) -> None:
        self._update.further_checks.append(check)

    def rolled_out(self, deployments: Sequence[Deployment], *, impatient: bool = False) -> pulumi.Output[None]:
        """Resolves once the guard is in place and the new pods of these Deployments alone serve."""

        def wait(cluster: Cluster, metadata: Sequence[Any]) -> None:
            for each in metadata:
                wait_for_rollout(cluster, each["namespace"], each["name"], impatient=impatient)

        async def waited(values: list[Any]) -> None:
            with operator_errors():
                await self._update.steps.on_cluster(lambda cluster: wait(cluster, values[1:]))

        return pulumi.Output.all(self._finished, *(deployment.metadata for deployment in deployments)).apply(waited)

    def _then(self, before: pulumi.Output[Any], stage: Callable[[], Awaitable[None]]) -> pulumi.Output[Any]:
        """Runs a stage. Whatever uses the result depends on its resources."""

        async def run(_: object) -> pulumi.Output[Any]:
            with operator_errors():
                await stage()
            return pulumi.Output.all(*(each.urn for each in self._update.latest))

        return before.apply(lambda result: pulumi.Output.from_input(run(result)))
