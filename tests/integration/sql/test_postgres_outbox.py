import asyncio

from tests.unit.client.conftest import clock  # noqa: F401
from tests.unit.client.world import numbered
from tests.unit.sql.outbox_contract import OutboxContract, rows


class TestPostgresOutbox(OutboxContract):
    async def test_a_backlog_beyond_the_memory_limits_arrives_whole_and_leaves_no_row(self, world, client, url):
        world.opened.clear()
        bodies = [*numbered(*range(600)), bytes(5_000_000), bytes(6_000_000), *numbered(*range(600))]
        for first in (0, 601):
            for body in bodies[first : first + 601]:
                client.publish("task", body)
            await asyncio.sleep(0.1)
        assert client.store.events_in_memory == 0
        world.opened.set()
        await client.flush()
        assert world.bodies() == bodies
        assert (await rows(url, "events"), await rows(url, "payloads")) == (0, 0)
