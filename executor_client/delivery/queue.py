"""One callback's queue: all that changes it, for every store. Nothing here does I/O.

    State    Event                                    Next
    IDLE     add                                      DUE
    IDLE     the task ends without an event           CLOSED
    DUE      begin                                    LEASED
    LEASED   settle, and no event is left             IDLE, or CLOSED after the task's end
    LEASED   settle, with a wait                      WAITING
    LEASED   settle, or the lease runs out            DUE
    WAITING  time, an update, a resend, a success     DUE
             at the same URL, or a new end
    CLOSED   an update, or a resend                   IDLE, or DUE

`begin` opens a Delivery, or takes up the open one. `settle` ends it, or keeps it open for a retry.

Invariants: an attempt is counted before its request is even composed. The events of a lease stay in the queue until it
is settled. A queue whose task has ended accepts no event.

A database keeps a Queue as JSON: give a new field a default, and rename none.
"""

import secrets
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from executor_client.core.callbacks import Callback
from executor_client.core.limits import MIB
from executor_client.core.outcome import Outcome
from executor_client.delivery.delivery import Delivery, DeliveryState, Receiver
from executor_client.delivery.events import Event, Resent

LEASE_SECONDS = 25
WINDOW_EVENTS, WINDOW_BYTES = 1024, 4 * MIB  # from which one request is composed
CROWDED = 3 / 4  # of a bound: from here on, receivers catch up and publishers wait
_FAILURES_KEPT = 16  # in memory
_CLOCK_SECONDS = 0.001  # timers and clocks round differently
_NEW_RECEIVER = Receiver()


class State(Enum):
    IDLE = auto()
    DUE = auto()
    LEASED = auto()
    WAITING = auto()
    CLOSED = auto()


class Lease(NamedTuple):
    """The right to one attempt at a delivery."""

    id: str
    since: float
    """By the store's clock."""
    callback: Callback
    delivery: Delivery
    events: Sequence[Event]
    waiting: int
    delivered_through: int
    is_gone: bool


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
    described: FailedDelivery


class Settlement(NamedTuple):
    """What came of a lease."""

    delivery: Delivery
    """In its next state."""
    receiver: Receiver
    done: Sequence[Event] = ()
    """They leave the queue."""
    wait: float = 0
    waits_for: str = ""
    """The host or URL at which a success ends the wait."""
    reached: Sequence[str] = ()
    """The host and the URL of a success. It ends the waits for them that began before the lease did."""
    yields: bool = False
    """The wait is for progress, and no end or interruption is to wait behind it."""
    failures: Sequence[Failure] = ()
    uses_number: bool = True
    """False if the receiver is not to miss the sequence number that `begin` took."""
    wants_task: bool = False
    is_stuck: bool = False
    is_gone: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Queue:
    """A store extends `add`, `remove` and `keep`, to keep track of the events."""

    callback: Callback
    events: dict[int, Event] = field(default_factory=dict)
    """The oldest that wait, by position. A database reads as many as a change needs."""
    losses: list[tuple[Outcome, Event]] = field(default_factory=list)
    """For the store to report, once the change has taken effect."""
    failures: tuple[FailedDelivery, ...] = ()
    waiting: int = 0
    size: int = 0
    due_at: float | None = None
    """By the store's clock: the end of a lease or of a wait. None if no event waits."""
    last_position: int = 0
    sequence: int = 0
    """The last number that was given to a delivery, or used up by a lost event."""
    lease: str = ""
    delivery: Delivery | None = None
    receiver: Receiver = _NEW_RECEIVER
    urgent_through: int = 0
    """The position of the last end or interruption, while it waits."""
    end_position: int = 0
    """Of the task's end, while it waits."""
    delivered_through: int = 0
    """The position, as first queued, of the newest event that has reached the receiver."""
    wants_task: bool = False
    """The next event is to bring the whole task."""
    was_updated: bool = False
    """Since the last `begin`."""
    is_stuck: bool = False
    """The receiver is making no progress, so no publisher waits for it."""
    is_gone: bool = False
    """The receiver has answered 410."""
    has_ended: bool = False
    has_heard_end: bool = False
    lingers: bool = False

    def state(self, now: float) -> State:
        if self.due_at is None:
            return State.CLOSED if self.has_ended else State.IDLE
        if self.due_at <= now + _CLOCK_SECONDS:
            return State.DUE
        return State.LEASED if self.lease else State.WAITING

    def seconds_until_due(self, now: float) -> float | None:
        """None if it is empty or leased."""
        if self.due_at is None or (state := self.state(now)) is State.LEASED:
            return None
        return 0 if state is State.DUE else self.due_at - now

    @property
    def is_finished(self) -> bool:
        return self.has_ended and not self.waiting and not self.lingers

    @property
    def in_use(self) -> Collection[int]:
        return set(self.delivery.positions) if self.delivery else ()

    def on_registered(self, callback: Callback, now: float) -> None:
        self.callback, self.was_updated = callback, True
        self.has_ended = self.has_heard_end = self.lingers = False
        self.give_another_chance(now)

    def give_another_chance(self, now: float) -> None:
        self.is_gone = self.is_stuck = False
        self.hurry(now)

    def hurry(self, now: float) -> None:
        if self.state(now) is State.WAITING:
            self.due_at = now

    # Events

    def accepts(self, event: Event) -> bool:
        """Whether a published event is to be added. This notes what it says of the task either way."""
        publication, had_ended = event.publication, self.has_ended
        self.sequence += publication.follows_losses
        if event.final:
            self.has_ended, self.lingers = True, publication.lingers and (self.lingers or not had_ended)
        if had_ended or publication.is_silent or (publication.may_repeat and self.end_position):
            return False
        is_wasted = self.is_gone and event.is_replaceable
        if publication.follows_gap or is_wasted or (publication.follows_content and not self.last_position):
            self._note_gap(self.last_position + 1)
        return not is_wasted

    def add(self, event: Event, now: float) -> None:
        """The event has the next position."""
        if len(self.events) == self.waiting:
            self.events[event.position] = event
        self.last_position = event.position
        self.waiting += 1
        self.size += event.size
        if self.due_at is None:
            self.due_at = now
        if event.task:
            self.wants_task = False
        if event.final and not event.resent:
            self.end_position = event.position
        if event.must_deliver:
            self.urgent_through = event.position
            if self.delivery and self.delivery.is_restated:
                self.hurry(now)

    def remove(self, event: Event) -> None:
        self.events.pop(event.position, None)
        self.waiting -= 1
        self.size -= event.size
        if event.position == self.urgent_through:
            self.urgent_through = 0
        if event.position == self.end_position:
            self.end_position = 0
        if not self.waiting:
            self.due_at = None

    def expendable(self) -> list[Event]:
        """The events that are not being sent, in the order in which they make room: progress first."""
        being_sent = self.in_use if self.lease else ()
        events = (event for event in self.events.values() if event.position not in being_sent)
        return sorted(events, key=lambda event: event.must_deliver)

    def drop(self, event: Event, now: float) -> None:
        """To make room. If no later event makes up for it, it is lost and uses up a number."""
        if not event.is_replaceable:
            self.sequence += 1
            self.losses.append((Outcome.OVERFLOW, event))
        if event.recoverable:
            self._note_gap(event.position)
        if self.delivery and event.position in self.delivery.positions:
            self.delivery = None
            self.hurry(now)
        self.remove(event)

    def trim(self, now: float, most_events: int, most_bytes: int = sys.maxsize) -> None:
        """Drop the oldest progress, but for the open delivery's."""
        in_use, most_events, most_bytes = self.in_use, after_shedding(most_events), after_shedding(most_bytes)
        for event in [event for event in self.events.values() if not event.must_deliver]:
            if (self.waiting > most_events or self.size > most_bytes) and event.position not in in_use:
                self.drop(event, now)

    def clear(self, why: Outcome, lost: Iterable[Event]) -> None:
        self.losses += [(why, event) for event in lost]
        self.delivery = None
        for event in [*self.events.values()]:
            self.remove(event)

    def _note_gap(self, position: int) -> None:
        self.receiver, self.wants_task = self.receiver.lacking(position), True

    # Deliveries

    def begin(self, lease: str, now: float, reach: int, *, catching_up: bool, latest_only: bool) -> Lease:
        """A new delivery is of up to `reach` events. To begin again with the same lease only renews it."""
        delivery = self.delivery if self.events.keys() >= {*self.in_use} else None
        if self.lease != lease or not delivery:
            window = one_request(islice(self.events.values(), reach))
            if delivery and self._gives_way(delivery, window, latest_only):
                self._note_gap(window[-1].position)  # it may or may not have arrived
                delivery, catching_up = None, True
            if not delivery:
                self.sequence += 1
                positions = [event.position for event in window]
                delivery = Delivery(secrets.token_hex(16), self.sequence, positions, self.receiver, catching_up)
            delivery = self.delivery = delivery.begun(is_counted=not self.is_gone)
        self.lease, self.due_at, self.was_updated = lease, now + LEASE_SECONDS, False
        events = [self.events[position] for position in delivery.positions]
        return Lease(lease, now, self.callback, delivery, events, self.waiting, self.delivered_through, self.is_gone)

    def put_back(self, until: float) -> None:
        """Undo `begin`, since its attempt cannot be made."""
        self.delivery = self.delivery and self.delivery.put_back(was_counted=not self.is_gone)
        self.lease, self.due_at = "", until

    def _gives_way(self, delivery: Delivery, window: Sequence[Event], latest_only: bool) -> bool:
        """Whether it is of progress, and an end or an interruption has come that brings the whole task."""
        *earlier, last = window
        brings_task = latest_only or last.task or (last.stored and last.stored.task)
        is_news = last.must_deliver and max(delivery.receiver.gap, *delivery.positions) < last.position
        return bool(is_news and brings_task) and all(event.is_replaceable for event in earlier)

    def settle(self, lease: Lease, settlement: Settlement, now: float) -> None:
        """Nothing changes if the lease is no longer this one."""
        if self.lease != lease.id:
            return
        receiver, gap_before = settlement.receiver, lease.delivery.receiver.gap
        if self.receiver.gap > gap_before:  # events were dropped since the delivery was opened
            receiver = receiver.lacking(self.receiver.gap)
        self.wants_task |= settlement.wants_task or receiver.gap > self.receiver.gap
        state = settlement.delivery.state
        was_delivered = state is DeliveryState.DELIVERED
        self.lease, self.receiver = "", receiver
        self.delivery = settlement.delivery if state is DeliveryState.RETRY else None
        self.is_stuck = settlement.is_stuck or (self.is_stuck and not was_delivered)
        self.is_gone |= settlement.is_gone and not self.was_updated
        if not settlement.uses_number and self.sequence == lease.delivery.sequence:
            self.sequence -= 1
        is_overtaken = settlement.yields and self.urgent_through > max(self.in_use, default=0)
        self.due_at = now if is_overtaken or self.was_updated else now + settlement.wait
        for event in settlement.done:
            self.has_ended |= event.final and event.position == self.last_position
            if was_delivered:
                self.delivered_through = max(self.delivered_through, event.first_position)
                self.has_heard_end |= event.final
            self.remove(event)
        for failure in settlement.failures:
            self.keep(failure, now)

    def keep(self, failure: Failure, now: float) -> None:
        self.failures = (*self.failures, failure.described)[-_FAILURES_KEPT:]


def after_shedding(bound: int) -> int:
    """A little under the bound, so that the search for what goes is not repeated for each event."""
    return bound - bound // 16


def one_request(events: Iterable[Event]) -> list[Event]:
    """As far as one request may reach: through the first end or interruption. A resent event goes alone."""
    window: list[Event] = []
    size = 0
    for event in events:
        if event.resent:
            return window or [event]
        window.append(event)
        size += event.size
        if event.must_deliver or size > WINDOW_BYTES:
            break
    return window
