"""What docs/production.md says of the store, run as it is written."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack, aclosing
from datetime import timedelta

import pytest
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.tasks import DatabaseTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, Message, Part, Role, SendMessageRequest, TaskPushNotificationConfig
from a2a.utils.errors import InternalError
from sqlalchemy import update
from sqlalchemy.ext.asyncio import create_async_engine

from executor_client.sql import SqlStore
from tests.integration.sql.conftest import HOST, NAMESERVER
from tests.lab import authority
from tests.lab.manual import block, blocks, follow, text
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.client.world import World
from tests.unit.sql.sql_contract import NEW, OLD, callbacks, sql, until

PAGE = "docs/production.md"
SETTING_UP, ROTATING, RESENDING = (
    block(f"{PAGE}#{each}", "python") for each in ("the-store", "encryption", "failures")
)


async def command(url, *arguments):
    env = os.environ | {"CALLBACK_DATABASE_URL": url, "CALLBACK_KEYS": OLD}
    words = [sys.executable, "-m", "executor_client.sql", *arguments]
    done = await asyncio.to_thread(subprocess.run, words, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


class AsksOnce(AgentExecutor):
    async def execute(self, context, event_queue):
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        if context.current_task:
            await updater.complete()
        else:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
            await updater.requires_input()

    async def cancel(self, context, event_queue):
        raise NotImplementedError


def message(**fields):
    return SendMessageRequest(message=Message(role=Role.ROLE_USER, parts=[Part(text="hello")], **fields))


@pytest.fixture
async def agents(url, receiver, tmp_path, monkeypatch):
    """Two, each with its own connections, as `guard` and `handler`."""
    (tmp_path / "policy.yaml").write_text(f"resolver: [{NAMESERVER}]")
    variables = {"NETPOLICY_FILE": tmp_path / "policy.yaml", "SSL_CERT_FILE": authority.certificate()}
    for name, value in (variables | {"CALLBACK_DATABASE_URL": url, "CALLBACK_KEYS": OLD}).items():
        monkeypatch.setenv(name, str(value))
    card, agents = AgentCard(capabilities=AgentCapabilities(push_notifications=True)), []
    async with AsyncExitStack() as running:
        for _ in range(2):
            engine = create_async_engine(url.replace("postgresql", "postgresql+asyncpg"))
            running.push_async_callback(engine.dispose)
            exec(SETTING_UP, agent := {"task_store": DatabaseTaskStore(engine), "executor": AsksOnce(), "card": card})
            await running.enter_async_context(agent["guard"])
            await running.enter_async_context(aclosing(agent["handler"]))
            agents.append(agent)
        yield agents


async def test_a_callback_registered_with_one_agent_is_delivered_by_another(receiver, agents):
    first, second = agents
    task = await first["handler"].on_message_send(message(message_id="1"), ServerCallContext())
    await first["guard"].flush()
    config = TaskPushNotificationConfig(task_id=task.id, url=f"https://{HOST}/a2a", token="t0ken")
    await first["handler"].on_create_task_push_notification_config(config, ServerCallContext())
    await first["guard"].aclose()
    await second["handler"].on_message_send(message(message_id="2", task_id=task.id), ServerCallContext())
    await second["guard"].flush()
    assert json.loads(receiver.requests[-1].body)["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert receiver.requests[-1].headers["x-a2a-notification-token"] == "t0ken"


async def test_a_caller_is_told_of_an_outage_and_nothing_about_the_database(url, agents):
    handler = agents[0]["handler"]
    task = await handler.on_message_send(message(message_id="1"), ServerCallContext())
    config = TaskPushNotificationConfig(task_id=task.id, url=f"https://{HOST}/a2a")
    await sql(url, "ALTER TABLE callback_guard_registrations RENAME TO away")
    with pytest.raises(InternalError, match=r"^the callback store is unavailable; try again$"):
        await handler.on_create_task_push_notification_config(config, ServerCallContext())
    await sql(url, "ALTER TABLE away RENAME TO callback_guard_registrations")
    assert (await handler.on_create_task_push_notification_config(config, ServerCallContext())).url == config.url


async def test_rotating_a_key(url):
    async with SqlStore(url, keys=OLD) as store:
        await store.put(callback(), LIMIT)
    env = {"CALLBACK_DATABASE_URL": url, "CALLBACK_KEYS": f"{NEW},{OLD}"}
    printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", ROTATING], env=env, text=True)
    assert printed == "1 callbacks moved to the first key\n"
    async with SqlStore(url, keys=NEW) as store:
        assert await store.list("task") == [callback()]


async def test_expiring_callbacks(url):
    async with SqlStore(url, keys=OLD) as store:
        for config, days in (("31 days old", 2), ("29 days old", 29)):
            await store.put(callback(config_id=config), LIMIT)
            await sql(url, update(callbacks).values(registered_at=callbacks.c.registered_at - days * 86400))

        async def one_is_gone():
            return len(await store.list("task")) < 2

        [example] = re.findall(r"`(SqlStore\(.*?expire_after.*?)`", text(PAGE))
        async with eval(example, {"SqlStore": SqlStore, "timedelta": timedelta, "url": url, "keys": OLD}):
            await until(one_is_gone)
        assert await store.list("task") == [callback(config_id="29 days old")]


async def test_the_commands_for_failures(url):
    async with World(url) as world:
        await world.register(client := await world.start())
        world.status = 401
        await client.send("task", b"end", final=True)
        await client.flush()
        world.status, env = 204, os.environ | {"CALLBACK_DATABASE_URL": url, "CALLBACK_KEYS": OLD}
        done = await asyncio.to_thread(follow, f"{PAGE}#failures", {"7f3a": "task"}, env=env)
        assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "1 queued again"), done.stderr

        async def it_arrived():
            return world.bodies() == [b"end"]

        await until(it_arrived)


async def test_resending_the_ends_that_were_missed(url):
    async with World(url) as world:
        await world.register(client := await world.start())
        world.status = 401
        await client.send("task", b"progress")
        await client.send("task", b"end", final=True)
        await client.flush()
        heard, shown = blocks(f"{PAGE}#failures", "json")
        code, printed, _ = await command(url, "status", "--task", "task")
        assert (code, [*json.loads(printed)], len(json.loads(printed)["failures"])) == (0, [*json.loads(heard)], 2)
        assert "example.com" not in printed
        _, listed, _ = await command(url, "list", "--task", "task")
        assert [[*json.loads(line)] for line in listed.splitlines()] == [[*json.loads(shown)]] * 2
        world.status = 204
        await eval(compile(RESENDING, PAGE, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"store": client.store})
        await client.flush()
        assert world.bodies() == [b"end"]
        code, printed, errors = await command(
            url, "resend", json.loads(listed.splitlines()[0])["delivery_id"], "nonesuch"
        )
        assert (code, printed, errors.startswith("'nonesuch' is not among the failures")) == (
            1,
            "1 queued again\n",
            True,
        )
        await client.flush()
        assert world.bodies() == [b"end", b"progress"]
