"""How many deliveries run at once, and whose."""

import asyncio
import os
import random

import pytest

from executor_client import Caller, Outcome
from tests.unit.client.rig import ALICE, HOST, Rig

FOREVER = 1000
MALLORY = Caller("mallory")


async def load(rig, hosts, tasks, seconds, events=1, caller=ALICE):
    """Each task gets a callback at each host."""
    for task in range(tasks):
        for host in hosts:
            rig.delays[host] = seconds
            await rig.register(f"{hosts[0]}{task}", host, host, caller)
    for task in list(range(tasks)) * events:
        rig.publish(f"{hosts[0]}{task}", b"{}")


async def wait_for_delivery(rig, host):
    """The seconds until a new event reaches this host."""
    await rig.register("healthy", host=host)
    start, before = rig.clock(), len(rig.bodies(host))
    rig.publish("healthy", b"{}")
    while len(rig.bodies(host)) == before:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return rig.clock() - start


def hosts(number, name="host"):
    return [f"{name}{n}.example" for n in range(number)]


async def test_four_deliveries_run_at_once(rig):
    await load(rig, hosts(8), tasks=5, seconds=1)
    await rig.flush()
    assert (rig.peak[None], len(rig.arrivals)) == (4, 40)


async def test_a_higher_concurrency_gives_no_task_more_than_four(clock):
    async with Rig(clock, concurrency=10) as rig:
        await load(rig, hosts(16), tasks=3, seconds=1, events=2)
        await rig.flush()
    assert rig.peak.pop(None) == 10
    assert max(rig.peak.values()) == 4


async def test_no_slot_is_held_during_backoff(clock):
    async with Rig(clock, concurrency=1) as rig:
        rig.replies = [503]
        await load(rig, hosts(1), tasks=1, seconds=0)
        await asyncio.sleep(0.1)
        assert await wait_for_delivery(rig, HOST) < 0.05


@pytest.mark.parametrize("hanging", [4, 16])
async def test_hanging_hosts_never_delay_a_known_healthy_one(rig, hanging):
    await wait_for_delivery(rig, HOST)
    await load(rig, hosts(hanging), tasks=3, seconds=FOREVER, events=10)
    for _ in range(40):
        await asyncio.sleep(3.3)
        assert await wait_for_delivery(rig, HOST) < 0.05


async def test_hosts_known_to_hang_leave_a_slot_for_a_new_one(rig):
    await load(rig, hosts(4), tasks=3, seconds=FOREVER, events=10)
    await asyncio.sleep(40)
    assert await wait_for_delivery(rig, HOST) < 0.05


async def test_a_slow_host_still_gets_its_turn_beside_busy_ones(rig):
    rig.delays[HOST] = 3
    await wait_for_delivery(rig, HOST)
    await rig.flush()
    await load(rig, hosts(4), tasks=5, seconds=0.5, events=20)
    await asyncio.sleep(5)
    assert await wait_for_delivery(rig, HOST) < 1.1


async def answer_once_then_hang(rig, hosts_a_task, tasks, caller):
    for seconds, events in ((0, 1), (FOREVER, 5)):
        for task in range(tasks):
            await load(rig, hosts(hosts_a_task, f"task{task}-"), 1, seconds, events, caller)
            await asyncio.sleep(0.001)
        if not seconds:
            await rig.flush()


@pytest.mark.parametrize(("hosts_a_task", "tasks"), [(1, 2), (1, 40), (16, 1), (16, 10)])
@pytest.mark.parametrize("concurrency", [2, 4, 32])
async def test_whatever_one_callers_hosts_do_another_waits_under_a_second(clock, hosts_a_task, tasks, concurrency):
    async with Rig(clock, concurrency=concurrency, drain_seconds=0) as rig:
        await answer_once_then_hang(rig, hosts_a_task, tasks, MALLORY)
        for number, pause in enumerate([0, 0, 3, 14, 70, 9, 100]):
            await asyncio.sleep(pause)
            assert await wait_for_delivery(rig, f"new{number // 2}.example") < 1
    assert rig.peak[None] <= concurrency


@pytest.mark.parametrize("seed", range(4))
async def test_that_holds_for_receivers_that_change_their_ways_at_random(clock, seed):
    draw = random.Random(seed)
    async with Rig(clock, drain_seconds=0) as rig:
        await load(rig, hosts(4), tasks=4, seconds=0, events=50, caller=MALLORY)
        rig.delays[HOST] = draw.choice([0, 0.3, 3])
        for _ in range(15):
            rig.delays |= {host: draw.choice([0.1, 0.5, 1.9, 14, FOREVER]) for host in hosts(4)}
            await asyncio.sleep(draw.choice([4, 16, 70]))
            assert await wait_for_delivery(rig, HOST) < 1
        await asyncio.sleep(4)
    ends = [
        (each.category, each.attempts) for each in rig.reports if (each.task_id, each.stage) == ("healthy", "delivery")
    ]
    assert ends == [(Outcome.DELIVERED, 1)] * 15


async def test_an_attempt_that_was_cut_short_is_retried_and_a_last_one_is_never_cut(clock):
    async with Rig(clock, attempts=2, drain_seconds=100) as rig:
        await load(rig, hosts(4), tasks=1, seconds=1.9, events=3, caller=Caller("bob"))
        await asyncio.sleep(2)
        for _ in range(10):
            assert await wait_for_delivery(rig, HOST) < 1
            await asyncio.sleep(0.3)
    assert rig.outcomes("retry") == [Outcome.TIMEOUT]
    assert rig.outcomes() == [Outcome.DELIVERED] * 22


async def test_one_callers_hosts_do_not_hold_up_anothers_callback_on_the_same_task(clock):
    async with Rig(clock, concurrency=16, drain_seconds=0) as rig:
        for host in hosts(8):
            rig.delays[host] = FOREVER
            await rig.register("healthy", host, host, MALLORY)
        rig.publish("healthy", b"{}")
        await asyncio.sleep(1)
        assert await wait_for_delivery(rig, HOST) < 1
    assert rig.peak["/healthy"] == 4


@pytest.mark.parametrize("hosts_a_task", [1, 16])
@pytest.mark.parametrize("answering", [0, 1, 10])
async def test_among_one_callers_tasks_ten_that_hang_delay_a_healthy_one_by_under_a_minute(
    clock, hosts_a_task, answering
):
    async with Rig(clock, drain_seconds=0) as rig:
        await answer_once_then_hang(rig, hosts_a_task, answering, ALICE)
        for task in range(answering, 10):
            await load(rig, hosts(hosts_a_task, f"task{task}-"), 1, FOREVER, 5)
            await asyncio.sleep(0.001)
        await rig.register("healthy")
        rig.delays[HOST] = 0.1
        for _ in range(3):
            for _ in range(10):
                rig.publish("healthy", b"{}")
            await asyncio.sleep(50)
            assert len(rig.bodies()) % 10 == 0
        assert len(rig.bodies()) == 30


async def test_a_task_keeps_its_turn_when_its_host_turns_out_prompt(rig):
    await load(rig, hosts(1), tasks=20, seconds=0.1, events=2)
    await rig.flush()
    assert len({request.url.path for request in rig.internet.requests[:20]}) == 20


async def test_of_several_ends_that_of_the_task_which_has_waited_longest_goes_first(clock):
    async with Rig(clock, concurrency=1) as rig:
        await load(rig, hosts(1), tasks=4, seconds=1)
        await asyncio.sleep(0.5)
        for task in (3, 2, 1):
            rig.publish(f"host0.example{task}", b"end", final=True)
            await asyncio.sleep(0.1)
    assert [request.url.path[-1] for request in rig.internet.requests[:4]] == [*"0123"]


async def test_an_end_goes_before_the_progress_of_other_tasks(rig):
    await load(rig, hosts(1), tasks=100, seconds=0.5, events=3)
    await rig.register("ending", host="host0.example")
    await asyncio.sleep(2)
    rig.publish("ending", b"end", final=True)
    await asyncio.sleep(0.6)
    assert b"end" in rig.bodies("host0.example")


@pytest.mark.parametrize(("tasks", "warnings"), [(3, 0), (40, 1)])
async def test_the_log_says_once_that_slots_are_short(rig, caplog, tasks, warnings):
    await load(rig, hosts(1), tasks, seconds=1, events=5)
    await rig.flush()
    assert caplog.text.count("Limits(concurrency=") == warnings


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAIRNESS_SEEDS", "6"))))
async def test_any_mix_of_callers_keeps_to_the_limits_and_leaves_nobody_waiting(clock, seed):
    draw, expected = random.Random(seed), 0
    concurrency = draw.choice([1, 2, 4, 4, 9])
    async with Rig(clock, concurrency=concurrency, attempts=draw.choice([1, 3, 3])) as rig:
        callbacks = {str(task): draw.sample(hosts(8), draw.choice([1, 1, 2, 6])) for task in range(8)}
        for task_id, its_hosts in callbacks.items():
            for host in its_hosts:
                await rig.register(task_id, host, host, Caller(draw.choice("abcde"[: 1 + seed % 5])))
        for task_id in draw.choices(list(callbacks), k=25):
            rig.delays[draw.choice(hosts(8))] = draw.choice([0, 0.1, 1, 3, FOREVER])
            rig.publish(task_id, b"{}")
            expected += len(callbacks[task_id])
            await asyncio.sleep(draw.choice([0, 0.1, 2]))
        async with asyncio.timeout(50_000):
            await rig.settle()
    assert rig.peak.pop(None) <= concurrency
    assert max(rig.peak.values()) <= 4
    assert len(rig.outcomes()) == expected
    assert set(rig.outcomes()) <= {Outcome.DELIVERED, Outcome.TIMEOUT}
