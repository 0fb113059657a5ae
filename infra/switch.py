"""The stage of an update that changes the executors' namespace.

Pods start there all the while, and each must be admitted and get out. That sets the order:

    coming into force    injection ──▶ validation ──▶ running pods are spared ──▶ NetworkPolicy
    every other update   NetworkPolicy ──▶ validation ──▶ injection

The API server takes up a policy a moment after it is written, so each step waits until it shows in a dry run.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import pulumi

from infra import resources
from infra.namespaces import Namespaces
from infra.plan import Plan
from infra.revisions import altered
from infra.steps import Steps, require_live
from netpolicy.cluster import admission_ready
from netpolicy.cluster.adoption import is_adopting, spare_running_pods
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.deployed import write_pod_config
from netpolicy.render.admission.validation import Admission
from netpolicy.render.layout import MATCHES_NOTHING, NAME, NO_EGRESS, RESOLVER, Manifest
from netpolicy.render.workloads.templates import field

_OF_THE_PODS = (NO_EGRESS, NAME)  # in this order, since the second passes over the pods of the first
SWITCHED = (*_OF_THE_PODS, RESOLVER)  # the NetworkPolicies that running pods depend on


@dataclass
class Switch:
    steps: Steps
    namespaces: Namespaces
    plan: Plan
    """Afterwards it tells whether pods were spared."""
    known: bool
    """False in a preview whose manifests hold placeholders."""

    async def run(self) -> list[pulumi.Resource]:
        """Gives resources that Pulumi never replaces, and that `pulumi destroy` removes before the servers."""
        steps, rendered = self.steps, self.plan.manifests.pod_config
        await steps.add([resources.pod_config(f"{steps.prefix}-pods", rendered, steps.options(), known=self.known)])
        await self._network_policy(RESOLVER)
        return await (self._bring_into_force() if self.plan.comes_into_force else self._change())

    async def _bring_into_force(self) -> list[pulumi.Resource]:
        await self._write_pod_config()
        async with self._undone_on_failure():
            await self._injection()
            last = await self._validation()
            await self._admit_pods()
        if (adopting := await self._spare_running_pods()) is not None:
            self.plan = self.plan.with_found(adopting=adopting)
        await self._pods_policies()
        if adopting:  # once more, for a pod that was admitted before validation and stored after the first pass
            await self._spare_running_pods()
        await self._write_pod_config()
        return last

    async def _change(self) -> list[pulumi.Resource]:
        await (self._delete_pods_policies() if self.plan.options.removing else self._pods_policies())
        last = await self._validation()
        await self._injection()
        await self._write_pod_config()
        if self.plan.options.in_force:
            await self._admit_pods()
        return last

    @asynccontextmanager
    async def _undone_on_failure(self) -> AsyncIterator[None]:
        """Admission that would refuse every pod is not left behind. What was in force before this update stays so."""
        rendered = self.plan.manifests
        bindings = [pair.binding for pair in (rendered.executor_admission["pods"], rendered.injection) if pair]
        new = [each for each in bindings if not _is_in_force(await self.steps.live(each))]
        try:
            yield
        except ClusterError:
            await self.steps.on_cluster(lambda cluster: _turn_off(cluster, new))
            raise

    async def _admit_pods(self) -> None:
        await self.steps.on_cluster(lambda cluster: admission_ready.wait_for_new_pods(cluster, self.plan.guard))

    async def _pods_policies(self) -> None:
        for name in _OF_THE_PODS:
            await self._network_policy(name)

    async def _network_policy(self, name: str) -> None:
        policy = self.plan.manifests.network_policies[name]
        await self.steps.apply({name: policy}, known=self.steps.cluster is not None)
        await self._require_live(policy)

    async def _delete_pods_policies(self) -> None:
        """Now, since Pulumi deletes only at the end of an update.

        Making them select no pod would not do: kube-router then refuses their connections until its next rules load.
        """
        for name in _OF_THE_PODS:
            await self.steps.on_cluster(partial(Cluster.delete, target=self.plan.manifests.network_policies[name]))

    async def _validation(self) -> list[pulumi.Resource]:
        """With the Pod Security label, which leaves the namespace to these policies."""
        bindings = await self._admission(self.plan.manifests.executor_admission)
        await self.steps.on_cluster(lambda cluster: admission_ready.wait_for_validation(cluster, self.plan.guard))
        label = [] if self.plan.labels_early else self.namespaces.label("executors", self.steps.resources)
        return await self.steps.add(label) or bindings

    async def _injection(self) -> None:
        if injection := self.plan.manifests.injection:
            await self._admission({"injection": injection})
            await self.steps.on_cluster(lambda cluster: admission_ready.wait_for_injection(cluster, self.plan.guard))

    async def _admission(self, by_subject: dict[str, Admission]) -> list[pulumi.Resource]:
        await self.steps.apply({subject: pair.policy for subject, pair in by_subject.items()}, known=self.known)
        bindings = await self.steps.apply({subject: pair.binding for subject, pair in by_subject.items()})
        await self._require_live(*(each for pair in by_subject.values() for each in pair))
        return bindings

    async def _spare_running_pods(self) -> bool | None:
        """Whether there are any. None in a preview."""
        namespace = self.plan.options.namespace
        await self.steps.on_cluster(lambda cluster: spare_running_pods(cluster, namespace))
        return await self.steps.on_cluster(lambda cluster: is_adopting(cluster, namespace))

    async def _write_pod_config(self) -> None:
        await self.steps.on_cluster(lambda cluster: write_pod_config(cluster, self.plan.manifests.pod_config))

    async def _require_live(self, *objects: Manifest) -> None:
        if not self.plan.options.removing:  # which must work when the guard is broken, too
            await self.steps.on_cluster(lambda cluster: require_live(cluster, objects))


def _is_in_force(binding: Manifest | None) -> bool:
    scope = field(binding, "spec", "matchResources", "namespaceSelector", "matchLabels") or {}
    return binding is not None and MATCHES_NOTHING.keys().isdisjoint(scope)


def _turn_off(cluster: Cluster, bindings: list[Manifest]) -> None:
    for live in filter(None, map(cluster.counterpart, bindings)):
        spec = {"matchResources": {"namespaceSelector": {"matchLabels": MATCHES_NOTHING}}}
        cluster.change(live, {"metadata": {"annotations": altered(live)}, "spec": spec})
