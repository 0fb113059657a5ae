import asyncio

import pytest

from tests.unit.client.behaviour import Behaviour
from tests.unit.client.world import now, numbered, send


class TestInMemory(Behaviour):
    @pytest.fixture
    def url(self):
        return None

    @pytest.mark.parametrize(("back_at", "outcome"), [(2, "delivered"), (1000, "receiver_unavailable")])
    async def test_the_drain_makes_the_attempts_that_were_far_off(self, world, back_at, outcome):
        await world.register(client := await world.start(drain_seconds=20))
        world.status = lambda request: 503 if now() < back_at else 204
        await send(client, numbered(0), final=True)
        await asyncio.sleep(1)
        await client.aclose()
        assert (world.outcomes(), now() < 10) == ([outcome], True)
