"""How many of the resolver's and the gateway's pods run, where, with what resources, and within what limits."""

import math
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from netpolicy.core.document import Section
from netpolicy.core.fields import KubernetesName
from netpolicy.render.layers.capacity import QUERIES_PER_SECOND, Capacity, fitted
from netpolicy.render.layout import Manifest, amount

CPU_LIMIT = "2"  # of a server, unless told otherwise
_MOST_THREADS = 64  # of one HAProxy thread group

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Text = Annotated[str, BeforeValidator(lambda it: str(it).lower() if isinstance(it, int | float) else it)]
"""YAML reads `cpu: 2` as a number and `spot: true` as a boolean."""
Quantity = Annotated[Text, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?$")]


class Resources(Section):
    """As in a container. What is left out keeps its default."""

    requests: dict[Literal["cpu", "memory", "ephemeral-storage"], Quantity] = Field(default_factory=dict)
    limits: dict[Literal["cpu", "memory", "ephemeral-storage"], Quantity] = Field(default_factory=dict)

    @property
    def memory(self) -> str | None:
        """The limit. A request alone stands for both."""
        return self.limits.get("memory") or self.requests.get("memory")


class Toleration(Section):
    """As in a pod."""

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: Text | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    tolerationSeconds: int | None = None


class ServerOptions(Section):
    """For the resolver and the gateway alike."""

    replicas: Annotated[int, Field(ge=1)] = 2
    resources: Resources = Field(default_factory=Resources)
    tolerations: tuple[Toleration, ...] = ()
    node_selector: dict[str, Text] = Field(default_factory=dict)
    priority_class: ObjectName | None = None
    monitoring_namespace: KubernetesName | None = None
    """Its pods may read the gateway's metrics."""
    connections_per_pod: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Open connections from one address to one replica of the gateway. Absent: 1,000, or what the memory allows."""
    connections: Annotated[int, Field(ge=4, le=1_000_000)] | None = None
    """Open connections to one replica of the gateway. Absent: 8,000, or what the memory allows."""
    queries_per_second: Annotated[int, Field(ge=100, le=1_000_000)] = QUERIES_PER_SECOND
    """From one address to one replica of the resolver."""

    drain_seconds: Annotated[int, Field(ge=0, le=86_400)] = 900
    """How long a gateway pod that is being replaced waits for its open connections to end."""

    @model_validator(mode="after")
    def _limits_fit(self) -> Self:
        _ = self.capacity
        return self

    @property
    def capacity(self) -> Capacity:
        memory = int(amount(self.resources.memory)) if self.resources.memory else None
        cpu = self.resources.limits.get("cpu") or max(self.resources.requests.get("cpu", "0"), CPU_LIMIT, key=amount)
        capacity = fitted(memory, self.connections_per_pod, self.connections, self.queries_per_second)
        return replace(capacity, threads=min(max(math.ceil(amount(cpu)), 1), _MOST_THREADS))

    @property
    def placement(self) -> Manifest:
        """The fields of a pod spec."""
        fields = {
            "tolerations": [each.model_dump(exclude_none=True) for each in self.tolerations],
            "nodeSelector": {"kubernetes.io/os": "linux", **self.node_selector},
            "priorityClassName": self.priority_class,
        }
        return {key: value for key, value in fields.items() if value}
