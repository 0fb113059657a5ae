"""Lets many changes share one transaction, and so one commit.

A transaction starts once no more changes are coming in. Those that come while it runs share the next one, so batches
grow with the load, and a quiet store adds next to no delay.

Invariants: changes are made in the order in which they came. One may be run again, if its connection had died. When a
transaction fails, so do all that wait, and none of those is made later.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from executor_client.core.limits import MIB
from executor_client.sql import database
from executor_client.sql.drivers import Connection
from executor_client.sql.errors import Outage
from executor_client.sql.sealing import Keyring
from executor_client.sql.transaction import Transaction
from netpolicy.core.errors import GuardError

T = TypeVar("T")

BATCH = 250
_GATHER_TURNS, _GATHER_SECONDS = 8, 0.003
_BATCH_BYTES = 4 * MIB


class _Change(NamedTuple):
    task: bytes
    make: Callable[[Transaction], Awaitable[Any]]
    size: int
    must_last: bool
    result: asyncio.Future[Any]


class Batcher:
    def __init__(self, database: database.Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring
        self._waiting: deque[_Change] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def __call__(
        self, task: bytes, make: Callable[[Transaction], Awaitable[T]], size: int = 0, *, must_last: bool = True
    ) -> T:
        """`make` touches only this task's rows, and raises a GuardError only before it has changed any.

        Unless a change `must_last`, a crash of the database may undo it, until one that must has followed.
        """
        result: asyncio.Future[T | GuardError] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Change(task, make, size, must_last, result))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run(), context=contextvars.Context())
        if isinstance(made := await result, GuardError):
            raise made
        return made

    async def aclose(self) -> None:
        if self._runner and self._runner.cancel():
            await asyncio.wait([self._runner])

    async def _run(self) -> None:
        batch: list[_Change] = []
        cause = "the store was closed"
        try:
            while self._waiting:
                await self._gather()
                batch, size = [], 0
                while self._waiting and len(batch) < BATCH and size < _BATCH_BYTES:
                    batch.append(self._waiting.popleft())
                    size += batch[-1].size
                results = await self._database.run(partial(self._make_all, batch), size)
                for change, result in zip(batch, results, strict=True):
                    _resolve(change, result)
        except Outage as outage:
            cause = outage.cause
        finally:
            for change in (*batch, *self._waiting):
                _resolve(change, Outage(cause))
            self._waiting.clear()

    async def _gather(self) -> None:
        """Those that one commit or one poll of the sockets has woken come a few turns of the loop apart."""
        clock, seen, quiet_turns = asyncio.get_running_loop().time, 0, 0
        until = clock() + _GATHER_SECONDS
        while quiet_turns < _GATHER_TURNS and len(self._waiting) < BATCH and clock() < until:
            quiet_turns, seen = quiet_turns + 1 if seen == len(self._waiting) else 0, len(self._waiting)
            await asyncio.sleep(0)

    async def _make_all(self, batch: Sequence[_Change], connection: Connection) -> list[object]:
        transaction = Transaction(connection, self._keyring)
        results: list[object] = []
        must_last = any(change.must_last for change in batch)
        await transaction.begin({change.task for change in batch}, database.DEADLINE, must_last)
        transaction.now = self._database.now()
        for change in batch:
            try:
                results.append(await change.make(transaction))
            except GuardError as error:
                results.append(error)
        await transaction.commit()
        return results


def _resolve(change: _Change, result: object) -> None:
    if not change.result.done():
        change.result.set_result(result)
