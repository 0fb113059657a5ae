"""Admission: whoever deploys into the guarded namespace cannot leave the guard out, or undo it.

Invariant: every value enters CEL as a JSON literal.
"""

import json
import re
from typing import NamedTuple

from netpolicy.render.guard import Facts
from netpolicy.render.layout import (
    FIREWALL,
    FOLDER,
    MATCHES_NOTHING,
    NAME,
    PREDATES_LABEL,
    Manifest,
    manifest,
    servers_namespace,
)
from netpolicy.render.pod import DIGEST_VARIABLE, firewall_container
from netpolicy.render.pod_security import CONTAINER_RULES, POD_RULES

EXECUTOR_SUBJECTS = ("pods", "pod-changes", "settings")

_API = "admissionregistration.k8s.io"
_PATCH = "use EgressGuard.protect(), or apply the output of `netpolicy patch`"
_FIREWALL_FIRST = f"object.spec.?initContainers[?0].?name.orValue('') == '{FIREWALL}'"
_IMAGE = "object.spec.initContainers[0].image"
_ALL_BUT_THE_FIREWALL = (
    f"object.spec.?initContainers.orValue([]).filter(c, c.name != '{FIREWALL}') + object.spec.containers"
)
_GUARD_OWNER = f"authorizer.group('{_API}').resource('validatingadmissionpolicybindings').check('delete').allowed()"

_SPARED = f"'{PREDATES_LABEL}' in {{}}.metadata.?labels.orValue({{{{}}}})"
_NO_OPTING_OUT = f"remove the label {PREDATES_LABEL}: it is for pods that ran before the guard came"
_NOT_SPARED = f"!({_SPARED.format('object')})", _NO_OPTING_OUT
_SPARED_BY_THE_GUARD_ALONE = (
    f"{_NOT_SPARED[0]} || {_SPARED.format('oldObject')} || !({_FIREWALL_FIRST}) && {_GUARD_OWNER}",
    _NO_OPTING_OUT,
)

Rules = list[tuple[str, str]]


class Admission(NamedTuple):
    policy: Manifest
    binding: Manifest


def executor_admission(facts: Facts) -> dict[str, Admission]:
    """By subject."""
    namespace = facts.namespace
    scope = _named(namespace) | ({} if facts.in_force else MATCHES_NOTHING)
    new_pods = _admission(
        admission_name(namespace, "pods"),
        scope,
        [_match("", "pods", "CREATE")],
        [*_genuine_firewall(facts), *POD_RULES, _our_resolver(facts), *CONTAINER_RULES, _NOT_SPARED],
        containers=_ALL_BUT_THE_FIREWALL,
    )
    changed_pods = _admission(
        admission_name(namespace, "pod-changes"),
        scope,
        [_match("", each, "UPDATE") for each in ("pods", "pods/ephemeralcontainers", "pods/status")],
        [*_firewall_stays(), *CONTAINER_RULES, _SPARED_BY_THE_GUARD_ALONE],
        containers="object.spec.?ephemeralContainers.orValue([]).filter(c, "
        "!oldObject.spec.?ephemeralContainers.orValue([]).exists(old, old.name == c.name))",
    )
    writes = ("CREATE", "UPDATE", "DELETE")
    settings = _admission(
        admission_name(namespace, "settings"),
        _named(namespace),
        [_match("networking.k8s.io", "networkpolicies", *writes), _match("", "configmaps", *writes)],
        _no_widening(),
        name="object == null ? oldObject.metadata.name : object.metadata.?name.orValue('')",
    )
    return dict(zip(EXECUTOR_SUBJECTS, (new_pods, changed_pods, settings), strict=True))


def server_admission(facts: Facts) -> Admission:
    """Pod Security `restricted` for the servers' namespace. It names no image, so that it never holds up a rollout."""
    firewalls = f"object.spec.?initContainers.orValue([]).filter(c, c.name == '{FIREWALL}')"
    harmless = (
        f"{firewalls}.all(c, c.?command.orValue([]) == {json.dumps(firewall_container('')['command'])}"
        " && c.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN']"
        " && !c.securityContext.?privileged.orValue(false) && !has(c.ports))"
    )
    return _admission(
        admission_name(facts.namespace, "servers"),
        _named(servers_namespace(facts.namespace)),
        [_match("", "pods", "CREATE"), _match("", "pods/ephemeralcontainers", "UPDATE")],
        [(harmless, f"{FIREWALL} must not be altered"), *POD_RULES, *CONTAINER_RULES],
        containers=f"({_ALL_BUT_THE_FIREWALL}).map(c, dyn(c))"
        " + object.spec.?ephemeralContainers.orValue([]).map(c, dyn(c))",
    )


def admission_name(namespace: str, subject: str) -> str:
    return f"{NAME}.{namespace}.{subject}"


def admitted_images(policy: Manifest) -> list[str]:
    """Those that a `pods` policy of any version accepts, the current one first."""
    rule = next((v["expression"] for v in policy["spec"]["validations"] if v["expression"].startswith(_IMAGE)), "")
    return [json.loads(literal) for literal in re.findall(r'"(?:[^"\\]|\\.)*"', rule)]


def _genuine_firewall(facts: Facts) -> Rules:
    """The one container that may hold NET_ADMIN: our image and command, on our rules, with nothing slipped in."""
    genuine = firewall_container(facts.image)
    first, volumes = "object.spec.initContainers[0]", "object.spec.volumes"
    extras = ("args", "envFrom", "lifecycle", "ports", "restartPolicy", "volumeDevices")
    options = ("appArmorProfile", "procMount", "seLinuxOptions")
    unchanged = [
        f"{first}.?command.orValue([]) == {json.dumps(genuine['command'])}",
        *(f"!has({first}.{field})" for field in extras),
        f"{first}.terminationMessagePath == '/dev/termination-log'",  # elsewhere, it could cover the rules
        f"{first}.?securityContext.?capabilities.?add.orValue([]) == ['NET_ADMIN']",
        f"!{first}.securityContext.?privileged.orValue(false)",
        *(f"!has({first}.securityContext.{field})" for field in options),
        f"{first}.securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault'",
        # The API server and the clouds' identity webhooks add tokens to every container.
        f"{first}.?env.orValue([]).all(e, e.name.matches('^({DIGEST_VARIABLE}|(AWS|AZURE)_[A-Z_]+)$'))",
        f"{first}.?volumeMounts.orValue([]).all(m, !has(m.subPath) && !has(m.subPathExpr) && ("
        f"m.name == '{NAME}' && m.mountPath == '{FOLDER}'"
        " || m.mountPath.matches('^/var/run/secrets(/[a-z][a-z0-9.-]*)+$')"
        f" && {volumes}.exists(v, v.name == m.name && has(v.projected))))",
        f"object.spec.?volumes.orValue([]).exists(v, v.name == '{NAME}'"
        f" && v.?configMap.?name.orValue('') == '{NAME}' && !has(v.configMap.items))",
    ]
    return [
        (_FIREWALL_FIRST, f"the first init container must be {FIREWALL}: {_PATCH}"),
        (
            f"{_IMAGE} in {json.dumps(facts.images)}",
            f"{FIREWALL} must run the guard's current image, or one that it has kept: {_PATCH}",
        ),
        (" && ".join(unchanged), f"{FIREWALL} and its volume must not be altered: {_PATCH}"),
    ]


def _our_resolver(facts: Facts) -> tuple[str, str]:
    addresses = [str(address) for address in facts.resolver]
    return (
        f"object.spec.dnsPolicy == 'None' && object.spec.dnsConfig.nameservers == {json.dumps(addresses)}"
        " && !has(object.spec.dnsConfig.searches)",
        f"set dnsPolicy: None and dnsConfig.nameservers: [{', '.join(addresses)}], with no searches",
    )


def _firewall_stays() -> Rules:
    return [
        (
            f"!({_FIREWALL_FIRST}) || object.spec.initContainers[0].image == oldObject.spec.initContainers[0].image",
            f"the image of {FIREWALL} cannot change in a running pod: replace the pod",
        ),
        (
            "variables.containers.size() == 0 || oldObject.?status.?initContainerStatuses.orValue([]).exists(s, "
            f"s.name == '{FIREWALL}' && s.?state.?terminated.?exitCode.orValue(1) == 0)",
            f"an ephemeral container would run without the rules: wait until {FIREWALL} has finished",
        ),
    ]


def _no_widening() -> Rules:
    return [
        (
            f"variables.name != '{NAME}' || {_GUARD_OWNER}",
            f"{NAME} belongs to the guard: change the policy and run pulumi up",
        ),
        (
            f"variables.name == '{NAME}' || object == null || dyn(object).?spec.?egress.orValue([]).size() == 0",
            "NetworkPolicies add up, so an egress rule here would widen the guard: "
            "remove it, and list the destination under exceptions in the guard's policy",
        ),
    ]


def _match(group: str, resource: str, *operations: str) -> Manifest:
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
        "validations": [{"expression": expression, "message": fix} for expression, fix in rules],
    }
    binding = {
        "policyName": name,
        "validationActions": ["Deny"],
        "matchResources": {"namespaceSelector": {"matchLabels": scope}},
    }
    return Admission(
        manifest("ValidatingAdmissionPolicy", name, spec=spec),
        manifest("ValidatingAdmissionPolicyBinding", name, spec=binding),
    )
