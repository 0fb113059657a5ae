"""Only the unit tests may run outside the sealed lab."""

from pathlib import Path

import pytest
from hypothesis import settings

from tests.lab.sealed import is_sealed

pytest.register_assert_rewrite(
    "tests.unit.sql.sql_contract", "tests.unit.sql.outbox_contract", "tests.unit.client.behaviour"
)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    unit = Path(__file__).with_name("unit")
    if not is_sealed() and any(not item.path.is_relative_to(unit) for item in items):
        raise pytest.UsageError("these tests open sockets: run them as root with python -m tests.lab pytest ...")
