"""PushGuard under the SDK's handlers, and with none, on the in-memory Internet."""

import asyncio
import json
from contextlib import aclosing, suppress

import pytest
from a2a import plugins
from a2a.server.cluster import LegacyTaskStoreAdapter
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskStore
from a2a.types import (
    Artifact,
    DeleteTaskPushNotificationConfigRequest,
    GetTaskPushNotificationConfigRequest,
    ListTaskPushNotificationConfigsRequest,
    Task,
    TaskArtifactUpdateEvent,
    TaskPushNotificationConfig,
    TaskState,
    TaskStatus,
)
from a2a.utils.errors import InternalError, InvalidParamsError, TaskNotFoundError

from executor_client.a2a import PushGuard
from executor_client.store import MemoryStore
from executor_client.testing import FakeInternet
from netpolicy import Policy, PolicyError
from tests.unit.client.guard_rig import Guard, caller
from tests.unit.client.rig import URL
from tests.unit.client.scripted import message

CONFIG = TaskPushNotificationConfig(id="config", url=URL)
CALLS = {
    "set": lambda configs, task_id, context: configs.set_info(task_id, CONFIG, context),
    "get": lambda configs, task_id, context: configs.get_info(task_id, context),
    "delete": lambda configs, task_id, context: configs.delete_info(task_id, context, "config"),
    "delete all": lambda configs, task_id, context: configs.delete_info(task_id, context),
}


@pytest.fixture
async def guard(clock):
    async with Guard() as guard:
        yield guard


@pytest.mark.parametrize("context", [caller(), ServerCallContext()], ids=["named", "anonymous"])
async def test_the_parts_work_without_a_handler(guard, context):
    await guard.add_task(context)
    stored = await guard.configs.set_info("task", TaskPushNotificationConfig(url=URL, task_id="other"), context)
    assert (stored.id, stored.task_id) == ("task", "task")
    await guard.sender.send_notification("task", Task(id="task", status=TaskStatus(state="TASK_STATE_WORKING")))
    assert await guard.states() == ["WORKING"]
    await guard.configs.delete_info("task", context)
    assert await guard.configs.get_info("task", context) == []


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("stranger", [caller("mallory"), ServerCallContext(), caller(tenant="acme")], ids=range(3))
async def test_a_stranger_or_a_tenant_is_refused_alike_whether_or_not_the_task_exists(guard, call, stranger):
    await guard.add_task(caller())
    await guard.configs.set_info("task", CONFIG, caller())
    refusals = set()
    for task_id in ("task", "no such task"):
        with pytest.raises(TaskNotFoundError) as refusal:
            await call(guard.configs, task_id, stranger)
        refusals.add((refusal.type, refusal.value.message))
    assert [kind for kind, _ in refusals] == [TaskNotFoundError]
    assert len(await guard.configs.get_info("task", caller())) == 1


async def test_creating_one_task_gives_no_right_to_another(guard):
    await guard.add_task(caller())
    async with aclosing(guard.handler()) as handler:
        await handler.on_message_send(message("wait", CONFIG), mallory := caller("mallory"))
    with pytest.raises(TaskNotFoundError):
        await guard.configs.set_info("task", CONFIG, mallory)


async def test_the_application_can_admit_a_tenant_and_cannot_overrule_the_task_store(clock):
    async def authorize(context, task_id):
        return context.tenant == "acme"

    async with Guard(authorize=authorize) as guard:
        await guard.add_task(caller())
        assert (await guard.configs.set_info("task", CONFIG, caller(tenant="acme"))).tenant == "acme"
        for config, context in [
            (CONFIG, caller(tenant="other")),
            (CONFIG, caller()),
            (CONFIG, caller("mallory", tenant="acme")),
            (TaskPushNotificationConfig(url=URL, tenant="other"), caller(tenant="acme")),
        ]:
            with pytest.raises(TaskNotFoundError):
                await guard.configs.set_info("task", config, context)


@pytest.mark.parametrize(
    ("order", "states"),
    [
        ("finish", ["SUBMITTED", "WORKING", "COMPLETED"]),
        ("raise", ["SUBMITTED", "WORKING", "FAILED"]),
        ("raise at once", ["FAILED"]),
    ],
)
async def test_a_tasks_end_is_announced_once_and_its_configs_go(guard, order, states):
    async with aclosing(guard.handler()) as handler:
        with suppress(RuntimeError):
            await handler.on_message_send(message(order, CONFIG), caller())
        assert await guard.states() == states
    assert not await guard.kept()


async def test_an_end_just_before_shutdown_is_still_announced(clock):
    async with Guard() as guard:
        await guard.add_task(caller())
        await guard.configs.set_info("task", CONFIG, caller())
        await guard.add_task(caller(), TaskState.TASK_STATE_FAILED)
    assert await guard.states() == ["FAILED"]
    assert guard.tasks.save.__self__ is guard.tasks


@pytest.mark.parametrize("kind", [DefaultRequestHandler, LegacyRequestHandler])
@pytest.mark.parametrize(("order", "kept"), [("reply", 0), ("wait", 1)])
async def test_a_config_outlives_its_request_only_if_a_task_came_of_it(guard, kind, order, kept):
    handler = guard.handler(kind)
    await asyncio.create_task(handler.on_message_send(message(order, CONFIG), caller()))  # as a server does
    await asyncio.sleep(61)
    assert len(await guard.kept()) == kept
    if kind is DefaultRequestHandler:
        await handler.aclose()


async def test_a_config_for_a_task_that_is_over_can_be_read_back_and_then_goes(guard):
    await guard.add_task(caller(), TaskState.TASK_STATE_COMPLETED)
    await asyncio.sleep(1)
    await guard.configs.set_info("task", CONFIG, caller())
    await asyncio.sleep(30)
    assert await guard.configs.get_info("task", caller())
    await asyncio.sleep(31)
    assert not await guard.kept()


async def test_an_old_client_gets_a_task_even_for_an_event_that_was_never_saved(guard):
    await asyncio.create_task(guard.add_task(caller()))
    await guard.configs.set_info("task", CONFIG, caller(state={"headers": {}}))
    await guard.sender.send_notification("task", TaskArtifactUpdateEvent(task_id="task", artifact=Artifact(name="a")))
    await guard.flush()
    body = json.loads(guard.internet.requests[0].content)
    assert (body["kind"], body["id"], body["artifacts"][0]["name"]) == ("task", "task", "a")


async def test_an_outage_is_not_blamed_on_the_caller(guard):
    await guard.add_task(caller())
    guard.store.down = True
    with pytest.raises(InternalError, match="try again"):
        await guard.configs.set_info("task", CONFIG, caller())


async def test_no_other_sender_gets_the_configs(guard):
    with pytest.raises(RuntimeError, match="own push_sender"):
        await guard.configs.get_info_for_dispatch("task")


async def test_a_guard_that_was_not_entered_says_so():
    with pytest.raises(InternalError, match="async with"):
        await Guard().configs.set_info("task", CONFIG, caller())


def test_a_missing_policy_file_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("NETPOLICY_FILE", str(tmp_path / "missing.yaml"))
    with pytest.raises(PolicyError, match="missing"):
        PushGuard(InMemoryTaskStore())


REQUESTS = {
    "on_message_send": lambda: message("finish", CONFIG, "task"),
    "on_create_task_push_notification_config": lambda: TaskPushNotificationConfig(task_id="task", url=URL),
    "on_get_task_push_notification_config": lambda: GetTaskPushNotificationConfigRequest(task_id="task", id="config"),
    "on_list_task_push_notification_configs": lambda: ListTaskPushNotificationConfigsRequest(task_id="task"),
    "on_delete_task_push_notification_config": lambda: DeleteTaskPushNotificationConfigRequest(task_id="task", id="a"),
}


@pytest.mark.parametrize("method", REQUESTS)
async def test_a_task_that_authorize_refuses_gets_the_answer_of_a_missing_one(clock, method):
    async def nobody(context, task_id):
        return False

    async with Guard(authorize=nobody) as guard, aclosing(guard.handler()) as handler:
        answers = set()
        for _ in ("missing", "refused"):
            with pytest.raises(TaskNotFoundError) as refusal:
                await getattr(handler, method)(REQUESTS[method](), caller())
            answers.add((refusal.value.message, refusal.value.data))
            await guard.add_task(caller())
        assert len(answers) == 1
        with pytest.raises(InvalidParamsError, match="not_authorized"):  # a new task has no existence to hide
            await handler.on_message_send(message("finish", CONFIG), caller())


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_config_waits_for_an_executor_that_is_slow_to_create_its_task(guard, leaves):
    async with aclosing(guard.handler()) as handler:
        request = asyncio.create_task(handler.on_message_send(message("dawdle", CONFIG), caller()))
        await asyncio.sleep(1)
        if leaves:
            request.cancel()
        await asyncio.sleep(3600)
        assert await guard.states() == ["SUBMITTED", "WORKING", "COMPLETED"]


async def test_a_config_goes_in_the_end_even_if_its_request_is_never_seen_to_finish(guard):
    async with aclosing(guard.handler()) as handler:
        await handler.on_message_send(message("reply", CONFIG), caller())
    await asyncio.sleep(24 * 3600 + 1)
    assert not await guard.kept()


async def test_a_push_that_comes_after_our_announcement_is_dropped(clock):
    class Slow(plugins.TaskObserverPlugin):
        async def on_task_event(self, info):
            await asyncio.sleep(1)

    async with Guard() as guard, aclosing(guard.handler(plugins=plugins.sequential(Slow()))) as handler:
        task = await handler.on_message_send(message("wait", CONFIG), caller())
        await handler.on_message_send(message("finish", task_id=task.id), caller())
        assert await guard.states() == ["SUBMITTED", "INPUT_REQUIRED", "WORKING", "COMPLETED"]


async def test_guards_with_callbacks_of_their_own_each_announce_an_end(guard):
    async with Guard(guard.tasks) as other:
        await guard.add_task(caller())
        for each in (guard, other):
            await each.configs.set_info("task", CONFIG, caller())
        await guard.add_task(caller(), TaskState.TASK_STATE_FAILED)
        assert await guard.states() == await other.states() == ["FAILED"]


async def test_a_closed_guard_refuses_to_be_entered_again(guard):
    await guard.add_task(caller())
    await guard.aclose()
    with pytest.raises(RuntimeError, match="PushGuard has been entered or closed before"):
        await guard.__aenter__()
    with pytest.raises(InternalError, match="not running"):
        await guard.configs.set_info("task", CONFIG, caller())


class DatabaseLike(TaskStore):
    save = get = list = delete = InMemoryTaskStore().get


@pytest.mark.parametrize(
    ("tasks", "store", "warns"),
    [
        (DatabaseLike(), None, True),
        (DatabaseLike(), MemoryStore(), False),
        (InMemoryTaskStore(), None, False),
        (LegacyTaskStoreAdapter(InMemoryTaskStore()), None, False),
    ],
)
async def test_a_task_store_that_may_be_shared_beside_the_default_callback_store_is_warned_of(
    caplog, tasks, store, warns
):
    async with PushGuard(tasks, store=store, policy=Policy(), network=FakeInternet({})):
        assert ("pass store=SqlStore" in caplog.text) == warns
