"""The store gets back to work after a burst or an outage, and takes registrations meanwhile."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from sqlalchemy import func, select

from executor_client import CallbackClient, Caller, Outcome
from executor_client.sql import SqlStore, database
from executor_client.sql.schema import callbacks
from executor_client.store import StoreUnavailable
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.sql.sql_contract import OLD, fill, sql, statements_of, until

TASKS = [str(number) for number in range(10_000)]


@pytest.fixture(params=["sqlite", "postgresql"])
def either(request, url, tmp_path):
    return url if request.param == "postgresql" else f"sqlite:///{tmp_path}/callbacks.db"


async def finished(url):
    [(number,)] = await sql(url, select(func.count(callbacks.c.finished_at)))
    return number


async def test_10000_tasks_end_at_once_while_registrations_go_on(either):
    async with SqlStore(either, keys=OLD) as store:
        await fill(either, map(callback, TASKS))
        sent = statements_of(store)
        ending = asyncio.gather(*map(store.finish, TASKS))
        await asyncio.sleep(0)
        assert await store.put(callback("meanwhile"), LIMIT)
        assert not ending.done()
        await ending
    assert await finished(either) == len(TASKS)
    assert len(sent) < 30


async def test_a_queue_of_registrations_is_no_outage_and_holds_up_no_read(either, monkeypatch):
    async with SqlStore(either, keys=OLD) as store:
        monkeypatch.setattr(database, "DEADLINE", 2)
        lock = database._lock

        async def slow_lock(connection, digest):
            await lock(connection, digest)
            await asyncio.sleep(0.2)

        monkeypatch.setattr(database, "_lock", slow_lock)
        # Either queue takes longer than the deadline.
        puts = [asyncio.create_task(store.put(callback(t), LIMIT)) for t in TASKS[: 15 if "sqlite" in either else 60]]
        await puts[0]
        assert await store.list("0") == [callback("0")]
        assert not puts[-1].done()
        assert all(await asyncio.gather(*puts))


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
async def test_10000_tasks_that_ended_in_an_outage_clear_once_it_is_over(postgres, url, monkeypatch, outage):
    failures = Counter()

    async def finish(task):
        while True:
            with suppress(StoreUnavailable):
                return await store.finish(task)
            failures[task] += 1
            await asyncio.sleep(1)

    async def all_have_failed():
        return len(failures) == len(TASKS)

    async with SqlStore(url, keys=OLD) as store:
        await fill(url, map(callback, TASKS))
        with getattr(postgres, outage)(), monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 1)
            ending = asyncio.gather(*map(finish, TASKS))
            await until(all_have_failed)
        assert await store.put(callback("meanwhile"), LIMIT)
        await asyncio.wait_for(ending, 60)
    assert await finished(url) == len(TASKS)


async def test_a_call_that_failed_in_the_queue_is_not_carried_out_later(postgres, url, monkeypatch):
    async with SqlStore(url, keys=OLD) as store:
        await store.put(callback(), LIMIT)
        with postgres.frozen():
            ahead = [store.delete(callback("other").key), *(store.put(callback(task), LIMIT) for task in "abcde")]
            ahead = asyncio.gather(*ahead)
            await asyncio.sleep(0.05)
            with monkeypatch.context() as patch:
                patch.setattr(database, "DEADLINE", 0.1)
                for call in (store.delete(callback().key), store.put(callback(token="late"), LIMIT)):
                    with pytest.raises(StoreUnavailable):
                        await call
        await ahead
        await store.delete(callback("other").key)
        await store.put(callback(config_id="last"), LIMIT)
        assert await store.get(callback().key) == callback()


async def test_a_client_clears_10000_ends(either):
    async def anyone(caller, task_id):
        return True

    store, reports = SqlStore(either, keys=OLD), []
    async with CallbackClient(anyone, store=store, on_report=reports.append) as client:
        await fill(either, map(callback, TASKS))
        for task in TASKS:
            client.end(task)
        await client.registry.put(Caller("alice"), "meanwhile", "config", "https://45.33.10.1/")
        await asyncio.wait_for(client.flush(), 60)
    assert [report.category for report in reports] == [Outcome.REGISTERED]
    assert await finished(either) == len(TASKS)
