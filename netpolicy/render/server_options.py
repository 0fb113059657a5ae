"""How many of the resolver's and the gateway's pods run, where, with what resources, and within what limits."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from netpolicy.core.document import Section
from netpolicy.core.fields import KubernetesName
from netpolicy.render.layers.capacity import QUERIES_PER_SECOND, Capacity, fitted
from netpolicy.render.layout import Manifest

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Text = Annotated[str, BeforeValidator(lambda it: str(it).lower() if isinstance(it, int | float) else it)]
"""YAML reads `cpu: 2` as a number and `spot: true` as a boolean."""
Quantity = Annotated[Text, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?$")]

_UNITS = {"": 1, "m": 1e-3, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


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

    @model_validator(mode="after")
    def _limits_fit(self) -> Self:
        _ = self.capacity
        return self

    @property
    def capacity(self) -> Capacity:
        memory = _bytes(self.resources.memory) if self.resources.memory else None
        return fitted(memory, self.connections_per_pod, self.connections, self.queries_per_second)

    @property
    def placement(self) -> Manifest:
        """The fields of a pod spec."""
        fields = {
            "tolerations": [each.model_dump(exclude_none=True) for each in self.tolerations],
            "nodeSelector": self.node_selector,
            "priorityClassName": self.priority_class,
        }
        return {key: value for key, value in fields.items() if value}


def _bytes(quantity: str) -> int:
    number = quantity.rstrip("mkKMGTi")
    return int(float(number) * _UNITS[quantity.removeprefix(number)])
