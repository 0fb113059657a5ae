"""Which of the objects in a cluster are this stack's. It takes over no other."""

from enum import Enum, auto

from netpolicy import PolicyError
from netpolicy.render.layout import NAME, POD_SECURITY_LABEL, Manifest, describe

MADE_BY = f"{NAME}/made-by"  # an annotation: the project and the stack
_PULUMI = "pulumi-kubernetes"  # how the provider's field managers start


class Ownership(Enum):
    MISSING = auto()
    OURS = auto()
    UNMARKED = auto()
    """Made by version 0.1.0, which left no mark, and whose state would let Pulumi delete it."""
    FOREIGN = auto()


def ownership_of(namespace: Manifest | None, stack: str, *, may_be_unmarked: bool) -> Ownership:
    if namespace is None:
        return Ownership.MISSING
    name, maker = namespace["metadata"]["name"], namespace["metadata"].get("annotations", {}).get(MADE_BY)
    if "deletionTimestamp" in namespace["metadata"]:
        raise PolicyError(f"namespace {name} is being deleted; wait until it is gone")
    if maker == stack:
        return Ownership.OURS
    return Ownership.UNMARKED if not maker and may_be_unmarked and label_managers(namespace) else Ownership.FOREIGN


def refusal(namespace: Manifest, stack: str, otherwise: str) -> PolicyError:
    name = namespace["metadata"]["name"]
    if maker := namespace["metadata"].get("annotations", {}).get(MADE_BY):
        return PolicyError(
            f"namespace {name} was made by the stack {maker}. If this stack takes its place, run: "
            f"kubectl annotate --overwrite namespace {name} {MADE_BY}={stack}"
        )
    return PolicyError(f"namespace {name} exists, and this stack did not make it; {otherwise}")


def label_managers(namespace: Manifest) -> list[Manifest]:
    """Pulumi's entries in `managedFields` that hold the Pod Security label."""
    return [entry for entry in _pulumi_entries(namespace) if POD_SECURITY_LABEL in _labels_of(entry)]


def has_only_our_label(namespace: Manifest) -> bool:
    """Version 0.1.0 set one label. A namespace from a Pulumi program of the user's tends to have more."""
    ours = {POD_SECURITY_LABEL, "kubernetes.io/metadata.name", "."}
    return any(_labels_of(entry) <= ours for entry in label_managers(namespace))


def require_ours(live: Manifest | None, *, installed: bool) -> None:
    """`installed` tells whether this stack's guard is in the cluster."""
    if live and not (installed and _pulumi_entries(live)):
        raise PolicyError(f"{describe(live)} exists, and this stack did not make it; rename or delete it first")


def _pulumi_entries(live: Manifest) -> list[Manifest]:
    return [entry for entry in live["metadata"].get("managedFields", []) if entry["manager"].startswith(_PULUMI)]


def _labels_of(entry: Manifest) -> set[str]:
    return {key.removeprefix("f:") for key in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:labels", {})}
