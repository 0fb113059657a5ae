"""A receiver that answers ends up knowing what GetTask would tell it: a seeded property, on a virtual clock.

Set PROMISE_SEEDS to try more.
"""

import asyncio
import os
import random
from itertools import pairwise

import pytest
from a2a import plugins
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler

from executor_client import Limits
from tests.unit.client.workload import VERSIONS, Agent, Receiver, SlowTasks, artifact, knowledge, speaking, status

SEEDS = range(int(os.environ.get("PROMISE_SEEDS", "18")))
LIMITS = [{}, {}, {"queue_events": 5}, {"queue_bytes": 6000}, {"payload_bytes": 2500}, {"concurrency": 1}]


def a_turn(draw, started, ending):
    script, pace = [status("WORKING")], draw.choice([0, 0.01, 0.3])
    for number in range(draw.choice([2, 10, 25])):
        name, texts = (
            draw.choice("aaabc"),
            [f"{number}é".ljust(draw.choice([0, 400])) for _ in range(draw.randint(1, 2))],
        )
        metadata = {draw.choice("xy"): number} if draw.random() < 0.2 else {}
        if draw.random() < 0.25:
            script.append(status("WORKING", f"step {number}", **metadata))
        else:
            script.append(artifact(name, *texts, append=name in started and draw.random() < 0.9, **metadata))
            started.add(name)
        script.append(draw.uniform(0, 2 * pace))
    return [*script, status(ending, ending.lower())]


def a_receiver(draw, *, is_failing):
    """Even one that keeps failing does answer in the end. Some accept no large body."""
    slowest, largest = draw.choice([0.01, 0.3, 4]), draw.choice([10**6, 10**6, 4000])

    def refuses(request):
        if len(request.content) > largest and b'"kind"' not in request.content:
            return 413
        is_first_attempt = len(receiver.attempts[request.headers["X-A2A-Delivery-Id"]]) == 1
        if is_failing() or (is_first_attempt and draw.random() < 0.1):
            return draw.choice([503, 504])
        return None

    receiver = Receiver(lambda: draw.uniform(0, slowest), refuses)
    return receiver


async def a_task(agent, draw, name, versions, *, loses_events):
    started, failing_until = set(), asyncio.get_running_loop().time() + loses_events * 30
    receivers = [a_receiver(draw, is_failing=lambda: asyncio.get_running_loop().time() < failing_until) for _ in "12"]
    interruptions = draw.sample(["INPUT_REQUIRED", "AUTH_REQUIRED"], draw.randint(0, 2))
    endings = [*interruptions, draw.choice(["COMPLETED", "FAILED"])]
    turns = [a_turn(draw, started, ending) for ending in endings]
    turns[-1][-1:-1] = [0.5, *[60] * loses_events]

    task_id = await agent.run(turns[0], receivers[0], draw.choice(versions), name=name, wait=False)
    await asyncio.sleep(draw.uniform(0, 0.4))
    await agent.configs.set_info(task_id, agent.config(receivers[1]), speaking(draw.choice(versions), name))
    for ending, turn in zip(endings, turns[1:], strict=False):
        while (await agent.stored(task_id, name))[1] != [ending.lower()]:  # noqa: ASYNC110
            await asyncio.sleep(1)
        await asyncio.sleep(0.5)
        await agent.run(turn, task_id=task_id, name=name, wait=False)
    await asyncio.sleep(900)
    return task_id, name, receivers, [] if loses_events else endings


@pytest.mark.parametrize("seed", SEEDS)
async def test_every_receiver_ends_up_with_every_artifact_whole_and_the_last_state(clock, seed):
    random.seed(seed)  # for the backoff
    draw, limits = random.Random(seed), LIMITS[seed % len(LIMITS)]
    loses_events, has_outage = draw.random() < 0.3, draw.random() < 0.3
    options = {
        "tasks": SlowTasks(lambda: draw.uniform(0, 0.01)) if draw.random() < 0.5 else None,
        "kind": draw.choice([DefaultRequestHandler, DefaultRequestHandler, LegacyRequestHandler]),
        "plugins": plugins.sequential(*[plugins.PushPlugin()] * (draw.random() < 0.2)),
        "limits": Limits(**limits),
    }
    versions = ["1.0"] if "payload_bytes" in limits else VERSIONS  # 0.3 has no way to send a task in pieces
    async with Agent(**options) as agent:
        for seconds, down in ((1, has_outage), (20, False)):
            asyncio.get_running_loop().call_later(seconds, setattr, agent.store, "down", down)
        names = draw.choices(["alice", "bob"], k=3)
        tasks = await asyncio.gather(*(a_task(agent, draw, n, versions, loses_events=loses_events) for n in names))

        for task_id, name, receivers, endings in tasks:
            assert [state for state in receivers[0].states if state in endings] == endings
            for receiver in receivers:
                assert knowledge(receiver.task) == await agent.stored(task_id, name)
                assert all(earlier < later for earlier, later in pairwise(receiver.numbers))
                assert max(map(len, receiver.attempts.values())) <= 3
            assert not await agent.store.list(task_id)
        assert max(len(request.content) for request in agent.internet.requests) <= options["limits"].payload_bytes
        assert loses_events or agent.losses() == []
        assert agent.store.bytes_in_memory == 0
