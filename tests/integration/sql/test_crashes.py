"""Everything fails at once: replicas are killed, PostgreSQL crashes, and a receiver is down."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from itertools import groupby

from tests.integration.sql.conftest import HOST, SHAKY_HOST, SHAKY_RECEIVER
from tests.integration.sql.processes import delivery_id
from tests.lab.receiver import Receiver, no_content
from tests.unit.sql.sql_contract import sql, until

NAMES, EVENTS = [str(number) for number in range(50)], 100  # each name is two tasks
KILLED_AT, DATABASE_CRASHES_AT, ROLLED_AT, DOWN_FROM = range(10, 91, 10), 35, 55, 90


async def slowly(request, writer):
    """So that a kill finds requests under way."""
    await asyncio.sleep(0.005)
    await no_content(request, writer)


def numbers_in(request):
    match json.loads(request.body):
        case {"number": number}:
            return [number]
        case {"artifactUpdate": {"artifact": {"parts": parts}}}:
            return [int(part["text"]) for part in parts]
    return [EVENTS - 1]


async def test_10000_events_arrive_whole_and_in_order(postgres, url, receiver, start):
    shaky, shaky_is_up, published_twice = Receiver(SHAKY_HOST, reply=slowly), AsyncExitStack(), set()
    receiver.reply = slowly
    await shaky_is_up.enter_async_context(shaky.serving(SHAKY_RECEIVER))
    *replicas, spare = await asyncio.gather(*(start(guard=True) for _ in range(4)))  # all try to migrate
    await replicas[0].ask("register_both", NAMES, [SHAKY_HOST if int(name) % 5 == 0 else HOST for name in NAMES])

    def shares(number):
        """Every task moves to the next replica for each event."""
        return [NAMES[(index + number) % 3 :: 3] for index in range(3)]

    async def publish(index, number):
        try:
            await replicas[index].ask("send_both", shares(number)[index], number, number == EVENTS - 1)
        except json.JSONDecodeError:  # it was killed before it said that it had taken them
            published_twice.add(number)
            await spare.ask("send_both", shares(number)[index], number, False)

    for number in range(EVENTS):
        if number == DOWN_FROM:
            await shaky_is_up.aclose()
        publishing, victim = asyncio.gather(*(publish(index, number) for index in range(3))), number // 10 % 3
        await asyncio.sleep(number % 7 / 200)
        if number in KILLED_AT:
            replicas[victim].process.kill()
        if number == DATABASE_CRASHES_AT:
            await asyncio.to_thread(postgres.stop, crash=True)
            await asyncio.to_thread(postgres.start)
        await publishing
        if number == ROLLED_AT:
            await replicas[victim].terminate()
        if number in (*KILLED_AT, ROLLED_AT):
            replicas[victim], spare = spare, await start(guard=True) if number < max(KILLED_AT) else None

    async def the_outage_is_felt():
        return await sql(url, "SELECT count(waits_for) FROM callback_guard_registrations") != [(0,)]

    async def all_is_out():
        return await sql(url, "SELECT count(due_at) FROM callback_guard_registrations") == [(0,)]

    await until(the_outage_is_felt, 120)
    async with shaky.serving(SHAKY_RECEIVER):
        await until(all_is_out, 240)

    requests, applied = [*receiver.requests, *shaky.requests], defaultdict(list)
    for request in {delivery_id(request): request for request in requests}.values():  # as a receiver should
        applied[request.target].append(request)
    assert len(applied) == 2 * len(NAMES)
    for theirs in applied.values():
        runs = [(number, len([*run])) for number, run in groupby(n for each in theirs for n in numbers_in(each))]
        assert [number for number, _ in runs] == [*range(EVENTS)]
        assert {number for number, times in runs if times > 1} <= published_twice
        assert [int(each.headers["x-a2a-sequence"]) for each in theirs] == [*range(1, len(theirs) + 1)]
    tries = Counter(map(delivery_id, requests))
    assert 1 < max(tries.values()) <= 3
    assert len({(delivery_id(each), each.headers["x-a2a-sequence"], each.body) for each in requests}) == len(tries)
    await asyncio.gather(*(replica.ask("flush") for replica in replicas))
    for table, left in (
        ("events", 0),
        ("payloads", 0),
        ("failures", 0),
        ("registrations WHERE finished_at IS NULL", 0),
    ):
        assert await sql(url, f"SELECT count(*) FROM callback_guard_{table}") == [(left,)]
    print(f"{len(requests)} requests for {len(tries)} deliveries; tries: {Counter(tries.values())}")
