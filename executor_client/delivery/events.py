"""An event that waits to be delivered: a plain value with an id."""

import hashlib
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

CallerId = tuple[str, str]
"""A caller's name and instance. Slots and memory are shared by it."""

_last_id = 0


class Kind(StrEnum):
    """The values appear in logs and reports, and never change."""

    TASK = "task"
    STATUS = "status"
    ARTIFACT = "artifact"
    INTERRUPTION = "interruption"
    """The task waits for input or for authorization."""
    OPAQUE = "opaque"
    """A body that was given to `CallbackClient`."""


_INTERRUPTION = Kind.INTERRUPTION  # an enum's attributes are slow to read


class Resent(NamedTuple):
    """How an event that an operator has queued again was sent the first time."""

    event_id: int
    delivery_id: str
    sequence: int
    body_digest: str


class Event(NamedTuple):
    id: int
    """Greater than that of the task's earlier events."""
    kind: Kind
    body: bytes
    """In whatever encoding the composer reads."""
    size: int
    """The memory that the body takes."""
    published_at: float
    final: bool = False
    recoverable: bool = False
    """The task store holds what it says, so its body may be let go when memory is short."""
    has_content: bool = False
    """It adds artifacts or metadata to the task, which no later event repeats."""
    task: bytes = b""
    """The whole task right after the event, in case the task store cannot give it when the event's turn comes."""
    maybe_repeated: bool = False
    """A final event that any replica may have sent already. Finished callbacks do not get it."""
    resent: Resent | None = None

    @property
    def is_kept(self) -> bool:
        """Whether a receiver must see it, whatever follows."""
        return self.final or self.kind is _INTERRUPTION

    @property
    def is_placeholder(self) -> bool:
        """It has no body, and stands for content that has to be read from the task store."""
        return self.recoverable and not self.body

    def as_placeholder(self) -> "Event":
        return self._replace(body=b"", size=0, has_content=True, task=b"")

    def __repr__(self) -> str:
        return f"Event({self.id}, {self.kind})"


def new_event_id() -> int:
    """Taken from the clock, so that ids go on rising after a restart."""
    global _last_id
    _last_id = max(_last_id + 1, time.time_ns())
    return _last_id


def placeholder(event_id: int, now: float) -> Event:
    return Event(event_id, Kind.ARTIFACT, b"", 0, now, recoverable=True, has_content=True)


def body_digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def until_kept(events: Sequence[Event]) -> Sequence[Event]:
    """As far as one request may reach: up to and including the first kept event."""
    return next((events[: index + 1] for index, event in enumerate(events) if event.is_kept), events)
