"""The two namespaces. Users keep things in them, so Pulumi makes a namespace and then never changes or deletes it.

The Pod Security label is a resource of its own, a patch. It comes after the admission rules that stand in for Pod
Security, and so `pulumi destroy` takes it off before them.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pulumi
from pulumi_kubernetes.core.v1 import Namespace, NamespacePatch

from infra.ownership import MADE_BY, Ownership, label_managers
from infra.plan import Plan
from infra.resources import value
from netpolicy import PolicyError
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.pod_security import command_to_put_back, put_back
from netpolicy.render.layout import NAME, POD_SECURITY_LABEL, servers_namespace
from netpolicy.render.pod.modes import modes_of


@dataclass(frozen=True)
class Namespaces:
    parent: pulumi.Resource
    prefix: str
    stack: str
    plan: Plan
    cluster: Cluster | None

    async def make(self) -> list[pulumi.Resource]:
        """The servers' comes first: the stack's state remembers it, and so where the guard was deployed."""
        name, ownership = self.plan.options.namespace, self.plan.ownership
        live = self.plan.namespaces.get("servers")
        left_by_destroy = live is not None and POD_SECURITY_LABEL not in live["metadata"].get("labels", {})
        servers = self._retained("servers", servers_namespace(name), adopt=left_by_destroy)
        await self._require_unmoved(servers)
        made: list[pulumi.Resource] = [servers]
        # In an unmarked stack's state the namespace may be ours whatever the config now says. Leaving it out would
        # delete it. Once it is retained, leaving it out is harmless.
        exists = ownership["executors"] is not Ownership.MISSING
        if self.plan.options.owns_namespace or (exists and ownership["servers"] is Ownership.UNMARKED):
            made.append(self._retained("executors", name, adopt=exists))
        return made

    def label(self, purpose: str, after: Sequence[pulumi.Resource]) -> list[pulumi.Resource]:
        if not (rendered := self.plan.manifests.namespaces.get(purpose)):
            return []
        annotations = {"pulumi.com/patchFieldManager": f"{NAME}-label", "pulumi.com/patchForce": "true"}
        metadata: Any = rendered["metadata"] | {"annotations": annotations}
        options = pulumi.ResourceOptions(parent=self.parent, depends_on=after)
        return [NamespacePatch(f"{self.prefix}-{purpose}", options, metadata=metadata)]

    def mark(self, cluster: Cluster) -> None:
        """Where version 0.1.0 set the label, leave it to the patch alone. The servers' namespace comes last, since
        its mark says that both are retained."""
        for rendered in reversed(self.plan.manifests.namespaces.values()):
            if (live := cluster.counterpart(rendered)) and (earlier := label_managers(live)):
                managers = [each for each in live["metadata"]["managedFields"] if each not in earlier]
                label = {POD_SECURITY_LABEL: rendered["metadata"].get("labels", {}).get(POD_SECURITY_LABEL)}
                metadata = {"annotations": {MADE_BY: self.stack}, "labels": label, "managedFields": managers}
                cluster.change(live, {"metadata": metadata})

    def settle_pod_security(self, cluster: Cluster) -> list[str]:
        """Puts back a level that was lifted, once it would refuse no workload's next pod. Gives what is left to do."""
        options, command = self.plan.options, command_to_put_back(self.plan.namespaces.get("executors"))
        is_needed = options.allow_root or any(mode.has_firewalls for mode in modes_of(self.plan.guard))
        if command and not (self.plan.running.has_guarded_workloads if options.removing else is_needed):
            put_back(cluster, options.namespace)
        elif command and options.removing:
            return [
                f"the first `pulumi up` after no manifest carries the guard puts Pod Security back, as would: {command}"
            ]
        elif command and self.plan.comes_into_force:
            return [f"`removing` puts Pod Security back. After a plain `pulumi destroy`, run: {command}"]
        return []

    def _retained(self, purpose: str, name: str, *, adopt: bool) -> Namespace:
        """Adopting one that is in the stack's state already does nothing."""
        options = pulumi.ResourceOptions(
            parent=self.parent, retain_on_delete=True, ignore_changes=["metadata"], import_=name if adopt else None
        )
        metadata: Any = {"name": name, "annotations": {MADE_BY: self.stack}}
        return Namespace(f"{self.prefix}-{purpose}", options, metadata=metadata)

    async def _require_unmoved(self, servers: Namespace) -> None:
        """Since changes to it are ignored, the resource still tells its first name and identity."""
        name, uid = await value(servers.metadata.name), await value(servers.metadata.uid)
        wanted = servers_namespace(self.plan.options.namespace)
        if name and name != wanted:
            raise PolicyError(
                f"namespace: this stack guards {name.removesuffix(servers_namespace(''))}, and cannot move; "
                f"make another stack for {self.plan.options.namespace}"
            )
        if self.cluster and not pulumi.runtime.is_dry_run():
            live = await asyncio.to_thread(self.cluster.get, "Namespace", wanted)
            if not live or live["metadata"]["uid"] != uid:
                raise ClusterError(
                    f"the cluster at {self.cluster.host} lacks the namespace {wanted} that this stack made. Check your "
                    "kubeconfig; if it is the right cluster, run `pulumi up --refresh`"
                )
