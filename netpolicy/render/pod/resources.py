"""The resources of the containers that the guard adds to a pod. Each rule is here in Python and in CEL.

The firewall ends before the pod's own containers start, and takes the resources of one of them, the *model*. So it
passes every LimitRange that the model passes, adds nothing to a quota, and leaves the pod its QoS class. The forwarder
runs beside them, and so does add to a quota.
"""

import json

from netpolicy.render.layout import Manifest, amount

FIREWALL_MEMORY = "64Mi"  # loads the longest lists that a policy may have
_FORWARDER_MEMORY, _FORWARDER_CPU, _FORWARDER_RESERVED_CPU = "128Mi", "10m", "200m"
_COPIED = ("cpu", "memory", "ephemeral-storage")  # a device would be mounted into a container that holds NET_ADMIN
_KINDS = ("requests", "limits")


def resources(cpu: str, memory: str, cpu_limit: str = "1") -> Manifest:
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu_limit, "memory": memory}}


def model_resources(spec: Manifest) -> Manifest:
    """Those of the first container that has memory enough for the firewall, or else of the first."""
    each = [container.get("resources", {}) for container in spec.get("containers", [])]
    roomy = (own for own in each if not _is_tight(own.get("limits", {}).get("memory", FIREWALL_MEMORY)))
    model: Manifest = next(roomy, each[0] if each else {})
    copied = {kind: {key: value for key, value in model.get(kind, {}).items() if key in _COPIED} for kind in _KINDS}
    return {kind: amounts for kind, amounts in copied.items() if amounts}


def forwarder_resources(spec: Manifest) -> Manifest:
    """None in a pod that has resources of its own, since Kubernetes refuses containers that ask for more."""
    if any(map(spec.get("resources", {}).get, _KINDS)):
        return {}
    model = model_resources(spec)
    cpu = {"cpu": model["limits"]["cpu"]} if "cpu" in model.get("limits", {}) else {}
    if cpu and amount(cpu["cpu"]) == amount(model.get("requests", {}).get("cpu", cpu["cpu"])):
        return _RESERVED
    return _SHARED | {"limits": _SHARED["limits"] | cpu}


def _is_tight(memory: object) -> bool:
    return amount(memory) < amount(FIREWALL_MEMORY)


_RESERVED = resources(_FORWARDER_RESERVED_CPU, _FORWARDER_MEMORY, _FORWARDER_RESERVED_CPU)  # for a Guaranteed pod
_SHARED = {"requests": {"cpu": _FORWARDER_CPU, "memory": _FORWARDER_MEMORY}, "limits": {"memory": _FORWARDER_MEMORY}}


def has_resources(holder: str) -> str:
    """CEL, of a container or a pod spec."""
    return "(" + " || ".join(f"size({holder}.?resources.?{kind}.orValue({{}})) > 0" for kind in _KINDS) + ")"


_MODEL = (
    f"object.spec.containers.filter(c, !quantity(c.?resources.?limits.?memory.orValue('{FIREWALL_MEMORY}'))"
    f".isLessThan(quantity('{FIREWALL_MEMORY}')))[?0].orValue(object.spec.containers[0])"
)
_AMOUNTS = f"orValue({{}}).transformMap(k, v, k in {json.dumps(_COPIED)}, string(v))"
MODEL_RESOURCES = "{" + ", ".join(f"'{kind}': {_MODEL}.?resources.?{kind}.{_AMOUNTS}" for kind in _KINDS) + "}"

_CPU_LIMIT, _CPU_REQUEST = (f"{_MODEL}.?resources.?{kind}.?cpu.orValue('')" for kind in ("limits", "requests"))
FORWARDER_RESOURCES = (
    f"{has_resources('object.spec')} ? dyn({{}})"
    f" : {_CPU_LIMIT} == '' ? dyn({json.dumps(_SHARED)})"
    f" : {_CPU_LIMIT} == {_CPU_REQUEST} ? dyn({json.dumps(_RESERVED)})"
    f" : dyn({{'requests': {json.dumps(_SHARED['requests'])},"
    f" 'limits': {{'memory': '{_FORWARDER_MEMORY}', 'cpu': string({_CPU_LIMIT})}}}})"
)
