"""What a pod needs in order to be guarded: our container first, our resolver, the policy file, and no privileges.

`injection` has the API server make the same changes, and a test holds the two to the same result.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

from netpolicy.core.document import PolicyError
from netpolicy.core.policy import POLICY_VARIABLE, Policy
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIRST_CONTAINERS, FOLDER, POLICY_FILE, Manifest, some_of
from netpolicy.render.pod.aliases import with_host_aliases
from netpolicy.render.pod.containers import MOUNT, SECCOMP, VOLUME, restricted
from netpolicy.render.pod.firewall_extras import is_harmless_mount, is_harmless_variable
from netpolicy.render.pod.forwarder import FORWARDER
from netpolicy.render.pod.modes import mode_of
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.resources import forwarder_resources, model_resources
from netpolicy.render.text import socket_text

DIGEST_VARIABLE = "NETPOLICY_DIGEST"
OUR_CONTAINERS = (*FIRST_CONTAINERS, FORWARDER)
NO_PROXY_NAMES = ("NO_PROXY", "no_proxy")
OWN_PREFIX = "NETPOLICY_OWN_"  # a NO_PROXY that comes by valueFrom moves to this name, so that ours can refer to it


def protect(spec: Manifest, guard: Guard, restart_mark: str = "") -> Manifest:
    """A guarded copy of a pod spec. A new `restart_mark` makes its workload replace the pods.

    Raises PolicyError for a pod that admission would refuse all the same.
    """
    spec, policy, options = _without_nulls(spec), guard.policy, guard.options
    if reasons := refusals(spec, guard):
        raise PolicyError(f"cannot be guarded: {some_of(reasons, '; ')}")
    others = [container for container in spec.get("initContainers", []) if container["name"] not in OUR_CONTAINERS]
    pods_profile = spec.get("securityContext", {}).get("seccompProfile", SECCOMP)
    for container in (*others, *spec.get("containers", [])):
        context = container.get("securityContext", {})
        container["securityContext"] = restricted(
            context, inherits_profile=pods_profile != SECCOMP, allow_root=options.allow_root
        )
        container["volumeMounts"] = _with(container.get("volumeMounts", []), [MOUNT], "mountPath")
        container["env"] = _environment(container.get("env", []), policy)

    spec["initContainers"] = [_first_container(spec, guard, restart_mark), *_sidecar(spec, guard), *others]
    spec["volumes"] = _with(spec.get("volumes", []), [VOLUME])
    spec["dnsPolicy"] = "None"
    # No searches: the resolver refuses internal zones, and at a refusal musl gives up the whole lookup.
    own = {key: value for key, value in spec.get("dnsConfig", {}).items() if key == "options"}
    spec["dnsConfig"] = {"nameservers": mode_of(guard).name_servers(guard), **own}
    return with_host_aliases(with_pull_secrets(spec, options.pull_secrets), policy)


def with_pull_secrets(spec: Manifest, names: Sequence[str]) -> Manifest:
    secrets = _with(spec.get("imagePullSecrets") or [], ({"name": name} for name in dict.fromkeys(names)))
    return spec | {"imagePullSecrets": secrets} if names else spec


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


def _first_container(spec: Manifest, guard: Guard, restart_mark: str) -> Manifest:
    """Ours, with what is harmless in the one that the pod has."""
    first = mode_of(guard).first_container(guard.options)
    former = _init_container(spec, first["name"])
    del first["resources"]
    first |= _resources(former, model_resources(spec))
    if "imagePullPolicy" in former:
        first["imagePullPolicy"] = former["imagePullPolicy"]
    mounts = (mount for mount in former.get("volumeMounts", []) if is_harmless_mount(mount, spec.get("volumes", [])))
    first["volumeMounts"] = [dict(MOUNT), *mounts]
    variables = list(filter(is_harmless_variable, former.get("env", [])))
    if restart_mark:
        variables = [variable for variable in variables if variable["name"] != DIGEST_VARIABLE]
        variables.append({"name": DIGEST_VARIABLE, "value": restart_mark})
    return first | {"env": variables} if variables else first


def _sidecar(spec: Manifest, guard: Guard) -> list[Manifest]:
    if not (container := mode_of(guard).sidecar(guard)):
        return []
    return [container | _resources(_init_container(spec, container["name"]), forwarder_resources(spec))]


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


def _with(entries: list[Manifest], ours: Iterable[Manifest], key: str = "name") -> list[Manifest]:
    """The entries, and then those of ours that they lack."""
    taken = {entry.get(key) for entry in entries}
    return [*entries, *(deepcopy(entry) for entry in ours if entry[key] not in taken)]


def _without_nulls(value: Any) -> Any:
    """A copy in which no two places share an object, as they do after a YAML alias. To Kubernetes, null is absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value
