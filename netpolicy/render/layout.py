"""What things are called in a cluster. Deployment and verification both go by these names."""

import math
import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from netpolicy.core.document import PolicyError

Manifest = dict[str, Any]

NAME = "callback-guard"  # of the ConfigMap, its volume and the NetworkPolicy in the guarded namespace
DEFAULT_NAMESPACE = "agents"
FIRST_CONTAINERS = FIREWALL, GATE = "callback-guard-firewall", "callback-guard-gate"  # a guarded pod has one
FOLDER = "/etc/netpolicy"
POLICY_FILE = "policy.json"
RULES_FILE = "firewall.nft"
IMAGE_FILE = "image"
RECORD_FILE = "deployment.json"

RESOLVER, GATEWAY, CANARY = "resolver", "gateway", "canary"
SERVICES = (RESOLVER, GATEWAY, CANARY)  # each is a key of the policy too
STEERING = "steering"  # a second Service of the resolver, for pods without a firewall
EXECUTOR, UPLINK = "executor", "uplink"  # with the servers' roles, the links of the node that `netpolicy run` makes
STAND_IN = "stand-in"  # a pod of our own that probes in an executor's place
VERIFY = "verify"  # the CronJob, and what it needs
USER = 65532

POD_SECURITY_LABEL = "pod-security.kubernetes.io/enforce"
PRIVILEGED = {POD_SECURITY_LABEL: "privileged"}
MATCHES_NOTHING = {f"{NAME}/being-removed": "no-object-has-this-label"}
PREDATES_LABEL = f"{NAME}/predates-the-guard"  # on the pods that ran before the guard came, until they are replaced
NO_EGRESS = f"{NAME}-no-egress"  # the NetworkPolicy of the pods that have this label, with any value:
NO_EGRESS_LABEL = f"{NAME}/no-egress"

MAX_OBJECT_BYTES = 1024 * 1024  # Kubernetes' limit for a ConfigMap, and what etcd takes with room to spare

_UNITS = {prefix.strip(): 1000.0**power for power, prefix in enumerate("num kMGTPE", -3)}
_UNITS |= {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTPE", 1)}

API_VERSIONS = {
    **dict.fromkeys(("ConfigMap", "Namespace", "Node", "Pod", "Secret", "Service", "ServiceAccount"), "v1"),
    **dict.fromkeys(("LimitRange", "ResourceQuota"), "v1"),
    **dict.fromkeys(("DaemonSet", "Deployment", "ReplicaSet", "StatefulSet"), "apps/v1"),
    **dict.fromkeys(("CronJob", "Job"), "batch/v1"),
    **dict.fromkeys(("NetworkPolicy", "ServiceCIDR"), "networking.k8s.io/v1"),
    **dict.fromkeys(("ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"), "rbac.authorization.k8s.io/v1"),
    "EndpointSlice": "discovery.k8s.io/v1",
    "RuntimeClass": "node.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    "ValidatingAdmissionPolicy": "admissionregistration.k8s.io/v1",
    "ValidatingAdmissionPolicyBinding": "admissionregistration.k8s.io/v1",
    "MutatingAdmissionPolicy": "admissionregistration.k8s.io/v1",
    "MutatingAdmissionPolicyBinding": "admissionregistration.k8s.io/v1",
}
INJECTION_VERSIONS = ("admissionregistration.k8s.io/v1", "admissionregistration.k8s.io/v1beta1")  # from 1.36 and 1.34


def checked_namespace(namespace: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,55}[a-z0-9])?", namespace):
        raise PolicyError(f"namespace: {namespace!r:.80} must be at most 57 lower-case letters, digits and hyphens")
    return namespace


def servers_namespace(namespace: str) -> str:
    """The servers live apart from the executors, so that rights in the guarded namespace do not reach them."""
    return f"{namespace}-guard"


def labels(role: str) -> dict[str, str]:
    return {"app.kubernetes.io/name": NAME, "app.kubernetes.io/component": role}


def has_role(found: Manifest, role: str) -> bool:
    return bool(labels(role).items() <= found["metadata"].get("labels", {}).items())


def manifest(
    kind: str, name: str, namespace: str | None = None, labels: dict[str, str] | None = None, **body: object
) -> Manifest:
    metadata = {key: value for key, value in {"name": name, "namespace": namespace, "labels": labels}.items() if value}
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, **body}


def amount(quantity: object) -> float:
    """Of a Kubernetes quantity, such as 250m or 64Mi. NaN for what is none, which the API server will refuse."""
    parts = re.fullmatch(rf"(\+?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)({'|'.join(_UNITS)})", str(quantity))
    return round(float(parts[1]) * _UNITS[parts[2]], 9) if parts else math.nan


def describe(found: Manifest) -> str:
    """Such as "Service agents-guard/resolver"."""
    metadata = found["metadata"]
    return f"{found['kind']} {'/'.join(filter(None, (metadata.get('namespace'), metadata['name'])))}"


def some_of(items: Iterable[str], separator: str = ", ") -> str:
    """The first ten, and how many follow."""
    rest = iter(items)
    first = separator.join(islice(rest, 10))
    return f"{first}{separator}and {more:,} more" if (more := sum(1 for _ in rest)) else first
