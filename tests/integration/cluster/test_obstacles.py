"""A real API server tells what in a namespace would refuse a guarded pod, and whether new pods are still admitted."""

import secrets
import shlex

import pytest

from netpolicy.cluster.admission_ready import wait_for_injection, why_no_new_pod
from netpolicy.cluster.api import ClusterError, wait_for
from netpolicy.cluster.dry_runs import dry_run, plain_spec
from netpolicy.cluster.obstacles import MAY_WIDEN, among_admission_rules, among_network_policies
from netpolicy.cluster.pod_security import put_back
from netpolicy.cluster.workloads import workloads_of
from netpolicy.render.admission.validation import bound_to, resource_rule
from netpolicy.render.layout import NO_EGRESS_LABEL, POD_SECURITY_LABEL, manifest
from netpolicy.render.manifests.objects import manifests
from netpolicy.render.pod.resources import resources
from netpolicy.render.pod.spec import protect
from tests.integration.cluster.admitting import INJECTION
from tests.lab import tools
from tests.lab.cache import run
from tests.unit.cluster.fake import guard_of

SMALL = resources("100m", "128Mi", "250m")
BALANCED = {"socket_balancing": True, "pod_cidrs": ["10.0.0.0/8"]}
PINNED = "guard:1@sha256:" + "0" * 64


class Namespace:
    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"team-{secrets.token_hex(3)}"
        cluster.create(manifest("Namespace", self.name))

    def guard(self, **facts):
        return guard_of(namespace=self.name, owns_namespace=False, injection=INJECTION, **facts)

    def add(self, kind, name, **body):
        return self.cluster.create(manifest(kind, name, self.name, **body))

    def limit(self, **limits):
        self.add("LimitRange", "sizes", spec={"limits": [{"type": "Container", **limits}]})

    def quota(self, hard):
        """No controller runs here, so the status is ours to write."""
        quota = self.add("ResourceQuota", "share", spec={"hard": hard})
        self.cluster.change(quota, {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}}, "status")
        wait_for("the quota", lambda: not self.tried(plain_spec("app", resources("99", "99Gi", "99"))).stored)

    def run_pods(self, count, own=SMALL, **labels):
        for number in range(count):
            self.add("Pod", f"app-{number}", labels=labels, spec=plain_spec("app", own))

    def tried(self, spec):
        return dry_run(self.cluster, self.name, spec)

    def admission(self, kind, spec, shows, **binding):
        name, version = self.name, {"apiVersion": INJECTION} if kind == "Mutating" else {}
        spec |= {"matchConstraints": {"resourceRules": [resource_rule("", "pods", "CREATE")]}}
        self.cluster.create(manifest(f"{kind}AdmissionPolicy", name, spec=spec) | version)
        binding |= bound_to(name, {"kubernetes.io/metadata.name": name})
        self.cluster.create(manifest(f"{kind}AdmissionPolicyBinding", name, spec=binding) | version)
        wait_for("their policy", shows)

    def demand(self, test, refused):
        rule = {"validations": [{"expression": test, "message": "house rule"}]}
        self.admission("Validating", rule, lambda: self.tried(refused).refusal, validationActions=["Deny"])

    def deploy(self, guard):
        for each in manifests(guard).admission:
            self.cluster.create(each)
        wait_for("the guard", lambda: dry_run(self.cluster, self.name, HOST_PID, {"labels": {"owner": "us"}}).is_ours)
        wait_for("injection", lambda: "must be callback-guard" not in why_no_new_pod(self.cluster, guard))

    def obstacles(self, **facts):
        guard = self.guard(**facts)
        return among_admission_rules(self.cluster, guard, workloads_of(self.cluster, guard.options.namespace))


HOST_PID = plain_spec("app", SMALL) | {"hostPID": True}


@pytest.fixture
def team(cluster):
    return Namespace(cluster)


@pytest.mark.parametrize(
    "limits",
    [
        {"max": {"cpu": "500m"}},
        {"min": {"cpu": "100m", "memory": "128Mi"}},
        {"maxLimitRequestRatio": {"cpu": "3"}},
    ],
    ids=str,
)
def test_a_guarded_pod_fits_the_limit_range_that_it_fitted_before(team, limits):
    team.limit(**limits)
    team.run_pods(1)
    assert team.obstacles() == {}
    team.deploy(team.guard())
    assert team.tried(plain_spec("app", SMALL)).stored["initContainers"][0]["resources"] == SMALL
    assert why_no_new_pod(team.cluster, team.guard()) == ""


def test_eight_replicas_fit_a_quota_of_two_cpus_and_a_full_one_is_no_failure(team):
    team.quota({"limits.cpu": "2"})
    team.deploy(team.guard())
    team.run_pods(8)
    assert "exceeded quota" in team.tried(plain_spec("app", SMALL)).refusal
    assert why_no_new_pod(team.cluster, team.guard()) == ""


def test_a_forwarder_that_does_not_fit_names_the_limit_range(team):
    team.limit(min={"cpu": "100m"})
    assert team.obstacles() == {}
    [(subject, reason)] = team.obstacles(**BALANCED).items()
    assert (subject, reason[:45]) == ("LimitRange sizes", "minimum cpu usage per Container is 100m, but ")


def test_forwarders_that_do_not_fit_name_the_quota(team):
    team.quota({"limits.cpu": "2"})
    team.run_pods(4)
    assert team.obstacles(**BALANCED) == {}
    team.add("Pod", "fifth", spec=plain_spec("app", SMALL))
    assert team.obstacles() == {}
    assert "requested: limits.cpu=1250m" in team.obstacles(**BALANCED)["ResourceQuota share"]


@pytest.mark.parametrize("level", ["baseline", "restricted"])
def test_pod_security_is_lifted_by_the_printed_command_and_put_back(team, kubeconfig, level):
    team.cluster.change(manifest("Namespace", team.name), {"metadata": {"labels": {POD_SECURITY_LABEL: level}}})
    before = team.cluster.get("Namespace", team.name)["metadata"]["labels"]
    reason = wait_for("the label", team.obstacles)[f"Namespace {team.name}"]
    command = shlex.split(reason.partition(": kubectl ")[2])
    run(tools.cluster_programs() / "bin/kubectl", f"--kubeconfig={kubeconfig}", "--cache-dir=/run/kubectl", *command)
    wait_for("the label", lambda: team.obstacles() == {}, 10)
    put_back(team.cluster, team.name)
    assert team.cluster.get("Namespace", team.name)["metadata"]["labels"] == before


def test_pinning_images_names_the_image_to_set(team):
    pin = f"JSONPatch{{op: 'add', path: '/spec/initContainers/' + string(i) + '/image', value: '{PINNED}'}}"
    patch = {"expression": f"object.spec.?initContainers.orValue([]).transformList(i, c, c.image == 'guard:1', {pin})"}
    spec = {"reinvocationPolicy": "IfNeeded", "mutations": [{"patchType": "JSONPatch", "jsonPatch": patch}]}
    team.admission("Mutating", spec, team.obstacles)
    [reason] = team.obstacles().values()
    assert f"into {PINNED}, which admission would refuse: set image to that" in reason
    assert team.obstacles(image=PINNED) == {}
    team.deploy(team.guard(image=PINNED))
    assert why_no_new_pod(team.cluster, team.guard(image=PINNED)) == ""


def test_a_rule_that_the_teams_pods_meet_and_ours_do_not_is_no_failure(team):
    team.run_pods(1, owner="us")
    team.demand("'owner' in object.metadata.?labels.orValue({})", plain_spec("app", {}))
    assert team.obstacles() == {}
    team.deploy(team.guard())
    assert why_no_new_pod(team.cluster, team.guard()) == ""


def test_a_rule_against_the_firewall_is_an_obstacle_before_and_a_failure_after(team):
    team.demand("!has(object.spec.initContainers)", protect(plain_spec("app", {}), team.guard()))
    [reason] = team.obstacles().values()
    assert "house rule" in reason
    for each in manifests(team.guard()).injection:
        team.cluster.create(each)
    wait_for("injection", lambda: "house rule" in why_no_new_pod(team.cluster, team.guard()), 30)


def test_a_pod_that_comes_back_unguarded_is_a_failure(team):
    assert why_no_new_pod(team.cluster, team.guard()) == "an ordinary pod comes back unguarded"


def test_our_own_injections_refusal_is_not_taken_for_another_rule(team, monkeypatch):
    policy, binding = manifests(team.guard()).injection
    policy["spec"]["mutations"][0]["jsonPatch"]["expression"] = "[JSONPatch{op: 'remove', path: '/spec/nothing'}]"
    team.cluster.create(policy)
    team.cluster.create(binding)
    wait_for("injection", lambda: team.tried(plain_spec("app", {})).refusal)
    assert f"callback-guard.{team.name}.injection" in why_no_new_pod(team.cluster, team.guard())
    monkeypatch.setattr("netpolicy.cluster.admission_ready.PATIENCE_SECONDS", 1)
    with pytest.raises(ClusterError, match="an ordinary pod is refused"):
        wait_for_injection(team.cluster, team.guard())


@pytest.mark.parametrize(
    ("spec", "annotations", "reason"),
    [
        ({"policyTypes": ["Ingress"]}, {}, ""),
        ({"egress": [{}]}, {MAY_WIDEN: "true"}, "its egress rules would widen the guard"),
        ({"policyTypes": ["Ingress", "Egress"]}, {}, "it allows its pods no egress"),
        ({"policyTypes": ["Egress"]}, {MAY_WIDEN: "true"}, ""),
        ({"policyTypes": ["Egress"], "podSelector": {"matchLabels": {NO_EGRESS_LABEL: "true"}}}, {}, ""),
    ],
)
def test_a_teams_own_network_policy(team, spec, annotations, reason):
    policy = manifest("NetworkPolicy", "theirs", team.name, spec=spec)
    policy["metadata"]["annotations"] = annotations
    team.cluster.create(policy)
    assert (
        among_network_policies(team.cluster, team.name).get("NetworkPolicy theirs", "").split(":")[0].split(",")[0]
        == reason
    )
