"""What an operator is told of a callback. It holds no URL and no body."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from executor_client.delivery.queue import FailedDelivery, Queue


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


def status_of(queue: Queue, now: float, failures: Sequence[FailedDelivery]) -> CallbackStatus:
    key, delivery, seconds = queue.callback.key, queue.delivery, queue.seconds_until_due(now)
    return CallbackStatus(
        key.task_id,
        key.config_id,
        queue.state(now).name.lower(),
        queue.has_heard_end,
        queue.waiting,
        delivery.id if delivery else None,
        delivery.attempts if delivery else 0,
        None if seconds is None else time_in(seconds),
        tuple(failures),
    )


def time_in(seconds: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=seconds)
