"""The store gets back to work after a burst or an outage, and takes registrations meanwhile."""

import asyncio

import pytest
from sqlalchemy import func, select

from executor_client import CallbackClient, Caller, Outcome
from executor_client.core.callbacks import StoreUnavailable
from executor_client.sql import SqlStore, database, transaction
from executor_client.sql.transaction import Transaction
from tests.unit.client.rig import anyone
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.sql.sql_contract import OLD, callbacks, fill, sql, transactions_of, until

TASKS = [str(number) for number in range(10_000)]


@pytest.fixture(params=["sqlite", "postgresql"])
def either(request, url, tmp_path):
    return url if request.param == "postgresql" else f"sqlite:///{tmp_path}/callbacks.db"


async def finished(url):
    [(number,)] = await sql(url, select(func.count(callbacks.c.finished_at)))
    return number


async def test_a_call_that_failed_in_the_queue_is_not_carried_out_later(postgres, url, monkeypatch):
    async with SqlStore(url, keys=OLD) as store:
        await store.put(callback(), LIMIT)
        with postgres.frozen(), monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 0.3)
            ahead = asyncio.create_task(store.delete(callback("other").key))
            await asyncio.sleep(0.05)
            calls = ahead, store.delete(callback().key), store.put(callback(token="late"), LIMIT)
            failures = await asyncio.gather(*calls, return_exceptions=True)
            assert all(isinstance(each, StoreUnavailable) for each in failures)
        await store.put(callback(config_id="last"), LIMIT)
        assert await store.get(callback().key) == callback()


async def end_all(client, url):
    await fill(url, map(callback, TASKS))
    for task in TASKS:
        client.end(task)


async def test_10000_tasks_end_at_once_while_registrations_go_on(either):
    store, reports = SqlStore(either, keys=OLD), []
    async with CallbackClient(anyone, store=store, on_report=reports.append) as client:
        batches = transactions_of(store)
        await end_all(client, either)
        await client.registry.put(Caller("alice"), "meanwhile", "config", "https://45.33.10.1/")
        await asyncio.wait_for(client.flush(), 60)
    assert [report.category for report in reports] == [Outcome.REGISTERED]
    assert (await finished(either), len(batches) < 50) == (len(TASKS), True)


async def test_a_queue_of_registrations_is_no_outage_and_holds_up_no_read(either, monkeypatch):
    async with SqlStore(either, keys=OLD) as store:
        monkeypatch.setattr(database, "DEADLINE", 2)
        monkeypatch.setattr(transaction, "BATCH", 1)
        begin = Transaction.begin

        async def slowly(*arguments):
            await begin(*arguments)
            await asyncio.sleep(0.2)

        monkeypatch.setattr(Transaction, "begin", slowly)
        puts = [
            asyncio.create_task(store.put(callback(task), LIMIT)) for task in TASKS[:12]
        ]  # longer than the deadline
        await puts[0]
        assert await store.list("0") == [callback("0")]
        assert not puts[-1].done()
        assert all(await asyncio.gather(*puts))


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
async def test_10000_tasks_that_ended_in_an_outage_clear_once_it_is_over(postgres, url, monkeypatch, caplog, outage):
    caplog.set_level("ERROR", "executor_client")
    failed, store = set(), SqlStore(url, keys=OLD)

    async def all_have_failed():
        return len(failed) == len(TASKS)

    async with CallbackClient(anyone, store=store, on_report=lambda report: failed.add(report.task_id)) as client:
        await end_all(client, url)
        with getattr(postgres, outage)(), monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 1)
            await until(all_have_failed)
        await asyncio.wait_for(client.flush(), 60)
    assert await finished(url) == len(TASKS)
