"""The stage of an update that changes the executors' namespace.

Pods start there all the while, and each must be admitted and get out. That sets the order:

    coming into force    injection ──▶ validation ──▶ running pods are spared ──▶ NetworkPolicy
    every other update   NetworkPolicy ──▶ validation ──▶ injection

The API server takes up a policy a moment after it is written, so each step waits until it shows in a dry run.
"""

from dataclasses import dataclass

import pulumi

from infra import resources
from infra.namespaces import Namespaces
from infra.plan import Plan
from infra.steps import Steps, require_live
from netpolicy.cluster import admission_ready
from netpolicy.cluster.adoption import is_adopting, spare_running_pods
from netpolicy.cluster.deployed import write_pod_config
from netpolicy.render.admission.validation import Admission
from netpolicy.render.layout import NAME, RESOLVER, Manifest

SWITCHED = (NAME, RESOLVER)  # the NetworkPolicies that running pods depend on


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
        if self.plan.comes_into_force:
            await steps.on_cluster(lambda cluster: admission_ready.require_room_for_the_firewall(cluster, self.plan.guard))
        await steps.add([resources.pod_config(f"{steps.prefix}-pods", rendered, steps.options(), known=self.known)])
        await self._network_policy(RESOLVER)
        last = await (self._bring_into_force() if self.plan.comes_into_force else self._change())
        await self._write_pod_config()
        return last

    async def _bring_into_force(self) -> list[pulumi.Resource]:
        await self._write_pod_config()
        await self._injection()
        last = await self._validation()
        if (adopting := await self._spare_running_pods()) is not None:
            self.plan = self.plan.but(adopting=adopting)
        await self._network_policy(NAME)
        if adopting:  # once more, for a pod that was admitted before validation and stored after the first pass
            await self._spare_running_pods()
        return last

    async def _change(self) -> list[pulumi.Resource]:
        await (self._delete_network_policy() if self.plan.facts.removing else self._network_policy(NAME))
        last = await self._validation()
        await self._injection()
        return last

    async def _network_policy(self, name: str) -> None:
        policy = self.plan.manifests.network_policies[name]
        await self.steps.apply({name: policy}, known=self.steps.cluster is not None)
        await self._require_live(policy)

    async def _delete_network_policy(self) -> None:
        """Now, since Pulumi deletes only at the end of an update.

        Making it select no pod would not do: kube-router then refuses the pods' connections until its next rules load.
        """
        await self.steps.on_cluster(lambda cluster: cluster.delete(self.plan.manifests.network_policies[NAME]))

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
        namespace = self.plan.facts.namespace
        await self.steps.on_cluster(lambda cluster: spare_running_pods(cluster, namespace))
        return await self.steps.on_cluster(lambda cluster: is_adopting(cluster, namespace))

    async def _write_pod_config(self) -> None:
        await self.steps.on_cluster(lambda cluster: write_pod_config(cluster, self.plan.manifests.pod_config))

    async def _require_live(self, *objects: Manifest) -> None:
        if not self.plan.facts.removing:  # which must work when the guard is broken, too
            await self.steps.on_cluster(lambda cluster: require_live(cluster, objects))
