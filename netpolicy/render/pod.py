"""What a pod needs in order to be guarded: the firewall first, our resolver, the policy file, and no privileges."""

import hashlib
from collections.abc import Sequence
from copy import deepcopy

from netpolicy.core.document import PolicyError
from netpolicy.core.policy import POLICY_VARIABLE, Policy
from netpolicy.render.layout import FIREWALL, FOLDER, NAME, POLICY_FILE, RULES_FILE, USER, Manifest
from netpolicy.render.text import socket_text

DIGEST_VARIABLE = "NETPOLICY_DIGEST"
MOUNT = {"name": NAME, "mountPath": FOLDER, "readOnly": True}
HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC")
HARMLESS_CAPABILITY = "NET_BIND_SERVICE"

# The checksum lands in the pod's status, where verification reads which rules the kernel took.
_LOAD_RULES = f"/usr/sbin/nft -f {FOLDER}/{RULES_FILE} && sha256sum < {FOLDER}/{RULES_FILE} > /dev/termination-log"


def checksum(rules: str) -> str:
    """What the firewall container reports after loading these rules."""
    return hashlib.sha256(rules.encode()).hexdigest()


def firewall_container(image: str) -> Manifest:
    """Loads the rules and ends. If they do not load, the pod does not start."""
    return {
        "name": FIREWALL,
        "image": image,
        "command": ["/bin/sh", "-c", _LOAD_RULES],
        "volumeMounts": [MOUNT],
        "resources": resources("10m", "64Mi"),
        "securityContext": {
            **unprivileged(),
            "runAsUser": 0,  # Kubernetes gives added capabilities to root alone
            "runAsNonRoot": False,
            "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]},
        },
    }


def unprivileged() -> Manifest:
    """The security context of our own containers."""
    return _restricted({"runAsUser": USER, "runAsGroup": USER, "readOnlyRootFilesystem": True})


def resources(cpu: str, memory: str, cpu_limit: str = "1") -> Manifest:
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu_limit, "memory": memory}}


def protect(
    spec: Manifest, policy: Policy, image: str, restart_mark: str = "", pull_secrets: Sequence[str] = ()
) -> Manifest:
    """A guarded copy of a pod spec. A new `restart_mark` makes its workload replace the pods."""
    spec = deepcopy(spec)
    if shared := [key for key in HOST_NAMESPACES if spec.get(key)]:
        raise PolicyError(f"a pod with {shared[0]} cannot be guarded; remove it")
    others = [container for container in spec.get("initContainers", []) if container["name"] != FIREWALL]
    for container in (*others, *spec["containers"]):
        _protect_container(container, policy)
    firewall = firewall_container(image)
    if restart_mark:
        firewall["env"] = [{"name": DIGEST_VARIABLE, "value": restart_mark}]

    spec["initContainers"] = [firewall, *others]
    spec["volumes"] = _with(spec.get("volumes", []), {"name": NAME, "configMap": {"name": NAME}})
    spec["dnsPolicy"] = "None"
    spec["dnsConfig"] = {"nameservers": [str(address) for address in policy.resolver]}
    return with_host_aliases(with_pull_secrets(spec, pull_secrets), policy)


def with_pull_secrets(spec: Manifest, names: Sequence[str]) -> Manifest:
    secrets = _with(spec.get("imagePullSecrets", []), *({"name": name} for name in names))
    return spec | {"imagePullSecrets": secrets} if names else spec


def with_host_aliases(spec: Manifest, policy: Policy) -> Manifest:
    """The spec of a pod that finds the policy's exceptions by name."""
    if not policy.exceptions:
        return spec
    aliases = {alias["ip"]: set(alias["hostnames"]) for alias in spec.get("hostAliases", [])}
    for peer in policy.exceptions:
        aliases.setdefault(str(peer.address), set()).add(peer.host)
    return spec | {"hostAliases": [{"ip": ip, "hostnames": sorted(names)} for ip, names in aliases.items()]}


def firewall_of(spec: Manifest) -> Manifest | None:
    """The firewall container of a pod spec, if it comes before all others."""
    return next((first for first in spec.get("initContainers", [])[:1] if first["name"] == FIREWALL), None)


def _protect_container(container: Manifest, policy: Policy) -> None:
    context = container.get("securityContext", {})
    powers = [key for key in ("privileged", "allowPrivilegeEscalation") if context.get(key)]
    powers += [name for name in context.get("capabilities", {}).get("add", []) if name != HARMLESS_CAPABILITY]
    if powers:
        raise PolicyError(f"container {container['name']} asks for {powers[0]}, which a guarded pod cannot have")
    container["securityContext"] = _restricted(context)
    container["volumeMounts"] = _with(container.get("volumeMounts", []), MOUNT)

    variables = {POLICY_VARIABLE: f"{FOLDER}/{POLICY_FILE}"}
    if policy.proxy:  # for the pod's other clients; ours reads the policy file
        variables["HTTPS_PROXY"] = f"http://{socket_text(policy.proxy.address, policy.proxy.port)}"
        variables["NO_PROXY"] = ",".join(dict.fromkeys(["localhost", *(peer.host for peer in policy.exceptions)]))
    container["env"] = _with(container.get("env", []), *({"name": k, "value": v} for k, v in variables.items()))


def _restricted(context: Manifest) -> Manifest:
    return {
        "seccompProfile": {"type": "RuntimeDefault"},
        **context,
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {**context.get("capabilities", {}), "drop": ["ALL"]},
    }


def _with(entries: list[Manifest], *ours: Manifest) -> list[Manifest]:
    """A list of named entries, in which ours replace any of the same name."""
    names = {entry["name"] for entry in ours}
    return [*(entry for entry in entries if entry["name"] not in names), *ours]
