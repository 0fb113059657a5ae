"""Whether a live object is the one that was rendered."""

from collections.abc import Iterable, Iterator
from typing import Any

from netpolicy.cluster.api import Cluster
from netpolicy.render.layout import Manifest, describe
from netpolicy.render.manifests.servers import IMAGE_ANNOTATION, mounted_config

_FILLED_IN: Any = (("matchPolicy", "Equivalent"), ("scope", "*"), ("namespaceSelector", {}), ("objectSelector", {}))


def differences(cluster: Cluster, objects: Iterable[Manifest]) -> Iterator[str]:
    for wanted in objects:
        if not (live := cluster.counterpart(wanted)):
            yield f"{describe(wanted)} is missing"
        elif _compared_fields(live) != _compared_fields(wanted):
            yield f"{describe(wanted)} was changed"


def _compared_fields(found: Manifest) -> object:
    """What the guard depends on. An autoscaler or a webhook may change the rest."""
    spec = found.get("spec", {})
    match found["kind"]:
        case "NetworkPolicy":
            return spec
        case kind if "AdmissionPolicy" in kind:
            return _without_defaults(spec)
        case "Service":
            ports = [(p["port"], p.get("targetPort", p["port"]), p.get("protocol", "TCP")) for p in spec["ports"]]
            return spec.get("selector"), spec["clusterIP"], ports
        case "Deployment":
            image = found["metadata"].get("annotations", {}).get(IMAGE_ANNOTATION)
            return image, mounted_config(spec["template"]["spec"])["name"]
    return None


def _without_defaults(value: Any) -> Any:
    """Without what the API server fills into an admission policy."""
    if isinstance(value, list):
        return [_without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_defaults(item) for key, item in value.items() if (key, item) not in _FILLED_IN}
    return value
