"""What delivery asks of a store, and the steps that every store shares.

Invariants: nothing outside a store knows which one it is. A store calls nobody back: it reports its losses, and
`next_due` gives its work. `lease` and `settle` may raise StoreUnavailable, and are safe to call again.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple, Self

from executor_client.core.callbacks import CallbackStore, Key
from executor_client.core.limits import DEFAULTS, Limits
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Reporter, logger
from executor_client.delivery.backlog import Backlog
from executor_client.delivery.composer import OPAQUE, Composer
from executor_client.delivery.events import Event
from executor_client.delivery.queue import WINDOW_EVENTS, Lease, Queue, Settlement
from executor_client.delivery.status import CallbackStatus


class Client(NamedTuple):
    """The one that a store serves."""

    limits: Limits
    composer: Composer
    report: Reporter
    signer: str = ""
    """The issuer that its signatures name."""


class Due(NamedTuple):
    url: str
    is_urgent: bool
    """An end or an interruption waits."""
    is_retry: bool = False
    seconds: float = 0
    """Until it is due."""


class Store(CallbackStore):
    """It is entered before its first use, and serves one client at a time."""

    events_in_database: int | None = None

    def __init__(self) -> None:
        self._client = self._nobody = Client(DEFAULTS, Composer(), Reporter(None))
        self._backlog = Backlog(DEFAULTS)
        self._due: dict[Key, Due | None] = {}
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
        await asyncio.sleep(0)  # lets deliveries run beside a publisher that never yields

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

    async def next_due(self, *, wait: bool = True) -> Mapping[Key, Due | None]:
        """The queues that have changed. None stands for one that is empty or gone."""
        if wait:
            await self._has_due.wait()
        due, self._due = self._due, {}
        self._has_due.clear()
        return due

    @abstractmethod
    async def lease(self, key: Key, lease_id: str, patience: float) -> Lease | None:
        """Take the queue if it is due, and count an attempt. It catches up if an event has waited beyond `patience`."""

    @abstractmethod
    async def settle(self, lease: Lease, settlement: Settlement) -> None:
        """Give the lease back. A `lease` that is called after this finds it done, even if this has not returned."""

    # For a flush, and the end

    @abstractmethod
    async def flush(self) -> int:
        """Store all that was appended, and find what is due. Say how many events wait."""

    @abstractmethod
    def start_draining(self) -> None: ...

    async def hand_over(self) -> None:
        """The worker has stopped. Leave what can be left to other processes."""

    def abandon(self) -> int:
        """Report each event that ends with this process, and return their number."""
        lost = 0
        for queue in [*self._backlog.queues]:
            queue.clear(Outcome.SHUTDOWN, queue.events.values())
            lost += report_losses(queue, self._client.report)
        return lost

    @property
    def events_in_memory(self) -> int:
        return self._backlog.events

    @property
    def bytes_in_memory(self) -> int:
        return self._backlog.size

    # For the stores themselves

    def _reach(self, queue: Queue, patience: float, *, is_crowded: bool) -> tuple[int, bool]:
        """How many events the next request may be composed from, and whether its receiver is to catch up."""
        composer = self._client.composer
        if composer.encoding == OPAQUE or queue.waiting <= 1:
            return 1, False
        is_late = asyncio.get_running_loop().time() - next(iter(queue.events.values())).published_at > patience
        is_behind = is_late or is_crowded or composer.wants_latest_only(queue.callback)
        return WINDOW_EVENTS if is_behind or queue.delivery or queue.receiver.gap else 1, is_behind

    def _announce(self, queue: Queue, now: float) -> None:
        """Once a change to it has taken effect."""
        if queue.losses:
            report_losses(queue, self._client.report)
        seconds = queue.seconds_until_due(now)
        if self._client is self._nobody or (seconds is None and queue.waiting):  # a lease is no news
            return
        due = Due(queue.callback.url, queue.urgent_through > 0, queue.delivery is not None, seconds or 0)
        self._due[queue.callback.key] = None if seconds is None else due
        self._has_due.set()


def report_losses(queue: Queue, report: Reporter) -> int:
    """Say how many there were. A silent end was never to be sent."""
    key, losses = queue.callback.key, [each for each in queue.losses if not each[1].publication.is_silent]
    queue.losses = []
    for why, event in losses:
        report(Report("delivery", why, key.task_id, key.config_id, kind=event.kind, last=event.final))
    return len(losses)


def is_lifetime(value: object) -> bool:
    return isinstance(value, timedelta) and value >= timedelta(seconds=1)


def log_expired(number: int) -> None:
    if number:
        logger.warning("%d callbacks expired before their tasks ended", number)
