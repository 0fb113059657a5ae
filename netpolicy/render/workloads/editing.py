"""`protect()` for a workload's manifest: applied to it, or as a strategic merge patch."""

from collections.abc import Mapping, Sequence

from netpolicy.render.guard import Guard
from netpolicy.render.layout import Manifest
from netpolicy.render.pod.aliases import alias_names, aliased_hosts, with_host_aliases
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.resources import FIREWALL_MEMORY, resources
from netpolicy.render.pod.spec import OUR_CONTAINERS, OWN_PREFIX, guard_variables, protect
from netpolicy.render.workloads.templates import WORKLOADS, field, pod_templates

CONTAINER_LISTS = ("containers", "initContainers")
_UNSEEN = resources("10m", FIREWALL_MEMORY)  # taken for those of a container that is known only by its name


def name_of(workload: Manifest) -> str:
    """Such as "Job agents/migrate", also for one that has no name yet."""
    name = field(workload, "metadata", "name") or field(workload, "metadata", "generateName") or "without a name"
    namespace = field(workload, "metadata", "namespace")
    return f"{workload['kind']} {namespace}/{name}" if namespace else f"{workload['kind']} {name}"


def guard_in_place(workload: Manifest, guard: Guard) -> list[str]:
    """Gives a line for each of its pod templates that cannot be guarded."""
    refused = []
    for template in pod_templates(workload):
        spec = template["spec"]
        try:
            if not (reasons := _misshapen(spec) or refusals(spec, guard, template.get("metadata"))):
                guarded = protect(spec, guard)
                spec.clear()
                spec.update(guarded)
        except (AttributeError, KeyError, TypeError) as error:
            reasons = [f"a field of its pod is missing or of the wrong type ({error})"]
        if reasons:
            refused.append(f"{name_of(workload)} cannot be guarded: {'; '.join(reasons)}")
    return refused


def container_names(spec: Manifest) -> dict[str, list[str]]:
    """By list, and without ours."""
    return {key: [each["name"] for each in _own_containers(spec, [key])] for key in CONTAINER_LISTS}


def merge_patch(
    kind: str, metadata: Manifest, names: Mapping[str, Sequence[str]], known: Manifest, guard: Guard
) -> Manifest:
    """For the containers in `names`. `known` is the pod spec as far as it is known, and may be guarded already.

    The patch says all that the guard needs, and not just what `known` lacks: it may be applied to an unguarded
    original. Of `known` it repeats only what the guard's own values are joined with.
    """
    containers = {each["name"]: each for each in _own_containers(known)}
    outline: Manifest = {"resources": known.get("resources")}
    for key, order in container_names(known).items():  # Kustomize puts a list in the order of the patch
        ordered = dict.fromkeys([*(name for name in order if name in names[key]), *names[key]])
        outline[key] = [
            _outline_of(containers.get(name, {"name": name, "resources": _UNSEEN}), guard) for name in ordered
        ]
    outline["initContainers"] += [each for each in known.get("initContainers") or () if each["name"] in OUR_CONTAINERS]
    spec = protect(outline, guard)
    spec.pop("resources", None)
    replaced = _ours_among(known) - _ours_among(spec)
    if aliased_hosts(guard.policy):
        spec["hostAliases"] = _alias_changes(known, guard)

    # A null removes what would not go together with our fields.
    spec["dnsConfig"]["searches"] = None
    for container in _own_containers(spec):
        container.pop("resources", None)
        container["env"] = [each | {"valueFrom": None} if "value" in each else each for each in container["env"]]
    _spare_localhost_profiles(spec, known)
    spec["initContainers"] += [{"name": name, "$patch": "delete"} for name in sorted(replaced)]

    patch = {"spec": spec}
    for key in reversed(WORKLOADS[kind].path):
        patch = {key: patch}
    return {"apiVersion": WORKLOADS[kind].version, "kind": kind, "metadata": metadata, **patch}


def _outline_of(container: Manifest, guard: Guard) -> Manifest:
    return {"name": container["name"], "env": _joined_env(container, guard), "resources": container.get("resources")}


def _joined_env(container: Manifest, guard: Guard) -> list[Manifest]:
    """The variables that the guard rewrites. If they refer to others, those are named too, to stay ahead of them."""
    env, ours = container.get("env") or [], guard_variables(guard.policy)
    joined = [each for each in env if each["name"].removeprefix(OWN_PREFIX) in ours]
    values = str([each.get("value") for each in env]) if "$(" in str(joined) else ""
    return [
        each if each in joined else {"name": each["name"]}
        for each in env
        if each in joined or f"$({each['name']})" in values
    ]


def _alias_changes(known: Manifest, guard: Guard) -> list[Manifest]:
    """An entry replaces all the names of its address."""
    before, ours = known.get("hostAliases") or [], alias_names(guard.policy)
    after = with_host_aliases(known, guard.policy)["hostAliases"]
    gone = sorted({alias["ip"] for alias in before} - {alias["ip"] for alias in after})
    changed = [alias for alias in after if alias["ip"] in ours or alias not in before]
    return [*changed, *({"ip": ip, "$patch": "delete"} for ip in gone)]


def _spare_localhost_profiles(spec: Manifest, known: Manifest) -> None:
    """The default seccomp profile goes on the pod, where it hides no other.

    If the pod itself turns out to have a Localhost profile, the API server refuses the mixture of the two. On the
    containers, the default would replace that profile without a word.
    """
    replaced = {"Unconfined"}
    if _profile(known) != "Localhost":
        spec["securityContext"] = {"seccompProfile": {"type": "RuntimeDefault"}}
        replaced.add("RuntimeDefault")  # an earlier patch may have put it over Unconfined
    profiles = {container["name"]: _profile(container) for container in _own_containers(known)}
    for container in _own_containers(spec):
        if profiles.get(container["name"]) not in replaced:
            del container["securityContext"]["seccompProfile"]


def _profile(holder: Manifest) -> str:
    return str(field(holder, "securityContext", "seccompProfile", "type"))


def _ours_among(spec: Manifest) -> set[str]:
    return {each["name"] for each in spec.get("initContainers") or ()} & set(OUR_CONTAINERS)


def _own_containers(spec: Manifest, lists: Sequence[str] = CONTAINER_LISTS) -> list[Manifest]:
    return [each for key in lists for each in spec.get(key) or () if each["name"] not in OUR_CONTAINERS]


def _misshapen(spec: Manifest) -> list[str]:
    """The slips that people make by hand, each by its place."""
    if not spec.get("containers"):
        return ["its pod has no containers"]
    if wrong := [key for key in (*CONTAINER_LISTS, "volumes") if not _is_named_list(spec.get(key))]:
        return [f"{key} must be a list in which each entry has a name" for key in wrong]
    return [
        f"{key} of container {container['name']} must be a list in which each entry has a name"
        for container in _own_containers(spec)
        for key in ("env", "volumeMounts")
        if not _is_named_list(container.get(key))
    ]


def _is_named_list(entries: object) -> bool:
    return not entries or (isinstance(entries, list) and all(field(each, "name") is not None for each in entries))
