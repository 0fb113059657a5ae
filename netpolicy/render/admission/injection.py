"""Injection: the API server guards each new pod, as `protect()` would. The validating policies stay the enforcement.

Each mutation is a CEL expression that gives a JSON patch, and sees what the ones before it did. Webhooks run later,
and if they change the pod, all mutations run once more. So a second pass must change nothing that the first made.

Invariants: every value enters CEL as a JSON literal. What a pod may not have is left in, for admission to name.
No patch's value holds a list, a map or a struct of the pod's, only its scalars: from Kubernetes 1.37 those do not turn
into JSON once any policy, ours or another's, has had a match condition. So a patch appends, copies or removes.
"""

import json

from netpolicy.core.policy import Policy
from netpolicy.render.admission.validation import Admission, admission_name, bound_to, guarded_scope, resource_rule
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIRST_CONTAINERS, FOLDER, NAME, STAND_IN, Manifest, labels, manifest
from netpolicy.render.pod.aliases import alias_names, aliased_hosts
from netpolicy.render.pod.containers import MOUNT, SECCOMP, VOLUME
from netpolicy.render.pod.firewall_extras import IS_HARMLESS_MOUNT, IS_HARMLESS_VARIABLE
from netpolicy.render.pod.modes import mode_of
from netpolicy.render.pod.resources import FORWARDER_RESOURCES, MODEL_RESOURCES, has_resources
from netpolicy.render.pod.security import NO_ROOM_FOR_THE_GUARD, WHY_NO_ROOT, dropped_capabilities
from netpolicy.render.pod.spec import NO_PROXY_NAMES, OUR_CONTAINERS, OWN_PREFIX, guard_variables, unproxied_hosts

_KINDS = ("initContainers", "containers")
# Kubernetes calls a container invalid that has one of these and allowPrivilegeEscalation: false.
_ESCALATES = (
    "c.?securityContext.?privileged.orValue(false)"
    " || 'CAP_SYS_ADMIN' in c.?securityContext.?capabilities.?add.orValue([])"
)
_EARLY = "object.spec.?initContainers.orValue([])"

Patches = list[str]
"""Expressions that each give a list of patches."""


class _Cel(str):
    """An expression, where any other string is text."""


def injection(guard: Guard) -> Admission | None:
    """None where the cluster serves no MutatingAdmissionPolicy. Unless the guard is in force, it matches no pod."""
    options, policy = guard.options, guard.policy
    if not guard.found.injection:
        return None
    variables, mode = guard_variables(policy), mode_of(guard)
    sidecar = mode.sidecar(guard)
    unwanted = (name for name in OUR_CONTAINERS if name not in (mode.container, sidecar and sidecar["name"]))
    steps = [
        *map(_removed, unwanted),
        *([] if options.allow_root else [_note_on_root()]),
        _contexts(options.allow_root) + _appended_in_each("volumeMounts", MOUNT, f"x.mountPath == '{FOLDER}'"),
        *(_reference_kept(name) for name in NO_PROXY_NAMES if name in variables),
        *map(_variable, variables),
        _first_container(mode.first_container(options)),
        *([_in_place_of_its_namesake(1, sidecar | {"resources": _Cel(FORWARDER_RESOURCES)}, [])] if sidecar else []),
        _pod(mode.name_servers(guard), options.pull_secrets) + (_host_aliases(policy) if aliased_hosts(policy) else []),
    ]
    label_tests = (f"object.metadata.?labels[?'{k}'].orValue('') == '{v}'" for k, v in labels(STAND_IN).items())
    conditions = {
        "not-a-stand-in": f"!({' && '.join(label_tests)})",  # with these, the validating policies are tested
        "can-be-guarded": " && ".join(
            ["dyn(object.spec).?containers.orValue(null) != null", *(ban.passes for ban in NO_ROOM_FOR_THE_GUARD)]
        ),
    }
    spec = {
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "matchConstraints": {"resourceRules": [resource_rule("", "pods", "CREATE")]},
        "matchConditions": [{"name": name, "expression": test} for name, test in conditions.items()],
        "variables": [{"name": name, "expression": value} for name, value in _tables(policy).items()],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": " + ".join(step)}} for step in steps],
    }
    name, version = admission_name(options.namespace, "injection"), {"apiVersion": guard.found.injection}
    return Admission(
        manifest("MutatingAdmissionPolicy", name, spec=spec) | version,
        manifest("MutatingAdmissionPolicyBinding", name, spec=bound_to(name, guarded_scope(options))) | version,
    )


def _tables(policy: Policy) -> dict[str, str]:
    """Maps, since a search in a list counts toward CEL's cost limit by the list's length."""
    tables: dict[str, object] = {"settings": guard_variables(policy)}
    if policy.proxy:
        tables["unproxied"] = dict.fromkeys(unproxied_hosts(policy), True)
    if aliased_hosts(policy):
        tables["aliases"] = alias_names(policy)
        tables["aliased"] = dict.fromkeys(aliased_hosts(policy), True)
    return {name: json.dumps(table) for name, table in tables.items()}


def _removed(name: str) -> Patches:
    removal = _patch("initContainers/' + string(i) + '", op="remove")
    return [f"{_EARLY}.transformList(i, c, c.name == '{name}', {removal})"]


def _note_on_root() -> Patches:
    """The kubelet's error cannot be changed, and does not say who set runAsNonRoot. `kubectl describe` shows both."""
    no_user = "!object.spec.?securityContext.?runAsUser.hasValue() && " + (
        "object.spec.containers.exists(c, !c.?securityContext.?runAsUser.hasValue())"
    )
    holder, key = "JSONPatch{op: 'add', path: '/metadata/annotations", f"{NAME}~1run-as-non-root"
    return [
        _when(f"{no_user} && size(object.metadata.?annotations.orValue({{}})) == 0", f"{holder}', value: {{}}}}"),
        _when(no_user, f"{holder}/{key}', value: {json.dumps(WHY_NO_ROOT)}}}"),
    ]


def _contexts(allow_root: bool) -> Patches:
    def default(path: str, value: object, unless: str = "false") -> Patches:
        return _in_each(f"!c.?{path.replace('/', '.?')}.hasValue() && !({unless})", path, value)

    drops = "c.?securityContext.?capabilities.?drop.orValue([])"
    pods_profile = f"object.spec.?securityContext.?seccompProfile.?type.orValue('{SECCOMP['type']}')"
    return [
        *default("securityContext", {}),
        *([] if allow_root else _in_each("true", "securityContext/runAsNonRoot", True)),
        *default("securityContext/allowPrivilegeEscalation", False, unless=_ESCALATES),
        *default("securityContext/seccompProfile", SECCOMP, unless=f"{pods_profile} != '{SECCOMP['type']}'"),
        *default("securityContext/capabilities", {}),
        *_in_each(f"size({drops}) == 0", "securityContext/capabilities/drop", []),
        *(
            patch
            for each in dropped_capabilities(allow_root)
            for patch in _in_each(
                f"!{drops}.exists(x, x in ['ALL', '{each}'])", "securityContext/capabilities/drop/-", each
            )
        ),
    ]


def _index_of(variable: str) -> str:
    """In the container `c`. Of two with one name, the last counts."""
    return f"c.?env.orValue([]).map(e, e.name).lastIndexOf('{variable}')"


def _reference_kept(name: str) -> Patches:
    """A variable that comes by valueFrom is copied to another name, just before itself."""
    at = _index_of(name)
    by_reference, path = f"{at} >= 0 && has(c.env[{at}].valueFrom)", f"env/' + string({at}) + '"
    return [
        *_in_each(by_reference, path, op="copy", source=path),
        *_in_each(by_reference, f"{path}/name", OWN_PREFIX + name),
    ]


def _variable(name: str) -> Patches:
    at, ours = _index_of(name), f"variables.settings['{name}']"
    value = ours
    if name in NO_PROXY_NAMES:
        hosts = (
            f"has(e.valueFrom) ? ['$({OWN_PREFIX}{name})'] : e.?value.orValue('') == {ours} ? []"
            " : e.?value.orValue('').split(',').filter(h, h != '' && !(h in variables.unproxied))"
        )
        value = f"[c.env[{at}]].map(e, (({hosts}) + [string({ours})]).join(','))[0]"
    updated = _in_each(f"{at} >= 0", f"env/' + string({at}) + '", {"name": name, "value": _Cel(value)}, op="replace")
    added = _appended_in_each("env", {"name": name, "value": _Cel(ours)}, f"x.name == '{name}'")
    return updated + added if name.isupper() else updated


def _first_container(ours: Manifest) -> Patches:
    former = f"{_EARLY}.filter(c, c.name == '{ours['name']}')[?0]"
    pushed_down = f"initContainers/' + string({_EARLY}.map(c, c.name).indexOf('{ours['name']}') + 1) + '"

    def harmless(field: str, each: str, test: str) -> str:
        copy = _patch(f"initContainers/0/{field}/-", op="copy", source=f"{pushed_down}/{field}/' + string(i) + '")
        return f"{former}.?{field}.orValue([]).transformList(i, {each}, {test}, {copy})"

    pulls = _Cel(f"{former}.?imagePullPolicy.orValue('')")
    first = ours | {"env": [], "resources": _Cel(MODEL_RESOURCES), "imagePullPolicy": pulls}
    kept = [harmless("env", "e", IS_HARMLESS_VARIABLE), harmless("volumeMounts", "m", IS_HARMLESS_MOUNT)]
    return [_list_made("initContainers"), *_in_place_of_its_namesake(0, first, kept)]


def _in_place_of_its_namesake(position: int, container: Manifest, kept: Patches) -> Patches:
    """Inserts an init container. It keeps the namesake's resources, and what `kept` copies."""
    is_namesake, pushed_down = f"c.name == '{container['name']}'", "initContainers/' + string(i + 1) + '"
    resources = _patch(f"initContainers/{position}/resources", op="copy", source=f"{pushed_down}/resources")
    return [
        f"[{_patch(f'initContainers/{position}', container)}]",
        *kept,
        f"{_EARLY}.transformList(i, c, {is_namesake} && {has_resources('c')}, {resources})",
        f"{_EARLY}.transformList(i, c, {is_namesake}, {_patch(pushed_down, op='remove')})",
    ]


def _pod(name_servers: list[str], pull_secrets: tuple[str, ...]) -> Patches:
    dns = {"dnsPolicy": "None", "dnsConfig/nameservers": name_servers, "dnsConfig/searches": []}
    patches = [
        _when("!has(object.spec.dnsConfig)", _patch("dnsConfig", {})),
        f"[{', '.join(_patch(path, value) for path, value in dns.items())}]",
        _list_made("volumes"),
        _appended("volumes", VOLUME),
    ]
    secrets = [_appended("imagePullSecrets", {"name": name}) for name in dict.fromkeys(pull_secrets)]
    return [*patches, _list_made("imagePullSecrets"), *secrets] if secrets else patches


def _host_aliases(policy: Policy) -> Patches:
    own, names = "object.spec.?hostAliases.orValue([])", "a.?hostnames.orValue([])"
    merged = f"{names}.filter(h, !(h in variables.aliased)) + variables.aliases[?a.ip].orValue([])"
    kept = f"{own}.map(a, {_dyn({'ip': _Cel('a.ip'), 'hostnames': _Cel(merged)})}).filter(a, size(a.hostnames) > 0)"
    new = _dyn({"ip": _Cel("ip"), "hostnames": _Cel("variables.aliases[ip]")})
    added = f"[{own}.map(a, a.ip)].map(taken, {json.dumps(list(alias_names(policy)))}.map(ip, !(ip in taken), {new}))"
    return [f"[{_patch('hostAliases', _Cel(f'{kept} + {added}[0]'))}]"]


def _list_made(field: str) -> str:
    return _when(f"size(object.spec.?{field}.orValue([])) == 0", _patch(field, []))


def _appended(field: str, entry: Manifest) -> str:
    """To a list of the pod's, unless it has an entry of that name."""
    is_there = f"object.spec.?{field}.orValue([]).exists(x, x.?name.orValue('') == {json.dumps(entry['name'])})"
    return _when(f"!{is_there}", _patch(f"{field}/-", entry))


def _appended_in_each(path: str, entry: object, is_there: str) -> Patches:
    """To a list of each container's, unless one of its entries `x` is there already."""
    own = f"c.?{path.replace('/', '.?')}.orValue([])"
    return [*_in_each(f"size({own}) == 0", path, []), *_in_each(f"!{own}.exists(x, {is_there})", f"{path}/-", entry)]


def _in_each(condition: str, path: str, value: object = None, *, op: str = "add", source: str = "") -> Patches:
    """One patch in each container `c` but our first that meets the condition."""
    patches = []
    for kind in _KINDS:
        container = f"{kind}/' + string(i) + '/"
        patch = _patch(container + path, value, op=op, source=source and container + source)
        test = f"!(c.name in {json.dumps(FIRST_CONTAINERS)}) && {condition}"
        patches.append(f"object.spec.?{kind}.orValue([]).transformList(i, c, {test}, {patch})")
    return patches


def _when(condition: str, patch: str) -> str:
    return f"({condition} ? [{patch}] : [])"


def _patch(path: str, value: object = None, *, op: str = "add", source: str = "") -> str:
    """The paths are below the pod's spec. They go between single quotes, which they may close to splice in an index."""
    more = f", from: '/spec/{source}'" if source else "" if value is None else f", value: {_literal(value)}"
    return f"JSONPatch{{op: '{op}', path: '/spec/{path}'{more}}}"


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_dyn(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_dyn, value))}]"
    return value if isinstance(value, _Cel) else json.dumps(value)


def _dyn(value: object) -> str:
    """The items of a CEL list or map must be of one type."""
    return f"dyn({_literal(value)})"
