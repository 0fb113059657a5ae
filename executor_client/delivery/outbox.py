"""What each callback is still owed: the interface, and the outbox of a single process.

For each callback an outbox keeps the events as they were published, and a Progress. It keeps no request. One is
composed from the events when the callback's turn comes, and again for each attempt, so catching up destroys nothing
until the receiver has accepted it.

Invariants: everything in it is a plain value. An attempt is recorded before it is made. Every method is safe to call
again, and may raise StoreUnavailable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from executor_client.delivery.backlog import Backlog
from executor_client.delivery.events import Event
from executor_client.store import Key


class Contents(NamedTuple):
    """What a request says. Two requests with the same contents are attempts at one delivery."""

    event_ids: tuple[int, ...]
    snapshot_through: int = 0
    """If it is the whole task: the id of the last event that the task includes."""
    piece: tuple[int, int] | None = None
    """If it is one of an event's pieces: that event's id, and where the piece starts."""


class Delivery(NamedTuple):
    """A request that has had an attempt, and has not ended."""

    id: str
    sequence: int
    contents: Contents
    catching_up: bool
    attempts: int


class Receiver(NamedTuple):
    """What is known of the other end."""

    knows_through: int = 0
    """It has had a snapshot that includes the event with this id."""
    has_gaps: bool = False
    """It lacks content that no waiting event holds."""
    pieces_of: int = 0
    """The id of the event that it is being sent in pieces."""
    pieces_sent: int = 0
    takes_snapshots: bool = True
    body_bytes: int | None = None
    """A size that it may accept, if it has refused a larger one."""


class Progress(NamedTuple):
    deliveries: int = 0
    """How many have been numbered."""
    open: Delivery | None = None
    receiver: Receiver = Receiver()


class Owed(NamedTuple):
    events: Sequence[Event]
    progress: Progress
    dropped: int
    """How many events were ever dropped. Each uses up a sequence number."""


class Outbox(ABC):
    @abstractmethod
    async def add(self, key: Key, events: Sequence[Event], *, dropped: int, latest_only: bool) -> None:
        """Append the events that the receiver does not know from a snapshot. `dropped` more were lost before them.

        With `latest_only`, each replaces the one before it, unless that is a kept one.
        """

    @abstractmethod
    async def read(self, key: Key) -> Owed: ...

    @abstractmethod
    async def begin(self, key: Key, progress: Progress) -> None:
        """An attempt at `progress.open` starts. Its events stay until `settle`."""

    @abstractmethod
    async def settle(self, key: Key, progress: Progress, done: Sequence[int]) -> Sequence[Event]:
        """Record an attempt's result. Remove and return the `done` events, and those that the receiver now knows."""

    @abstractmethod
    async def remove(self, key: Key) -> Sequence[Event]:
        """Forget the callback, and return the events that it was still owed."""


_NOT_STARTED = Progress()


class MemoryOutbox(Outbox):
    """No method awaits, which makes each atomic."""

    def __init__(self, new_backlog: Callable[[Key], Backlog]) -> None:
        self._new_backlog = new_backlog
        self._backlogs: dict[Key, Backlog] = {}
        self._progress: dict[Key, Progress] = {}

    async def add(self, key: Key, events: Sequence[Event], *, dropped: int, latest_only: bool) -> None:
        backlog = self._backlogs.get(key) or self._backlogs.setdefault(key, self._new_backlog(key))
        backlog.dropped += dropped
        known = self._progress.get(key, _NOT_STARTED).receiver.knows_through
        for event in events:
            if event.id <= known:
                continue
            if latest_only and backlog.events:
                before = backlog.events[next(reversed(backlog.events))]
                if not before.is_kept and before.id not in backlog.in_use:
                    backlog.remove([before.id])
                    event = event._replace(published_at=before.published_at)
            backlog.add(event)

    async def read(self, key: Key) -> Owed:
        if not (backlog := self._backlogs.get(key)):
            return Owed((), _NOT_STARTED, 0)
        return Owed(tuple(backlog.events.values()), self._progress.get(key, _NOT_STARTED), backlog.dropped)

    async def begin(self, key: Key, progress: Progress) -> None:
        self._progress[key] = progress
        self._backlogs[key].in_use = frozenset(progress.open.contents.event_ids if progress.open else ())

    async def settle(self, key: Key, progress: Progress, done: Sequence[int]) -> Sequence[Event]:
        self._progress[key] = progress
        backlog = self._backlogs[key]
        backlog.in_use = ()
        removed = backlog.remove(done)
        known = progress.receiver.knows_through
        if backlog.events and next(iter(backlog.events)) <= known:
            removed += backlog.remove([event_id for event_id in backlog.events if event_id <= known])
        return removed

    async def remove(self, key: Key) -> Sequence[Event]:
        self._progress.pop(key, None)
        backlog = self._backlogs.pop(key, None)
        return backlog.remove(list(backlog.events)) if backlog else ()
