"""One log line, one count and one call of the hook for each decision.

Invariant: a Report has no field that could hold a URL, a hostname, a secret or an error's text, and nothing else
is logged. Ids are logged escaped, since clients choose them.
"""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal, Protocol

from opentelemetry import metrics

from executor_client.core.limits import MAX_ID_LENGTH
from executor_client.core.outcome import Outcome

logger = logging.getLogger("executor_client")

Stage = Literal["registration", "retry", "delivery", "trial"]


@dataclass(frozen=True, slots=True)
class Report:
    stage: Stage
    """`registration`: a caller's request. `retry`: a failure that is tried again. `delivery`: an event's end.
    `trial`: a partner list that is on trial would have denied the registration or the attempt."""
    category: StrEnum
    """An `Outcome`, or the `netpolicy.Category` under which the policy denied."""
    task_id: str
    config_id: str
    """Empty if the report is about no single callback."""
    attempts: int = 0
    status: int | None = None
    """The receiver's HTTP status, if it gave one."""
    kind: str = field(default="", compare=False)
    """The event's: `task`, `status`, `artifact`, `interruption` or `opaque`. Empty if it is about no event."""
    last: bool = field(default=False, compare=False)
    """Whether the event was the one that ends its task."""
    events: int = field(default=1, compare=False)
    """How many events a delivered request stood for. More than one means that the receiver was catching up."""
    delivery_id: str = field(default="", compare=False)
    """As in the request's header. Empty if the event was never part of one."""
    next_attempt: datetime | None = field(default=None, compare=False)
    """At the stage `retry`: when, at the latest, the next attempt is due."""


Hook = Callable[[Report], object]

_SUCCESSES = (Outcome.DELIVERED, Outcome.REGISTERED, Outcome.SKIPPED)


class Gauges(Protocol):
    """What a store tells of its events."""

    @property
    def events_in_memory(self) -> int: ...

    @property
    def bytes_in_memory(self) -> int: ...

    @property
    def events_in_database(self) -> int | None: ...


# OpenTelemetry keeps only the first callback for a gauge's name, so one callback sums all the clients of the process.
observed: set[Gauges] = set()


def _events_waiting(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return [metrics.Observation(sum(store.events_in_memory for store in tuple(observed)))]


def _bytes_waiting(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    return [metrics.Observation(sum(store.bytes_in_memory for store in tuple(observed)))]


def _events_stored(_: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
    depths = [store.events_in_database for store in tuple(observed) if store.events_in_database is not None]
    return [metrics.Observation(max(depths))] if depths else []


class Reporter:
    def __init__(self, hook: Hook | None) -> None:
        if inspect.iscoroutinefunction(hook):
            raise TypeError("on_report must be a plain function, since deliveries do not wait for it")
        self._hook = hook
        meter = metrics.get_meter("executor_client")
        self._outcomes = meter.create_counter(
            "a2a.callback.outcomes",
            "{outcome}",
            "Decisions on callbacks, by stage, category and whether they end a task",
        )
        self._delay = meter.create_histogram(
            "a2a.callback.delay",
            "s",
            "From an event's publication to the receiver's answer",
            explicit_bucket_boundaries_advisory=[0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 60, 300],
        )
        meter.create_observable_gauge("a2a.callback.queue.depth", [_events_waiting], "{event}", "Events that wait")
        meter.create_observable_gauge("a2a.callback.queue.size", [_bytes_waiting], "By", "Memory that they take")
        meter.create_observable_gauge(
            "a2a.callback.outbox.depth", [_events_stored], "{event}", "Events in the database"
        )

    def delay(self, seconds: float) -> None:
        self._delay.record(seconds)

    def __call__(self, report: Report) -> None:
        level = logging.INFO if report.category in _SUCCESSES else logging.WARNING
        if logger.isEnabledFor(level):
            line = "stage=%s category=%s task=%a config=%a attempts=%d status=%s%s"
            ids = report.task_id[:MAX_ID_LENGTH], report.config_id[:MAX_ID_LENGTH]
            event = _about_the_event(report) if report.kind and level == logging.WARNING else ""
            logger.log(level, line, report.stage, report.category, *ids, report.attempts, report.status, event)
        labels = {"stage": report.stage, "category": str(report.category), "last": "true" if report.last else "false"}
        self._outcomes.add(1, labels)
        if self._hook:
            try:
                self._hook(report)
            except Exception as error:
                log_bug("on_report", error)


def _about_the_event(report: Report) -> str:
    delivery = f" delivery={report.delivery_id}" if report.delivery_id else ""
    due = f" next={report.next_attempt.isoformat(timespec='seconds')}" if report.next_attempt else ""
    return f"{delivery}{due} kind={report.kind} last={report.last}"


def log_bug(where: str, error: Exception) -> None:
    """The error's type alone: its text, or that of one it was raised from, could hold anything."""
    logger.error("%s raised %s", where, type(error).__name__)
