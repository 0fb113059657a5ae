"""What each callback is still owed.

For each callback an outbox keeps the events as they were published, and a Progress. It keeps no request. One is
composed from the events when the callback's turn comes, and again for each attempt, so catching up destroys nothing
until the receiver has accepted it. `memory_outbox` serves one process. `executor_client.sql.outbox` is durable: it
outlives the process, and replicas share it.

Invariants: everything in it is a plain value. An attempt is recorded before it is made. Every method is safe to call
again, and `add`, `read` and `begin` may raise StoreUnavailable.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

from executor_client.delivery.events import Event
from executor_client.limits import Limits
from executor_client.outcome import Outcome
from executor_client.store import Callback, CallbackStore, Key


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
    is_under_way: bool = True
    """The last attempt has no known result. If a turn finds this, the process that made the attempt has stopped."""
    has_failed: bool = False
    """An attempt failed, and not because it was cut short here."""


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

    @property
    def in_use(self) -> tuple[int, ...]:
        """The events of the open delivery."""
        return self.open.contents.event_ids if self.open else ()


class Owed(NamedTuple):
    callback: Callback | None
    """None if it has been deleted."""
    events: Sequence[Event] = ()
    """The oldest. A durable outbox may have more."""
    progress: Progress = Progress()
    dropped: int = 0
    """How many events were ever dropped. Each uses up a sequence number."""


class Addition(NamedTuple):
    callback: Callback
    events: Sequence[Event]
    dropped: int
    """How many events were lost before these."""
    latest_only: bool
    """Each event replaces the one before it, unless that is a kept one."""


class Failure(NamedTuple):
    """A delivery that was given up."""

    delivery: Delivery
    body: bytes
    events: Sequence[Event]
    category: StrEnum
    status: int | None


class Observer(Protocol):
    def on_owed(self, callback: Callback, *, urgent: bool) -> None:
        """There is something for this process to deliver."""

    def on_lost(self, outcome: Outcome, key: Key, event: Event) -> None: ...


class Outbox(ABC):
    is_durable = False

    @abstractmethod
    async def add(self, additions: Sequence[Addition]) -> None: ...

    @abstractmethod
    async def read(self, key: Key) -> Owed:
        """A turn starts."""

    @abstractmethod
    async def begin(self, key: Key, progress: Progress) -> bool:
        """Record an attempt at `progress.open`. False if it must not be made, since what was read no longer holds."""

    @abstractmethod
    def settle(
        self, key: Key, progress: Progress, done: Sequence[int], failure: Failure | None = None
    ) -> Sequence[Event]:
        """Record an attempt's result. Remove and return the `done` events, and those that the receiver now knows."""

    @abstractmethod
    def forget(self, key: Key) -> Owed:
        """This process has no more to do with the callback. Return what is lost by that."""

    def park(self, key: Key, seconds: float, until_success_at: str = "") -> bool:
        """True if the outbox takes over this wait, and will say when it is over."""
        return False

    def on_success(self, places: Sequence[str], started: float) -> None:
        """End the waits for one of these hosts or URLs that began before the successful attempt did."""
        return

    def is_long(self, key: Key) -> bool:
        """Whether the callback's events, other than those that the Budget counts, are close to their bound."""
        return False

    def start(self) -> None:
        return None

    async def flush(self) -> bool:
        """Record all that has been settled, and tell the observer of what is due. True if it has more to do."""
        return False

    def start_draining(self) -> None:
        """Take over nothing more from other processes."""
        return

    async def aclose(self) -> None:
        return None


class DurableStore(CallbackStore):
    """A store that also keeps the events that its callbacks are owed."""

    @abstractmethod
    def outbox(self, observer: Observer, limits: Limits, encoding: str) -> Outbox:
        """It delivers only events that were added under the same `encoding`."""
