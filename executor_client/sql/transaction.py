"""Changes to some tasks' callbacks: lock the tasks, read their rows, change them as plain values, and write them back.

Many changes share one transaction, and so one commit. Those that come while it runs share the next one, which also
waits a moment for the attempts that this one has begun. So batches grow with the load.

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
from itertools import islice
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
_ATTEMPT_SECONDS, _GATHER_SECONDS = 0.001, 0.03  # for each attempt, and at most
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
        self.rows: dict[bytes, Row] = {}
        """Of the task whose change is being made, by their ids."""
        self._tasks: defaultdict[bytes, dict[bytes, Row]] = defaultdict(dict)
        self.payloads: dict[bytes, Payload] = {}
        """Those that came with the rows, or are new."""
        self.changed: dict[bytes, Row] = {}
        self.deleted: list[Row] = []
        self.leases: set[str] = set()
        """Those whose attempts start with the commit."""

    async def begin(self, batch: Sequence[_Change]) -> None:
        tasks, leasing = {each.task for each in batch}, [name for each in batch for name in each.leasing]
        await self.connection.begin(tasks, seconds_for(0))
        for columns in await self.connection.fetch(statements.OF_TASKS, [*tasks], leasing):
            if not (row := self._tasks[columns["task"]].get(columns["id"])):
                row = self._tasks[columns["task"]][columns["id"]] = Row.read(columns, self._database.keyring)
            if columns["position"]:
                row.events[columns["position"]] = stub_of(columns, self._database.offset)
            if key_id := columns["payload_key_id"]:
                self.payloads[columns["payload"]] = Payload(columns["payload"], key_id, columns["payload_ciphertext"])
        self.now = self._database.now()

    def make(self, change: _Change) -> Awaitable[object]:
        self.rows = self._tasks[change.task]
        return change.make(self)

    def save(self, row: Row) -> None:
        self.rows[row.id] = self.changed[row.id] = row

    def add_payloads(self, payloads: Payloads) -> None:
        self.payloads |= {name: payload for name, payload in payloads.at_hand.items() if payload}

    async def load(self, row: Row, number: int | None = None) -> None:
        """This many of its oldest events, or all, without their contents."""
        if len(row.events) < (number := min(number or row.waiting, row.waiting)):
            found = await self.connection.fetch(statements.OLDEST_EVENTS, row.id, number + len(row.removed))
            events = {columns["position"]: stub_of(columns, self._database.offset) for columns in found} | row.added
            for position in row.removed:
                events.pop(position, None)
            row.events = dict(islice(events.items(), number))
            if len(events) < number:  # someone has deleted rows behind our back, which must not stop the rest
                row.waiting, row.size = len(events), sum(event.size for event in events.values())
                row.due_at, row.delivery, row.lease = row.due_at if events else None, None, ""

    async def delete(self, row: Row) -> None:
        """With its events and its failures."""
        await self.load(row)
        row.clear(Outcome.DELETED, row.expendable())  # an attempt that is under way reports its own
        self.deleted.append(self.rows.pop(row.id))
        self.changed.pop(row.id, None)
        await self.connection.fetch(statements.DELETE_CALLBACK, row.id)

    async def commit(self) -> None:
        writes: dict[str, list[Values]] = {statement: [] for statement in statements.WRITES_IN_ORDER}
        for row in self.changed.values():
            for statement, values in row.changes(self.now):
                writes[statement].append(values)
        added = (event.stored for row in self.changed.values() for event in row.added.values() if event.stored)
        in_use = self.payloads.keys() & (name for stored in added for name in (stored.body, stored.task))
        writes[statements.ADD_PAYLOAD] = [(*self.payloads[name], self.now) for name in in_use]
        await self.connection.commit([(statement, rows) for statement, rows in writes.items() if rows])


class Batcher:
    """`on_saved` is told of each row that a commit has changed."""

    def __init__(self, database: Database, on_saved: Callable[[Row, float], None]) -> None:
        self._database = database
        self._on_saved = on_saved
        self._waiting: deque[_Change] = deque()
        self._runner: asyncio.Task[None] | None = None
        self._attempts: set[str] = set()
        self._gathered = asyncio.Event()

    async def __call__(
        self, task: bytes, make: Callable[[Transaction], Awaitable[T]], size: int = 0, leasing: Sequence[bytes] = ()
    ) -> T:
        """`make` raises nothing. `leasing` names the rows whose events it needs."""
        result: asyncio.Future[T | Outage] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Change(task, make, size, leasing, result))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run(), context=contextvars.Context())
        if isinstance(made := await result, Outage):
            raise made
        return made

    def on_attempt_over(self, lease: str) -> None:
        self._attempts.discard(lease)
        if not self._attempts:
            self._gathered.set()

    async def aclose(self) -> None:
        if self._runner and self._runner.cancel():
            await asyncio.wait([self._runner])

    async def _run(self) -> None:
        batch: list[_Change] = []
        cause = "the store was closed"
        try:
            while self._waiting:
                size = 0
                while self._waiting and len(batch) < BATCH and size < _BATCH_BYTES:
                    batch.append(self._waiting.popleft())
                    size += batch[-1].size
                transaction, results = await self._database.run(partial(self._make_all, batch), seconds_for(size))
                for change, result in zip(batch, results, strict=True):
                    _resolve(change, result)
                for row in (*transaction.deleted, *transaction.changed.values()):
                    self._on_saved(row, self._database.now())
                batch = []
                await self._gather(transaction.leases)
        except Outage as outage:
            cause = outage.cause
        finally:
            for change in (*batch, *self._waiting):
                _resolve(change, Outage(cause))
            self._waiting.clear()

    async def _gather(self, leases: set[str]) -> None:
        if leases:
            self._attempts, self._gathered = leases, asyncio.Event()
            seconds = min(_ATTEMPT_SECONDS * len(leases), _GATHER_SECONDS)
            timer = asyncio.get_running_loop().call_later(seconds, self._gathered.set)
            await self._gathered.wait()
            timer.cancel()

    async def _make_all(self, batch: Sequence[_Change], connection: Connection) -> tuple[Transaction, list[object]]:
        transaction = Transaction(self._database, connection)
        await transaction.begin(batch)
        results = [await transaction.make(change) for change in batch]
        await transaction.commit()
        return transaction, results


def _resolve(change: _Change, result: object) -> None:
    if not change.result.done():
        change.result.set_result(result)
