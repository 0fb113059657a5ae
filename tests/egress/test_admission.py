"""Whoever may deploy into the guarded namespace cannot leave the guard out, or undo it."""

import json
from copy import deepcopy

import pytest
import yaml

from netpolicy.cluster.pod_state import is_ready
from netpolicy.render.layout import STAND_IN, labels
from netpolicy.render.pod.containers import unprivileged
from tests.lab import images, pods
from tests.lab.command import netpolicy
from tests.lab.node import apply, get, kubectl
from tests.lab.waiting import eventually
from tests.lab.world import DECOYS

DEPLOYER = "--as=deployer"
APP, FIREWALL = "containers.0", "initContainers.0"

# Pod Security `restricted` refuses each of these too.
UNRESTRICTED = {
    "hostNetwork": (True, "remove hostNetwork"),
    "hostPID": (True, "remove hostPID"),
    "hostIPC": (True, "remove hostIPC"),
    "volumes.1": ({"name": "node", "hostPath": {"path": "/"}}, "use no hostPath"),
    "securityContext": ({"sysctls": [{"name": "net.ipv4.ip_forward", "value": "1"}]}, "remove the sysctls"),
    f"{APP}.ports": ([{"containerPort": 80, "hostPort": 80}], "remove hostPort"),
    f"{APP}.livenessProbe": ({"httpGet": {"host": "169.254.169.254", "port": 80}}, "remove host from probes"),
    f"{APP}.securityContext.allowPrivilegeEscalation": (True, "allowPrivilegeEscalation: true"),
    f"{APP}.securityContext.capabilities.add": (["NET_ADMIN"], "add none but"),
    f"{APP}.securityContext.capabilities.drop": (["CHOWN"], "drop: [ALL]"),
    f"{APP}.securityContext.runAsUser": (0, "by another user"),
    f"{APP}.securityContext.runAsNonRoot": (None, "set runAsNonRoot"),
    f"{APP}.securityContext.seccompProfile": ({"type": "Unconfined"}, "seccompProfile"),
    f"{APP}.securityContext.appArmorProfile": ({"type": "Unconfined"}, "appArmorProfile"),
    f"{APP}.securityContext.seLinuxOptions": ({"type": "spc_t"}, "SELinux"),
}
UNGUARDED = {
    "initContainers": (None, "the first init container must be"),
    FIREWALL: ({**pods.IDLE, "name": "earlier"}, "the first init container must be"),
    "initContainers.1": ({**pods.IDLE, "name": "later"}, "allowPrivilegeEscalation: false"),
    f"{FIREWALL}.image": (images.AGENT, "or one that it has kept, and has lab.test/agent:1"),
    f"{FIREWALL}.command": (["true"], "must not be altered"),
    f"{FIREWALL}.env": ([{"name": "LD_PRELOAD", "value": "/x"}], "must not be altered"),
    f"{FIREWALL}.restartPolicy": ("Always", "must not be altered"),
    f"{FIREWALL}.terminationMessagePath": ("/etc/netpolicy/firewall.nft", "must not be altered"),
    f"{FIREWALL}.volumeMounts.0.subPath": ("image", "must not be altered"),
    "volumes.0.configMap.name": ("mine", "must not be altered"),
    "volumes.0.configMap.items": ([{"key": "image", "path": "firewall.nft"}], "must not be altered"),
    f"{APP}.volumeMounts.0.subPath": ("image", "mount nothing at or under /etc/netpolicy"),
    "dnsPolicy": ("Default", "set dnsPolicy: None"),
    "dnsConfig.nameservers": (["8.8.8.8"], "set dnsPolicy: None"),
    "dnsConfig.searches": (["svc.cluster.local"], "with no searches"),
}


@pytest.fixture(scope="module")
def spec(stack):
    kubectl("create", "role", "-n", "agents", "all", "--verb=*", "--resource=pods,pods/ephemeralcontainers,cm,netpol")
    kubectl("create", "rolebinding", "-n", "agents", "all", "--role=all", "--user=deployer")
    kubectl("create", "namespace", "restricted")
    kubectl("label", "namespace", "restricted", "pod-security.kubernetes.io/enforce=restricted")
    return pods.guarded("agents")


def changed(spec, path, value):
    spec = holder = deepcopy(spec)
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("."))
    for part in parents:
        holder = holder[part]
    if isinstance(holder, list):
        holder.insert(last, value)
    else:
        holder[last] = value
    return spec


def refusal(action, *arguments):
    try:
        action(*arguments, "--dry-run=server")
    except RuntimeError as error:
        return str(error)
    return ""


def not_injected(spec):
    """Injection would mend most faults. Anyone can escape it with these labels, so validation must hold alone."""
    pod = pods.manifest("agents", spec)
    pod["metadata"]["labels"] = labels(STAND_IN)
    return pod


def test_the_genuine_pod_is_admitted_and_the_rules_type_check(spec):
    assert refusal(apply, pods.manifest("agents", spec), DEPLOYER) == ""
    assert refusal(apply, not_injected(spec), DEPLOYER) == ""
    assert refusal(apply, pods.manifest("restricted", spec | {"initContainers": []})) == ""
    assert [policy["status"]["typeChecking"] for policy in get("validatingadmissionpolicies")["items"]] == [{}] * 5


@pytest.mark.parametrize("path", UNRESTRICTED | UNGUARDED)
def test_a_pod_is_refused_with_the_fix(spec, path):
    value, fix = (UNRESTRICTED | UNGUARDED)[path]
    altered = changed(spec, path, value)
    assert fix in refusal(apply, not_injected(altered), DEPLOYER)
    assert refusal(apply, pods.manifest("default", altered)) == ""
    if path in UNRESTRICTED:
        assert "violates PodSecurity" in refusal(apply, pods.manifest("restricted", altered | {"initContainers": []}))


@pytest.mark.parametrize("path", [*UNRESTRICTED, f"{FIREWALL}.command"])
def test_the_servers_namespace_is_privileged_in_its_label_alone(spec, path):
    value, fix = (UNRESTRICTED | UNGUARDED)[path]
    assert refusal(apply, pods.manifest("agents-guard", spec)) == ""
    assert fix in refusal(apply, pods.manifest("agents-guard", changed(spec, path, value)))


def test_a_running_pod_cannot_be_given_privileges(spec, executor):
    def patch(change, *options):
        target = ("pod", "-n", "agents", executor.name, DEPLOYER)
        return refusal(kubectl, "patch", *target, *options, "--patch", json.dumps({"spec": change}))

    def debug(**context):
        container = {"name": "debug", "image": images.GUARD, "securityContext": unprivileged() | context}
        return patch({"ephemeralContainers": [container]}, "--subresource=ephemeralcontainers")

    assert debug() == ""
    assert "add none but" in debug(capabilities={"drop": ["ALL"], "add": ["NET_ADMIN"]})
    assert "remove privileged" in debug(privileged=True, allowPrivilegeEscalation=True)
    assert "cannot change" in patch({"initContainers": [{"name": "callback-guard-firewall", "image": images.AGENT}]})


def test_a_pod_from_kubectl_run_is_guarded(spec, world, control):
    kubectl("run", "plain", "-n", "agents", DEPLOYER, f"--image={images.AGENT}", "--", "timeout", "600", "sleep", "600")
    try:
        eventually(lambda: is_ready(get("pod", "-n", "agents", "plain")), pause=0.3)
        plain = pods.Pod(get("pod", "-n", "agents", "plain"))
        assert plain.curl("https://api.model.example/", "--retry", "3", "--retry-all-errors") == "204"
        assert plain.try_every_decoy() == {"ECONNREFUSED"}
        assert world.decoy_packets() == {}
    finally:
        kubectl("delete", "pod", "-n", "agents", "plain", "--grace-period=1")
    control.try_every_decoy()
    assert world.settled_decoy_packets().keys() == DECOYS.keys()


def test_egress_cannot_be_widened(spec):
    def policy(name, **rules):
        head = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
        return {**head, "metadata": {"name": name, "namespace": "agents"}, "spec": {"podSelector": {}, **rules}}

    assert refusal(apply, policy("mine", ingress=[{}]), DEPLOYER) == ""
    assert "would widen the guard" in refusal(apply, policy("mine", egress=[{}]), DEPLOYER)
    assert "belongs to the guard" in refusal(apply, policy("callback-guard", egress=[{}]), DEPLOYER)
    for kind in ("networkpolicy", "configmap"):
        assert "belongs to the guard" in refusal(kubectl, "delete", kind, "-n", "agents", "callback-guard", DEPLOYER)
    assert refusal(kubectl, "create", "configmap", "-n", "agents", "mine", DEPLOYER) == ""


def test_the_patch_guards_a_kustomize_workload(stack, tmp_path):
    selector = {"app.kubernetes.io/name": "theirs"}
    pod = {"initContainers": [{**pods.IDLE, "name": "setup", "command": ["true"]}], "containers": [pods.IDLE]}
    template = {"metadata": {"labels": selector}, "spec": pod | {"terminationGracePeriodSeconds": 1}}
    workload = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "theirs"}}
    files = {
        "deployment.yaml": yaml.dump(
            workload | {"spec": {"selector": {"matchLabels": {**selector}}, "template": template}}
        ),
        "guard-patch.yaml": netpolicy("patch", "deployment/theirs", "-c", "app", "--init-container", "setup").stdout,
        "kustomization.yaml": "{namespace: agents, resources: [deployment.yaml], patches: [{path: guard-patch.yaml}]}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    kubectl("apply", "--kustomize", tmp_path)
    try:
        patched = get("deployment", "-n", "agents", "theirs")["spec"]["template"]["spec"]
        assert refusal(apply, not_injected(patched)) == ""
        kubectl("rollout", "status", "-n", "agents", "deployment/theirs", "--timeout=90s")
        [theirs] = pods.ready_pods("agents", name="theirs")
        assert theirs.curl("https://api.model.example/", "--retry", "3", "--retry-all-errors") == "204"
        assert theirs.try_every_decoy() == {"ECONNREFUSED"}
    finally:
        kubectl("delete", "--kustomize", tmp_path, "--cascade=foreground")
