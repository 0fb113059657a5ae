"""Where a manifest holds the specs of pods."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from netpolicy.render.layout import Manifest


class WorkloadKind(NamedTuple):
    version: str
    path: tuple[str, ...]
    """The keys that lead to the pod's template."""


_TEMPLATE = ("spec", "template")
WORKLOADS = {
    **dict.fromkeys(("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"), WorkloadKind("apps/v1", _TEMPLATE)),
    "Job": WorkloadKind("batch/v1", _TEMPLATE),
    "CronJob": WorkloadKind("batch/v1", ("spec", "jobTemplate", *_TEMPLATE)),
    "Pod": WorkloadKind("v1", ()),
    "PodTemplate": WorkloadKind("v1", ("template",)),
    "ReplicationController": WorkloadKind("v1", _TEMPLATE),
}
_DATA_ALONE = ("ConfigMap", "CustomResourceDefinition", "Secret")
_CONTAINER_NAME = re.compile(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?")


def field(value: Any, *keys: str) -> Any:
    """None if anything on the way is missing, null, or of another shape."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects_in(document: Any) -> Iterator[Manifest]:
    """The document itself, or the items of a list."""
    kind, items = field(document, "kind"), field(document, "items")
    if isinstance(kind, str) and kind.endswith("List") and isinstance(items, list):
        for item in items:
            if isinstance(item, dict) and "kind" not in item and kind != "List":  # as the API server writes them
                yield {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List"), **item}
            else:
                yield from objects_in(item)
    elif isinstance(kind, str):
        yield document


def pod_templates(found: Manifest) -> list[Manifest]:
    """Each has a pod's `spec`, itself and not a copy, and may have its `metadata`. A built-in kind has one at most."""
    group = str(found.get("apiVersion", "")).rpartition("/")[0]
    if "." in group:
        return [] if found["kind"] == "CustomResourceDefinition" else list(_embedded(found.get("spec")))
    if found["kind"] not in WORKLOADS:
        return []
    template = field(found, *WORKLOADS[found["kind"]].path)
    return [template] if isinstance(field(template, "spec"), dict) else []


def pod_specs(found: Manifest) -> list[Manifest]:
    return [template["spec"] for template in pod_templates(found)]


def other_containers(found: Manifest, namespace: str) -> list[str]:
    """The paths of all that names an image outside of its pod templates, and so may become a pod in this namespace."""
    specs = pod_specs(found)

    def search(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from search(item, f"{path}[{index}]")
        elif isinstance(value, dict) and is_in(value, namespace) and not any(value is spec for spec in specs):
            if value.get("image") and "*" not in str(value["image"]):  # that would be a policy's pattern
                yield path or "."
            for key, item in value.items():
                if key not in ("metadata", "selector", "status"):
                    yield from search(item, f"{path}.{key}")

    return [] if found["kind"] in _DATA_ALONE else list(search(found, ""))


def is_in(found: Manifest, namespace: str) -> bool:
    """One that names no namespace is taken to be."""
    return str(field(found, "metadata", "namespace") or namespace) == namespace


def _embedded(value: Any, key: str = "") -> Iterator[Manifest]:
    """In a custom resource, a pod template is known by its key, such as `podTemplate`, and by its containers."""
    if isinstance(value, list):
        for item in value:
            yield from _embedded(item, key)
    elif "template" in key.lower() and _is_pod_spec(field(value, "spec")):
        yield value
    elif key.lower().endswith("podspec") and _is_pod_spec(value):
        yield {"spec": value}
    elif isinstance(value, dict) and not field(value, "metadata", "namespace"):  # that would be an object of its own
        for inner_key, item in value.items():
            yield from _embedded(item, inner_key)


def _is_pod_spec(spec: Any) -> bool:
    """Not a policy's pattern for pods, nor a few settings that an operator lays over containers of its own."""
    containers = field(spec, "containers")
    return (
        isinstance(containers, list)
        and all(_CONTAINER_NAME.fullmatch(str(field(container, "name") or "")) for container in containers)
        and any(field(container, "image") for container in containers)
    )
