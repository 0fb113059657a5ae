"""PushGuard on SqlStore: a replica that never saw a task, and has no task store to ask, finishes its deliveries."""

import asyncio
import contextlib
import random

import pytest

from executor_client import Limits
from executor_client.delivery import courier
from executor_client.sql import SqlStore
from executor_client.sql.outbox.hold import WINDOW_EVENTS
from tests.integration.sql.in_process import cut_off
from tests.integration.sql.outbox_contract import WithReplicas, failures_of, rows
from tests.unit.client.guard_rig import caller
from tests.unit.client.workload import VERSIONS, Agent, Receiver, artifact, chunks, knowledge, status
from tests.unit.sql.sql_contract import OLD, until

DONE = status("COMPLETED")
ASKS = status("INPUT_REQUIRED", "which?")


def down(request):
    return 503


def up(request):
    return None


class TestDurableGuard(WithReplicas):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/callbacks.db"

    @pytest.fixture
    def start(self, world):
        receivers, dns = {}, {}

        async def start(tasks=None, **limits):
            agent = Agent(tasks, store=SqlStore(world.url, keys=OLD), limits=Limits(**limits), drain_seconds=0)
            agent.receivers, agent.internet.dns = receivers, dns
            return await world.enter_async_context(agent)

        return start

    async def recover(self, world, start, agent, receiver):
        await agent.flush()
        await world.crash(agent)
        receiver.refuses = up
        await world.pass_time(600)
        await (survivor := await start()).flush()
        return survivor

    @pytest.mark.parametrize("version", VERSIONS)
    @pytest.mark.parametrize("end", [[DONE], [ASKS], [RuntimeError("the executor failed")], []])
    async def test_all_that_was_taken_arrives_after_a_crash(self, world, start, version, end):
        agent, receiver = await start(), Receiver(refuses=down)
        script = [status("WORKING", step=1), *chunks(5), artifact("b", "x"), *end]
        with contextlib.suppress(RuntimeError):
            await agent.run(script, receiver, version)
        task_id = agent.reports[0].task_id
        expected = await agent.stored(task_id)
        survivor = await self.recover(world, start, agent, receiver)
        assert knowledge(receiver.task) == expected
        assert receiver.numbers == sorted(receiver.numbers)
        assert survivor.losses() == []

    async def test_a_push_returns_only_once_its_event_is_stored(self, start, url):
        agent, receiver, seen = await start(), Receiver(refuses=down), []
        push = agent.sender.send_notification

        async def counting(task_id, event):
            await push(task_id, event)
            seen.append(await rows(url, "events"))

        agent.sender.send_notification = counting
        await agent.run([*chunks(3), DONE], receiver)
        await until(lambda: asyncio.sleep(0, len(seen) == 5))
        assert seen == [1, 2, 3, 4, 5]

    async def test_a_task_without_a_callback_stores_nothing_and_sits_out_no_outage(self, start, url):
        agent = await start()
        await agent.run([*chunks(20), DONE])
        await agent.flush()
        assert await rows(url, "queues") == 0
        cut_off(agent)
        async with asyncio.timeout(10):  # less than a task with a callback would wait
            assert (await agent.stored(await agent.run([*chunks(20), DONE])))[0] == DONE.status.state

    async def test_for_0_3_only_the_latest_task_is_stored(self, start, url):
        agent = await start()
        await agent.run([*chunks(20), DONE], Receiver(refuses=down), "0.3")
        await agent.flush()
        assert await rows(url, "events") <= 2  # with the one that is being tried

    async def test_for_0_3_an_event_that_waits_for_its_last_attempt_is_not_lost(self, world, start):
        agent, receiver = await start(), Receiver(refuses=down)
        task_id = await agent.run([], receiver, "0.3")
        await agent.flush()
        await agent.run([DONE], task_id=task_id)
        survivor = await self.recover(world, start, agent, receiver)
        assert (receiver.numbers, receiver.states[-1], survivor.losses()) == ([1, 2], "COMPLETED", [])

    async def test_a_long_joined_request_that_may_have_arrived_keeps_its_id(self, world, start, monkeypatch):
        def takes_b_unnoticed(request):
            return 504 if b'"artifactId":"b"' in request.content else None

        agent, receiver = await start(), Receiver(refuses=down)
        others = [artifact("a", "x", append=number > 0) for number in range(460)]
        script = [*others, *chunks(600, name="b")]
        expected = await agent.stored(await agent.run(script, receiver))
        await agent.flush()
        await world.pass_time(600)
        monkeypatch.setattr(courier, "BEHIND_SECONDS", 0)
        receiver.refuses = takes_b_unnoticed
        await self.recover(world, start, agent, receiver)
        assert max(len(body["artifactUpdate"]["artifact"]["parts"]) for body in receiver.bodies[1:]) > WINDOW_EVENTS
        assert knowledge(receiver.task) == expected

    async def test_a_callback_that_is_made_anew_gets_what_came_before(self, start):
        agent, old, new = await start(), Receiver(), Receiver()
        task_id = await agent.run([*chunks(3), ASKS], old)
        await agent.flush()
        await agent.configs.delete_info(task_id, caller())
        config = agent.config(new)
        config.id = "1"
        await agent.configs.set_info(task_id, config, caller())
        await agent.run([artifact("text", "more", append=True), DONE], task_id=task_id)
        await agent.flush()
        assert knowledge(new.task) == await agent.stored(task_id)

    @pytest.mark.parametrize("version", VERSIONS)
    async def test_a_task_that_goes_on_at_another_replica_keeps_its_order(self, world, start, version):
        first, receiver = await start(), Receiver(refuses=down)
        second = await start(first.tasks)
        task_id = await first.run([*chunks(3), ASKS], receiver, version)
        await first.flush()
        await second.run([status("WORKING"), artifact("text", "more", append=True), DONE], task_id=task_id)
        await second.flush()
        receiver.refuses = up
        await world.pass_time(600)
        await first.flush()
        assert knowledge(receiver.task) == await first.stored(task_id)
        assert [state for state in receiver.states if state not in ("SUBMITTED", "WORKING")] == [
            "INPUT_REQUIRED",
            "COMPLETED",
        ]

    async def test_a_late_callback_gets_what_came_before_it(self, world, start):
        agent, receiver = await start(), Receiver(refuses=down)
        task_id = await agent.run([*chunks(3), ASKS])
        await agent.flush()
        await agent.run([artifact("text", "more", append=True), status("WORKING")], receiver, task_id=task_id)
        await until(lambda: asyncio.sleep(0, receiver.attempts))
        expected = await agent.stored(task_id)
        await self.recover(world, start, agent, receiver)
        assert knowledge(receiver.task) == expected

    async def test_the_end_makes_up_for_what_a_full_queue_dropped(self, world, start):
        agent, receiver = await start(queue_events=4), Receiver(refuses=down)
        expected = await agent.stored(await agent.run([*chunks(20), DONE], receiver))
        await self.recover(world, start, agent, receiver)
        assert "overflow" in [category for category, *_ in agent.losses()]
        assert knowledge(receiver.task) == expected

    async def test_a_resend_never_takes_a_receiver_back(self, start):
        agent, receiver = await start(), Receiver(refuses=lambda request: 401)
        expected = await agent.stored(await agent.run([status("WORKING"), *chunks(2), DONE], receiver))
        await agent.flush()
        *earlier, end = await failures_of(agent.store)
        assert (end.last, len(earlier)) == (True, 4)
        receiver.refuses = up
        for failures in ([end], earlier):
            await agent.store.resend([failure.delivery_id for failure in failures])
            await agent.flush()
            assert knowledge(receiver.task) == expected
        assert [category for category, *_ in agent.losses()][-4:] == ["superseded"] * 4

    @pytest.mark.parametrize("seed", range(6))
    async def test_whatever_fails_on_the_way_a_resend_at_most_makes_the_receiver_whole(self, world, start, seed):
        rng = random.Random(seed)
        agent = await start(payload_bytes=3000)
        receiver = Receiver(refuses=lambda request: rng.choice([None, None, 503, 504]))
        script = [*chunks(8, size=300), status("WORKING"), artifact("big", *["x" * 900] * 5), DONE]
        expected = await agent.stored(await agent.run(script, receiver))
        while await rows(world.url, "queues WHERE done_through < last_position"):
            await world.crash(agent)
            await world.pass_time(600)
            await (agent := await start(payload_bytes=3000)).flush()
        assert max(map(len, receiver.attempts.values())) <= 3
        assert all(len({r.content for r in attempts}) == 1 for attempts in receiver.attempts.values())
        receiver.refuses = up
        await agent.store.resend([failure.delivery_id for failure in await failures_of(agent.store)])
        await agent.flush()
        assert knowledge(receiver.task) == expected
