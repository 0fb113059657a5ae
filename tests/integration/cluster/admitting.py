"""A few guards, and ways to ask an API server what they make of a pod."""

from netpolicy import Policy
from netpolicy.cluster.api import ClusterError
from netpolicy.render.admission.validation import resource_rule
from netpolicy.render.layout import INJECTION_VERSIONS, manifest
from netpolicy.render.pod.spec import protect
from tests.lab import tools
from tests.unit.cluster.fake import guard_of

INJECTION = INJECTION_VERSIONS[tools.kubernetes_version() == "1.34"]


def _proxied(*exceptions):
    listed = [{"host": host, "address": address, "port": 5432, "reason": "x"} for host, address in exceptions]
    return Policy(proxy={"address": "10.9.0.1", "port": 3128}, exceptions=listed)


def _injecting(namespace, intent=None, **facts):
    return guard_of(intent, namespace=namespace, injection=INJECTION, **facts)


# By namespace. In `default` there is none.
GUARDS = {
    guard.options.namespace: guard
    for guard in (
        _injecting("simple", earlier_images=["guard:0"]),
        _injecting(
            "proxied",
            _proxied(("db.internal", "10.0.0.5"), ("db", "10.0.0.5"), ("db", "fd00::5"), ("cache", "10.0.0.6")),
            egress="proxy",
            pull_secrets=["registry", 'it\'s-"odd"'],
        ),
        _injecting(
            "large", _proxied(*((f"db{n}.internal", f"10.0.0.{n // 4 + 1}") for n in range(400))), egress="proxy"
        ),
        _injecting("gated", firewall=False, steering=["10.96.0.54"], other_mode=True),
        _injecting("rooted", allow_root=True, gvisor_classes=["sandboxed"]),
        _injecting("staged", enforced=False),
        guard_of(namespace="validated", earlier_images=["guard:0"]),
    )
}


def another_teams_policy():
    """It has a match condition, which from 1.37 changes how CEL sees the pod in the policies after it."""
    name, version = "another-team", {"apiVersion": INJECTION}
    spec = {
        "reinvocationPolicy": "Never",
        "matchConstraints": {"resourceRules": [resource_rule("", "pods", "CREATE")]},
        "matchConditions": [{"name": "any", "expression": "has(object.spec)"}],
        "mutations": [
            {
                "patchType": "JSONPatch",
                "jsonPatch": {"expression": "[JSONPatch{op: 'test', path: '/kind', value: 'Pod'}]"},
            }
        ],
    }
    yield manifest("MutatingAdmissionPolicy", name, spec=spec) | version
    yield manifest("MutatingAdmissionPolicyBinding", name, spec={"policyName": name}) | version


def protected(namespace, spec):
    guard = GUARDS[namespace]
    return protect(spec, guard)


def pod(namespace, spec, **metadata):
    return manifest("Pod", "", spec=spec) | {"metadata": {"name": "pod", "namespace": namespace, **metadata}}


def admitted(cluster, namespace, spec, **metadata):
    """The spec as it would be stored."""
    return cluster.create(pod(namespace, spec, **metadata), dry_run=True)["spec"]


def refusal(cluster, namespace, spec, **metadata):
    try:
        admitted(cluster, namespace, spec, **metadata)
    except ClusterError as error:
        return str(error)
    return ""
