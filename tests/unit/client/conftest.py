import pytest

from tests.unit.client.clock import virtual_time
from tests.unit.client.rig import Rig


@pytest.fixture
async def clock(monkeypatch):
    with virtual_time(monkeypatch) as clock:
        yield clock


@pytest.fixture
async def rig(clock):
    async with Rig(clock) as rig:
        yield rig
