"""One callback's queue, without its events: all that changes it, for every store. Nothing here does I/O.

A store loads a Queue, calls its methods, and saves it together with the events that were added or removed.

    State    Event                                    Next
    IDLE     add                                      DUE
    IDLE     close                                    CLOSED
    DUE      begin                                    LEASED
    LEASED   settle, and no event is left             IDLE, or CLOSED after the task's end
    LEASED   settle, with a wait                      WAITING
    LEASED   settle, or the lease runs out            DUE
    WAITING  time, an update, a resend, a success     DUE
             at the same URL, or a new end
    CLOSED   an update, or a resend                   IDLE, or DUE

A Delivery is new until `begin` records it. It is then started, and `settle` ends it or keeps it for a retry.

Invariants: an attempt is counted before it is made. `begin` succeeds only if nothing but `add` has happened since the
queue was read. A queue whose task has ended accepts no event.

A database keeps Queue, Delivery and Receiver as JSON: add fields at the end, with defaults, and rename none.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from enum import Enum, StrEnum, auto
from operator import attrgetter
from typing import NamedTuple

from executor_client.core.callbacks import Key
from executor_client.delivery.events import Event, Resent

LEASE_SECONDS = 25
_CLOCK_SECONDS = 0.001  # timers and clocks round differently
_PUBLISHERS_REMEMBERED = 8


class State(Enum):
    IDLE = auto()
    DUE = auto()
    LEASED = auto()
    WAITING = auto()
    CLOSED = auto()


class Receiver(NamedTuple):
    """What is known of the other end."""

    gap: int = 0
    """It lacks content up to this position that no waiting event holds. A task from there on makes up for it."""
    pieces_of: int = 0
    """The position of the event that it is being sent in pieces."""
    pieces_sent: int = 0
    takes_snapshots: bool = True
    body_bytes: int | None = None
    """A size that it may accept, if it has refused a larger one."""

    def lacking(self, position: int) -> "Receiver":
        return self._replace(gap=max(self.gap, position))


class Contents(NamedTuple):
    """What a request says. Two requests with the same contents are attempts at one delivery."""

    positions: tuple[int, ...]
    is_snapshot: bool = False
    piece: int | None = None
    """Where it starts, if it is one of an event's pieces."""


class Delivery(NamedTuple):
    """A request that has had an attempt. From its events, `receiver` and `catching_up` it can be composed again."""

    id: str
    sequence: int
    contents: Contents
    receiver: Receiver
    catching_up: bool
    attempts: int = 0
    is_under_way: bool = False
    """The last attempt has no known result. If a worker finds this, the process that made the attempt has stopped."""
    is_restated: bool = False
    """As are all of its events."""


@dataclass(frozen=True, slots=True)
class FailedDelivery:
    delivery_id: str
    task_id: str
    config_id: str
    failed_at: datetime
    category: str
    """Of its last attempt."""
    status: int | None
    attempts: int
    kind: str
    last: bool
    """Whether it would have told the receiver that the task has ended."""


class Failure(NamedTuple):
    """An event that was given up, and is worth keeping."""

    event: Event
    sent: Resent
    category: StrEnum
    status: int | None
    attempts: int

    def described(self, key: Key, now: datetime) -> FailedDelivery:
        ids, event = (self.sent.delivery_id, key.task_id, key.config_id), self.event
        return FailedDelivery(*ids, now, str(self.category), self.status, self.attempts, event.kind.value, event.final)


class Settlement(NamedTuple):
    """What came of a lease."""

    receiver: Receiver
    done: Sequence[Event] = ()
    """They leave the queue."""
    was_delivered: bool = False
    retry: Delivery | None = None
    wait: float = 0
    waits_for: str = ""
    """The host or URL at which a success ends the wait."""
    yields: bool = False
    """The wait is for progress, and no end or interruption is to wait behind it."""
    failures: Sequence[Failure] = ()
    unused_sequence: int = 0
    """A number that was taken for a request which a plugin then skipped."""
    wants_task: bool = False
    is_stuck: bool = False
    is_gone: bool = False


@dataclass(slots=True)
class Queue:
    last_position: int = 0
    waiting: int = 0
    size: int = 0
    sequence: int = 0
    """The last number that was given to a delivery, or used up by a lost event."""
    revision: int = 0
    registrations: int = 0
    due_at: float | None = None
    """By the store's clock: the end of a lease or of a wait. None if no event waits."""
    lease: str = ""
    delivery: Delivery | None = None
    receiver: Receiver = field(default_factory=Receiver)
    urgent_through: int = 0
    """The position of the last end or interruption, while it waits."""
    end_position: int = 0
    """Of the task's end, while it waits."""
    delivered_through: int = 0
    """The position, as first queued, of the newest event that has reached the receiver."""
    wants_task: bool = False
    """The next event is to bring the whole task."""
    is_stuck: bool = False
    """The receiver is making no progress, so no publisher waits for it."""
    is_gone: bool = False
    """The receiver has answered 410."""
    has_ended: bool = False
    has_heard_end: bool = False
    lingers: bool = False
    signer: str | None = None
    """A digest of the issuer of the process that added the last event."""
    publishers: dict[str, int] | None = None
    """The last event from each of the latest processes, which may not know that their commit succeeded."""

    def copy(self) -> "Queue":
        return Queue(*_FIELDS(self))

    def state(self, now: float) -> State:
        if self.due_at is None:
            return State.CLOSED if self.has_ended else State.IDLE
        if self.due_at <= now + _CLOCK_SECONDS:
            return State.DUE
        return State.LEASED if self.lease else State.WAITING

    @property
    def is_finished(self) -> bool:
        return self.has_ended and not self.waiting and not self.lingers

    @property
    def in_use(self) -> tuple[int, ...]:
        return self.delivery.contents.positions if self.delivery else ()

    def is_news(self, publisher: str, event: Event) -> bool:
        """False if this was asked of the event before."""
        known = self.publishers or {}
        if event.id <= known.get(publisher, 0):
            return False
        others = [each for each in known.items() if each[0] != publisher]
        self.publishers = dict([*others[1 - _PUBLISHERS_REMEMBERED :], (publisher, event.id)])
        return True

    def accepts(self, event: Event) -> bool:
        """Whether a published event is to be added. This notes what it says of the task either way."""
        publication = event.publication
        had_ended = self.has_ended
        if event.final:
            self.has_ended, self.lingers = True, publication.lingers and (self.lingers or not had_ended)
        if had_ended or publication.is_silent or (publication.may_repeat and self.end_position):
            return False
        is_wasted = self.is_gone and event.is_replaceable
        if publication.follows_gap or is_wasted or (publication.follows_content and not self.last_position):
            self.note_gap(self.last_position + 1)
        return not is_wasted

    def add(self, event: Event, now: float) -> None:
        """The event has the next position."""
        self.last_position = event.position
        self.waiting += 1
        self.size += event.size
        if self.due_at is None:
            # So that nothing read before matches it, even if the callback was made anew or a commit was lost.
            self.due_at, self.revision = now, random.getrandbits(48)
        if event.task:
            self.wants_task = False
        if event.final and not event.resent:
            self.end_position = event.position
        if event.must_deliver:
            self.urgent_through = event.position
            if self.delivery and self.delivery.is_restated:
                self.hurry(now)

    def drop(self, events: Sequence[Event], now: float) -> None:
        """They were removed to make room. A lost one uses up a number."""
        for event in events:
            self.sequence += not event.is_replaceable
            if event.recoverable:
                self.note_gap(event.position)
            if event.position in self.in_use:
                self.delivery = None
                self.hurry(now)
        self.remove(events)

    def remove(self, events: Sequence[Event]) -> None:
        self.revision += 1
        for event in events:
            self.waiting -= 1
            self.size -= event.size
            if event.position == self.urgent_through:
                self.urgent_through = 0
            if event.position == self.end_position:
                self.end_position = 0
        if not self.waiting:
            self.due_at = None

    def note_gap(self, position: int) -> None:
        self.receiver, self.wants_task = self.receiver.lacking(position), True

    def hurry(self, now: float) -> None:
        if self.state(now) is State.WAITING:
            self.due_at = now

    def give_another_chance(self, now: float) -> None:
        self.is_gone = self.is_stuck = False
        self.hurry(now)

    def on_registered(self, now: float) -> None:
        self.revision += 1
        self.registrations += 1
        self.has_ended = self.has_heard_end = self.lingers = False
        self.give_another_chance(now)

    def begin(self, revision: int, lease: str, delivery: Delivery | None, now: float) -> bool:
        """False if what was read at this revision no longer holds. It is safe to call again."""
        is_repeated = self.lease == lease and self.revision == revision + 1
        if not is_repeated and (self.revision != revision or self.state(now) is not State.DUE):
            return False
        self.revision, self.lease, self.due_at, self.delivery = revision + 1, lease, now + LEASE_SECONDS, delivery
        if delivery:
            self.sequence = max(self.sequence, delivery.sequence)
        return True

    def release(self, lease: str, now: float) -> bool:
        """False if the lease is not this one."""
        if self.lease != lease:
            return False
        self.lease, self.due_at = "", now
        return True

    def settle(self, read: "Queue", settlement: Settlement, now: float) -> None:
        """After `release`. `read` is the queue as the worker saw it."""
        receiver, was_updated = settlement.receiver, self.registrations != read.registrations
        if self.receiver.gap > read.receiver.gap:  # events were dropped during the attempt
            receiver = receiver.lacking(self.receiver.gap)
        self.receiver, self.delivery = receiver, settlement.retry
        self.wants_task |= settlement.wants_task or receiver.gap > read.receiver.gap
        self.is_stuck = settlement.is_stuck or (self.is_stuck and not settlement.was_delivered)
        self.is_gone |= settlement.is_gone and not was_updated
        if settlement.unused_sequence and settlement.unused_sequence == self.sequence:
            self.sequence -= 1
        for event in settlement.done:
            self.has_ended |= event.final and event.position == self.last_position
            if settlement.was_delivered:
                self.delivered_through = max(self.delivered_through, event.first_position)
                self.has_heard_end |= event.final
        is_overtaken = settlement.yields and self.urgent_through > max(self.in_use, default=0)
        self.due_at = now if is_overtaken or was_updated else now + settlement.wait
        self.remove(settlement.done)


_FIELDS = attrgetter(*(each.name for each in fields(Queue)))
