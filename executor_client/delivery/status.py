"""What an operator is told of a callback. It holds no URL and no body."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from executor_client.delivery.queue import FailedDelivery, Queue, State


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
    key, delivery, state = queue.callback.key, queue.delivery, queue.state(now)
    return CallbackStatus(
        key.task_id,
        key.config_id,
        state.name.lower(),
        queue.has_heard_end,
        queue.waiting,
        delivery.id if delivery else None,
        delivery.attempts if delivery else 0,
        time_in(max(0, (queue.due_at or 0) - now)) if state in (State.DUE, State.WAITING) else None,
        tuple(failures),
    )


def time_in(seconds: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=seconds)
