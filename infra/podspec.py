"""Pulumi takes a pod spec as typed arguments, or as a dict in either spelling. The renderer knows only Kubernetes'."""

from typing import Any

from pydantic.alias_generators import to_snake

from netpolicy.render.pod.security import HOST_NAMESPACES

# The keys that `netpolicy.render.pod.spec.protect` reads or writes. Pulumi translates the others.
_KEYS = (
    *HOST_NAMESPACES,
    "allowPrivilegeEscalation", "appArmorProfile", "configMap", "devicePath", "dnsConfig", "dnsPolicy", "downwardAPI",
    "emptyDir", "hostAliases", "hostPath", "hostPort", "hostProcess", "httpGet", "imagePullPolicy", "imagePullSecrets",
    "initContainers", "livenessProbe", "mountPath", "persistentVolumeClaim", "postStart", "preStop", "procMount",
    "readinessProbe", "runAsNonRoot", "runAsUser", "runtimeClassName", "seLinuxOptions", "seccompProfile",
    "securityContext", "startupProbe", "subPath", "subPathExpr", "tcpSocket", "terminationMessagePath", "valueFrom",
    "volumeDevices", "volumeMounts", "windowsOptions",
)  # fmt: skip
_SPELLING = {to_snake(key): key for key in _KEYS}
# The keys in these maps are the user's own.
_MAPS = ("annotations", "labels", "match_labels", "node_selector", "volume_attributes")


def as_manifest(value: Any) -> Any:
    """Plain dicts and lists, from a value whose Outputs have been resolved."""
    if type(value).__module__.startswith("pulumi_kubernetes."):
        value = value if isinstance(value, dict) else vars(value)
    if isinstance(value, dict):
        given = ((key, item) for key, item in value.items() if item is not None)
        return {_SPELLING.get(key, key): item if to_snake(key) in _MAPS else as_manifest(item) for key, item in given}
    if isinstance(value, list | tuple):
        return [as_manifest(item) for item in value]
    return value
