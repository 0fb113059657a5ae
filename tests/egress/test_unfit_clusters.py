"""Where the firewall cannot run, `pulumi up` says so in one line before it touches the executors' namespace."""

import sys

import pytest

from netpolicy.cluster.api import Cluster
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.render.admission.validation import bound_to, resource_rule
from netpolicy.render.layout import FIREWALL, NAME, manifest
from netpolicy.render.pod.modes import first_container_of
from tests.lab import images
from tests.lab.node import RUNTIME_WRAPPERS, apply, guard_objects, kubectl
from tests.lab.stack import Stack
from tests.lab.waiting import eventually

pytestmark = pytest.mark.long

NAMESPACE = "unfit"
# The kernel then answers the real nft as one without netfilter's netlink does: socket() gives EPROTONOSUPPORT.
RUNC_WITHOUT_NFTABLES = f"""#!{sys.executable} -IS
import json, os, sys
if "create" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    config = json.load(open(path))
    if config["annotations"].get("io.kubernetes.cri.container-name") == "{FIREWALL}":
        netfilter = [{{"index": index, "value": value, "op": "SCMP_CMP_EQ"}} for index, value in ((0, 16), (2, 12))]
        rule = {{"names": ["socket"], "action": "SCMP_ACT_ERRNO", "errnoRet": 93, "args": netfilter}}
        config["linux"]["seccomp"] = {{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}}
        with open(path, "w") as file:
            json.dump(config, file)
os.execv("/usr/sbin/runc", ["runc", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def unfit(node):
    apply(manifest("Namespace", NAMESPACE))
    stack = Stack(NAMESPACE)
    stack.configure(create_namespace=False)
    yield stack
    stack.destroy()
    kubectl("delete", "namespace", NAMESPACE, "--wait=false")


def the_one_line(stack, about):
    print(diagnostics := stack.failed_up().partition("Diagnostics:")[2])
    [line] = [line for line in diagnostics.splitlines() if about in line]
    admission = [name for name in guard_objects(NAMESPACE) if name.startswith("validatingadmissionpolicy")]
    assert guard_objects(NAMESPACE) == admission
    assert all(name.endswith(".servers") for name in admission)
    return line


def test_a_kernel_without_nftables(unfit):
    runc = RUNTIME_WRAPPERS / "runc"
    (draft := runc.with_suffix(".new")).write_text(RUNC_WITHOUT_NFTABLES)
    draft.chmod(0o755)
    draft.rename(runc)
    try:
        line = the_one_line(unfit, "nftables")
    finally:
        runc.unlink()
    assert "needs nodes whose kernel has nftables" in line
    assert "set firewall: false" in line


def test_a_cluster_that_forbids_net_admin(unfit):
    added = "object.spec.?initContainers.orValue([]).all(c, !c.?securityContext.?capabilities.?add.hasValue())"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    validations = [{"expression": added, "message": "no added capabilities here"}]
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}
    scope = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": f"{NAMESPACE}-guard"}}}
    binding = {"policyName": "safeguards", "validationActions": ["Deny"], "matchResources": scope}
    apply(manifest("ValidatingAdmissionPolicy", "safeguards", spec=policy))
    apply(manifest("ValidatingAdmissionPolicyBinding", "safeguards", spec=binding))
    try:
        line = the_one_line(unfit, "NET_ADMIN")
    finally:
        kubectl("delete", "validatingadmissionpolicybinding,validatingadmissionpolicy", "safeguards")
    assert f"Exempt container {FIREWALL}" in line
    assert "set firewall: false" in line
    assert "no added capabilities here" in line


def test_a_first_update_that_would_refuse_every_pod_leaves_them_admitted_and_can_be_repeated(unfit):
    """The cluster's rule wakes only once the guard's ConfigMap exists, so that no earlier stage can see it."""
    policy = {
        "paramKind": {"apiVersion": "v1", "kind": "ConfigMap"},
        "matchConstraints": {"resourceRules": [resource_rule("", "pods", "CREATE")]},
        "validations": [{"expression": "!has(object.spec.initContainers)", "message": "no init containers here"}],
    }
    binding = bound_to("late", {"kubernetes.io/metadata.name": NAMESPACE}) | {"validationActions": ["Deny"]}
    binding["paramRef"] = {"name": NAME, "namespace": NAMESPACE, "parameterNotFoundAction": "Allow"}
    apply(manifest("ValidatingAdmissionPolicy", "late", spec=policy))
    apply(manifest("ValidatingAdmissionPolicyBinding", "late", spec=binding))

    def new_pod():
        return dry_run(Cluster(), NAMESPACE, plain_spec(images.BARE, {})).stored

    try:
        assert "no init containers here" in unfit.failed_up()
        assert not first_container_of(eventually(new_pod, 10))
    finally:
        kubectl("delete", "validatingadmissionpolicybinding,validatingadmissionpolicy", "late")
    unfit.up()
    assert first_container_of(new_pod())
