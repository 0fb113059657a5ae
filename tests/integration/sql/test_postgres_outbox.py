from tests.integration.sql.outbox_contract import OutboxContract, numbered, rows


class TestPostgresOutbox(OutboxContract):
    async def test_a_backlog_beyond_the_memory_limits_arrives_whole_and_leaves_no_row(self, world, client, url):
        world.opened.clear()
        bodies = [*numbered(*range(700)), bytes(5_000_000), bytes(6_000_000), *numbered(*range(700))]
        for first in (0, 701):
            for body in bodies[first : first + 701]:
                client.publish("task", body)
            await client._dispatcher.wait_until_stored("task")
        assert client._dispatcher.budget.events == 0
        world.opened.set()
        await client.flush()
        await client.aclose()
        assert world.bodies() == bodies
        assert await rows(url, "events") == 0
