"""Which registries a guarded pod may name, and how one comes to be listed."""

import pytest

from infra.config import StackConfig
from netpolicy import Policy, PolicyError
from netpolicy.cluster.carry_over import admitted_registries
from netpolicy.cluster.deployed import read_deployed
from netpolicy.cluster.running_pods import running_pods
from netpolicy.render.admission.validation import registries_of
from netpolicy.render.layout import manifest
from netpolicy.render.pod.refusals import refusals
from netpolicy.render.pod.registries import Registries, checked_registries
from tests.unit.cluster.fake import deployed_cluster, guard_of
from tests.unit.render.image_cases import GUARD, HONEST, NEVER, UNLESS_LISTED, pods_with


@pytest.mark.parametrize("image", [*NEVER, *UNLESS_LISTED, *HONEST])
def test_an_image_in_any_place(image):
    for spec in pods_with(image):
        lines = refusals(spec, GUARD, registries=registries_of(GUARD))
        assert [line.partition(" (")[0] for line in lines] == [f"the pod has the image {image}"] * (image not in HONEST)
        assert bool(refusals(spec, GUARD)) == (image in NEVER)


def test_with_too_many_ranges_for_cel_every_address_must_be_listed():
    many = Policy(deny_cidrs=[f"161.{n // 100}.{n % 100 * 2}.0/24" for n in range(600)])
    registries = Registries.of(many, ["8.8.4.4"], [])
    assert [registries.admits(each) for each in ("161.5.0.1", "8.8.8.8", "8.8.4.4")] == [False, False, True]
    assert len(registries.passes) < 1000


def test_the_key_takes_addresses_as_people_write_them():
    assert checked_registries([" 10.0.0.5:5000/", "[FD00::5]", "localhost:5001", "10.0.0.5:5000"]) == (
        "10.0.0.5:5000",
        "[fd00::5]",
        "localhost:5001",
    )


@pytest.mark.parametrize(
    "text", ["169.254.169.254", "0x7f000001:80", "https://10.0.0.5", "10.0.0.5/team", "a.example", ""]
)
def test_the_key_refuses(text):
    with pytest.raises(PolicyError, match=r"^image_registries: "):
        checked_registries([text])


def test_the_stacks_own_executor_needs_no_entry():
    config = StackConfig.parse({"image": "guard:1", "executor": {"image": "10.0.0.5:5000/agent:1"}})
    assert config.registries == ("10.0.0.5:5000",)


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ({}, ("10.0.0.1", "10.0.0.7:5000", "10.0.0.9")),
        ({"registries": [], "enforced": False}, ("10.0.0.1", "10.0.0.7:5000", "10.0.0.9")),
        ({"registries": ["10.0.0.7:5000", "10.0.0.8"]}, ("10.0.0.1", "10.0.0.7:5000")),
    ],
    ids=["an upgrade", "coming into force", "a later update"],
)
def test_a_registry_from_before_the_rule_stays_while_it_is_used(recorded, expected):
    cluster = deployed_cluster(guard_of(**recorded))
    for number, image in enumerate(["10.0.0.7:5000/agent", "10.0.0.9/agent", "169.254.169.254/x"]):
        template = {"spec": {"containers": [{"name": "app", "image": image}]}}
        cluster.add(manifest("Deployment", f"app-{number}", "agents", spec={"template": template}))
    asked = guard_of(image_registries=["10.0.0.1"]).options
    assert (
        admitted_registries(asked, read_deployed(cluster, "agents").guard, running_pods(cluster, "agents")) == expected
    )
