"""`netpolicy inject`, with a saved guard. tests/integration/manifests has kubectl and Helm judge its output."""

import json
from pathlib import Path

import pytest
import yaml

from netpolicy.render.layout import FIREWALL, PREDATES_LABEL
from tests.unit.cli.samples import APP, BARE, GUARD, KINDS, POLICY, protected, workload
from tests.unit.cluster.fake import guard_of

POD = """\
# Source: chart/pod.yaml
apiVersion: v1
kind: Pod
metadata: {name: agent}
spec:
  containers:
    - name: app
      image: agent:1
      args:
        - |
          echo grüß
          echo two
"""
NAMELESS = {"containers": [{"image": "agent:1"}]}
SETTINGS = "# ours\nkind: ConfigMap   # not a workload\napiVersion: v1\ndata: {a: &x 'on', b: *x}\n"


def custom(version, kind, spec):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "agent"}, "spec": spec}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_is_guarded_and_a_second_pass_changes_nothing(inject, kind):
    code, out, err = inject(yaml.dump(workload(kind, BARE)))
    assert (code, yaml.safe_load(out), err) == (0, workload(kind, protected(BARE)), "")
    assert inject(out + "# kept\n")[1] == out + "# kept\n"


@pytest.mark.parametrize(
    "holding",
    [
        lambda spec: custom("argoproj.io/v1alpha1", "Rollout", {"template": {"spec": spec}}),
        lambda spec: custom("agents.x-k8s.io/v1alpha1", "Sandbox", {"podTemplate": {"spec": spec}}),
        lambda spec: custom("ray.io/v1", "RayCluster", {"workerGroupSpecs": [{"template": {"spec": spec}}] * 2}),
        lambda spec: custom("batch.volcano.sh/v1alpha1", "Job", {"tasks": [{"template": {"spec": spec}}]}),
        lambda spec: custom("example.com/v1", "Runner", {"podSpec": spec}),
        lambda spec: {"kind": "List", "items": [{"kind": "List", "items": [workload("Pod", spec)]}, {"kind": "Role"}]},
        lambda spec: {"apiVersion": "v1", "kind": "PodList", "items": [{"metadata": {"name": "a"}, "spec": spec}]},
    ],
    ids=["rollout", "sandbox", "several", "same-kind", "pod-spec", "list", "typed-list"],
)
def test_custom_resources_and_lists_are_guarded(inject, holding):
    code, out, err = inject(holding(BARE))
    assert (code, json.loads(out), err) == (0, holding(protected(BARE)), "")


@pytest.mark.parametrize(
    "other",
    [
        workload("Deployment", BARE | {"hostNetwork": True}, namespace="monitoring"),
        custom("argoproj.io/v1alpha1", "Rollout", {"workloadRef": {"kind": "Deployment", "name": "agent"}}),
        custom("example.com/v1", "Database", {"podTemplate": {"spec": {"containers": [{"name": "db"}]}}}),
        custom("example.com/v1", "Rule", {"template": {"spec": {"containers": [{"name": "*", "image": "!*:latest"}]}}}),
        custom("example.com/v1", "Bundle", {"manifests": [workload("Job", BARE, namespace="elsewhere")]}),
        {"kind": "Deployment", "apiVersion": "apps/v1", "spec": {"replicas": 2}},
        ["no", "object"],
        {"kind": "ConfigMap", "apiVersion": "v1", "data": {"image": "agent:1"}},
        custom("apiextensions.k8s.io/v1", "CustomResourceDefinition", {"properties": {"image": {"type": "string"}}}),
        custom("v1", "Service", {"selector": {"image": "agent"}}),
    ],
    ids="other-namespace no-template overlay pattern wrapped partial no-object data schema label".split(),  # noqa: SIM905
)
def test_the_rest_keeps_its_text(inject, other):
    before = f"---\n{SETTINGS}--- # next\n{yaml.dump(other)}---\n\n---\n"
    code, out, err = inject(before + POD)
    assert (code, err) == (0, "")
    assert out.startswith(f"{before}# Source: chart/pod.yaml\n")
    assert out.count(FIREWALL) == 1


@pytest.mark.parametrize(
    ("version", "kind", "spec", "place"),
    [
        ("serving.knative.dev/v1", "Service", {"template": {"spec": NAMELESS}}, "template.spec.containers[0]"),
        ("example.com/v1", "Runner", {"template": BARE}, "template.containers[0]"),
        ("argoproj.io/v1alpha1", "Workflow", {"templates": [{"container": APP}]}, "templates[0].container"),
        ("tekton.dev/v1", "Task", {"steps": [APP, APP]}, "steps[0], .spec.steps[1]"),
        ("helm.toolkit.fluxcd.io/v2", "HelmRelease", {"values": {"image": {"repository": "agent"}}}, "values"),
        ("example.com/v1", "Bundle", {"of": workload("Pod", BARE, namespace="agents")}, "of.spec.containers[0]"),
        ("v1", "DeploymentConfig", {"template": {"spec": BARE}}, "template.spec.containers[0]"),
        ("apps/v1", "Deployment", {"template": BARE}, "template.containers[0]"),
    ],
)
def test_an_image_that_is_left_alone_is_named(inject, version, kind, spec, place):
    text = yaml.dump(custom(version, kind, spec))
    said = f"netpolicy: {kind} agent is not guarded at .spec.{place}: no pod template is known there\n"
    assert inject(text) == (0, text, said)


def test_an_object_that_is_guarded_in_part_is_named(inject):
    code, out, err = inject(custom("example.com/v1", "Runner", {"podSpec": BARE, "helper": APP}))
    assert (code, json.loads(out)["spec"]) == (0, {"podSpec": protected(BARE), "helper": APP})
    assert "Runner agent is not guarded at .spec.helper: " in err


@pytest.mark.parametrize("spec", [{"template": {"spec": BARE}}, {"template": BARE}])
def test_a_wrong_namespace_is_pointed_out(inject, spec):
    code, _, err = inject(workload("Job", BARE, namespace="agent") | {"spec": spec})
    assert (code, "no workload is in namespace agents: Job agent/agent" in err) == (0, True)


def test_an_older_firewall_is_brought_up_to_date(inject, saved_guard):
    earlier = inject(POD)[1]
    saved_guard(guard_of(POLICY, egress="proxy", pull_secrets=["registry"], image="guard:2"))
    assert inject(earlier)[1] == inject(POD)[1] == earlier.replace("guard:1", "guard:2") != earlier


def test_it_guards_before_enforcement_and_not_during_removal(inject, saved_guard):
    enforced = inject(POD)
    saved_guard(guard_of(POLICY, egress="proxy", pull_secrets=["registry"], enforced=False))
    assert inject(POD) == enforced
    saved_guard(guard_of(removing=True))
    code, out, err = inject(POD)
    assert (code, out, "is being removed" in err) == (0, POD, True)


def test_every_workload_that_cannot_be_guarded_is_named_and_nothing_is_written(inject):
    spared = workload("CronJob", BARE, "spared")
    spared["spec"]["jobTemplate"]["spec"]["template"]["metadata"]["labels"][PREDATES_LABEL] = "true"
    root = workload("Job", {"containers": [APP | {"securityContext": {"runAsUser": 0}}]}, "root")
    code, out, err = inject(yaml.dump_all([workload("Pod", BARE), root, spared]))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "Job root cannot be guarded: container app has securityContext.runAsUser: 0" in err
    assert f"CronJob spared cannot be guarded: the pod has that label (remove the label {PREDATES_LABEL}" in err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (f"{SETTINGS}---\na:\n\tb: 1\n", "line 7 is not YAML or JSON"),
        ("a:\n\tb: 1\n", r"at '\t' in column 1"),
        ("name: {{ .Values.name }}", "a template that was not rendered"),
        ("a: *b", "the alias *b has no anchor"),
        ("a: \0", "line 1 is not YAML or JSON"),
        (b"name: gr\xfc\xdf", "byte 8 is not UTF-8"),
        ("[" * 110, "nested deeper"),
        (f"a: &0 {'x' * 9999}\n" + "".join(f"a: &{n + 1} [{f'*{n},' * 50}]\n" for n in range(9)), "its aliases"),
        (workload("Pod", {"containers": None}), "Pod agent cannot be guarded: its pod has no containers"),
        (workload("Pod", {"containers": APP}), "containers must be a list"),
        (workload("Pod", {"containers": [APP | {"env": {"A": "b"}}]}), "env of container app must be a list"),
        (workload("Pod", BARE | {"securityContext": "none"}), "of the wrong type"),
    ],
    ids=lambda value: "",
)
def test_bad_input_gets_one_line(inject, given, message):
    code, out, err = inject(given)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_from_windows_gives_the_same(inject, encoding, newline):
    clean = f"{SETTINGS}---\n{POD}"
    assert inject(clean.replace("\n", newline).encode(encoding))[1] == inject(clean)[1].replace("\n", newline)


def test_an_alias_shares_no_change(inject):
    text = "{kind: Pod, extra: &app {name: app, image: 'agent:1'}, spec: {containers: [*app, {<<: *app, name: two}]}}"
    guarded = yaml.safe_load(inject(text)[1])
    assert (guarded["extra"], guarded["spec"]) == (APP, protected({"containers": [APP, APP | {"name": "two"}]}))


def test_nulls_count_as_absent(inject):
    spec = {"containers": [APP | {"env": None, "securityContext": None}], "volumes": None, "initContainers": None}
    assert json.loads(inject(workload("Pod", spec))[1]) == workload("Pod", protected(BARE))


def test_the_guard_may_come_from_render(netpolicy, inject):
    netpolicy("render", "--image", GUARD.options.image)
    assert "placeholder" in inject(POD, "--guard", "rendered/pod-config.yaml")[2]
    addresses = ("--resolver=10.96.0.53", "--gateway=10.96.0.44", "--canary=10.96.0.99")
    netpolicy("render", "--image", GUARD.options.image, *addresses)
    guarded = yaml.safe_load(inject(POD, "--guard", "rendered/pod-config.yaml")[1])
    assert guarded["spec"] == protected(yaml.safe_load(POD)["spec"], guard_of())


def test_a_file_without_that_guard_is_refused(inject):
    Path("other.yaml").write_text(SETTINGS)
    assert "other.yaml: it does not hold the guard of namespace agents" in inject(POD, "--guard", "other.yaml")[2]
    assert "does not hold the guard of namespace staging" in inject(POD, "--namespace", "staging")[2]
