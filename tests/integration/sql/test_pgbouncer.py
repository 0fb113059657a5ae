"""The store behind a real PgBouncer in transaction mode."""

import asyncio

import asyncpg
import pytest

from executor_client.core.callbacks import StoreUnavailable
from executor_client.sql import SqlStore
from tests.lab.pgbouncer import pooled, running_pgbouncer
from tests.unit.client.store_contract import LIMIT, callback, finish
from tests.unit.client.world import World
from tests.unit.sql.sql_contract import OLD, SqlContract


class TestPgBouncer(SqlContract):
    @pytest.fixture
    def url(self, postgres, url):
        with running_pgbouncer(postgres):
            yield pooled(postgres, url)

    async def test_replicas_share_fewer_sessions_than_they_have_connections(self, url, store, other):
        async def life(task):
            mine = callback(task)
            assert await store.put(mine, LIMIT)
            assert (await other.get(mine.key), await store.list(task)) == (mine, [mine])
            await finish(other, task)
            assert await store.get(mine.key) == callback(task, finished=True)

        await asyncio.gather(*map(life, map(str, range(100))))

        with pytest.raises(asyncpg.InvalidSQLStatementNameError):  # the control: the driver as it comes fails here
            plain = await asyncpg.connect(url)
            try:
                for _ in range(10):
                    await plain.fetchval("SELECT 1")
            finally:
                await plain.close()


async def test_replicas_deliver_in_order_through_it(postgres, url):
    with running_pgbouncer(postgres):
        async with World(pooled(postgres, url)) as world:
            replicas = [await world.start(), await world.start()]
            await world.register(replicas[0])
            for number in range(50):
                await replicas[number % 2].send("task", b"%d" % number)
            await world.arrival(50)
    assert [request.content for request in world.requests] == [b"%d" % number for number in range(50)]
    assert world.outcomes("retry") == []


async def test_the_store_outlasts_a_restart_of_pgbouncer(postgres, url):
    store = SqlStore(pooled(postgres, url), keys=OLD)
    with running_pgbouncer(postgres):
        await store.__aenter__()
        await store.put(callback(), LIMIT)
    try:
        with pytest.raises(StoreUnavailable):
            await store.list("task")
        with running_pgbouncer(postgres):
            assert await store.list("task") == [callback()]
    finally:
        await store.__aexit__(None, None, None)
