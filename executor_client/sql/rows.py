"""A callback and its queue, between being read from the database and being written back.

The queue's counters and delivery ids are plain JSON. This is a stored format. Whatever it has written must open in
every later version.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

from pydantic_core import from_json, to_json

from executor_client.core.callbacks import Callback, Key
from executor_client.delivery.delivery import Contents, Delivery, DeliveryState, Receiver
from executor_client.delivery.events import Event, Kind, Stored
from executor_client.delivery.queue import Failure, Queue, State
from executor_client.sql import statements
from executor_client.sql.drivers import Values
from executor_client.sql.errors import Unreadable
from executor_client.sql.payloads import Payloads
from executor_client.sql.sealing import Keyring, Sealed

_PUBLISHERS_REMEMBERED = 8
_UNKNOWN = Callback(Key("", ""), "")


@dataclass(slots=True, eq=False, repr=False)
class Row(Queue):
    signer: str | None = None
    """A digest of the issuer of the process that added the last event."""
    publishers: dict[str, int] | None = None
    """The last event from each of the latest processes, which may not know that their commit succeeded."""
    id: bytes = b""
    task: bytes = b""
    sender: str = ""
    caller: str = ""
    registered_at: float = 0
    finished_at: float | None = None
    waits_for: str | None = None
    changed_at: float = 0
    """When `due_at` last changed."""
    due_at_as_read: float | None = None
    unreadable: Unreadable | None = None
    """Why its callback is unknown."""
    payloads: Payloads | None = None
    """Takes the contents of the events that are added."""
    sealed: Sealed | None = None
    """Its callback, if that has changed."""
    added: dict[int, Event] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)
    """The positions of events that the database still has."""
    writes: list[tuple[str, Values]] = field(default_factory=list)
    """To its failures."""

    @classmethod
    def read(cls, columns: Any, keyring: Keyring) -> "Row":
        state = from_json(columns["queue"]) | {name: columns[name] for name in _COLUMNS}
        row = cls(_UNKNOWN, due_at_as_read=columns["due_at"], **state)
        row.receiver, row.delivery = Receiver(*row.receiver), row.delivery and _delivery(*row.delivery)
        try:
            sealed = Sealed(row.id, row.task, columns["key_id"], columns["ciphertext"])
            row.callback = keyring.open(sealed, finished=row.finished_at is not None)
        except Unreadable as error:
            row.unreadable = error
        return row

    def changes(self, now: float) -> Iterator[tuple[str, Values]]:
        """What makes the database hold it as it is now, but for the payloads."""
        finished_at = (self.finished_at or now) if self.is_finished else None
        changed_at = self.changed_at if self.due_at == self.due_at_as_read else now
        waits_for = self.waits_for if self.state(now) is State.WAITING else None
        state = {name: value for name, value, usual in zip(_STATE, _state(self), _USUAL, strict=True) if value != usual}
        queue = to_json(state).decode(), self.waiting, self.size, self.due_at
        values = self.id, self.sender, self.caller, *queue, waits_for, finished_at, changed_at
        if self.sealed:
            yield statements.PUT_CALLBACK, (*values, *self.sealed[1:], self.registered_at)
        else:
            yield statements.SAVE_QUEUE, values
        for event in self.added.values():
            about = event.position, now, event.recoverable, event.has_content
            yield statements.ADD_EVENT, (self.id, *about, *_columns(event))
        for position in self.removed:
            yield statements.DELETE_EVENT, (self.id, position)
        yield from self.writes

    def copy(self) -> "Row":
        """To which events can be added, and from which they can be removed."""
        row = Row(*_every_field(self))
        row.events, row.added, row.removed, row.losses = {**row.events}, {**row.added}, [*row.removed], [*row.losses]
        return row

    def is_news(self, publisher: str, event: Event) -> bool:
        """False if this was asked of the event before."""
        known = self.publishers or {}
        if event.id <= known.get(publisher, 0):
            return False
        others = [each for each in known.items() if each[0] != publisher]
        self.publishers = dict([*others[1 - _PUBLISHERS_REMEMBERED :], (publisher, event.id)])
        return True

    def add(self, event: Event, now: float) -> None:
        if self.payloads and not event.stored:
            event = self.payloads.seal(event.with_task())
        Queue.add(self, event, now)
        self.added[event.position] = event

    def remove(self, event: Event) -> None:
        Queue.remove(self, event)
        if not self.added.pop(event.position, None):
            self.removed.append(event.position)

    def keep(self, failure: Failure, now: float) -> None:
        outcome = now, failure.described.category, failure.described.status, failure.described.attempts
        self.writes.append((statements.ADD_FAILURE, (self.id, *failure.sent, *outcome, *_columns(failure.event))))


_TIMES = "registered_at", "finished_at", "due_at", "changed_at"
_COLUMNS = "id", "task", "sender", "caller", "waiting", "size", "waits_for", *_TIMES
_STATE = [
    each.name for each in fields(Queue) if each.name not in ("callback", "events", "losses", "failures", *_COLUMNS)
]
_STATE += ["signer", "publishers"]
_state, _every_field = attrgetter(*_STATE), attrgetter(*(each.name for each in fields(Row)))
_USUAL = _state(Row(_UNKNOWN))


def _delivery(*stored: Any) -> Delivery:
    name, sequence, positions, receiver, catching_up, attempts, state, said, *rest = stored
    how, contents = (Receiver(*receiver), catching_up, attempts), said and Contents(tuple(said[0]), *said[1:])
    return Delivery(name, sequence, positions, *how, DeliveryState(state), contents, *rest)


def stub_of(columns: Any, offset: float) -> Event:
    """What is known of a stored event without decrypting it."""
    flags = bool(columns["is_final"]), bool(columns["recoverable"]), bool(columns["has_content"])
    stored = Stored(columns["payload"], columns["task_payload"], columns["task_size"])
    about = Kind(columns["kind"]), b"", columns["event_size"], columns["added_at"] - offset
    return Event(0, *about, *flags, position=columns["position"], stored=stored)


def _columns(event: Event) -> Values:
    """Those that events and failures have in common."""
    return event.kind.value, event.final, event.size, *(event.stored or ())
