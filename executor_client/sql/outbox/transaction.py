"""Changes to queues: lock their rows, change them as plain values, and write them back.

Invariants: rows are locked in the order of their ids. A position is given out under that lock, so a queue's order is
the order of the commits, whichever replicas made them and whatever their clocks say.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Insert, Table, bindparam, delete, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.delivery.events import Event, Kind
from executor_client.sql.batches import DIGESTS
from executor_client.sql.database import NOW
from executor_client.sql.outbox.encoding import event_place, write_events
from executor_client.sql.outbox.tables import events, failures, queues
from executor_client.sql.schema import callbacks
from executor_client.sql.sealing import Keyring, Sealed
from executor_client.store import Key

ROW_BYTES = 512  # counted for each row beside its ciphertext, so that a bound on bytes bounds rows too


@dataclass(slots=True, repr=False)
class Queue:
    id: bytes
    sender: str
    """Which processes may deliver it: those of the same agent that write events in the same way."""
    caller: str
    """A digest of the callback's owner and instance."""
    last_position: int = 0
    done_through: int = 0
    events: int = 0
    """At least as many as wait. It is corrected when the queue runs empty or seems full, and so is `size`."""
    size: int = 0
    dropped: int = 0
    added_by: str = ""
    last_added: int = 0
    """The id that the last event had in the process that added it, which may not know that its commit succeeded."""
    progress: str = ""
    holder: str = ""
    """The process that has the lease, or had it last and never gave it back."""
    fence: int = 0
    """Rises with each of the holder's writes, so that one which was held up cannot undo a later one."""
    due_at: float | None = None
    """From when any process may take it: the end of a lease or of a wait. None if nothing is owed."""
    parked_at: float | None = None
    waits_for: str | None = None
    """A digest of the host or URL at which a success ends the wait."""


class Stub(NamedTuple):
    """What is known of a stored event without decrypting it."""

    position: int
    size: int
    event: Event


_COLUMNS = queues.c.keys()
_LOCK = (
    select(queues, callbacks.c.task, callbacks.c.key_id, callbacks.c.ciphertext, NOW.label("now"))
    .outerjoin(callbacks, callbacks.c.id == queues.c.id)
    .where(queues.c.id.in_(DIGESTS))
    .order_by(queues.c.id)
    .with_for_update(of=queues)
)
_UPDATE = update(queues).where(queues.c.id == bindparam("queue"))
_INSERT = insert(events)
_OF_QUEUE = events.c.queue == bindparam("of")
_DELETE_THROUGH = delete(events).where(_OF_QUEUE, events.c.position <= bindparam("through"))
_DELETE_ONE = delete(events).where(_OF_QUEUE, events.c.position == bindparam("at"))
_DELETE_PROGRESS = delete(events).where(
    _OF_QUEUE, events.c.position > bindparam("after"), ~events.c.is_final, events.c.kind != Kind.INTERRUPTION.value
)
_STUBS = (
    select(events.c.position, events.c.size, events.c.kind, events.c.is_final)
    .where(_OF_QUEUE, events.c.position > bindparam("after"))
    .order_by(events.c.position)
)
_UNLESS_THERE: Mapping[tuple[str, Table], Insert] = {
    (name, table): dialect.insert(table).on_conflict_do_nothing()
    for name, dialect in (("postgresql", postgresql), ("sqlite", sqlite))
    for table in (queues, failures)
}


@dataclass(repr=False)
class Transaction:
    connection: AsyncConnection
    keyring: Keyring
    now: float = 0
    queues: dict[bytes, Queue] = field(default_factory=dict)
    callbacks: dict[bytes, Sealed] = field(default_factory=dict)
    """Those of the locked queues that have not been deleted."""
    _as_read: dict[bytes, tuple[Any, ...]] = field(default_factory=dict)
    _new_events: list[dict[str, Any]] = field(default_factory=list)
    _new_failures: list[dict[str, Any]] = field(default_factory=list)
    _deletions: list[dict[str, Any]] = field(default_factory=list)
    _replacements: list[dict[str, Any]] = field(default_factory=list)

    async def create(self, new: Sequence[Queue]) -> None:
        """Unless they exist."""
        rows = [{name: getattr(queue, name) for name in _COLUMNS} for queue in sorted(new, key=lambda q: q.id)]
        await self._each(_UNLESS_THERE[self.connection.dialect.name, queues], rows)

    async def lock(self, ids: Collection[bytes]) -> None:
        for *values, task, key_id, ciphertext, now in await self.connection.execute(_LOCK, {"digests": list(ids)}):
            queue = Queue(*values)
            self.now, self.queues[queue.id], self._as_read[queue.id] = float(now), queue, tuple(values)
            if ciphertext is not None:
                self.callbacks[queue.id] = Sealed(queue.id, task, key_id, ciphertext)

    def append(self, queue: Queue, key: Key, event: Event) -> Event:
        """The event as it is stored, with its position as its id."""
        queue.last_position += 1
        event = event._replace(id=queue.last_position)
        row = sealed_columns(self.keyring, key, [event], event_place(queue.id, event.id))
        self._new_events.append(row | {"queue": queue.id})
        queue.events, queue.size = queue.events + 1, queue.size + row["size"]
        if queue.due_at is None:
            queue.due_at = self.now
        return event

    def keep_failure(self, queue: Queue, key: Key, lost: Sequence[Event], place: bytes, **columns: object) -> None:
        self._new_failures.append(
            sealed_columns(self.keyring, key, lost, place) | {"queue": queue.id, "failed_at": self.now} | columns
        )

    def delete_done(self, queue: Queue) -> None:
        self._deletions.append({"of": queue.id, "through": queue.done_through})
        if queue.done_through == queue.last_position:
            queue.events = queue.size = 0

    def delete_progress(self, queue: Queue, after: int) -> None:
        """The events after this position that were stored before this transaction, but for ends and interruptions."""
        self._replacements.append({"of": queue.id, "after": after})

    async def delete(self, queue: Queue, positions: Collection[int]) -> None:
        await self._each(_DELETE_ONE, [{"of": queue.id, "at": position} for position in positions])

    async def waiting(self, queue: Queue) -> list[Stub]:
        await self._write_events()
        rows = await self.connection.execute(_STUBS, {"of": queue.id, "after": queue.done_through})
        return [
            Stub(position, size, Event(position, Kind(kind), b"", 0, 0, final)) for position, size, kind, final in rows
        ]

    async def write(self) -> None:
        await self._write_events()
        await self._each(_UNLESS_THERE[self.connection.dialect.name, failures], self._new_failures)
        rows = ({name: getattr(queue, name) for name in _COLUMNS} for queue in self.queues.values())
        changed = [row for row in rows if tuple(row.values()) != self._as_read[row["id"]]]
        for row in changed:
            row["queue"] = row.pop("id")
        await self._each(_UPDATE, changed)

    async def _write_events(self) -> None:
        await self._each(_DELETE_THROUGH, self._deletions)
        await self._each(_DELETE_PROGRESS, self._replacements)
        await self._each(_INSERT, self._new_events)

    async def _each(self, statement: Any, rows: list[dict[str, Any]]) -> None:
        """It empties `rows`."""
        if rows:
            await self.connection.execute(statement, [*rows])
            rows.clear()


def sealed_columns(keyring: Keyring, key: Key, contents: Sequence[Event], place: bytes) -> dict[str, Any]:
    last, (key_id, ciphertext) = contents[-1], keyring.encrypt(write_events(key, contents), place)
    return {
        "position": last.id,
        "kind": last.kind.value,
        "is_final": last.final,
        "size": len(ciphertext) + ROW_BYTES,
        "key_id": key_id,
        "ciphertext": ciphertext,
    }
