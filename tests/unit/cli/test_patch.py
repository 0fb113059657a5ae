"""`netpolicy patch`, with a saved guard. tests/integration/manifests has Kustomize apply its output."""

import json
from pathlib import Path

import pytest
import yaml

from netpolicy.render.layout import FIREWALL
from netpolicy.render.pod.resources import resources
from netpolicy.render.workloads.templates import pod_specs
from tests.unit.cli.samples import APP, BARE, KINDS, workload


@pytest.fixture
def patch(netpolicy, saved_guard):
    return lambda *arguments: netpolicy("patch", "--guard", "guard.json", *arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_the_names_of_the_containers_are_enough(patch, kind):
    arguments = (f"{kind.lower()}/agent", "-c", "app", "-c", "on", "--init-container", "setup")
    printed = yaml.safe_load(patch(*arguments)[1])
    assert printed == json.loads(patch(*arguments, "--json")[1])
    assert (printed["apiVersion"], printed["kind"], printed["metadata"]) == (KINDS[kind], kind, {"name": "agent"})
    [spec] = pod_specs(printed)
    assert [each["name"] for each in spec["initContainers"] + spec["containers"]] == [FIREWALL, "setup", "app", "on"]


def test_it_repeats_nothing_that_the_workload_may_change(patch):
    own = {
        "containers": [APP | {"env": [{"name": "MODEL", "value": "large"}], "resources": resources("10m", "64Mi")}],
        "volumes": [{"name": "scratch"}],
    }
    own["hostAliases"] = [{"ip": "10.0.0.9", "hostnames": ["mine"]}]
    Path("agent.yaml").write_text(yaml.dump(workload("Job", own)))
    printed = [patch("job/agent", "--json", *source)[1] for source in (("--file", "agent.yaml"), ("-c", "app"))]
    assert json.loads(printed[0]) == json.loads(printed[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job/agent"], "give its manifest with --file, or each --container"),
        (["job/other", "--file", "agent.yaml"], "agent.yaml: it has no Job other"),
        (["job/agent", "--file", "agent.yaml", "-c", "app"], "leave out --container"),
        (["job/agent", "--file", "agent.yaml"], "agent.yaml: Job agent cannot be guarded: the pod has hostPID: true"),
    ],
)
def test_an_error_names_its_cause(patch, arguments, message):
    Path("agent.yaml").write_text(yaml.dump(workload("Job", BARE | {"hostPID": True})))
    code, out, err = patch(*arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_a_guaranteed_pod_gets_the_firewall_that_inject_gives_it(patch):
    reserved = resources("250m", "1Gi", "250m")
    Path("agent.yaml").write_text(yaml.dump(workload("Job", {"containers": [APP | {"resources": reserved}]})))
    [spec] = pod_specs(yaml.safe_load(patch("job/agent", "--file", "agent.yaml")[1]))
    assert spec["initContainers"][0]["resources"] == reserved
    assert "resources" not in spec["containers"][0]
