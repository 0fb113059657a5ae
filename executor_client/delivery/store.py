"""What delivery asks of a store, and the fan-out that every store shares.

Invariants: nothing outside a store knows which one it is. A store calls nobody back: it reports its losses, and
`next_due` gives its work. `lease`, `begin` and `settle` may raise StoreUnavailable, and are safe to call again.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import NamedTuple, Self

from executor_client.core.callbacks import Callback, CallbackStore, Key
from executor_client.core.limits import DEFAULTS, MIB, Limits
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Reporter, log_bug, logger
from executor_client.delivery.backlog import Backlog
from executor_client.delivery.composer import Composer
from executor_client.delivery.events import NO_PUBLICATION, Event, Kind
from executor_client.delivery.queue import Delivery, FailedDelivery, Queue, Settlement, State

WINDOW_EVENTS = 1024
WINDOW_BYTES = 4 * MIB
_MOST_SUPERSEDED = 8


class Client(NamedTuple):
    """The one that a store serves."""

    limits: Limits
    composer: Composer
    report: Reporter
    signer: str = ""
    """The issuer that its signatures name."""


class Due(NamedTuple):
    callback: Callback
    is_urgent: bool
    """An end or an interruption waits."""
    attempts: int
    """That the open delivery has had."""
    seconds: float = 0
    """Until it is due."""


class Lease(NamedTuple):
    """A due queue as it was read. It is the worker's once `begin` has succeeded."""

    id: str
    callback: Callback
    queue: Queue
    events: Sequence[Event]
    is_crowded: bool


@dataclass(frozen=True, slots=True)
class CallbackStatus:
    task_id: str
    config_id: str
    state: str
    heard_end: bool
    waiting: int
    delivery_id: str | None
    """Of the delivery that has had an attempt, and has not ended."""
    attempts: int
    next_attempt: datetime | None
    failures: tuple[FailedDelivery, ...]


class Store(CallbackStore):
    """It is entered before its first use, and serves one client at a time."""

    def __init__(self) -> None:
        self._client = self._nobody = Client(DEFAULTS, Composer(), Reporter(None))
        self._backlog = Backlog(DEFAULTS)
        self._due: dict[Key, Due] = {}
        self._has_due = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def serve(self, client: Client) -> None:
        """Called before it is entered."""
        if self._client is not self._nobody:
            raise RuntimeError("this store serves another client or guard; give each a store object of its own")
        self._client, self._backlog, self._due, self._has_due = client, Backlog(client.limits), {}, asyncio.Event()

    def dismiss(self) -> None:
        self._client = self._nobody

    # For publishers

    def may_have_callbacks(self, task_id: str) -> bool:
        """False if the task's events need not even be made."""
        return True

    @abstractmethod
    def append(self, task_id: str, event: Event) -> None:
        """Fan the event out to the task's live callbacks. It never waits."""

    async def stored(self, task_id: str) -> None:
        """Wait until what was appended is as safe as this store makes it, or that is not worth waiting for."""

    @abstractmethod
    async def has_room(self, task_id: str, size: int) -> bool:
        """False while an event of this size would soon push out another, and waiting can make room."""

    @abstractmethod
    async def erase(self, task_id: str) -> None:
        """Delete each of the task's callbacks."""

    @abstractmethod
    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        """For each of the task's callbacks: what waits, what failed, and when the next attempt is."""

    # For the worker

    async def next_due(self) -> Sequence[Due]:
        await self._has_due.wait()
        return self.take_due()

    def take_due(self) -> Sequence[Due]:
        due, self._due = self._due, {}
        self._has_due.clear()
        return [*due.values()]

    @abstractmethod
    async def lease(self, key: Key, *, reading_ahead: bool) -> Lease | Due | None:
        """The queue with its oldest event, or a window of them. If it is not due, what `settle` would say."""

    @abstractmethod
    async def begin(self, lease: Lease, delivery: Delivery | None) -> bool:
        """Take the lease, and count the attempt. False if it must not be made, since what was read no longer holds."""

    @abstractmethod
    async def settle(self, lease: Lease, settlement: Settlement) -> Due | None:
        """Give the lease back. Say when there is more to do, unless nothing waits or another process has the queue."""

    @abstractmethod
    def on_success(self, places: Sequence[str], started: float) -> None:
        """End the waits for this host or URL that began before the successful attempt did."""

    # For a flush, and the end

    @abstractmethod
    async def flush(self) -> int:
        """Store all that was appended, and find what is due. Say how many events wait."""

    @abstractmethod
    def start_draining(self) -> None: ...

    async def hand_over(self) -> None:
        """The worker has stopped. Leave what can be left to other processes."""

    @abstractmethod
    def abandon(self) -> int:
        """Report each event that ends with this process, and return their number."""

    @property
    def events_in_memory(self) -> int:
        return self._backlog.events

    @property
    def bytes_in_memory(self) -> int:
        return self._backlog.size

    @property
    def events_in_database(self) -> int | None:
        return None

    # For the stores themselves

    def _announce(self, due: Due) -> None:
        self._due[due.callback.key] = due
        self._has_due.set()

    def _report_lost(self, category: StrEnum, key: Key, event: Event) -> None:
        self._client.report(Report("delivery", category, key.task_id, key.config_id, kind=event.kind, last=event.final))

    def _fan_out(self, event: Event, callback: Callback, queue: Queue) -> Event | Outcome | None:
        """The event as this callback's queue is to hold it, or why it is lost. None if it is not for this callback."""
        if not queue.accepts(event):
            return None
        limits, publication = self._client.limits, event.publication
        body = _rendered(event, callback.version) if publication.render else event.body
        if body is None or (event.kind is Kind.OPAQUE and len(body) > limits.payload_bytes):
            queue.sequence += 1
            return Outcome.INTERNAL_ERROR if body is None else Outcome.PAYLOAD_TOO_LARGE
        task = event.task
        if self._client.composer.wants_latest_only(callback):
            if publication.is_outdated:
                return None
            task = publication.get_task() if publication.get_task else task
        elif publication.get_task and queue.wants_task and event.recoverable:
            queue.wants_task = False
            if len(whole := publication.get_task()) <= min(limits.payload_bytes, limits.queue_bytes // 4):
                task = whole
        size, position = len(body) + len(task), queue.last_position + 1
        return event._replace(body=body, size=size, task=task, publication=NO_PUBLICATION, position=position)

    def _supersedes(self, callback: Callback, queue: Queue, now: float) -> bool:
        """Whether a new event is to replace the progress that waits. A due queue may be being read, so it can wait."""
        if not queue.waiting or not self._client.composer.wants_latest_only(callback):
            return False
        return queue.waiting >= _MOST_SUPERSEDED or queue.state(now) is not State.DUE


def _rendered(event: Event, version: str) -> bytes | None:
    try:
        body: object = event.publication.render(version) if event.publication.render else event.body
    except Exception as error:
        log_bug("a body function", error)
        return None
    if isinstance(body, bytes):
        return body
    logger.error("a body function must return bytes, not %s", type(body).__name__)
    return None


def due_of(callback: Callback, queue: Queue, now: float) -> Due | None:
    if queue.due_at is None or (state := queue.state(now)) is State.LEASED:
        return None
    attempts = queue.delivery.attempts if queue.delivery else 0
    return Due(callback, queue.urgent_through > 0, attempts, 0 if state is State.DUE else queue.due_at - now)


def status_of(key: Key, queue: Queue, now: float, failures: Sequence[FailedDelivery]) -> CallbackStatus:
    state, delivery = queue.state(now), queue.delivery
    is_scheduled = queue.due_at is not None and state is not State.LEASED
    return CallbackStatus(
        key.task_id,
        key.config_id,
        state.name.lower(),
        queue.has_heard_end,
        queue.waiting,
        delivery.id if delivery else None,
        delivery.attempts if delivery else 0,
        time_in(max(0, (queue.due_at or 0) - now)) if is_scheduled else None,
        tuple(failures),
    )


def time_in(seconds: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=seconds)


def is_lifetime(value: object) -> bool:
    return isinstance(value, timedelta) and value >= timedelta(seconds=1)


def log_expired(number: int) -> None:
    if number:
        logger.warning("%d callbacks expired before their tasks ended", number)
