"""Changes to some tasks' callbacks: lock the tasks, read their rows, change them as plain values, and write them back.

Invariants: whatever changes a queue, its events or its failures holds its task's lock. A position is given out under
that lock, so a queue's order is the order of the commits, whichever replicas made them. Nothing that is read here
outlives its transaction.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from executor_client.core.callbacks import Callback
from executor_client.delivery.events import Event, Stored
from executor_client.delivery.queue import Failure, Queue, State
from executor_client.sql import statements
from executor_client.sql.drivers import Connection, Values
from executor_client.sql.encoding import event_of, read_queue, write_queue
from executor_client.sql.payloads import Payload
from executor_client.sql.sealing import Keyring, Sealed

_ALL = 2**62
_IN_ORDER = (
    statements.PUT_CALLBACK,
    statements.ADD_PAYLOAD,
    statements.ADD_EVENT,
    statements.DELETE_FAILURE,
    statements.ADD_FAILURE,
    statements.DELETE_EVENT,
    statements.DELETE_UNUSED_PAYLOAD,
    statements.DELETE_CALLBACK,
    statements.SAVE_QUEUE,
)
_NEW = {
    "finished_at": None,
    "sender": "",
    "caller": "",
    "queue": "",
    "waiting": 0,
    "size": 0,
    "due_at": None,
    "waits_for": None,
    "changed_at": 0,
}


class Row:
    """A callback and its queue."""

    def __init__(self, columns: Any, keyring: Keyring) -> None:
        self._columns = columns
        self._keyring = keyring
        self.id: bytes = columns["id"]
        self.sealed = Sealed(self.id, columns["task"], columns["key_id"], columns["ciphertext"])
        self.sender: str = columns["sender"]
        self.caller: str = columns["caller"]
        self.finished_at: float | None = columns["finished_at"]
        self.due_at: float | None = columns["due_at"]
        self.changed_at: float = columns["changed_at"]
        """When it was last registered, or its `due_at` last changed."""
        self.waits_for: str | None = columns["waits_for"]

    @cached_property
    def callback(self) -> Callback:
        """Raises Unreadable."""
        return self._keyring.open(self.sealed, finished=self.finished_at is not None)

    @cached_property
    def queue(self) -> Queue:
        return read_queue(self._columns)


class Transaction:
    def __init__(self, connection: Connection, keyring: Keyring) -> None:
        self.connection = connection
        self.keyring = keyring
        self.now = 0.0
        self.rows: defaultdict[bytes, list[Row]] = defaultdict(list)
        """By their task's digest."""
        self._changed: dict[bytes, Row] = {}
        self._writes: defaultdict[str, list[Values]] = defaultdict(list)

    async def begin(self, tasks: Collection[bytes], seconds: float, must_last: bool) -> None:
        await self.connection.begin(tasks, seconds, must_last)
        for columns in await self.connection.fetch(statements.OF_TASKS, [*tasks]):
            self.rows[columns["task"]].append(Row(columns, self.keyring))

    async def commit(self) -> None:
        for row in self._changed.values():
            queue = row.queue
            waits_for = row.waits_for if queue.state(self.now) is State.WAITING else None
            counts = write_queue(queue), queue.waiting, queue.size, queue.due_at
            self._writes[statements.SAVE_QUEUE].append(
                (row.id, row.sender, row.caller, *counts, waits_for, row.finished_at, row.changed_at)
            )
        await self._write(commit=True)

    def find(self, task: bytes, ids: Collection[bytes]) -> Row | None:
        return next((row for row in self.rows[task] if row.id in ids), None)

    def save(self, row: Row) -> None:
        """After any change to it or to its queue."""
        row.finished_at = (row.finished_at or self.now) if row.queue.is_finished else None
        if row.queue.due_at != row.due_at:
            row.due_at, row.changed_at = row.queue.due_at, self.now
        self._changed[row.id] = row

    def put(self, sealed: Sealed) -> Row:
        if row := self.find(sealed.task, [sealed.id]):
            row.sealed = sealed
            vars(row).pop("callback", None)
        else:
            self.rows[sealed.task].append(row := Row(sealed._asdict() | _NEW, self.keyring))
        row.changed_at = self.now
        self._writes[statements.PUT_CALLBACK].append((*sealed, self.now))
        return row

    async def delete(self, row: Row) -> Sequence[Event]:
        """With its failures, and the events that this returns."""
        self.remove(row, events := await self.waiting(row))
        self.remove_failures(await self.failures(row))
        self.rows[row.sealed.task].remove(row)
        self._changed.pop(row.id, None)
        self._writes[statements.DELETE_CALLBACK].append((row.id,))
        await self._write()  # before anything else makes a row with its id
        return events

    def add_payloads(self, payloads: Iterable[Payload]) -> None:
        for payload in payloads:
            self._writes[statements.ADD_PAYLOAD].append((*payload, self.now))

    def add(self, row: Row, event: Event) -> None:
        flags = event.final, event.recoverable, event.has_content
        self._writes[statements.ADD_EVENT].append(
            (row.id, event.position, event.kind.value, *flags, event.size, *_stored(event))
        )

    def remove(self, row: Row, events: Iterable[Event]) -> None:
        for event in events:
            self._writes[statements.DELETE_EVENT].append((row.id, event.position))
            self._release(*_stored(event)[:2])

    def add_failure(self, row: Row, failure: Failure) -> None:
        event, (position, delivery_id, sequence), category, status, attempts = failure
        outcome = self.now, str(category), status, attempts, event.kind.value, event.final
        self._writes[statements.ADD_FAILURE].append(
            (row.id, delivery_id, position, sequence, *outcome, event.size, *_stored(event))
        )

    def remove_failures(self, failures: Iterable[Any]) -> None:
        for failure in failures:
            self._writes[statements.DELETE_FAILURE].append((failure["queue"], failure["delivery_id"]))
            self._release(failure["payload"], failure["task_payload"])

    async def waiting(self, row: Row) -> list[Event]:
        """Without their bodies."""
        if not row.queue.waiting:
            return []
        await self._write()
        return [*map(event_of, await self.connection.fetch(statements.OLDEST_EVENTS, row.id, _ALL))]

    async def failures(self, row: Row) -> Sequence[Any]:
        await self._write()
        return await self.connection.fetch(statements.FAILURES_OF, row.id)

    async def has_failure(self, row: Row, delivery_id: str) -> bool:
        await self._write()
        return bool(await self.connection.fetch(statements.HAS_FAILURE, row.id, delivery_id))

    def _release(self, *payloads: bytes | None) -> None:
        self._writes[statements.DELETE_UNUSED_PAYLOAD] += [(each,) for each in payloads if each]

    async def _write(self, *, commit: bool = False) -> None:
        writes = [(statement, rows) for statement in _IN_ORDER if (rows := self._writes.pop(statement, None))]
        if writes or commit:
            await self.connection.write(writes, commit=commit)


def _stored(event: Event) -> Stored:
    if not event.stored:
        raise ValueError("the event has no payload")
    return event.stored
