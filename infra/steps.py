"""An update as a chain of steps. Each depends on all before it, so that `pulumi destroy` goes backwards."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import pulumi

from infra import resources
from netpolicy.cluster.api import Cluster, ClusterError
from netpolicy.cluster.objects import differences
from netpolicy.render.layout import Manifest, some_of

T = TypeVar("T")


@dataclass
class Steps:
    parent: pulumi.Resource
    prefix: str
    cluster: Cluster | None = None
    """None in the preview of a program that has yet to make its cluster."""
    resources: list[pulumi.Resource] = field(default_factory=list)
    """All so far."""
    is_passed_over: bool = False
    """Pulumi runs the program, and applies none of its changes."""

    @property
    def is_applying(self) -> bool:
        return self.cluster is not None and not pulumi.runtime.is_dry_run() and not self.is_passed_over

    async def add(self, made: Iterable[pulumi.Resource]) -> list[pulumi.Resource]:
        """Waits until Pulumi has made or changed them."""
        added = await resources.done(made)
        self.resources = [*self.resources, *added]
        return added

    async def apply(self, by_name: Mapping[str, Manifest], *, known: bool = True) -> list[pulumi.Resource]:
        """If not `known`, the manifests were rendered from placeholders."""
        live = {name: await self.live(each) for name, each in by_name.items()}
        return await self.add(
            resources.revised(f"{self.prefix}-{name}", each, live[name], self.options(), known=known)
            for name, each in by_name.items()
        )

    def options(self) -> pulumi.ResourceOptions:
        """For a resource of the next step."""
        return pulumi.ResourceOptions(parent=self.parent, depends_on=self.resources)

    async def live(self, wanted: Manifest) -> Manifest | None:
        return await asyncio.to_thread(self.cluster.counterpart, wanted) if self.cluster else None

    async def on_cluster(self, action: Callable[[Cluster], T]) -> T | None:
        """Skipped unless Pulumi is applying changes."""
        if not self.cluster or not self.is_applying:
            return None
        return await asyncio.to_thread(action, self.cluster)


def require_live(cluster: Cluster, objects: Iterable[Manifest]) -> None:
    """Pulumi trusts its state, and would report success for an object that someone has deleted or changed since."""
    if problems := some_of(differences(cluster, objects), "; "):
        raise ClusterError(f"{problems}. Run `pulumi up --refresh` to repair that")
