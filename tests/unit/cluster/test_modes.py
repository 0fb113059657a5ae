"""What an update carries over when `firewall` changes, and the commands in either mode."""

import json
from pathlib import Path

import pytest
import yaml

from netpolicy import Policy
from netpolicy.cluster.carry_over import with_restarts_decided
from netpolicy.cluster.planning import planned_guard
from netpolicy.cluster.running_pods import RunningPods
from netpolicy.render.layout import FIREWALL, GATE
from netpolicy.render.manifests.pod_config import pod_files, read_pod_files
from netpolicy.render.pod.modes import WITH_A_FIREWALL, WITH_A_GATE, modes_of
from netpolicy.render.pod.spec import protect
from netpolicy.render.workloads.editing import container_names, merge_patch
from tests.unit.cluster.fake import FakeCluster, guard_of
from tests.unit.render.pod_cases import BARE

DATABASE = {"host": "db.internal", "address": "10.0.0.5", "port": 5432, "reason": "Tasks"}


def updated(previous, *modes_of_pods, intent=None, **options):
    deployed = previous and read_pod_files(pod_files(previous), "agents")
    running = RunningPods(modes=set(modes_of_pods))
    planned = planned_guard(FakeCluster(), guard_of(intent, **options), deployed, running)
    return with_restarts_decided(planned, deployed, running)


def test_the_gate_is_served_until_its_last_pod_has_gone_and_never_again():
    changed = updated(updated(None, firewall=False), WITH_A_GATE)
    waiting = updated(changed, WITH_A_GATE, WITH_A_FIREWALL)
    closed = updated(waiting, WITH_A_FIREWALL)
    assert modes_of(changed) == modes_of(waiting) == [WITH_A_FIREWALL, WITH_A_GATE]
    assert modes_of(closed) == modes_of(updated(closed, WITH_A_GATE)) == [WITH_A_FIREWALL]
    assert ("steering" in waiting.found.services, "steering" in closed.found.services) == (True, False)


def test_pods_with_a_gate_are_replaced_for_a_new_alias_or_mode_and_not_for_a_list():
    first = updated(None, firewall=False)

    def replaces(**change):
        return updated(first, **{"firewall": False} | change).carried.restart_mark != first.carried.restart_mark

    assert replaces(firewall=True)
    assert replaces(intent=Policy(exceptions=[DATABASE]))
    assert not replaces(intent=Policy(partners=[], deny_cidrs=["161.26.0.0/16"]))


def test_a_patch_takes_out_the_other_modes_container():
    carried, gated = protect(BARE, guard_of()), updated(None, firewall=False)
    patch = merge_patch("Pod", {"name": "agent"}, container_names(carried), carried, gated)
    [gate, deletion] = patch["spec"]["initContainers"]
    assert (gate["name"], deletion) == (GATE, {"name": FIREWALL, "$patch": "delete"})


def test_render_writes_nothing_that_needs_a_privilege(netpolicy):
    addresses = [f"--{role}=10.96.0.{n}" for n, role in enumerate(("resolver", "gateway", "canary", "steering"), 2)]
    assert netpolicy("render", "--no-firewall", *addresses)[0] == 0
    objects = [
        each
        for name in ("servers", "namespaces")
        for each in yaml.safe_load_all(Path(f"rendered/{name}.yaml").read_text())
    ]
    assert [word for word in ("NET_ADMIN", "runAsUser", '"privileged"') if word in json.dumps(objects)] == []
    assert json.loads(Path("rendered/executor/gate.json").read_text())["gateway"] == ["10.96.0.3"]
    assert "--steering" in netpolicy("render", "--no-firewall", *addresses[:3])[2]


@pytest.mark.parametrize("command", ["render", "survey"])
def test_it_needs_the_gateway(netpolicy, monkeypatch, command):
    monkeypatch.setattr("netpolicy.cluster.api.Cluster", lambda *_: FakeCluster())
    Path("proxy.yaml").write_text("proxy: {address: 10.30.0.8, port: 3128}")
    code, _, errors = netpolicy(command, "--no-firewall", "--policy=proxy.yaml")
    assert (code, "firewall: false needs the gateway" in errors) == (2, True)
