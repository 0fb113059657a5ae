"""An executor from stack config, for those who have no program of their own."""

from typing import Any

import pulumi
from pulumi_kubernetes.apps.v1 import Deployment
from pulumi_kubernetes.core.v1 import Service

from infra.config import ExecutorConfig
from infra.guard import EgressGuard
from infra.ownership import require_ours
from infra.plan import Plan
from infra.resources import NO_WAITING
from infra.revisions import REVISION, revision
from netpolicy.cluster.api import Cluster
from netpolicy.render.layout import Manifest
from netpolicy.render.manifests.servers import WITHOUT_A_GAP


class Executor(pulumi.ComponentResource):
    def __init__(
        self, name: str, guard: EgressGuard, config: ExecutorConfig, *, holds_secrets: bool, outlives_guard: bool
    ) -> None:
        """With `outlives_guard`, `pulumi destroy` leaves it running."""
        super().__init__("a2a-callback-guard:index:Executor", name)

        live: dict[str, Manifest | None] = {}

        def require_free_names(cluster: Cluster, plan: Plan) -> None:
            for kind in ("Deployment", "Service"):
                live[kind] = cluster.get(kind, name, plan.options.namespace)
                require_ours(live[kind], installed=plan.installed)

        guard.before_any_change(require_free_names)
        child = pulumi.ResourceOptions(parent=self, retain_on_delete=outlives_guard)
        labels = {"app.kubernetes.io/name": name}
        metadata: Any = {"name": name, "namespace": guard.namespace, "labels": labels}
        listening = {"tcpSocket": {"port": config.port}}
        container = {
            "name": name,
            "image": config.image,
            "command": list(config.command) or None,
            "env": [{"name": key, "value": value} for key, value in config.env.items()],
            "envFrom": [{"secretRef": {"name": config.env_from_secret}}] if config.env_from_secret else None,
            "ports": [{"containerPort": config.port}],
            "readinessProbe": {**listening, "periodSeconds": 2},
            "resources": {"requests": {"cpu": "100m", "memory": config.memory}, "limits": {"memory": config.memory}},
            # Keeps serving until every node has dropped the pod from the Service.
            "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        }
        pod = {"containers": [container], "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 45}
        spec: Any = {
            "replicas": config.replicas,
            "selector": {"matchLabels": labels},
            "strategy": WITHOUT_A_GAP,
            "template": {
                "metadata": {"labels": labels},
                "spec": guard.protect(pulumi.Output.secret(pod) if holds_secrets else pod),
            },
        }
        revised = pulumi.Output.from_input(spec).apply(lambda known: revision(known, live.get("Deployment")))
        annotations = {**NO_WAITING["Deployment"], REVISION: revised}
        self.deployment = Deployment(name, child, metadata={**metadata, "annotations": annotations}, spec=spec)
        Service(
            name,
            child.merge(pulumi.ResourceOptions(depends_on=self.deployment)),
            metadata={**metadata, "annotations": NO_WAITING["Service"]},
            spec={"selector": labels, "ports": [{"port": config.port}], "ip_family_policy": "PreferDualStack"},
        )
        guard.rolled_out([self.deployment], impatient=True)  # Pulumi awaits it before the program ends
        self.register_outputs({})
