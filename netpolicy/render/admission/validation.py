"""Admission: whoever deploys into the guarded namespace cannot leave the guard out, or undo it.

Invariant: every value enters CEL as a JSON literal.
"""

import json
import re
from typing import NamedTuple

from netpolicy.render.facts import Options
from netpolicy.render.guard import Guard
from netpolicy.render.layout import (
    FIREWALL,
    FIRST_CONTAINERS,
    MATCHES_NOTHING,
    NAME,
    NO_EGRESS,
    PREDATES_LABEL,
    Manifest,
    manifest,
    servers_namespace,
)
from netpolicy.render.pod.firewall_extras import IS_HARMLESS_MOUNT, IS_HARMLESS_VARIABLE
from netpolicy.render.pod.modes import WITH_A_FIREWALL, Mode, mode_of, modes_of
from netpolicy.render.pod.reader import IS_A_READER, READER_PREFIX
from netpolicy.render.pod.refusals import bans_on_pods
from netpolicy.render.pod.registries import Registries, images_in_cel, registry_ban
from netpolicy.render.pod.security import (
    IS_OUR_MOUNT,
    NOT_SPARED,
    Ban,
    container_bans,
    executor_container_bans,
    pod_bans,
    settings,
)

EXECUTOR_SUBJECTS = ("pods", "pod-changes", "settings", "services")

_API = "admissionregistration.k8s.io"
_GUARD_IT = "pass the manifest through `netpolicy inject`, or use EgressGuard.protect()"
_SPARE_IT = "If a webhook does that, have it pass over this container"
_FIRST_NAME = "object.spec.?initContainers[?0].?name.orValue('')"
_IS_GUARDED = f"{_FIRST_NAME} in {json.dumps(FIRST_CONTAINERS)}"
_FIRST = "object.spec.initContainers[0]"
_IMAGE = f"{_FIRST}.image"
_OUR_CONTAINERS = f"object.spec.?initContainers.orValue([]).filter(c, c.name in {json.dumps(FIRST_CONTAINERS)})"
_GUARD_OWNER = f"authorizer.group('{_API}').resource('validatingadmissionpolicybindings').check('delete').allowed()"
_IS_BINDING = "request.kind.kind == 'Binding'"  # of a pod to a node. The API server copies its labels to the pod.
_IS_CONNECT = "request.operation == 'CONNECT'"

_SPARED_BY_THE_GUARD_ALONE = (
    f"{NOT_SPARED.passes} || '{PREDATES_LABEL}' in oldObject.metadata.?labels.orValue({{}})"
    f" || !({_IS_GUARDED}) && {_GUARD_OWNER}"
)


class _Rule(NamedTuple):
    expression: str
    message: str
    detailed: str = ""
    """CEL for a message that takes the place of the other, unless it comes out empty."""


Rules = list[_Rule]


class Admission(NamedTuple):
    policy: Manifest
    binding: Manifest


def executor_admission(guard: Guard) -> dict[str, Admission]:
    """By subject."""
    options, pulls = guard.options, registry_ban(registries_of(guard))
    namespace, scope = options.namespace, guarded_scope(options)
    of_containers = executor_container_bans(options.allow_root)
    bans = _bans(bans_on_pods(guard, registries_of(guard)), of_containers)
    verdicts = ", ".join(f"{ban.expression} ? '' : {json.dumps(ban.message)}" for ban in bans)
    new_pods = _admission(
        admission_name(namespace, "pods"),
        scope,
        [resource_rule("", "pods", "CREATE")],
        [
            _can_be_and_is_guarded(guard),
            _our_image(guard),
            *(rule for mode in modes_of(guard) for rule in _genuine(guard, mode)),
            *_nothing_slipped_in(mode_of(guard).container),
            *_settings(options.allow_root, f", or {_GUARD_IT}"),
        ],
        containers=_all_but(*FIRST_CONTAINERS),
        images=images_in_cel("object"),
        refusals=f"[{verdicts}].filter(reason, reason != '').join('; ')",
    )
    changed_pods = _admission(
        admission_name(namespace, "pod-changes"),
        scope,
        [resource_rule("", each, "UPDATE") for each in ("pods", "pods/ephemeralcontainers", "pods/status")],
        [
            *_first_container_stays(),
            *_bans([pulls], of_containers),
            *_settings(options.allow_root),
            _Rule(_SPARED_BY_THE_GUARD_ALONE, NOT_SPARED.reason),
        ],
        containers="object.spec.?ephemeralContainers.orValue([]).filter(c, "
        "!oldObject.spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name)"
        f" && !({IS_A_READER}))",
        earlier=images_in_cel("oldObject"),
        images=f"({images_in_cel('object')}).filter(i, !(i in variables.earlier))",
    )
    writes = ("CREATE", "UPDATE", "DELETE")
    objects = _admission(
        admission_name(namespace, "settings"),
        _named(namespace),
        [
            resource_rule("networking.k8s.io", "networkpolicies", *writes),
            resource_rule("", "configmaps", *writes),
            *(resource_rule("", each, "CREATE") for each in ("bindings", "pods/binding")),
            *(resource_rule("", each, "CONNECT") for each in ("pods/exec", "pods/attach")),
        ],
        _no_widening(),
        name=f"{_IS_BINDING} || {_IS_CONNECT} ? ''"
        " : object == null ? oldObject.metadata.name : object.metadata.?name.orValue('')",
    )
    return dict(
        zip(EXECUTOR_SUBJECTS, (new_pods, changed_pods, objects, _no_claims_to_addresses(options)), strict=True)
    )


def registries_of(guard: Guard) -> Registries:
    return Registries.of(
        guard.policy, (*guard.options.image_registries, *(guard.carried.registries or ())), guard.images
    )


def server_admission(options: Options) -> Admission:
    """Pod Security `restricted` for the servers' namespace. It names no image, so that it never holds up a rollout."""
    firewalls = f"object.spec.?initContainers.orValue([]).filter(c, c.name == '{FIREWALL}')"
    harmless = (
        f"{firewalls}.all(c, c.?command.orValue([]) == {json.dumps(WITH_A_FIREWALL.command)}"
        " && c.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN']"
        " && !c.securityContext.?privileged.orValue(false) && !has(c.ports))"
    )
    return _admission(
        admission_name(options.namespace, "servers"),
        _named(servers_namespace(options.namespace)),
        [resource_rule("", "pods", "CREATE"), resource_rule("", "pods/ephemeralcontainers", "UPDATE")],
        [
            _Rule(harmless, f"{FIREWALL} must not be altered"),
            *_bans(pod_bans(), container_bans()),
            *_settings(allow_root=False),
        ],
        containers=f"({_all_but(FIREWALL)}).map(c, dyn(c))"
        " + object.spec.?ephemeralContainers.orValue([]).map(c, dyn(c))",
    )


def admission_name(namespace: str, subject: str) -> str:
    return f"{NAME}.{namespace}.{subject}"


def admitted_images(policy: Manifest) -> list[str]:
    """Those that a `pods` policy of any version accepts, the current one first."""
    rule = next((v["expression"] for v in policy["spec"]["validations"] if v["expression"].startswith(_IMAGE)), "")
    return [json.loads(literal) for literal in re.findall(r'"(?:[^"\\]|\\.)*"', rule)]


def guarded_scope(options: Options) -> dict[str, str]:
    """The labels of the namespace in which pods must be guarded."""
    return _named(options.namespace) | ({} if options.in_force else MATCHES_NOTHING)


def bound_to(policy: str, scope: dict[str, str]) -> Manifest:
    return {"policyName": policy, "matchResources": {"namespaceSelector": {"matchLabels": scope}}}


def _all_but(*names: str) -> str:
    early = f"object.spec.?initContainers.orValue([]).filter(c, !(c.name in {json.dumps(names)}))"
    return f"{early} + object.spec.containers"


def _bans(of_the_pod: list[Ban], of_containers: list[Ban]) -> Rules:
    return [
        *(_Rule(ban.passes, ban.reason) for ban in of_the_pod),
        *(_Rule(f"variables.containers.all(c, {ban.passes})", ban.reason) for ban in of_containers),
    ]


def _settings(allow_root: bool, advice: str = "") -> Rules:
    return [_Rule(f"variables.containers.all(c, {test})", fix + advice) for test, fix in settings(allow_root)]


def _can_be_and_is_guarded(guard: Guard) -> _Rule:
    """Only the first broken rule is reported. So this one tells to guard a pod only if that would get it admitted."""
    names = [mode.container for mode in modes_of(guard)]
    return _Rule(
        f"variables.refusals == '' && {_FIRST_NAME} in {json.dumps(names)} && size({_OUR_CONTAINERS}) == 1",
        f"the first init container must be {names[0]}, and no webhook may put another before it: {_GUARD_IT}",
        "variables.refusals",
    )


def _our_image(guard: Guard) -> _Rule:
    name = mode_of(guard).container
    return _Rule(
        f"{_IMAGE} in {json.dumps(guard.images)}",
        f"{name} must run the guard's current image, or one that it has kept: {_GUARD_IT}",
        f"'{name} must run the image of the guard, or one that it has kept, and has ' + {_IMAGE}"
        f" + '. If a webhook made that of it, set the image of the guard to it. Otherwise {_GUARD_IT}'",
    )


def _genuine(guard: Guard, mode: Mode) -> Rules:
    """For the pods of one mode: our command with no more than its own capabilities, and that mode's name server."""
    added = mode.security_context(guard.options)["capabilities"].get("add", [])
    extras = ("args", "envFrom", "lifecycle", "ports", "restartPolicy", "volumeDevices")
    unchanged = [
        f"{_FIRST}.?command.orValue([]) == {json.dumps(mode.command)}",
        *(f"!has({_FIRST}.{field})" for field in extras),
        f"{_FIRST}.terminationMessagePath == '/dev/termination-log'",  # elsewhere, it could cover our files
        f"{_FIRST}.?securityContext.?capabilities.?add.orValue([]) == {json.dumps(added)}",
        f"!{_FIRST}.securityContext.?privileged.orValue(false)",
        *(f"!has({_FIRST}.securityContext.{field})" for field in ("appArmorProfile", "procMount", "seLinuxOptions")),
        f"{_FIRST}.securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'",
    ]
    unless, servers = f"{_FIRST_NAME} != '{mode.container}' || ", mode.name_servers(guard)
    return [
        _Rule(
            unless + " && ".join(unchanged),
            f"{mode.container} must not be altered in its command, securityContext or terminationMessagePath, "
            f"nor given {', '.join(extras)}. {_SPARE_IT}",
        ),
        _Rule(
            f"{unless}object.spec.dnsPolicy == 'None' && object.spec.dnsConfig.nameservers == {json.dumps(servers)}"
            " && !has(object.spec.dnsConfig.searches)",
            f"set dnsPolicy: None and dnsConfig.nameservers: [{', '.join(servers)}], with no searches, or {_GUARD_IT}",
        ),
    ]


def _nothing_slipped_in(name: str) -> Rules:
    def nothing_in(found: str, what: str) -> _Rule:
        start, end = f"{name} must not be altered: these {what} could change what it runs", f". {_SPARE_IT}"
        return _Rule(f"size({found}) == 0", start + end, f"'{start}: ' + {found}.join(', ') + '{end}'")

    variables = f"{_FIRST}.?env.orValue([]).filter(e, !{IS_HARMLESS_VARIABLE}).map(e, e.name)"
    mounts = f"{_FIRST}.?volumeMounts.orValue([]).filter(m, !({IS_OUR_MOUNT} || {IS_HARMLESS_MOUNT}))"
    return [nothing_in(variables, "variables"), nothing_in(f"{mounts}.map(m, m.mountPath)", "mounts")]


def _first_container_stays() -> Rules:
    return [
        _Rule(
            f"!({_IS_GUARDED}) || {_IMAGE} == oldObject.spec.initContainers[0].image",
            "the image of the guard's container cannot change in a running pod: replace the pod",
        ),
        _Rule(
            f"variables.containers.size() == 0 || {_IS_GUARDED} && oldObject.?status.?initContainerStatuses.orValue([])"
            f".exists(s, s.name == {_FIRST_NAME} && s.?state.?terminated.?exitCode.orValue(1) == 0)",
            "an ephemeral container would run unguarded: wait until the guard's container has finished, "
            "or replace the pod if it is older than the guard",
        ),
    ]


def _no_widening() -> Rules:
    return [
        _Rule(
            f"!(variables.name in {json.dumps([NAME, NO_EGRESS])}) || {_GUARD_OWNER}",
            "this object belongs to the guard: change the policy and run pulumi up",
        ),
        _Rule(
            f"variables.name in {json.dumps([NAME, NO_EGRESS])} || object == null"
            " || dyn(object).?spec.?egress.orValue([]).size() == 0",
            "NetworkPolicies add up, so an egress rule here would widen the guard: "
            "remove it, and list the destination under exceptions in the guard's policy",
        ),
        _Rule(f"!({_IS_BINDING}) || {NOT_SPARED.passes}", NOT_SPARED.reason),
        _Rule(
            f"!({_IS_CONNECT}) || !dyn(object).?container.orValue('').startsWith('{READER_PREFIX}')",
            "this container can change the firewall, so nobody may enter it: read its log",
        ),
    ]


def _no_claims_to_addresses(options: Options) -> Admission:
    """Every node sends traffic for a Service's external addresses to its pods, whoever those addresses belong to.

    A Service keeps those that it has. A load balancer's are written by its controller, which serves all namespaces.
    """

    def added(field: str) -> str:
        return f"object.{field}.filter(a, a != '' && (oldObject == null || !(a in oldObject.{field})))"

    statuses = "authorizer.group('').resource('services').subresource('status')"
    rules = [
        _Rule(
            "variables.external.size() == 0",
            "remove externalIPs: the guard's own traffic to those addresses would come to this Service. "
            "Use a LoadBalancer, a NodePort or an Ingress",
        ),
        _Rule(
            "request.?subResource.orValue('') != 'status' || variables.balanced.size() == 0"
            f" || {statuses}.check('patch').allowed() || {statuses}.check('update').allowed()",
            "only a controller that may write services/status in all namespaces can give a load balancer its address",
        ),
    ]
    return _admission(
        admission_name(options.namespace, "services"),
        guarded_scope(options),
        [resource_rule("", "services", "CREATE", "UPDATE"), resource_rule("", "services/status", "UPDATE")],
        rules,
        external=added("?spec.?externalIPs.orValue([])"),
        balanced=added("?status.?loadBalancer.?ingress.orValue([]).map(i, i.?ip.orValue(''))"),
    )


def resource_rule(group: str, resource: str, *operations: str) -> Manifest:
    return {"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": list(operations)}


def _named(namespace: str) -> dict[str, str]:
    return {"kubernetes.io/metadata.name": namespace}


def _admission(
    name: str, scope: dict[str, str], resources: list[Manifest], rules: Rules, /, **variables: str
) -> Admission:
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": resources},
        "variables": [{"name": key, "expression": expression} for key, expression in variables.items()],
        "validations": [
            {"expression": test, "message": message, **({"messageExpression": detailed} if detailed else {})}
            for test, message, detailed in rules
        ],
    }
    binding = bound_to(name, scope) | {"validationActions": ["Deny"]}
    return Admission(
        manifest("ValidatingAdmissionPolicy", name, spec=spec),
        manifest("ValidatingAdmissionPolicyBinding", name, spec=binding),
    )
