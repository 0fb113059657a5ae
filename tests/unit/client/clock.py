"""An event loop's time that jumps to the next timer whenever there is nothing else to do, with real databases too."""

import asyncio
from contextlib import contextmanager
from functools import wraps

import pytest

from executor_client.sql import database, drivers
from tests.unit.sql import sql_contract

EPOCH = 1_800_000_000


@contextmanager
def virtual_time(monkeypatch):
    """It stands still while a database is at work, and is that database's clock."""
    loop, now, calls = asyncio.get_running_loop(), 0.0, 0
    really_select = loop._selector.select

    def select(timeout):
        nonlocal now
        if calls:
            return really_select(timeout and 1)
        assert timeout is not None, "everything is waiting, and no timer is set"
        now += timeout
        return []

    def counted(method):
        @wraps(method)
        async def call(*arguments, **keywords):
            nonlocal calls
            calls += 1
            try:
                return await method(*arguments, **keywords)
            finally:
                calls -= 1

        return call

    async def read_clock(connection):
        return EPOCH + now

    monkeypatch.setattr(loop, "time", lambda: now)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop._selector, "select", select)
        for owner, name in (
            (database.Database, "run"),
            (database.Database, "close"),
            (sql_contract, "on_connection"),
        ):
            patch.setattr(owner, name, counted(getattr(owner, name)))
        for driver in (drivers._Sqlite, drivers._Postgresql):
            patch.setattr(driver, "clock", read_clock)
        yield loop.time
