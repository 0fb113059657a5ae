"""How many of the resolver's and the gateway's pods run, where, and with what resources."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from netpolicy.core.document import Section
from netpolicy.core.fields import KubernetesName
from netpolicy.render.layout import Manifest

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$", max_length=253)]
Text = Annotated[str, BeforeValidator(lambda it: str(it).lower() if isinstance(it, int | float) else it)]
"""YAML reads `cpu: 2` as a number and `spot: true` as a boolean."""
Quantity = Annotated[Text, Field(pattern=r"^[0-9]+(\.[0-9]+)?(m|[kMGT]|[KMGT]i)?$")]


class Resources(Section):
    """As in a container. What is left out keeps its default."""

    requests: dict[Literal["cpu", "memory", "ephemeral-storage"], Quantity] = Field(default_factory=dict)
    limits: dict[Literal["cpu", "memory", "ephemeral-storage"], Quantity] = Field(default_factory=dict)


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

    @property
    def placement(self) -> Manifest:
        """The fields of a pod spec."""
        fields = {
            "tolerations": [each.model_dump(exclude_none=True) for each in self.tolerations],
            "nodeSelector": self.node_selector,
            "priorityClassName": self.priority_class,
        }
        return {key: value for key, value in fields.items() if value}
