"""The rights that a team needs for `netpolicy denials`. They only read, and the servers serve this one namespace."""

from netpolicy.render.admission.validation import admission_name
from netpolicy.render.layout import NAME, Manifest, manifest, servers_namespace


def denials_roles(namespace: str) -> dict[str, Manifest]:
    """By the namespace's purpose."""
    name = admission_name(namespace, "denials")
    logs = [rule("", ["pods"], ["list"]), rule("", ["pods/log"], ["get"])]
    for_advice = [rule("", ["services"], ["get", "list"]), rule("discovery.k8s.io", ["endpointslices"], ["list"])]
    record = rule("", ["configmaps"], ["get"]) | {"resourceNames": [NAME]}
    return {
        "executors": manifest("Role", name, namespace, rules=[record, *logs, *for_advice]),
        "servers": manifest("Role", name, servers_namespace(namespace), rules=logs),
    }


def rule(group: str, kinds: list[str], verbs: list[str]) -> Manifest:
    return {"apiGroups": [group], "resources": kinds, "verbs": verbs}
