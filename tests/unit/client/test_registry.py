import asyncio

import pytest

from executor_client import CallbackClient, CallbackRejected, Caller, Limits, Outcome, StoreUnavailable
from executor_client.core.callbacks import Callback, Key
from tests.unit.client.rig import ALICE, URL, Rig

CALLS = {
    "put": lambda registry, caller, task_id: registry.put(caller, task_id, "config", URL + "/changed"),
    "get": lambda registry, caller, task_id: registry.get(caller, task_id, "config"),
    "list": lambda registry, caller, task_id: registry.list(caller, task_id),
    "delete": lambda registry, caller, task_id: registry.delete(caller, task_id, "config"),
}


async def alices_task(caller, task_id):
    return (caller, task_id) == (ALICE, "task")


async def test_create_read_update_and_delete(rig):
    created = await rig.register()
    assert await rig.registry.get(ALICE, "task", "config") == created
    updated = await rig.registry.put(ALICE, "task", "config", URL)
    assert await rig.registry.list(ALICE, "task") == [updated] != [created]
    await rig.registry.delete(ALICE, "task", "config")
    assert await rig.registry.get(ALICE, "task", "config") is None


async def test_no_read_returns_a_secret(rig):
    created = await rig.register(token="t0ken", scheme="Bearer", credentials="s3cret")
    for seen in (created, await rig.registry.get(ALICE, "task", "config"), *await rig.registry.list(ALICE, "task")):
        assert (seen.token, seen.scheme, seen.credentials) == ("", "Bearer", "")
    rig.publish("task", b"{}")
    await rig.flush()
    headers = rig.internet.requests[0].headers
    assert (headers["X-A2A-Notification-Token"], headers["Authorization"]) == ("t0ken", "Bearer s3cret")


BEARER, TOKEN = {"scheme": "Bearer", "credentials": "s3cret"}, {"token": "t0ken"}


@pytest.mark.parametrize(
    ("stored", "update"),
    [
        (BEARER, {"scheme": "Bearer"}),
        (TOKEN, {}),
        (BEARER | TOKEN, BEARER),
        (BEARER | TOKEN, TOKEN | {"scheme": "Bearer"}),
    ],
)
async def test_writing_back_what_was_read_does_not_silently_remove_a_secret(rig, stored, update):
    await rig.register(**stored)
    with pytest.raises(CallbackRejected, match="send them again"):
        await rig.register(host="new.example", **update)
    assert [callback.url for callback in await rig.store.list("task")] == [URL.replace("a2a", "task")]
    await rig.register(host="new.example", **stored)
    await rig.registry.delete(ALICE, "task", "config")
    await rig.register(**update)


@pytest.mark.parametrize(("stored", "update"), [(BEARER, TOKEN), (TOKEN, BEARER), ({}, {"scheme": "Bearer"})])
async def test_one_kind_of_secret_can_replace_another(rig, stored, update):
    await rig.register(**stored)
    await rig.register(**update)
    assert list(await rig.store.list("task")) == [
        Callback(Key("task", "config", "alice"), URL.replace("a2a", "task"), **update)
    ]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("stranger", [Caller("mallory"), Caller("alice", instance="other")])
async def test_a_stranger_is_refused_alike_whether_or_not_the_task_exists(clock, call, stranger):
    async with Rig(clock, alices_task) as rig:
        await rig.register()
        rig.store.down, rig.internet.dns = True, {}  # either would show, were it asked first
        refusals = set()
        for task_id in ("task", "no such task"):
            with pytest.raises(CallbackRejected) as refusal:
                await call(rig.registry, stranger, task_id)
            refusals.add((refusal.value.category, str(refusal.value)))
        assert [category for category, _ in refusals] == [Outcome.NOT_AUTHORIZED]


async def test_only_true_authorizes(clock):
    async def vague(caller, task_id):
        return "denied"

    with pytest.raises(CallbackRejected, match="not_authorized"):
        await Rig(clock, vague).register()


def test_there_is_no_default_authorizer():
    with pytest.raises(TypeError, match="authorize"):
        CallbackClient()


@pytest.mark.parametrize(
    ("caller", "task_id"), [(ALICE, "other task"), (Caller("bob"), "task"), (Caller("alice", "other"), "task")]
)
async def test_the_same_config_id_reaches_no_other_task_owner_or_instance(rig, caller, task_id):
    original = await rig.register()
    assert await rig.registry.list(caller, task_id) == []
    assert await rig.registry.get(caller, task_id, "config") is None
    await rig.registry.put(caller, task_id, "config", URL)
    assert await rig.registry.list(ALICE, "task") == [original]
    await rig.registry.delete(caller, task_id, "config")
    assert await rig.registry.list(ALICE, "task") == [original]


async def test_a_task_has_16_callbacks_however_the_calls_race(rig):
    results = await asyncio.gather(*(rig.register(config_id=str(n)) for n in range(40)), return_exceptions=True)
    assert [r.category for r in results if isinstance(r, CallbackRejected)] == [Outcome.TOO_MANY_CALLBACKS] * 24
    kept = await rig.registry.list(ALICE, "task")
    assert len(kept) == 16
    assert await rig.register(config_id=kept[0].key.config_id, token="an update")


async def test_a_finished_callback_is_hidden_and_still_gets_what_was_queued(rig):
    await rig.store.put(Callback(Key("task", "config", "alice"), URL, finished=True), 1)
    assert await rig.registry.get(ALICE, "task", "config") is None
    assert await rig.registry.list(ALICE, "task") == []
    rig.publish("task", b"{}")
    await rig.flush()
    assert rig.outcomes() == [Outcome.DELIVERED]


@pytest.mark.parametrize("config_id", ["x" * 257, "a\0b", "\ud800"], ids=["long", "nul", "surrogate"])
async def test_an_id_that_no_store_could_hold_is_refused(rig, config_id):
    with pytest.raises(CallbackRejected, match="invalid_id"):
        await rig.register(config_id=config_id)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_an_outage_is_a_clear_error(rig, call):
    rig.store.down = True
    with pytest.raises(StoreUnavailable, match="try again"):
        await call(rig.registry, ALICE, "task")
    assert rig.outcomes("registration") == [Outcome.STORE_UNAVAILABLE]


@pytest.mark.parametrize("name", sorted(Limits.model_fields.keys() - {"concurrency", "outage_seconds"}))
def test_a_limit_can_be_tightened_and_not_loosened(name):
    assert getattr(Limits(**{name: 1}), name) == 1
    for value in (getattr(Limits(), name) + 1, 0, float("nan")):
        with pytest.raises(ValueError, match=name):
            Limits(**{name: value})


def test_the_default_limits_are_the_required_ones():
    limits = Limits()
    assert (limits.callbacks_per_task, limits.attempts, limits.concurrency) == (16, 3, 4)
    assert (limits.connect_seconds, limits.request_seconds) == (5, 15)
