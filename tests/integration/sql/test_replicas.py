"""Replicas as processes, sharing a real PostgreSQL and delivering to a real receiver."""

import asyncio
import json
from collections import Counter

from tests.integration.sql.conftest import HOST, RECEIVER
from tests.lab.receiver import no_content
from tests.unit.sql.sql_contract import until


class Gate:
    """A receiver's reply. While it is shut, events pile up."""

    def __init__(self, receiver):
        self.opened = asyncio.Event()
        receiver.reply = self

    async def __call__(self, request, writer):
        await self.opened.wait()
        await no_content(request, writer)


def numbers(requests):
    return [json.loads(request.body)["number"] for request in requests]


async def arrival(receiver, is_awaited=lambda: True):
    async def arrived():
        return receiver.requests and is_awaited()

    await until(arrived)


async def test_the_cap_and_ownership_hold_when_processes_race(start):
    replicas = dict(zip(("alice", "bob", "carol"), await asyncio.gather(start(), start(), start()), strict=True))
    configs = [str(n) for n in range(16)]
    for task in "abcde":
        races = (each.ask("race", owner, task, configs, f"https://{HOST}/{owner}") for owner, each in replicas.items())
        answers = await asyncio.gather(*races)
        assert Counter(answer for each in answers for answer in each) == {"registered": 16, "too_many_callbacks": 32}
        for owner, theirs in zip(replicas, answers, strict=True):
            kept = [config for config, answer in zip(configs, theirs, strict=True) if answer == "registered"]
            assert await replicas["alice"].ask("list", owner, task) == dict.fromkeys(kept, f"https://{HOST}/{owner}")


async def test_a_delete_on_one_replica_stops_what_another_has_queued(receiver, start):
    gate, (one, another) = Gate(receiver), await asyncio.gather(start(), start())
    for config in ("deleted", "kept"):
        await one.ask("register", "alice", "task", config, f"https://{HOST}/{config}")
    await another.ask("publish", ["task"], [*range(20)])
    await arrival(receiver)
    await one.ask("delete", "mallory", "task", "kept")
    await one.ask("delete", "alice", "task", "deleted")
    gate.opened.set()
    assert (await one.ask("flush"))["delivery deleted"] >= 19
    await arrival(receiver, lambda: b'"number": 19' in receiver.requests[-1].body)
    assert numbers(r for r in receiver.requests if r.target == "/kept") == [*range(20)]
    assert numbers(r for r in receiver.requests if r.target == "/deleted") in ([], [0])  # which was under way


async def test_an_end_from_one_replica_waits_for_anothers_queue(receiver, start):
    gate, (running, cancelling) = Gate(receiver), await asyncio.gather(start(), start())
    await running.ask("register", "alice", "task", "a", f"https://{HOST}/")
    await running.ask("publish", ["task"], [0, 1, 2])
    await arrival(receiver)
    await cancelling.ask("publish", ["task"], [3], 3)
    await cancelling.ask("flush")
    await running.ask("publish", ["task"], [4])
    await running.terminate()
    gate.opened.set()
    assert (await running.drained())["delivery delivered"] >= 1
    await arrival(receiver, lambda: len(receiver.requests) == 4)
    await cancelling.ask("flush")
    assert numbers(receiver.requests) == [0, 1, 2, 3]
    assert await cancelling.ask("list", "alice", "task") == {}


async def test_a_stored_callback_is_judged_by_the_policy_of_the_replica_that_sends(receiver, start):
    policies = [{}, {"deny_cidrs": [RECEIVER]}, {"partners": [{"host": "other.example"}]}]
    yesterday, *today = await asyncio.gather(*(start(**policy) for policy in policies))
    for task in ("operator_denied", "not_partner", "allowed"):
        assert await yesterday.ask("register", "alice", task, "a", f"https://{HOST}/") == "registered"
    for replica, category in zip(today, ("operator_denied", "not_partner"), strict=True):
        await replica.ask("publish", [category], [0])
        assert await replica.ask("flush") == {f"delivery {category}": 1}
    await yesterday.ask("publish", ["allowed"], [1])
    await yesterday.ask("flush")
    assert numbers(receiver.requests) == [1]
