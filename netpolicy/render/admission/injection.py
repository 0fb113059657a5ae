"""Injection: the API server guards each new pod, as `protect()` would. The validating policies stay the enforcement.

Each mutation is a CEL expression that gives a JSON patch, and sees what the ones before it did. Webhooks run later,
and if they change the pod, all mutations run once more. So a second pass must change nothing that the first made.

Invariants: every value enters CEL as a JSON literal. What a pod may not have is left in, for admission to name.
"""

import json

from netpolicy.core.policy import Policy
from netpolicy.render.admission.validation import Admission, admission_name, bound_to, guarded_scope, resource_rule
from netpolicy.render.pod.firewall_extras import IS_HARMLESS_MOUNT, IS_HARMLESS_VARIABLE
from netpolicy.render.pod.forwarder import FORWARDER, forwarder
from netpolicy.render.guard import Guard
from netpolicy.render.layout import FIREWALL, FOLDER, NAME, STAND_IN, Manifest, labels, manifest
from netpolicy.render.pod.spec import (
    FIREWALL_MEMORY,
    MOUNT,
    NO_PROXY_NAMES,
    OWN_PREFIX,
    SECCOMP,
    VOLUME,
    alias_names,
    firewall_container,
    forwarder_resources,
    guard_variables,
    resources,
    unprivileged,
    unproxied_hosts,
)
from netpolicy.render.pod.security import NO_ROOM_FOR_THE_FIREWALL

_KINDS = ("initContainers", "containers")
# Kubernetes calls a container invalid that has one of these and allowPrivilegeEscalation: false.
_ESCALATES = (
    "c.?securityContext.?privileged.orValue(false)"
    " || 'CAP_SYS_ADMIN' in c.?securityContext.?capabilities.?add.orValue([])"
)
_CPU_LIMIT, _CPU_REQUEST = (f"object.spec.containers[?0].?resources.?{key}.?cpu" for key in ("limits", "requests"))
_REMOVAL = "JSONPatch{op: 'remove', path: '/spec/initContainers/' + string(i)}"


class _Cel(str):
    """An expression, where any other string is text."""


def injection(guard: Guard) -> Admission | None:
    """None where the cluster serves no MutatingAdmissionPolicy. Unless the guard is in force, it matches no pod."""
    facts, policy = guard.facts, guard.policy
    if not facts.injection:
        return None
    steps = [
        *(step(kind) for kind in _KINDS for step in (_contexts, _mounts)),
        *(_variables(kind, policy) for kind in _KINDS),
        _firewall(facts.image),
        *([_forwarder(sidecar)] if (sidecar := forwarder(policy, facts.image)) else []),
        _pod(policy, facts.pull_secrets),
        *([_host_aliases(policy)] if policy.exceptions else []),
    ]
    label_tests = (f"object.metadata.?labels[?'{k}'].orValue('') == '{v}'" for k, v in labels(STAND_IN).items())
    conditions = {
        "not-a-stand-in": f"!({' && '.join(label_tests)})",  # with these, the validating policies are tested
        "can-be-guarded": " && ".join(
            ["dyn(object.spec).?containers.orValue(null) != null", *(ban.passes for ban in NO_ROOM_FOR_THE_FIREWALL)]
        ),
    }
    spec = {
        "failurePolicy": "Fail",
        "reinvocationPolicy": "IfNeeded",
        "matchConstraints": {"resourceRules": [resource_rule("", "pods", "CREATE")]},
        "matchConditions": [{"name": name, "expression": test} for name, test in conditions.items()],
        "variables": [{"name": name, "expression": value} for name, value in _tables(policy).items()],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": step}} for step in steps],
    }
    name, version = admission_name(facts.namespace, "injection"), {"apiVersion": facts.injection}
    return Admission(
        manifest("MutatingAdmissionPolicy", name, spec=spec) | version,
        manifest("MutatingAdmissionPolicyBinding", name, spec=bound_to(name, guarded_scope(facts))) | version,
    )


def _tables(policy: Policy) -> dict[str, str]:
    """Maps, since a search in a list counts toward CEL's cost limit by the list's length."""
    tables: dict[str, object] = {"settings": guard_variables(policy)}
    if policy.proxy:
        tables["unproxied"] = dict.fromkeys(unproxied_hosts(policy), True)
    if policy.exceptions:
        tables["aliases"] = alias_names(policy)
        tables["aliased"] = dict.fromkeys((peer.host for peer in policy.exceptions), True)
    return {name: json.dumps(table) for name, table in tables.items()}


def _contexts(kind: str) -> str:
    def default(path: str, value: object, unless: str = "false") -> str:
        return _in_each(kind, f"!c.?{path.replace('/', '.?')}.hasValue() && !({unless})", path, value)

    drops = "c.?securityContext.?capabilities.?drop.orValue([])"
    pods_profile = f"object.spec.?securityContext.?seccompProfile.?type.orValue('{SECCOMP['type']}')"
    patches = [
        default("securityContext", {}),
        _in_each(kind, "true", "securityContext/runAsNonRoot", True),
        default("securityContext/allowPrivilegeEscalation", False, unless=_ESCALATES),
        default("securityContext/seccompProfile", SECCOMP, unless=f"{pods_profile} != '{SECCOMP['type']}'"),
        default("securityContext/capabilities", {}),
        _in_each(kind, f"!('ALL' in {drops})", "securityContext/capabilities/drop", _Cel(f"{drops} + ['ALL']")),
    ]
    return " + ".join(patches)


def _mounts(kind: str) -> str:
    own = "c.?volumeMounts.orValue([])"
    mounts = _Cel(f"{own} + {_literal([MOUNT])}")
    return _in_each(kind, f"!{own}.exists(m, m.mountPath == '{FOLDER}')", "volumeMounts", mounts)


def _variables(kind: str, policy: Policy) -> str:
    own, ours = "c.?env.orValue([])", "variables.settings[e.name]"
    lead, value = "", ours
    if policy.proxy:
        lists_hosts = f"e.name in {json.dumps(NO_PROXY_NAMES)}"
        renamed = _literal({"name": _Cel(f"'{OWN_PREFIX}' + e.name"), "valueFrom": _Cel("e.valueFrom")})
        lead = f"{own}.map(e, {lists_hosts} && has(e.valueFrom), dyn({renamed})) + "
        hosts = (
            f"has(e.valueFrom) ? ['$({OWN_PREFIX}' + e.name + ')'] : e.?value.orValue('') == {ours} ? []"
            " : e.?value.orValue('').split(',').filter(h, h != '' && !(h in variables.unproxied))"
        )
        value = f"{lists_hosts} ? (({hosts}) + [string({ours})]).join(',') : {ours}"
    updated = f"e.name in variables.settings ? dyn({_literal({'name': _Cel('e.name'), 'value': _Cel(value)})}) : e"
    wanted = [{"name": name, "value": _Cel(f"variables.settings['{name}']")} for name in guard_variables(policy)]
    missing = _missing(own, [variable for variable in wanted if variable["name"].isupper()])
    return _in_each(kind, "true", "env", _Cel(f"{lead}{own}.map(e, {updated}) + {missing}"))


def _firewall(image: str) -> str:
    genuine, early = firewall_container(image), "object.spec.?initContainers.orValue([])"
    former = f"{early}.filter(c, c.name == '{FIREWALL}')[?0]"
    mounts = f"{former}.?volumeMounts.orValue([]).filter(m, {IS_HARMLESS_MOUNT})"
    cpu = _Cel(f"{_CPU_LIMIT}.value()")
    usual = _resources(resources(cpu, FIREWALL_MEMORY, cpu), genuine["resources"])
    firewall = genuine | {
        "env": _Cel(f"{former}.?env.orValue([]).filter(e, {IS_HARMLESS_VARIABLE})"),
        "volumeMounts": _Cel(f"{_literal([MOUNT])} + {mounts}"),
        "resources": _Cel(f"size({former}.?resources.orValue({{}})) > 0 ? {former}.value().resources : {usual}"),
        "imagePullPolicy": _Cel(f"{former}.?imagePullPolicy.orValue('')"),
    }
    return (
        f"(has(object.spec.initContainers) ? [] : [{_set('initContainers', [])}])"
        f" + {early}.transformList(i, c, c.name == '{FIREWALL}', {_REMOVAL}) + [{_set('initContainers/0', firewall)}]"
    )


def _forwarder(sidecar: Manifest) -> str:
    """Right after the firewall, in place of one that the pod has."""
    own = _Cel(_resources(forwarder_resources(guaranteed=True), forwarder_resources(guaranteed=False)))
    container = sidecar | {"securityContext": unprivileged(), "resources": own}
    former = f"object.spec.initContainers.transformList(i, c, c.name == '{FORWARDER}', {_REMOVAL})"
    return f"{former} + [{_set('initContainers/1', container)}]"


def _resources(guaranteed: Manifest, burstable: Manifest) -> str:
    return (
        "size(object.spec.?resources.orValue({})) > 0 ? dyn({})"
        f" : {_CPU_LIMIT}.hasValue() && {_CPU_LIMIT} == {_CPU_REQUEST} ? {_dyn(guaranteed)}"
        f" : {_dyn(burstable)}"
    )


def _pod(policy: Policy, pull_secrets: tuple[str, ...]) -> str:
    options = _Cel("object.spec.?dnsConfig.?options.orValue([])")
    patches = [
        _set("dnsPolicy", "None"),
        _set("dnsConfig", {"nameservers": [str(address) for address in policy.resolver], "options": options}),
    ]
    if pull_secrets:
        own = "object.spec.?imagePullSecrets.orValue([])"
        secrets = [{"name": name} for name in dict.fromkeys(pull_secrets)]
        patches.append(_set("imagePullSecrets", _Cel(f"{own} + {_missing(own, secrets)}")))
    volume = f"has(object.spec.volumes) ? {_set('volumes/-', VOLUME)} : {_set('volumes', [VOLUME])}"
    has_volume = f"object.spec.?volumes.orValue([]).exists(v, v.name == '{NAME}')"
    return f"[{', '.join(patches)}] + ({has_volume} ? [] : [{volume}])"


def _host_aliases(policy: Policy) -> str:
    own, names = "object.spec.?hostAliases.orValue([])", "a.?hostnames.orValue([])"
    merged = f"{names}.filter(h, !(h in variables.aliased)) + variables.aliases[?a.ip].orValue([])"
    kept = f"{own}.map(a, {_dyn({'ip': _Cel('a.ip'), 'hostnames': _Cel(merged)})}).filter(a, size(a.hostnames) > 0)"
    new = _dyn({"ip": _Cel("ip"), "hostnames": _Cel("variables.aliases[ip]")})
    added = f"[{own}.map(a, a.ip)].map(taken, {json.dumps(list(alias_names(policy)))}.map(ip, !(ip in taken), {new}))"
    return f"[{_set('hostAliases', _Cel(f'{kept} + {added}[0]'))}]"


def _missing(own: str, entries: list[dict[str, str]]) -> str:
    """Those entries whose name the list `own` lacks."""
    return f"{_literal(entries)}.filter(ours, !{own}.exists(e, e.?name.orValue('') == ours.name))"


def _in_each(kind: str, condition: str, path: str, value: object) -> str:
    """Sets `path` in each container `c` of this kind that meets the condition."""
    patch = f"JSONPatch{{op: 'add', path: '/spec/{kind}/' + string(i) + '/{path}', value: {_literal(value)}}}"
    return f"object.spec.?{kind}.orValue([]).transformList(i, c, c.name != '{FIREWALL}' && {condition}, {patch})"


def _set(path: str, value: object) -> str:
    return f"JSONPatch{{op: 'add', path: '/spec/{path}', value: {_literal(value)}}}"


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_dyn(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_dyn, value))}]"
    return value if isinstance(value, _Cel) else json.dumps(value)


def _dyn(value: object) -> str:
    """The items of a CEL list or map must be of one type."""
    return f"dyn({_literal(value)})"
