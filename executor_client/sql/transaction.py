"""Changes to some tasks' callbacks: lock the tasks, read their rows, change them as plain values, and write them back.

Many changes share one transaction, and so one commit. It starts once no more are coming in. Those that come while it
runs share the next one, so batches grow with the load, and a quiet store adds next to no delay.

Invariants: a position is given out under its task's lock, so a queue's order is the order of the commits, whichever
replicas made them. Nothing that is read here outlives its transaction. Changes are made in the order in which they
came. One may be run again, if its connection had died. When a transaction fails, so do all that wait, and none of those
is made later.
"""

import asyncio
import contextvars
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from executor_client.core.limits import MIB
from executor_client.core.outcome import Outcome
from executor_client.sql import statements
from executor_client.sql.database import Database, seconds_for
from executor_client.sql.drivers import Connection, Values
from executor_client.sql.errors import Outage
from executor_client.sql.payloads import Payload, Payloads
from executor_client.sql.rows import Row, stub_of

T = TypeVar("T")

BATCH = 250
_GATHER_TURNS, _GATHER_SECONDS = 8, 0.003
_BATCH_BYTES = 4 * MIB


class _Change(NamedTuple):
    task: bytes
    make: Callable[["Transaction"], Awaitable[Any]]
    size: int
    leasing: Sequence[bytes]
    result: asyncio.Future[Any]


class Transaction:
    def __init__(self, database: Database, connection: Connection) -> None:
        self._database = database
        self.connection = connection
        self.now = 0.0
        self.rows: defaultdict[bytes, dict[bytes, Row]] = defaultdict(dict)
        """By their task's digest, and their id."""
        self.payloads: dict[bytes, Payload] = {}
        """Those that came with the rows, or were added."""
        self.changed: dict[bytes, Row] = {}
        self.deleted: list[Row] = []
        self._writes: dict[str, list[Values]] = {statement: [] for statement in statements.WRITES_IN_ORDER}

    async def begin(self, batch: Sequence[_Change]) -> None:
        tasks, leasing = {each.task for each in batch}, [name for each in batch for name in each.leasing]
        await self.connection.begin(tasks, seconds_for(0))
        for columns in await self.connection.fetch(statements.OF_TASKS, [*tasks], leasing):
            if not (row := self.rows[columns["task"]].get(columns["id"])):
                row = self.rows[columns["task"]][columns["id"]] = Row.read(columns, self._database.keyring)
            if columns["position"]:
                row.events[columns["position"]] = stub_of(columns, self._database.offset)
            if key_id := columns["payload_key_id"]:
                self.payloads[columns["payload"]] = Payload(columns["payload"], key_id, columns["payload_ciphertext"])
        self.now = self._database.now()

    def save(self, row: Row) -> None:
        """After any change to it."""
        self.rows[row.task][row.id] = self.changed[row.id] = row
        for statement, values in row.writes:
            self._writes[statement].append(values)
        row.writes = []

    def add_payloads(self, payloads: Payloads) -> None:
        for payload in filter(None, payloads.at_hand.values()):
            self.payloads[payload.id] = payload
            self._writes[statements.ADD_PAYLOAD].append((*payload, self.now))

    async def load(self, row: Row, number: int | None = None) -> None:
        """This many of its oldest events, or all, without their contents."""
        if len(row.events) < (number := min(number or row.waiting, row.waiting)):
            found = await self.fetch(statements.OLDEST_EVENTS, row.id, number)
            row.events = {columns["position"]: stub_of(columns, self._database.offset) for columns in found}
            if len(found) < number:  # someone has deleted rows behind our back, which must not stop the rest
                row.waiting, row.size = len(found), sum(event.size for event in row.events.values())
                row.due_at, row.delivery, row.lease = row.due_at if found else None, None, ""

    async def delete(self, row: Row) -> None:
        """With its events and its failures."""
        await self.load(row)
        row.clear(Outcome.DELETED, row.expendable())  # an attempt that is under way reports its own
        self.deleted.append(self.rows[row.task].pop(row.id))
        self.changed.pop(row.id, None)
        await self.fetch(statements.DELETE_CALLBACK, row.id)

    async def fetch(self, statement: str, *values: object) -> Sequence[Any]:
        """It sees the changes so far, but for those to the queues' own rows."""
        await self._write()
        return await self.connection.fetch(statement, *values)

    async def commit(self) -> None:
        self._writes[statements.SAVE_QUEUE] = [row.saved(self.now) for row in self.changed.values()]
        await self._write(commit=True)

    async def _write(self, *, commit: bool = False) -> None:
        writes = [(statement, rows) for statement, rows in self._writes.items() if rows]
        self._writes = {statement: [] for statement in self._writes}
        if writes or commit:
            await self.connection.write(writes, commit=commit)


class Batcher:
    """`on_saved` is told of each row that a commit has changed."""

    def __init__(self, database: Database, on_saved: Callable[[Row, float], None]) -> None:
        self._database = database
        self._on_saved = on_saved
        self._waiting: deque[_Change] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def __call__(
        self, task: bytes, make: Callable[[Transaction], Awaitable[T]], size: int = 0, leasing: Sequence[bytes] = ()
    ) -> T:
        """`make` touches only this task's rows, and raises nothing. `leasing` names those whose events it needs."""
        result: asyncio.Future[T | Outage] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Change(task, make, size, leasing, result))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run(), context=contextvars.Context())
        if isinstance(made := await result, Outage):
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
                transaction, results = await self._database.run(partial(self._make_all, batch), seconds_for(size))
                for change, result in zip(batch, results, strict=True):
                    _resolve(change, result)
                batch = []
                for row in (*transaction.deleted, *transaction.changed.values()):
                    self._on_saved(row, self._database.now())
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

    async def _make_all(self, batch: Sequence[_Change], connection: Connection) -> tuple[Transaction, list[object]]:
        transaction = Transaction(self._database, connection)
        await transaction.begin(batch)
        results = [await change.make(transaction) for change in batch]
        await transaction.commit()
        return transaction, results


def _resolve(change: _Change, result: object) -> None:
    if not change.result.done():
        change.result.set_result(result)
