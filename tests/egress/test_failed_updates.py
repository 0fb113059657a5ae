"""An update fails, or is interrupted, at each of its stages. Executors go on serving, and can be replaced.

The rollback is the documented one: put the earlier config back and run `pulumi up`.
"""

import json
import signal
from contextlib import contextmanager

import pytest

from netpolicy.render.layout import STAND_IN, labels, manifest
from tests.lab import images, pods, sizes, workloads
from tests.lab.flow import address_of, steady_flow
from tests.lab.node import apply, get, kubectl
from tests.lab.stack import EXECUTOR, Stack
from tests.lab.waiting import eventually

pytestmark = pytest.mark.long

NAMESPACE, SERVERS = "failing", "failing-guard"
GOOD = {"executor": EXECUTOR}
TYPO = "lab.test/gaurd:2"


@pytest.fixture(scope="module")
def failing(node):
    stack = Stack(NAMESPACE)
    stack.configure(**GOOD)
    stack.up()
    workloads.apply_agent(NAMESPACE)
    yield stack
    workloads.delete_agent(NAMESPACE)
    stack.destroy()


def what_pods_depend_on():
    admission = get("validatingadmissionpolicy", f"callback-guard.{NAMESPACE}.pods")["spec"]
    config, policy = (get(kind, "-n", NAMESPACE, "callback-guard") for kind in ("configmap", "networkpolicy"))
    return admission, config["metadata"]["uid"], config["data"], policy["spec"]


def server_images():
    return {d["spec"]["template"]["spec"]["containers"][0]["image"] for d in get("deployments", "-n", SERVERS)["items"]}


@contextmanager
def going_wrong(world, stack, *, switched=False, **config):
    """The body runs the update that fails. Unless it got as far as `switched`, it must not touch the namespace."""
    before, executors = what_pods_depend_on(), pods.uids(NAMESPACE, name="executor")
    with steady_flow(world, address_of(NAMESPACE)):
        stack.configure(**GOOD | config)
        yield
        assert switched or what_pods_depend_on() == before
        assert pods.uids(NAMESPACE, name="executor") == executors
        workloads.replace_agent(world, NAMESPACE)
        stack.configure(**GOOD)
        stack.up()
    assert server_images() == {images.GUARD}
    assert what_pods_depend_on()[1] == before[1]
    assert pods.uids(NAMESPACE, name="executor") == executors


@contextmanager
def refusing(resource, operation, **labels):
    """A rule of the cluster's own that stands in the way, in the executors' namespace."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": [resource], "operations": [operation]}
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "frozen"}],
    }
    scope = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": NAMESPACE}}}
    scope["objectSelector"] = {"matchLabels": labels}
    binding = {"policyName": "freeze", "validationActions": ["Deny"], "matchResources": scope}
    apply(manifest("ValidatingAdmissionPolicy", "freeze", spec=spec))
    apply(manifest("ValidatingAdmissionPolicyBinding", "freeze", spec=binding))
    try:
        yield
    finally:
        kubectl("delete", "validatingadmissionpolicybinding/freeze", "validatingadmissionpolicy/freeze")


def test_check_a_policy_that_is_too_large(world, failing):
    (failing.folder / "large.json").write_text(json.dumps({"deny_cidrs": sizes.published_list(31_000)}))
    servers = pods.uids(SERVERS)
    with going_wrong(world, failing, policy_file="large.json"):
        assert "address ranges; the limit is 30,000" in failing.failed_up()
    assert pods.uids(SERVERS) == servers


def test_servers_a_typo_in_the_image_interrupted_and_then_left_to_fail(world, failing):
    with going_wrong(world, failing, image=TYPO):
        failing.interrupted_up(signal.SIGINT, when=lambda: server_images() == {TYPO})
        message = failing.failed_up()
        assert "does not roll out" in message
        assert TYPO in message


def test_servers_a_dead_upstream_and_pulumi_is_killed(world, failing):
    def new_pods():
        return len(get("pods", "-n", SERVERS, "-l", "app.kubernetes.io/component=resolver")["items"]) > 2

    eventually(lambda: not new_pods(), pause=1)
    with going_wrong(world, failing, upstreams=[{"address": "9.9.9.9", "tls_name": "dns.example"}]):
        failing.interrupted_up(signal.SIGKILL, when=new_pods)
        failing.follow("docs/operations.md#rolling-back", {"pulumi up": "true"})  # that follows, on the earlier config
        # A server of the old config can be replaced too, and it asks its upstream afresh.
        old = pods.ready_pods(SERVERS, component="resolver")
        kubectl("delete", "pod", "-n", SERVERS, old[0].name, "--wait=false")
        eventually(lambda: len(pods.ready_pods(SERVERS, component="resolver")) == 2, pause=1)


def test_proof_a_proxy_that_is_not_there(world, failing):
    with going_wrong(world, failing, proxy={"address": "10.30.0.9", "port": 3128}):
        assert "is cut off: the proxy at 10.30.0.9 does not answer" in failing.failed_up()


def test_switch_the_cluster_refuses_the_pods_config(world, failing):
    with going_wrong(world, failing, switched=True, image=images.NEXT_GUARD), refusing("configmaps", "UPDATE"):
        assert "frozen" in failing.failed_up()


def test_second_proof_the_namespace_alone_is_cut_off(world, node, failing):
    """Nothing in the config changes. The node drops the DNS queries of this namespace's new pods."""
    with going_wrong(world, failing), node.dropping_dns_except_from(pods.all_addresses()):
        assert f"a guarded pod in namespace {NAMESPACE} is cut off: the resolver" in failing.failed_up()


def test_second_proof_does_without_a_stand_in_where_none_is_admitted(failing):
    with refusing("pods", "CREATE", **labels(STAND_IN)):
        failing.configure(**GOOD)
        failing.up()
    assert any(pod.manifest["spec"].get("ephemeralContainers") for pod in pods.ready_pods(NAMESPACE))


def test_neither_up_nor_verify_is_green_while_no_pod_can_be_created(failing, verify):
    with refusing("pods", "CREATE"):
        failing.configure(**GOOD)
        assert "an ordinary pod is refused" in failing.failed_up()
        failures = verify("--namespace", NAMESPACE)["failures"]
    assert "frozen" in failures["admission: a new pod is admitted and guarded"]


def test_executors_an_image_that_does_not_start_and_pulumi_never_records_it(world, failing):
    def deployed():
        return get("deployment", "-n", NAMESPACE, "executor")["spec"]["template"]["spec"]["containers"][0]["image"]

    with going_wrong(world, failing, executor=EXECUTOR | {"image": TYPO}), failing.recording_nothing():
        failing.interrupted_up(signal.SIGINT, when=lambda: deployed() == TYPO)
    assert deployed() == images.AGENT


def test_deleted_objects_are_named_and_come_back_as_they_were(world, failing, verify):
    addresses = get("service", "-n", SERVERS, "resolver")["spec"]["clusterIPs"]
    executors = pods.uids(NAMESPACE)
    kubectl("delete", "-n", SERVERS, "service/resolver", "networkpolicy/gateway")
    failing.configure(**GOOD)
    message = failing.failed_up()
    assert f"Service {SERVERS}/resolver is missing; NetworkPolicy {SERVERS}/gateway is missing" in message
    assert "Run `pulumi up --refresh`" in message

    kubectl("patch", "-n", NAMESPACE, "networkpolicy/callback-guard", "--type=merge", '--patch={"spec":{"egress":[]}}')
    failing.up("--refresh")
    assert get("service", "-n", SERVERS, "resolver")["spec"]["clusterIPs"] == addresses
    assert pods.uids(NAMESPACE) == executors
    assert verify("--namespace", NAMESPACE)["failures"] == {}
