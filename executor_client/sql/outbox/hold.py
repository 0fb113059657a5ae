"""A queue that this process has leased: its progress, and a window of its oldest events.

Nobody else changes that progress or removes those events while the lease lasts, so a turn reads them from here. Events
that were removed to make room leave holes among the positions, and each hole is shown as a placeholder.

Invariant: the window holds, in order, every event that is still owed up to `loaded_through`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from executor_client.delivery.events import Event, Kind, placeholder
from executor_client.delivery.outbox import Failure, Progress
from executor_client.sql.outbox.encoding import Bookmark
from executor_client.sql.outbox.transaction import ROW_BYTES
from executor_client.store import Callback

WINDOW_EVENTS = 512


class Leaving(NamedTuple):
    """The lease is to be given back."""

    seconds: float = 0
    """For which nobody is to take the queue."""
    waits_for: str | None = None
    if_empty: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    id: bytes
    caller: str
    callback: Callback
    sealed_callback: bytes
    """Its ciphertext, which changes with each update."""
    progress: Progress
    done: set[int]
    delivered_through: int
    done_through: int
    loaded_through: int
    taken_at: float
    used_at: float
    tidied_at: float
    last_position: int = 0
    announced_through: int = 0
    """The last position for which the observer has been called."""
    dropped: int = 0
    usual_size: int = 0
    """Of its recent events."""
    window: dict[int, Event] = field(default_factory=dict)
    size: int = 0
    """Of the window."""
    failures: list[Failure] = field(default_factory=list)
    """Not yet written."""
    leaving: Leaving | None = None
    was_read: bool = False
    """If not, a turn that ends now began under an earlier lease, and has nothing to record here."""
    read_callback: bytes = b""
    """`sealed_callback` as it was when the turn began."""
    is_unsaved: bool = False

    @property
    def is_empty(self) -> bool:
        return self.done_through >= self.last_position

    @property
    def has_more_stored(self) -> bool:
        return self.loaded_through < self.last_position

    def bookmark(self) -> Bookmark:
        return Bookmark(self.progress, frozenset(self.done), self.delivered_through)

    def extend(self, events: Iterable[Event], through: int, now: float) -> list[Event]:
        """Take the next stored events. Return those that were resent after newer ones had taken their place."""
        superseded, newest = [], _newest(self.window.values(), self.delivered_through)
        for event in events:
            self._skip_to(event.id - 1, now)
            self.loaded_through = event.id
            if event.id in self.done:
                continue
            self._put(event)
            if event.resent and event.resent.event_id < newest and _is_told_again(event):
                superseded.append(event)
            newest = _newest([event], newest)
        self._skip_to(through, now)
        self.last_position = max(self.last_position, through)
        self.remove([event.id for event in superseded])
        return superseded

    def append(self, event: Event, *, latest_only: bool) -> None:
        """The event after `loaded_through`, which this process has just stored."""
        self._put(event)
        self.loaded_through = event.id
        if latest_only:
            earlier = (each for each in self.window.values() if each is not event and not each.is_kept)
            self.remove([each.id for each in earlier if each.id not in self.progress.in_use])

    def let_go(self, positions: Iterable[int]) -> None:
        """They were removed to make room."""
        for event in [self.window[position] for position in positions if position in self.window]:
            self.size -= size_of(event)
            self._put(placeholder(event.id, event.published_at))

    def remove(self, positions: Iterable[int]) -> list[Event]:
        removed = [self.window.pop(position) for position in positions if position in self.window]
        self.size -= sum(map(size_of, removed))
        self.done_through = next(iter(self.window), self.loaded_through + 1) - 1
        self.done = {each for each in (*self.done, *(event.id for event in removed)) if each > self.done_through}
        return removed

    def on_delivered(self, events: Sequence[Event]) -> None:
        self.delivered_through = _newest(events, self.delivered_through)

    def unload(self) -> None:
        self.window, self.size, self.loaded_through = {}, 0, self.done_through

    def _skip_to(self, position: int, now: float) -> None:
        """No event is stored between `loaded_through` and here."""
        missing = (each for each in range(position, self.loaded_through, -1) if each not in self.done)
        if hole := next(missing, None):
            self._put(placeholder(hole, now))
        self.loaded_through = max(self.loaded_through, position)

    def _put(self, event: Event) -> None:
        self.window[event.id] = event
        self.size += size_of(event)


def size_of(event: Event) -> int:
    return len(event.body) + len(event.task) + ROW_BYTES


def _is_told_again(event: Event) -> bool:
    """Whether a later event makes up for it: as a newer state, or through the task that comes with an end."""
    return event.kind is not Kind.OPAQUE and (event.recoverable or not event.has_content)


def first_position(event: Event) -> int:
    return event.resent.event_id if event.resent else event.id


def _newest(events: Iterable[Event], at_least: int) -> int:
    """A placeholder tells the receiver nothing, and so takes the place of no event."""
    return max([at_least, *(first_position(event) for event in events if not event.is_placeholder)])
