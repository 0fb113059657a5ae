"""An event that waits to be delivered: a plain value."""

from collections.abc import Callable
from enum import StrEnum
from itertools import count
from typing import NamedTuple

_ids = count(1)


class Kind(StrEnum):
    """The values appear in logs, reports and stored rows, and never change."""

    TASK = "task"
    STATUS = "status"
    ARTIFACT = "artifact"
    INTERRUPTION = "interruption"
    """The task waits for input or for authorization."""
    OPAQUE = "opaque"
    """A body that was given to `CallbackClient`."""


_INTERRUPTION, _OPAQUE = Kind.INTERRUPTION, Kind.OPAQUE  # an enum's attributes are slow to read


class Resent(NamedTuple):
    """How an event that an operator has queued again was sent the first time."""

    position: int
    delivery_id: str
    sequence: int
    """0 if it was sent in pieces or joined with others, so that its new request cannot have the same id."""


class Stored(NamedTuple):
    """Where a database keeps an event's contents."""

    body: bytes
    task: bytes | None
    task_size: int


class Publication(NamedTuple):
    """What only the fan-out needs to know of an event. A queue keeps at most `get_task`."""

    render: Callable[[str], bytes] | None = None
    """Gives the body for a protocol version, if the event has none."""
    get_task: Callable[[], bytes] | None = None
    """Gives the event's `task`, for a callback that needs it."""
    is_outdated: bool = False
    """It has lost `get_task`, since a later event has one."""
    follows_content: bool = False
    """The task had artifacts or metadata before the event, which a new callback lacks."""
    follows_gap: bool = False
    """The task gained content that no event holds."""
    follows_losses: int = 0
    """How many events were lost just before it. Each uses up a sequence number."""
    may_repeat: bool = False
    """An end that a callback may have been given already."""
    lingers: bool = False
    """An end after which its callbacks stay listed, until a silent one."""
    is_silent: bool = False
    """An end that is sent to nobody."""


NO_PUBLICATION = Publication()


class Event(NamedTuple):
    id: int
    """Greater than that of the events that this process published before. 0 if it was read from a database."""
    kind: Kind
    body: bytes
    """In whatever encoding the composer reads. An A2A event without one stands for content that is missing."""
    size: int
    """The bytes that it counts for."""
    published_at: float
    """By the event loop's clock."""
    final: bool = False
    recoverable: bool = False
    """The task store holds what it says, so a later `task` makes up for it."""
    has_content: bool = False
    """It adds artifacts or metadata to the task, which no later event repeats."""
    task: bytes = b""
    """The whole task right after the event."""
    publication: Publication = NO_PUBLICATION
    position: int = 0
    """In its queue."""
    resent: Resent | None = None
    stored: Stored | None = None

    @property
    def must_deliver(self) -> bool:
        """An end or an interruption: a receiver must see it, whatever follows. All else is progress."""
        return self.final or self.kind is _INTERRUPTION

    @property
    def is_restated(self) -> bool:
        """Whether a later event says all that it does, as a newer state or through the whole task."""
        return self.kind is not _OPAQUE and (self.recoverable or not self.has_content)

    @property
    def is_replaceable(self) -> bool:
        """Progress that a later event can make up for."""
        return self.is_restated and not self.must_deliver

    @property
    def first_position(self) -> int:
        return self.resent.position if self.resent else self.position

    def with_task(self) -> "Event":
        """If getting that was put off."""
        if not self.publication.get_task:
            return self
        task = self.publication.get_task()
        return self._replace(task=task, size=len(self.body) + len(task), publication=NO_PUBLICATION)

    def __repr__(self) -> str:
        return f"Event({self.position}, {self.kind})"


def new_event_id() -> int:
    return next(_ids)


def silent_end(now: float) -> Event:
    return Event(new_event_id(), _OPAQUE, b"", 0, now, final=True, publication=Publication(is_silent=True))
