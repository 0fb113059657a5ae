"""Whole workloads at their real sizes and the default limits, over real DNS and TLS."""

import asyncio
import json
from collections import defaultdict
from contextlib import aclosing, asynccontextmanager

import pytest
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import DatabaseTaskStore, InMemoryTaskStore
from a2a.types import GetTaskRequest, TaskPushNotificationConfig
from sqlalchemy.ext.asyncio import create_async_engine

from executor_client import Outcome
from executor_client.a2a import PushGuard
from executor_client.sql import SqlStore
from executor_client.store import MemoryStore
from netpolicy import Policy
from tests.integration.client.lab import DNS, HOOKS
from tests.lab.receiver import no_content
from tests.unit.client.scripted import CARD, message
from tests.unit.client.workload import VERSIONS, Player, Receiver, artifact, chunks, knowledge, speaking, status
from tests.unit.sql.sql_contract import OLD

DONE = status("COMPLETED")
MB = 1_000_000


class Workload:
    """Each task has a receiver of its own, which takes `seconds`."""

    def __init__(self, lab, seconds):
        self.seconds, self.receivers, self.reports, self.player = seconds, defaultdict(Receiver), [], Player()
        self.tasks = {}
        lab.receiver.reply = self._reply

    @asynccontextmanager
    async def serving(self, tasks=None, **options):
        tasks, policy = tasks or InMemoryTaskStore(), Policy(resolver=[DNS])
        # The drain is long so that a busy machine decides nothing.
        async with PushGuard(
            tasks, policy=policy, on_report=self.reports.append, drain_seconds=300, **options
        ) as guard:
            self.handler = DefaultRequestHandler(self.player, tasks, CARD, **guard.handler_options)
            async with aclosing(self.handler):
                yield

    async def run(self, name, script, version):
        self.player.scripts[name] = script
        request = message(name, TaskPushNotificationConfig(url=f"https://{HOOKS}/{name}"))
        self.tasks[f"/{name}"] = (await self.handler.on_message_send(request, speaking(version))).id

    async def outdated(self):
        """The receivers that do not know what GetTask says."""
        return [
            path
            for path, task_id in self.tasks.items()
            if knowledge(self.receivers[path].task)
            != knowledge(await self.handler.on_get_task(GetTaskRequest(id=task_id), speaking("1.0")))
        ]

    def losses(self):
        return {report.category for report in self.reports} - {Outcome.REGISTERED, Outcome.DELIVERED}

    async def _reply(self, request, writer):
        await asyncio.sleep(self.seconds)
        self.receivers[request.target].apply(json.loads(request.body))
        await no_content(request, writer)


@pytest.mark.parametrize("version", VERSIONS)
async def test_2000_chunks_reach_a_slower_receiver_whole(lab, version):
    async with (work := Workload(lab, 0.05)).serving():
        await work.run("chunks", [*chunks(2000, 0.002), DONE], version)
    assert (await work.outdated(), work.losses()) == ([], set())


async def test_100_tasks_that_end_just_before_a_shutdown_are_all_announced(lab):
    async with (work := Workload(lab, 0.2)).serving():
        script = [status("WORKING"), artifact("a", "result"), DONE]
        await asyncio.gather(*(work.run(str(number), script, VERSIONS[number % 2]) for number in range(100)))
    assert (await work.outdated(), work.losses()) == ([], set())
    assert len(lab.receiver.requests) < 150


async def test_a_task_of_12_mb_reaches_1_0_whole_and_0_3_without_what_does_not_fit(lab):
    script = [*(artifact(f"{number:02}", "x" * MB) for number in range(12)), DONE]
    async with (work := Workload(lab, 0.2)).serving():
        await asyncio.gather(*(work.run(version, script, version) for version in VERSIONS))
    assert (await work.outdated(), work.losses()) == (["/0.3"], {Outcome.PAYLOAD_TOO_LARGE})
    assert (work.receivers["/0.3"].states[-1], len(work.receivers["/0.3"].task.artifacts)) == ("COMPLETED", 10)


@pytest.mark.parametrize("is_durable", [False, True], ids=["events in memory", "events in the database"])
async def test_snapshots_from_a_database_that_is_being_written_to_repeat_no_chunk(lab, tmp_path, is_durable):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/tasks.db", connect_args={"timeout": 300})
    await (tasks := DatabaseTaskStore(engine)).initialize()
    script = [
        step for both in zip(chunks(40, 0.02, name="a"), chunks(40, 0.02, name="b"), strict=True) for step in both
    ]
    script = [step for n, each in enumerate(script) for step in ([each, status("WORKING")] if n % 8 == 0 else [each])]
    work = Workload(lab, 0.3)
    store = SqlStore(f"sqlite:///{tmp_path}/callbacks.db", keys=OLD) if is_durable else MemoryStore()
    try:
        async with work.serving(tasks, store=store):
            await asyncio.gather(*(work.run(str(n), [*script, DONE], VERSIONS[n % 3 == 0]) for n in range(9)))
        assert (await work.outdated(), work.losses()) == ([], set())
    finally:
        await engine.dispose()
    assert any("task" in receiver.kinds[1:] for receiver in work.receivers.values())
