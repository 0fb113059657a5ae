import asyncio
import tracemalloc

import pytest

from executor_client import Caller, Outcome
from executor_client.delivery import backlog
from tests.unit.client.guard_rig import caller
from tests.unit.client.rig import HOST, Rig
from tests.unit.client.workload import HANG, Agent, Receiver, artifact, status

KB = b"x" * 1000


async def publish(rig, task_id, bodies, final=None):
    """As an executor does, which lets other work run between its events."""
    for body in bodies:
        rig.publish(task_id, body, final=body == final)
        await asyncio.sleep(0.001)


async def test_the_defaults_hold_256_events_and_16_mib_for_a_slow_receiver(rig):
    await rig.register()
    rig.delays[HOST] = 1
    await publish(rig, "task", [b"x" * 65536] * 256)
    await rig.flush()
    assert rig.outcomes() == [Outcome.DELIVERED] * 256


@pytest.mark.parametrize("limit", [{"queue_events": 4}, {"queue_bytes": 4500}])
async def test_the_oldest_progress_events_go_and_the_final_one_stays(clock, limit):
    async with Rig(clock, **limit) as rig:
        await rig.register()
        rig.delays[HOST] = 1
        await publish(rig, "task", [KB + b"%d" % n for n in range(10)], final=KB + b"9")
    assert [body.removeprefix(KB) for body in rig.bodies()] == [b"0", b"7", b"8", b"9"]
    assert [report.config_id for report in rig.reports if report.category == Outcome.OVERFLOW] == ["config"] * 6
    assert rig.numbers() == [1, 8, 9, 10]


async def test_another_tasks_flood_does_not_push_out_a_final_event(clock):
    async with Rig(clock, queue_bytes=5000) as rig:
        rig.delays = {HOST: 1, "flood.example": 1}
        await rig.register()
        await rig.register("flood", host="flood.example")
        await publish(rig, "task", [b"first", KB], final=KB)
        await publish(rig, "flood", [KB] * 50)
    assert rig.bodies() == [b"first", KB]
    assert Outcome.OVERFLOW in rig.outcomes()


async def test_an_event_counts_once_for_all_its_callbacks(clock):
    async with Rig(clock, queue_bytes=20_000) as rig:
        for number in range(16):
            await rig.register(config_id=str(number))
        await publish(rig, "task", [KB * 10])
    assert rig.outcomes() == [Outcome.DELIVERED] * 16


async def test_final_events_have_a_ceiling_of_their_own(clock, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_FINAL_BYTES", 8500)
    async with Rig(clock, queue_bytes=1000) as rig:
        rig.delays[HOST] = 1
        for task_id in "abcde":
            await rig.register(task_id)
            await publish(rig, task_id, [KB], final=KB)
    assert rig.outcomes() == [Outcome.OVERFLOW] * 2 + [Outcome.DELIVERED] * 3


async def test_only_the_caller_that_fills_the_memory_pays(clock):
    async with Rig(clock, queue_bytes=100_000, drain_seconds=60) as rig:
        rig.delays = {HOST: 1, "hang.example": 1000}
        await rig.register()
        await publish(rig, "task", [KB] * 20)  # the oldest of all, and more than any one task of the other caller
        for task_id in map(str, range(50)):
            await rig.register(task_id, host="hang.example", caller=Caller("mallory"))
            await publish(rig, task_id, [KB] * 10)
    assert rig.bodies() == [KB] * 20
    assert Outcome.OVERFLOW in rig.outcomes()


@pytest.mark.parametrize("limit", [{"queue_events": 4}, {"queue_bytes": 10_000}])
async def test_send_waits_for_a_receiver_that_makes_progress_even_through_a_retry(clock, limit):
    bodies = [KB + b"%d" % n for n in range(40)]
    async with Rig(clock, drain_seconds=100, **limit) as rig:
        await rig.register()
        rig.delays[HOST], rig.replies = 5, [204, 503]
        for body in bodies:
            await rig.send("task", body, final=body is bodies[-1])
    assert list(dict.fromkeys(rig.bodies())) == bodies


async def test_send_from_many_tasks_at_once_loses_nothing(clock):
    async def run(task_id):
        await rig.register(task_id)
        for _ in range(3):
            await rig.send(task_id, KB * 10)

    async with Rig(clock, queue_bytes=100_000) as rig:
        rig.delays[HOST] = 1
        await asyncio.gather(*map(run, map(str, range(50))))
    assert rig.outcomes() == [Outcome.DELIVERED] * 150


async def test_send_does_not_wait_for_the_memory_that_another_tasks_hanging_receiver_holds(clock):
    async with Rig(clock, queue_bytes=50_000, drain_seconds=0) as rig:
        rig.delays["hang.example"] = 1000
        await rig.register("hanging", host="hang.example")
        await rig.register()
        for _ in range(100):
            await rig.send("hanging", KB)
        start = clock()
        for _ in range(20):
            await rig.send("task", KB * 5)
            await asyncio.sleep(0.01)
        assert (clock() - start, len(rig.bodies())) == (pytest.approx(0.2), 20)


async def test_send_loses_nothing_when_a_slot_is_taken_back_for_another_caller(clock):
    async def run(task_id):
        await rig.register(task_id)
        for _ in range(12):
            await rig.send(task_id, KB)

    async with Rig(clock, queue_events=4, drain_seconds=100) as rig:
        rig.delays[HOST] = 1.9
        await rig.register("other", host="other.example", caller=Caller("bob"))
        asyncio.get_running_loop().call_later(4, rig.publish, "other", KB)
        await asyncio.gather(*map(run, "abcd"))
    assert (rig.outcomes("retry"), rig.outcomes()) == ([Outcome.TIMEOUT], [Outcome.DELIVERED] * 49)


@pytest.mark.parametrize(("trouble", "seconds"), [("hang", 15), ("none", 0)])
async def test_send_does_not_wait_for_what_makes_no_progress(clock, trouble, seconds):
    async with Rig(clock, queue_events=4, drain_seconds=0) as rig:
        await rig.register()
        rig.delays[HOST] = 1000 * (trouble == "hang")
        for _ in range(50):
            await rig.send("task", KB)
        assert clock() == pytest.approx(seconds, abs=0.2)
    assert (Outcome.OVERFLOW in rig.outcomes()) == (trouble != "none")


async def test_what_is_counted_for_many_small_tasks_is_what_they_take(clock):
    tasks = list(map(str, range(300)))
    async with Rig(clock, drain_seconds=0) as rig:
        rig.delays[HOST] = 1000
        tracemalloc.start()
        try:
            for task_id in tasks:
                await rig.register(task_id)
            registered = tracemalloc.get_traced_memory()[0]
            for task_id in tasks:
                rig.publish(task_id, bytes(1000), final=True)
            await asyncio.sleep(0.5)
            taken = tracemalloc.get_traced_memory()[0] - registered
        finally:
            tracemalloc.stop()
        assert taken < 1.1 * rig.store.bytes_in_memory


async def test_a_large_task_is_held_once_for_all_its_callbacks(clock):
    async with Agent(drain_seconds=0) as agent:
        task_id = await agent.run([artifact("a", "x" * 4_000_000), status("INPUT_REQUIRED")])
        for _ in range(16):
            await agent.configs.set_info(task_id, agent.config(Receiver(HANG)), caller())
        agent.internet.dns.clear()
        tracemalloc.start()
        try:
            await agent.run([status("COMPLETED")], task_id=task_id)
            await agent.flush()
            taken = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert (agent.store.events_in_memory, taken < 9_000_000) == (16, True)
        assert 4_000_000 < agent.store.bytes_in_memory < 4_100_000
