"""What a pod needs in order to be guarded: the firewall first, our resolver, the policy file, and no privileges.

`injection` has the API server make the same changes, and a test holds the two to the same result.
"""

import hashlib
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

from netpolicy.core.document import PolicyError
from netpolicy.core.policy import POLICY_VARIABLE, Policy
from netpolicy.render.layout import FIREWALL, FOLDER, NAME, POLICY_FILE, RULES_FILE, USER, Manifest, some_of
from netpolicy.render.pod.firewall_extras import is_harmless_mount, is_harmless_variable
from netpolicy.render.pod.forwarder import FORWARDER, forwarder
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.resources import FIREWALL_MEMORY, forwarder_resources, model_resources, resources
from netpolicy.render.text import socket_text

DIGEST_VARIABLE = "NETPOLICY_DIGEST"
MOUNT = {"name": NAME, "mountPath": FOLDER, "readOnly": True}
VOLUME = {"name": NAME, "configMap": {"name": NAME}}
SECCOMP = {"type": "RuntimeDefault"}
OUR_CONTAINERS = (FIREWALL, FORWARDER)
NO_PROXY_NAMES = ("NO_PROXY", "no_proxy")
OWN_PREFIX = "NETPOLICY_OWN_"  # a NO_PROXY that comes by valueFrom moves to this name, so that ours can refer to it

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
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [MOUNT],
        "resources": resources("10m", FIREWALL_MEMORY),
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


def protect(
    spec: Manifest, policy: Policy, image: str, restart_mark: str = "", pull_secrets: Sequence[str] = ()
) -> Manifest:
    """A guarded copy of a pod spec. A new `restart_mark` makes its workload replace the pods.

    Raises PolicyError for a pod that admission would refuse all the same.
    """
    spec = _without_nulls(spec)
    if reasons := refusals(spec):
        raise PolicyError(f"cannot be guarded: {some_of(reasons, '; ')}")
    others = [container for container in spec.get("initContainers", []) if container["name"] not in OUR_CONTAINERS]
    pods_profile = spec.get("securityContext", {}).get("seccompProfile", SECCOMP)
    for container in (*others, *spec.get("containers", [])):
        context = container.get("securityContext", {})
        container["securityContext"] = _restricted(context, inherits_profile=pods_profile != SECCOMP)
        container["volumeMounts"] = _with(container.get("volumeMounts", []), [MOUNT], "mountPath")
        container["env"] = _environment(container.get("env", []), policy)

    spec["initContainers"] = [_current_firewall(spec, image, restart_mark), *_forwarder(spec, policy, image), *others]
    spec["volumes"] = _with(spec.get("volumes", []), [VOLUME])
    spec["dnsPolicy"] = "None"
    # No searches: the resolver refuses internal zones, and at a refusal musl gives up the whole lookup.
    options = {key: value for key, value in spec.get("dnsConfig", {}).items() if key == "options"}
    spec["dnsConfig"] = {"nameservers": [str(address) for address in policy.resolver], **options}
    return with_host_aliases(with_pull_secrets(spec, pull_secrets), policy)


def with_pull_secrets(spec: Manifest, names: Sequence[str]) -> Manifest:
    secrets = _with(spec.get("imagePullSecrets") or [], ({"name": name} for name in dict.fromkeys(names)))
    return spec | {"imagePullSecrets": secrets} if names else spec


def with_host_aliases(spec: Manifest, policy: Policy) -> Manifest:
    """The spec of a pod that finds the policy's exceptions by name, and at no address that they had earlier."""
    if not policy.exceptions:
        return spec
    ours, aliased = alias_names(policy), {peer.host for peer in policy.exceptions}
    kept = []
    for alias in spec.get("hostAliases") or []:
        own = [name for name in alias.get("hostnames") or [] if name not in aliased]
        if names := own + ours.get(alias["ip"], []):
            kept.append({"ip": alias["ip"], "hostnames": names})
    return spec | {"hostAliases": _with(kept, ({"ip": ip, "hostnames": names} for ip, names in ours.items()), "ip")}


def alias_names(policy: Policy) -> dict[str, list[str]]:
    """The exceptions' names, by address."""
    names: dict[str, set[str]] = {}
    for peer in policy.fixed_exceptions:
        names.setdefault(str(peer.address), set()).add(peer.host)
    return {address: sorted(hosts) for address, hosts in names.items()}


def unproxied_hosts(policy: Policy) -> list[str]:
    return list(dict.fromkeys(["localhost", *(peer.host for peer in policy.exceptions)]))


def guard_variables(policy: Policy) -> dict[str, str]:
    """Those in lower case, which most clients prefer, are set only in a container that has them already."""
    variables = {POLICY_VARIABLE: f"{FOLDER}/{POLICY_FILE}"}
    if policy.proxy:  # for the pod's other clients; ours reads the policy file
        proxy = f"http://{socket_text(policy.proxy.address, policy.proxy.port)}"
        variables |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), proxy)
        variables |= dict.fromkeys(NO_PROXY_NAMES, ",".join(unproxied_hosts(policy)))
    return variables


def firewall_of(spec: Manifest) -> Manifest | None:
    """The firewall container of a pod spec, if it comes before all others."""
    return next((first for first in spec.get("initContainers", [])[:1] if first["name"] == FIREWALL), None)


def _current_firewall(spec: Manifest, image: str, restart_mark: str) -> Manifest:
    """Ours, with what is harmless in the one that the pod has."""
    firewall = firewall_container(image)
    former = _init_container(spec, FIREWALL)
    del firewall["resources"]
    firewall |= _resources(former, model_resources(spec))
    if "imagePullPolicy" in former:
        firewall["imagePullPolicy"] = former["imagePullPolicy"]
    mounts = (mount for mount in former.get("volumeMounts", []) if is_harmless_mount(mount, spec.get("volumes", [])))
    firewall["volumeMounts"] = [dict(MOUNT), *mounts]
    variables = list(filter(is_harmless_variable, former.get("env", [])))
    if restart_mark:
        variables = [variable for variable in variables if variable["name"] != DIGEST_VARIABLE]
        variables.append({"name": DIGEST_VARIABLE, "value": restart_mark})
    return firewall | {"env": variables} if variables else firewall


def _forwarder(spec: Manifest, policy: Policy, image: str) -> list[Manifest]:
    if not (container := forwarder(policy, image)):
        return []
    own = _resources(_init_container(spec, FORWARDER), forwarder_resources(spec))
    return [container | {"securityContext": unprivileged(), **own}]


def _init_container(spec: Manifest, name: str) -> Manifest:
    return next((each for each in spec.get("initContainers", []) if each["name"] == name), {})


def _resources(former: Manifest, usual: Manifest) -> Manifest:
    """A pod may declare a container of ours in order to give it other resources."""
    chosen = former["resources"] if any(former.get("resources", {}).values()) else usual
    return {"resources": deepcopy(chosen)} if chosen else {}


def _environment(own: list[Manifest], policy: Policy) -> list[Manifest]:
    """Each variable keeps its place, since `$(NAME)` can refer only to an earlier one."""
    ours, updated = guard_variables(policy), []
    in_effect = {variable["name"]: variable for variable in own}
    for variable in own:
        name = variable["name"]
        if name not in ours or variable is not in_effect[name]:
            updated.append(variable)
            continue
        hosts = []
        if name in NO_PROXY_NAMES and "valueFrom" in variable:
            updated.append(variable | {"name": OWN_PREFIX + name})
            hosts = [f"$({OWN_PREFIX}{name})"]
        elif name in NO_PROXY_NAMES:
            listed = {"", *unproxied_hosts(policy)}
            hosts = [host for host in variable.get("value", "").split(",") if host not in listed]
        updated.append({"name": name, "value": ",".join([*hosts, ours[name]])})
    return _with(updated, ({"name": name, "value": value} for name, value in ours.items() if name.isupper()))


def _restricted(context: Manifest, *, inherits_profile: bool = False) -> Manifest:
    capabilities = context.get("capabilities", {})
    drops = capabilities.get("drop", [])
    return {
        **({} if inherits_profile else {"seccompProfile": dict(SECCOMP)}),
        **context,
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {**capabilities, "drop": drops if "ALL" in drops else [*drops, "ALL"]},
    }


def _with(entries: list[Manifest], ours: Iterable[Manifest], key: str = "name") -> list[Manifest]:
    """The entries, and then those of ours that they lack."""
    taken = {entry.get(key) for entry in entries}
    return [*entries, *(deepcopy(entry) for entry in ours if entry[key] not in taken)]


def _without_nulls(value: Any) -> Any:
    """A copy in which no two places share an object, as they do after a YAML alias. To Kubernetes, null is absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
