"""Waiting for the API server, on one that takes each policy up a few requests late."""

import time

import pytest

from netpolicy.cluster import admission_ready
from netpolicy.cluster.api import ClusterError
from netpolicy.render.pod.modes import first_container_of
from netpolicy.render.pod.spec import protect
from tests.unit.cluster.fake import guard_of

OURS = ClusterError("cannot POST /: ValidatingAdmissionPolicy 'callback-guard.agents.pods' denied request", 422)


class Late:
    """Answers dry runs by `before` for the first five, and by `after` from then on."""

    def __init__(self, before, after):
        self.before, self.after, self.asked = before, after, 0

    def create(self, pod, dry_run):
        self.asked += 1
        return {"spec": (self.before if self.asked <= 5 else self.after)(pod["spec"])}


@pytest.fixture(autouse=True)
def _waiting_takes_no_time(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(slept))


def unchanged(spec):
    return spec


def admitting(*images):
    def admit(spec):
        if (first_container_of(spec) or {}).get("image") not in images:
            raise OURS
        return spec

    return admit


def injecting(image):
    return lambda spec: protect(spec, guard_of(image=image))


def refusing(message):
    def refuse(_):
        raise ClusterError(f"cannot POST /: {message}", 403)

    return refuse


@pytest.mark.parametrize(
    ("wait", "facts", "before", "after"),
    [
        (admission_ready.wait_for_validation, {}, unchanged, admitting("guard:1")),
        (admission_ready.wait_for_validation, {}, admitting("guard:0"), admitting("guard:0", "guard:1")),
        (admission_ready.wait_for_validation, {"removing": True}, admitting("guard:1"), unchanged),
        (admission_ready.wait_for_injection, {}, unchanged, injecting("guard:1")),
        (admission_ready.wait_for_injection, {}, admitting("guard:1"), injecting("guard:1")),
        (admission_ready.wait_for_injection, {}, injecting("guard:0"), injecting("guard:1")),
        (admission_ready.wait_for_injection, {"removing": True}, injecting("guard:1"), unchanged),
    ],
)
def test_it_waits_until_the_change_shows_and_gives_up_if_it_never_does(wait, facts, before, after):
    wait(cluster := Late(before, after), guard_of(**facts))
    assert cluster.asked > 5
    with pytest.raises(ClusterError, match=r"to take up the admission policy callback-guard\.agents\."):
        wait(Late(before, before), guard_of(**facts))


@pytest.mark.parametrize("wait", [admission_ready.wait_for_validation, admission_ready.wait_for_injection])
def test_a_rule_of_the_clusters_own_delays_an_update_and_does_not_fail_it(wait):
    wait(Late(refusing("frozen"), refusing("frozen")), guard_of())
    assert admission_ready.BLIND_SECONDS <= time.monotonic() < admission_ready.PATIENCE_SECONDS


def test_our_own_injections_refusal_is_a_failure_and_is_quoted():
    broken = refusing("policy 'callback-guard.agents.injection' denied request: could not marshal to JSON")
    with pytest.raises(ClusterError, match=r"an ordinary pod is refused: policy .*could not marshal"):
        admission_ready.wait_for_injection(Late(broken, broken), guard_of())
