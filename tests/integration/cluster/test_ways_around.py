"""Admission keeps a deployer from using the node: to pull from a forbidden address, or to divert the gateway."""

import pytest

from netpolicy.cluster.api import Cluster, ClusterError, wait_for
from netpolicy.render.layout import FIREWALL, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.containers import unprivileged
from netpolicy.render.pod.spec import protect
from tests.integration.cluster.admitting import pod, refusal
from tests.unit.render.image_cases import GUARD, HONEST, NEVER, UNLESS_LISTED
from tests.unit.render.pod_cases import APP, BARE

NAMESPACE, MODEL_API = GUARD.options.namespace, "93.184.216.34"
REFUSED = "pull from no registry at a forbidden address"


def guarded(image=APP["image"], place="containers"):
    spec = protect(BARE | {"initContainers": [APP | {"name": "first"}]}, GUARD)
    spec[place][-1]["image"] = image
    return spec


def service(name, namespace=NAMESPACE, **spec):
    return manifest("Service", name, namespace, spec={"ports": [{"port": 443}], **spec})


def outcome(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except ClusterError as error:
        return str(error)
    return ""


@pytest.fixture(scope="module")
def earlier(cluster):
    """A pod and a Service that were there before the guard, and that it would refuse."""
    cluster.create(manifest("Namespace", NAMESPACE))
    made = (
        cluster.create(pod(NAMESPACE, guarded("10.0.0.6/agent"), name="earlier")),
        cluster.create(service("earlier", externalIPs=["10.0.0.1"])),
    )
    for each in manifests(GUARD).admission:
        cluster.create(each)
    claim = service("claim", externalIPs=[MODEL_API])
    wait_for(
        "admission", lambda: outcome(cluster.create, claim, dry_run=True) and refusal(cluster, NAMESPACE, BARE), 60
    )
    return made


@pytest.mark.parametrize("place", ["containers", "initContainers"])
def test_new_pods(cluster, earlier, place):
    for image in (*NEVER, *UNLESS_LISTED):
        assert REFUSED in refusal(cluster, NAMESPACE, guarded(image, place)), image
    for image in HONEST:
        assert refusal(cluster, NAMESPACE, guarded(image, place)) == "", image
    assert refusal(cluster, "default", guarded(NEVER[0], place)) == ""


def test_a_running_pod(cluster, earlier):
    old, _ = earlier
    ended = {"name": FIREWALL, "state": {"terminated": {"exitCode": 0}}}
    cluster.change(old, {"status": {"initContainerStatuses": [ended]}}, "status")
    cluster.change(old, {"metadata": {"labels": {"still": "mine"}}})

    def changes(image):
        debugger = {"name": "debug", "image": image, "securityContext": unprivileged()}
        return [
            outcome(cluster.change, old, {"spec": {"ephemeralContainers": [debugger]}}, "ephemeralcontainers"),
            outcome(cluster.change, old, {"spec": {"initContainers": [{"name": "first", "image": image}]}}),
            outcome(cluster.change, old, {"spec": {"containers": [{"name": "app", "image": image}]}}),
        ]

    assert all(REFUSED in each for each in changes(NEVER[0]))
    assert changes("10.0.0.5:5000/agent:2") == ["", "", ""]


def test_external_addresses(cluster, earlier):
    _, old = earlier
    assert "remove externalIPs" in outcome(cluster.create, service("claim", externalIPs=[MODEL_API]))
    assert "remove externalIPs" in outcome(cluster.change, old, {"spec": {"externalIPs": ["10.0.0.1", MODEL_API]}})
    cluster.create(service("claim", "default", externalIPs=[MODEL_API]), dry_run=True)

    cluster.change(old, {"spec": {"selector": {"app": "next"}}})
    cluster.change(old, {"spec": {"externalIPs": None}})
    for honest in ({}, {"clusterIP": "None"}, {"type": "NodePort"}, {"type": "ExternalName", "externalName": "a.b"}):
        cluster.create(service("honest", **honest), dry_run=True)


def test_a_load_balancers_address_is_for_its_controller_to_give(cluster, kubeconfig, earlier):
    rule = {"apiGroups": [""], "resources": ["*"], "verbs": ["*"]}
    cluster.create(manifest("Role", "owner", NAMESPACE, rules=[rule]))
    bound = {"roleRef": {"kind": "Role", "name": "owner"}, "subjects": [{"kind": "User", "name": "owner"}]}
    cluster.create(manifest("RoleBinding", "owner", NAMESPACE, **bound))
    owner = Cluster(str(kubeconfig))
    owner._client.set_default_header("Impersonate-User", "owner")
    balanced = service("balanced", type="LoadBalancer")
    wait_for("its rights", lambda: not outcome(owner.create, balanced), 60)

    status = {"status": {"loadBalancer": {"ingress": [{"ip": MODEL_API}]}}}
    assert "only a controller" in outcome(owner.change, balanced, status, "status")
    cluster.change(balanced, status, "status")
    owner.change(balanced, {"metadata": {"labels": {"still": "mine"}}})
