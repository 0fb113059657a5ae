"""A running client follows its policy file."""

import asyncio
import json
import os

import pytest

from executor_client import CallbackClient, CallbackRejected, Report, current_policy
from executor_client.testing import FakeInternet
from netpolicy import Policy
from netpolicy.core.policy import TRIAL_FILE
from netpolicy.render.manifests.pod_config import clients_files
from tests.unit.client.rig import ALICE, PUBLIC, anyone

OLD, NEW = "old.example.com", "new.example.com"


def only(host, **more):
    return json.dumps({"partners": [{"host": host}], **more})


@pytest.fixture
def file(tmp_path, monkeypatch):
    (file := tmp_path / "policy.json").write_text(only(OLD))
    monkeypatch.setenv("NETPOLICY_FILE", str(file))
    monkeypatch.setattr(current_policy, "POLL_SECONDS", 0.001)
    return file


@pytest.fixture
def internet():
    return FakeInternet({OLD: [PUBLIC], NEW: [PUBLIC]})


@pytest.fixture
def logged(caplog):
    caplog.set_level("INFO", "executor_client")

    async def logged(text):
        async with asyncio.timeout(30):
            while text not in caplog.text:  # noqa: ASYNC110
                await asyncio.sleep(0.001)

    return logged


def swap(file, text):
    """As the kubelet does: in one step."""
    file.with_suffix(".next").write_text(text)
    file.with_suffix(".next").replace(file)


async def test_registration_and_delivery_follow_the_file(file, internet, logged):
    reports = []
    async with CallbackClient(anyone, network=internet, on_report=reports.append) as client:
        await client.registry.put(ALICE, "task", "old", f"https://{OLD}/")
        await client.send("task", b"{}")
        await client.flush()
        with pytest.raises(CallbackRejected, match="not_partner"):
            await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
        swap(file, only(NEW))
        await logged("following policy")
        await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
        client.publish("task", b"{}", final=True)
    ends = {report.config_id: report.category for report in reports if report.stage == "delivery"}
    assert ends == {"old": "not_partner", "new": "delivered"}


async def test_a_list_on_trial_reports_what_it_would_deny_and_never_replaces_one_that_is_enforced(
    file, internet, logged, caplog
):
    reports = []
    files = clients_files(Policy(partners=[{"host": NEW}], enforce_partners=False))
    file.with_name(TRIAL_FILE).write_text(files[TRIAL_FILE])
    async with CallbackClient(anyone, network=internet, on_report=reports.append) as client:
        await client.registry.put(ALICE, "task", "old", f"https://{OLD}/")
        with pytest.raises(CallbackRejected, match="not_partner"):
            await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
        swap(file, files["policy.json"])
        await logged("following policy")
        await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
        client.publish("task", b"{}", final=True)
    assert len(internet.requests) == 2
    assert [each for each in reports if each.stage == "trial"] == [Report("trial", "not_partner", "task", "old")]
    assert "stage=trial category=not_partner task='task' config='old'" in caplog.text
    assert OLD not in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ('{"partners": [', "not YAML or JSON"), (None, "No such file")]
)
async def test_a_bad_file_keeps_the_last_good_policy_and_says_so_once(file, internet, logged, caplog, text, cause):
    async with CallbackClient(anyone, network=internet) as client:
        file.unlink() if text is None else swap(file, text)
        await logged(cause)
        await client.registry.put(ALICE, "task", "old", f"https://{OLD}/")
        with pytest.raises(CallbackRejected, match="not_partner"):
            await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
        await asyncio.sleep(0.02)
        swap(file, only(NEW))
        await logged("following policy")
        await client.registry.put(ALICE, "task", "new", f"https://{NEW}/")
    assert caplog.text.count("keeping policy") == 1


async def test_another_way_out_waits_for_a_restart(file, internet, logged, caplog):
    async with CallbackClient(anyone, network=internet):
        swap(file, only(OLD, gateway=["10.96.0.44"]))
        await logged("another way out")
    assert caplog.records[-1].levelname == "WARNING"


async def test_a_policy_that_was_passed_in_stays(file, internet):
    async with CallbackClient(anyone, network=internet, policy=Policy(partners=[{"host": NEW}])) as client:
        swap(file, "{}")
        await asyncio.sleep(0.02)
        with pytest.raises(CallbackRejected, match="not_partner"):
            await client.registry.put(ALICE, "task", "old", f"https://{OLD}/")


def test_yaml_that_is_rewritten_in_place_counts_only_once_it_marks_its_end(file, monkeypatch, caplog):
    monkeypatch.setattr(current_policy, "POLL_SECONDS", 0)  # however long its writer stalls
    current = current_policy.CurrentPolicy(None)
    first = current()
    with file.open("w", buffering=1) as writing:
        for line in ("deny_cidrs: [45.33.0.0/16]", f"partners: [{{host: {NEW}}}]", "..."):  # valid after each
            current._reload(file)
            assert current() is first
            writing.write(f"{line}\n")
    assert "end it with a line `...`" in caplog.text
    current._reload(file)
    assert current() == Policy.load(file) != first


def test_yaml_in_a_new_file_counts_once_it_has_been_left_alone(file, monkeypatch):
    monkeypatch.setattr(current_policy, "POLL_SECONDS", 60)
    current = current_policy.CurrentPolicy(None)
    first = current()
    swap(file, f"partners: [{{host: {NEW}}}]\n")
    current._reload(file)
    assert current() is first
    os.utime(file, (0, 0))
    current._reload(file)
    assert current() == Policy.load(file) != first


def test_no_beginning_of_a_json_file_is_adopted(file):
    current, whole = current_policy.CurrentPolicy(None), only(NEW, deny_cidrs=["45.33.0.0/16"])
    first = current()
    for length in range(len(whole) + 1):
        file.write_text(whole[:length])
        current._reload(file)
        assert (current() is first) == (length < len(whole))
