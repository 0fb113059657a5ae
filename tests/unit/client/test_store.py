import asyncio
from datetime import timedelta

import pytest

from executor_client.store import MemoryStore
from tests.unit.client.store_contract import LIMIT, StoreContract, callback, finish


class TestMemoryStore(StoreContract):
    @pytest.fixture
    async def store(self):
        async with MemoryStore() as store:
            yield store

    async def test_a_finished_task_leaves_nothing(self, store):
        await store.put(callback(), LIMIT)
        await finish(store, "task")
        assert not await store.list("task")


class TestExpiringMemoryStore(StoreContract):
    @pytest.fixture
    async def store(self, clock):
        return MemoryStore(expire_after=timedelta(seconds=100))

    async def test_a_callback_expires_that_long_after_its_last_registration(self, store, caplog):
        for name in ("renewed", "left"):
            await store.put(callback(config_id=name), 2)
        await asyncio.sleep(99)
        await store.put(renewed := callback(config_id="renewed"), 2)
        assert len(await store.list("task")) == 2
        await asyncio.sleep(2)
        assert await store.get(callback(config_id="left").key) is None
        assert await store.list("task") == (renewed,)
        assert caplog.messages == ["1 callbacks expired before their tasks ended"]
        await asyncio.sleep(99)
        assert await store.put(callback(), 1)

    async def test_tasks_that_nobody_asks_about_leave_nothing(self, store, caplog):
        for number in range(100):
            await store.put(callback(str(number)), LIMIT)
        await finish(store, "0")
        await store.delete(callback("1").key)
        await asyncio.sleep(101)
        await store.list("another")
        assert (store._tasks, store._expiries) == ({}, {})
        assert caplog.messages == ["98 callbacks expired before their tasks ended"]


async def test_by_default_nothing_expires(clock):
    await (store := MemoryStore()).put(callback(), LIMIT)
    await asyncio.sleep(timedelta(days=40).total_seconds())
    assert await store.get(callback().key) == callback()


@pytest.mark.parametrize("bad", [3600, timedelta(0), timedelta(days=-1)])
def test_a_bad_expiry(bad):
    with pytest.raises(ValueError, match="expire_after must be a timedelta"):
        MemoryStore(expire_after=bad)


def test_a_repr_holds_no_url_or_secret():
    shown = repr(callback(url="https://SECRET.example.com/", token="SECRET", scheme="SECRET", credentials="SECRET"))
    assert "config" in shown
    assert "SECRET" not in shown
