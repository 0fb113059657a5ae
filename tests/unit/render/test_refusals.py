"""Why a pod cannot be guarded."""

import pytest

from netpolicy import Policy, PolicyError
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.spec import protect
from tests.unit.render.pod_cases import APP, BARE, REFUSED, guard_with

GUARD = guard_with(Policy(resolver=["10.96.0.53"]))


@pytest.mark.parametrize(("spec", "metadata", "named"), REFUSED)
def test_the_offence_is_named(spec, metadata, named):
    [reason] = refusals(spec, GUARD, metadata)
    assert named in reason
    if not metadata:
        with pytest.raises(PolicyError) as error:
            protect(spec, GUARD)
        assert reason in str(error.value)


def test_each_reason_names_its_container():
    spec = {
        "hostPID": True,
        "initContainers": [{"name": "chown", "securityContext": {"runAsUser": 0}}],
        "containers": [APP, {"name": "vpn", "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}}],
    }
    assert [line.partition(" has ")[0] for line in refusals(spec, GUARD)] == [
        "the pod",
        "container chown",
        "container vpn",
    ]


def test_what_guarding_supplies_is_no_reason():
    assert refusals(BARE, GUARD) == refusals(protect(BARE, GUARD), GUARD) == []
    nulls = {"containers": [APP | dict.fromkeys(("securityContext", "ports", "volumeMounts"))], "volumes": None}
    assert refusals(nulls, GUARD, {"labels": None, "annotations": None}) == []
