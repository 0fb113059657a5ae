"""Who owns a task: across saves, replicas and restarts, and when the guard is set up wrongly."""

import ast
import asyncio
import base64
import json
from contextlib import asynccontextmanager

import httpx
import pytest
from a2a.server.agent_execution import RequestContext, SimpleRequestContextBuilder
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import BasePushNotificationSender, DatabaseTaskStore, InMemoryTaskStore
from a2a.types import ListTaskPushNotificationConfigParams, TaskIdParams, TaskQueryParams
from a2a.utils.errors import ServerError
from sqlalchemy.ext.asyncio import create_async_engine

from executor_client.a2a.sdk_0_3.tasks import owner_digest
from executor_client.sql import SqlStore
from tests.integration.client.lab import DNS, URL
from tests.integration.frameworks.sdk_0_3.agent import Guard, Scripted, caller, config, for_task, message, states
from tests.lab.manual import block

OWNER = "a2a-callback-guard/owner"


async def refusal(call):
    with pytest.raises(ServerError) as raised:
        await call
    return raised.value.error.message


@pytest.fixture
def replica(tmp_path):
    @asynccontextmanager
    async def replica():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/tasks.db")
        store = SqlStore(f"sqlite:///{tmp_path}/callbacks.db", keys=base64.b64encode(bytes(32)).decode())
        async with Guard(DatabaseTaskStore(engine), store=store) as guard:
            yield guard
        await engine.dispose()

    return replica


async def test_the_manuals_lines(lab, monkeypatch, tmp_path):
    async def serve(handler):
        await handler.on_message_send(message("finish", config()))

    (tmp_path / "policy.yaml").write_text(f"resolver: [{DNS}]")
    monkeypatch.setenv("NETPOLICY_FILE", str(tmp_path / "policy.yaml"))
    source = block("docs/frameworks.md#the-older-sdk", "python")
    names = {"task_store": InMemoryTaskStore(), "executor": Scripted(), "serve": serve}
    await eval(compile(source, "the manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert states(lab.receiver.requests)[-1] == "completed"


async def test_the_owner_holds_on_another_replica_and_after_a_restart(lab, replica):
    async with replica() as first, replica() as second:
        task = await first.send("ask")
        assert await refusal(second.register(task, user="bob")) == "Task not found"
        await second.register(task)
    async with replica() as restarted:
        await restarted.send("ask", task=task, user="bob")  # the SDK allows that
        assert await refusal(restarted.register(task, user="bob")) == "Task not found"
        await restarted.register(task, id="second", url=f"{URL}/second")
        await restarted.handler.on_cancel_task(TaskIdParams(id=task.id), caller())
    canceled = [request.target for request in lab.receiver.requests if states([request]) == ["canceled"]]
    assert sorted(canceled) == ["/a2a", "/a2a/second"]


async def test_metadata_cannot_name_an_owner_and_never_shows_one(lab):
    async with Guard() as guard:
        task = await guard.send("ask", config())
        assert guard.tasks.tasks[task.id].metadata == {OWNER: owner_digest(task.id, "alice")}
        await guard.send("ask", task=task, user="bob", metadata={OWNER: owner_digest(task.id, "bob"), "colour": "red"})
        await guard.send("ask", task=task)
        assert await refusal(guard.register(task, user="bob")) == "Task not found"
        await guard.register(task)
        assert (await guard.handler.on_get_task(TaskQueryParams(id=task.id), caller())).metadata == {"colour": "red"}
    assert task.metadata is None
    assert json.loads(lab.receiver.requests[-1].body)["metadata"] == {"colour": "red"}
    assert not any(owner_digest(task.id, "alice").encode() in request.body for request in lab.receiver.requests)


def test_the_stored_form_of_an_owner_never_changes():
    assert owner_digest("task", "alice") == "c44a51943d653bdfdded5808a0a86fc1994c2dde690aeea50ac71ad7870070cc"


async def test_a_task_from_before_the_guard_is_nobodys_and_cannot_be_claimed(lab, caplog):
    tasks = InMemoryTaskStore()
    task = await DefaultRequestHandler(Scripted(), tasks).on_message_send(message("ask"), caller())
    async with Guard(tasks) as guard:
        await guard.send("ask", task=task, user="bob", metadata={OWNER: owner_digest(task.id, "bob")})
        for user in ("alice", "bob", ""):
            assert await refusal(guard.register(task, user=user)) == "Task not found"
    assert "has no owner" in caplog.text


async def test_a_save_after_the_guard_has_closed_keeps_the_owner(lab):
    async with Guard() as guard:
        task = await guard.send("ask")
    await guard.tasks.save(task)
    async with Guard(guard.tasks) as later:
        assert (await later.register(task)).task_id == task.id


async def test_an_executor_that_saves_the_new_task_itself_does_not_hide_its_owner(lab):
    class Saving(Scripted):
        async def execute(self, context, queue):
            await guard.tasks.save(template.model_copy(update={"id": context.task_id}))
            await super().execute(context, queue)

    async with Guard() as guard:
        template = await guard.send("ask", user="bob")
        guard.handler.agent_executor = Saving()
        task = await guard.send("ask")
        assert (await guard.register(task)).task_id == task.id


async def test_an_id_that_is_made_twice_is_the_first_owners_until_the_task_is_deleted(lab):
    class SameId(SimpleRequestContextBuilder):
        async def build(self, params, task_id, context_id, task, context):
            return RequestContext(params, "same", context_id, task, call_context=context)

    async with Guard(request_context_builder=SameId()) as guard:
        task = await guard.send("ask")
        assert "not_authorized" in await refusal(guard.send("ask", config(), user="bob"))
        await guard.tasks.delete("same")
        await guard.send("ask", config(), user="bob")
        assert await refusal(guard.register(task)) == "Task not found"
        await guard.register(task, user="bob")


async def test_the_application_names_owners_and_may_refuse_them_but_admits_no_stranger(lab):
    async def authorize(context, task_id):
        return context.user.user_name != "acme/intern"

    async with Guard(authorize=authorize, owner_resolver=lambda context: context.user.user_name[:4]) as guard:
        task = await guard.send("ask", user="acme/alice")
        await guard.register(task, user="acme/carol")
        for user in ("acme/intern", "evil/bob"):
            assert await refusal(guard.register(task, user=user)) == "Task not found"
        assert "not_authorized" in await refusal(guard.send("ask", config(), user="acme/intern"))


async def test_a_config_id_is_the_tasks_own_and_a_task_has_sixteen(lab):
    async with Guard() as guard:
        mine, theirs = await guard.send("ask"), await guard.send("ask", user="bob")
        await guard.register(mine)
        assert (await guard.register(theirs, id=None, user="bob")).push_notification_config.id == theirs.id
        for id in ("config", *map(str, range(14))):
            await guard.register(theirs, f"{URL}/bob", id=id, user="bob")
        assert "at most 16" in await refusal(guard.register(theirs, id="more", user="bob"))
        listing = ListTaskPushNotificationConfigParams(id=mine.id)
        [kept] = await guard.handler.on_list_task_push_notification_config(listing, caller())
        assert kept.push_notification_config.url == URL


@pytest.mark.parametrize("order", ["finish", "nothing"])
@pytest.mark.parametrize("builder", ["ours", "default"])
async def test_another_sender_is_never_given_a_url(lab, order, builder):
    async with Guard() as guard, httpx.AsyncClient() as http:
        task = await guard.send("ask", config())
        options = dict(guard.handler_options)
        options["push_sender"] = BasePushNotificationSender(http, options["push_config_store"])
        if builder == "default":
            del options["request_context_builder"]
        handler = DefaultRequestHandler(Scripted(), guard.tasks, **options)
        assert "another sender" in await refusal(handler.on_message_send(message(order, task=task), caller()))


@pytest.mark.parametrize("missing", ["push_sender", "request_context_builder"])
async def test_a_handler_with_some_of_the_options_is_told_what_it_lacks(lab, missing):
    async with Guard() as guard:
        handler = DefaultRequestHandler(Scripted(), guard.tasks, **guard.handler_options | {missing: None})
        assert f"without its {missing};" in await refusal(handler.on_message_send(message("ask", config()), caller()))


async def test_a_caller_who_is_not_known_gets_nothing(lab):
    async with Guard() as guard:
        task = await guard.send("ask", user="")
        other_store = DefaultRequestHandler(Scripted(), InMemoryTaskStore(), **guard.handler_options)
        await other_store.task_store.save(task)
        for call in (
            other_store.on_set_task_push_notification_config(for_task(task.id), caller("")),
            guard.handler.on_set_task_push_notification_config(for_task(task.id), None),
            guard.handler_options["push_config_store"].delete_info(task.id),
        ):
            assert "cannot tell who is calling" in await refusal(call)


async def test_a_call_is_for_one_task_and_lapses(lab):
    async with Guard() as guard:
        mine, theirs = await guard.send("ask", config()), await guard.send("ask")
        configs = guard.handler_options["push_config_store"]
        await guard.tasks.get(mine.id, caller())
        assert "cannot tell" in await refusal(configs.get_info(theirs.id))
        await configs.delete_info(mine.id)
        await guard.tasks.get(mine.id, caller())
        assert await configs.get_info(mine.id) == []
        await asyncio.sleep(0)
        assert "cannot tell" in await refusal(configs.get_info(mine.id))


async def test_a_guard_runs_once_and_alone_on_its_task_store(lab):
    guard = Guard()
    assert "async with" in await refusal(guard.send("ask", config()))
    async with guard:
        with pytest.raises(RuntimeError, match="already running"):
            await Guard(guard.tasks).__aenter__()
        await guard.send("finish", config())
    assert states(lab.receiver.requests)[-1] == "completed"
    with pytest.raises(RuntimeError, match="make a new one"):
        await guard.__aenter__()
