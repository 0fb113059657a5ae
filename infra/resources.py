"""Manifests as Pulumi resources. Their types and names are those of every released version, and must stay."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

import pulumi
import pulumi_kubernetes as k8s
from pydantic.alias_generators import to_snake

from infra.revisions import REVISION, revision
from netpolicy.render.layout import INJECTION_VERSIONS, Manifest
from netpolicy.render.manifests.servers import ServerObjects, mounted_config

NO_WAITING = {
    # We wait for a Deployment's pods ourselves. Unlike skipAwait, this condition that always holds still lets Pulumi
    # wait for a deletion.
    "Deployment": {"pulumi.com/waitFor": "jsonpath={.metadata.uid}"},
    "Service": {"pulumi.com/skipAwait": "true"},  # it comes before its pods
}
# These objects are the guard's alone, so `pulumi up --refresh` may undo what another tool did to them.
_REPAIRABLE = {"pulumi.com/patchForce": "true"}

_TYPES: dict[str, Any] = {
    "ClusterRole": k8s.rbac.v1.ClusterRole,
    "ClusterRoleBinding": k8s.rbac.v1.ClusterRoleBinding,
    "ConfigMap": k8s.core.v1.ConfigMap,
    "CronJob": k8s.batch.v1.CronJob,
    "Deployment": k8s.apps.v1.Deployment,
    "NetworkPolicy": k8s.networking.v1.NetworkPolicy,
    "PodDisruptionBudget": k8s.policy.v1.PodDisruptionBudget,
    "Role": k8s.rbac.v1.Role,
    "RoleBinding": k8s.rbac.v1.RoleBinding,
    "Secret": k8s.core.v1.Secret,
    "Service": k8s.core.v1.Service,
    "ServiceAccount": k8s.core.v1.ServiceAccount,
    "ValidatingAdmissionPolicy": k8s.admissionregistration.v1.ValidatingAdmissionPolicy,
    "ValidatingAdmissionPolicyBinding": k8s.admissionregistration.v1.ValidatingAdmissionPolicyBinding,
}
_HEAD = ("apiVersion", "kind", "metadata")


def resource(name: str, rendered: Manifest, opts: pulumi.ResourceOptions, *, known: bool = True) -> Any:
    """If not `known`, the manifest was rendered from placeholders, and a preview should not show its body."""
    kind, metadata = rendered["kind"], rendered["metadata"]
    if kind != "ConfigMap":
        ours = _REPAIRABLE | NO_WAITING.get(kind, {})
        metadata = metadata | {"annotations": metadata.get("annotations", {}) | ours}
    body = {to_snake(key): part if known else pulumi.UNKNOWN for key, part in rendered.items() if key not in _HEAD}
    if kind in _TYPES:
        return _TYPES[kind](name, opts, metadata=metadata, **body)
    # Injection, which is newer than the provider. Its API version changes as the cluster is upgraded.
    others = (version for version in INJECTION_VERSIONS if version != rendered["apiVersion"])
    opts = opts.merge(pulumi.ResourceOptions(aliases=[pulumi.Alias(type_=f"kubernetes:{v}:{kind}") for v in others]))
    return k8s.apiextensions.CustomResource(name, rendered["apiVersion"], kind, metadata=metadata, opts=opts, **body)


def revised(name: str, rendered: Manifest, live: Manifest | None, opts: pulumi.ResourceOptions, *, known: bool) -> Any:
    """With its revision. Pulumi cannot update an object that has been deleted, so that alone is no change."""
    annotations = rendered["metadata"].get("annotations", {}) | {REVISION: revision(rendered["spec"], live)}
    if not live:
        opts = opts.merge(pulumi.ResourceOptions(ignore_changes=[f'metadata.annotations["{REVISION}"]']))
    metadata = rendered["metadata"] | {"annotations": annotations}
    return resource(name, rendered | {"metadata": metadata}, opts, known=known)


def service(name: str, rendered: Manifest, opts: pulumi.ResourceOptions, *, has_address: bool) -> k8s.core.v1.Service:
    """The address counts only when the Service is made, which is how a deleted one comes back where it was."""
    keys = ("clusterIP", "clusterIPs")
    spec = {key: value for key, value in rendered["spec"].items() if has_address or key not in keys}
    opts = opts.merge(pulumi.ResourceOptions(ignore_changes=[f"spec.{key}" for key in keys]))
    made: k8s.core.v1.Service = resource(name, rendered | {"spec": spec}, opts)
    return made


def pod_config(name: str, rendered: Manifest, opts: pulumi.ResourceOptions, *, known: bool) -> Any:
    """Pulumi makes and removes it, and `write_pod_config` changes it. Pulumi would do that by deleting it first."""
    return resource(name, rendered, opts.merge(pulumi.ResourceOptions(ignore_changes=["data"])), known=known)


class GuardServer(pulumi.ComponentResource):
    """The resolver or the gateway."""

    def __init__(self, name: str, parent: pulumi.Resource) -> None:
        super().__init__("a2a-callback-guard:index:GuardServer", name, None, pulumi.ResourceOptions(parent=parent))
        self._child_name = name

    async def deploy(
        self,
        server: ServerObjects,
        after: Sequence[pulumi.Resource],
        live: Callable[[Manifest], Awaitable[Manifest | None]],
        *,
        config_known: bool,
        image_known: bool,
    ) -> tuple[Manifest, list[pulumi.Resource]]:
        """Gives the Deployment as it now is, and the resources."""
        name, opts = self._child_name, pulumi.ResourceOptions(parent=self, depends_on=after)
        # Pulumi names the ConfigMap. It then deletes an earlier one only at the end of an update that succeeded.
        unnamed = server.config | {"metadata": {"namespace": server.config["metadata"]["namespace"]}}
        config = resource(name, unnamed, opts, known=config_known)
        deployment = deepcopy(server.deployment)
        mounted_config(deployment["spec"]["template"]["spec"])["name"] = config_name = await value(config.metadata.name)
        # Its pods may drain for longer than Pulumi waits for a deletion.
        deployment["metadata"]["annotations"]["pulumi.com/deletionPropagationPolicy"] = "background"
        with_config = opts.merge(pulumi.ResourceOptions(depends_on=[config]))
        known = config_known and image_known and config_name is not None
        made = [
            config,
            revised(name, deployment, await live(deployment), with_config, known=known),
            resource(name, server.budget, opts),
        ]
        self.register_outputs({})
        return deployment, made


async def value(output: pulumi.Input[Any]) -> Any:
    """None, where a preview does not know it yet."""
    return await pulumi.Output.from_input(output).future()


async def done(resources: Iterable[pulumi.Resource]) -> list[pulumi.Resource]:
    """Waits until Pulumi has made or changed them."""
    listed = list(resources)
    await asyncio.gather(*(value(each.urn) for each in listed))
    return listed
