"""Follows each task, so that receivers hear of all that the task store knows. Each SDK's sender builds on this.

    State      Event                                        Next
    any        a callback comes, and the task is not there  EXPECTED
    any        the task is saved                            SAVED
    SAVED      that is pushed, or we announce it            TOLD, or ENDED for a final state
    not SAVED  a callback comes, and the task is over       ENDED; the callback is sent the final task

A callback that no later event will remove is an orphan: its message got a reply and no task, or its task was already
over. It stays for a minute, for its caller to read it back.

Invariants: a task has one timer, and is held in memory only while that runs. At most IDLE_TASKS records are kept.
"""

import asyncio
import contextvars
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from executor_client.core.limits import IDLE_TASKS
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, logger
from executor_client.delivery.events import Event, Kind, Publication, silent_end
from executor_client.engine import Engine

ORPHAN_SECONDS = 60
_EXPECTED_SECONDS = 24 * 3600  # for a task to appear, if the end of its request was not seen


class State(Enum):
    EXPECTED = auto()
    SAVED = auto()
    TOLD = auto()
    ENDED = auto()


@dataclass(slots=True, eq=False, repr=False)
class Record:
    id: str
    state: State | None = None
    timer: asyncio.TimerHandle | None = None
    has_orphans: bool = False
    request: tuple[asyncio.Task[object], Callable[[asyncio.Task[object]], None]] | None = None
    """In EXPECTED: the request that may create the task, and what waits for its end."""


R = TypeVar("R", bound=Record)


class Tracker(ABC, Generic[R]):
    engine: Engine

    def __init__(self, new_record: Callable[[str], R]) -> None:
        self._new_record = new_record
        self._records: OrderedDict[str, R] = OrderedDict()

    def find(self, task_id: str) -> R | None:
        return self._records.get(task_id)

    def on_registered(self, task_id: str, task: Any, context: Any) -> None:
        """`task` was read after the callback was stored."""
        record = self._record(task_id)
        if task is None and record.state in (None, State.EXPECTED, State.ENDED):
            self._expect(record)
        elif task is not None and record.state is not State.SAVED and (end := self._final_event(record, task)):
            self.engine.publish(task_id, end._replace(publication=Publication(may_repeat=True, lingers=True)))
            record.state, record.has_orphans = State.ENDED, True
            self._set_timer(record, ORPHAN_SECONDS)

    def forget(self, task_id: str) -> None:
        if record := self._records.pop(task_id, None):
            self._stop_timer(record)

    def announce_all(self) -> None:
        """Without waiting any longer for the SDK."""
        for record in [record for record in self._records.values() if record.state is State.SAVED]:
            self._announce(record)

    def on_closing(self) -> None:
        for record in [record for record in self._records.values() if record.timer]:
            self._on_timer(record)

    @abstractmethod
    def _final_event(self, record: R, task: Any) -> Event | None:
        """The whole task, if it is over."""

    @abstractmethod
    def _announce(self, record: R) -> None:
        """Publish what was saved and not pushed, if a receiver needs it."""

    def _release(self, record: R) -> None:
        """Let go of what was held while the timer ran."""

    def _enter(self, record: R, state: State, seconds: float | None = None) -> None:
        """The task exists, and its end will remove its callbacks."""
        record.state, record.has_orphans = state, False
        if seconds is None:
            self._stop_timer(record)
            self._release(record)
        else:
            self._set_timer(record, seconds)

    def _can_tell(self) -> bool:
        """Of a save, which must succeed either way."""
        if rule := self.engine.misuse():
            logger.error("a task was saved where its receivers cannot be told: %s", rule)
        return not rule

    def _report_left_out(self, task_id: str) -> None:
        self.engine.report(Report("delivery", Outcome.INTERNAL_ERROR, task_id, "", kind=Kind.ARTIFACT))

    def _expect(self, record: R) -> None:
        def on_request_over(request: asyncio.Task[object]) -> None:
            record.request = None
            if record.state is State.EXPECTED and record.timer and not request.cancelled():  # or the executor runs on
                self._set_timer(record, ORPHAN_SECONDS)

        record.state, record.has_orphans = State.EXPECTED, True
        self._set_timer(record, _EXPECTED_SECONDS)
        if request := asyncio.current_task():
            request.add_done_callback(on_request_over, context=contextvars.Context())
            record.request = request, on_request_over

    def _on_timer(self, record: R) -> None:
        self._stop_timer(record)
        if record.state is State.SAVED:
            self._announce(record)
        if record.has_orphans:
            record.has_orphans = False
            self.engine.publish(record.id, silent_end(self.engine.now()))
        self._release(record)

    def _record(self, task_id: str) -> R:
        if record := self._records.get(task_id):
            self._records.move_to_end(task_id)
            return record
        record = self._records[task_id] = self._new_record(task_id)
        if len(self._records) > IDLE_TASKS and (oldest := self._records.popitem(last=False)[1]).timer:
            self._on_timer(oldest)
        return record

    def _set_timer(self, record: R, seconds: float) -> None:
        self._stop_timer(record)
        loop = asyncio.get_running_loop()
        record.timer = loop.call_later(seconds, self._on_timer, record, context=contextvars.Context())

    def _stop_timer(self, record: R) -> None:
        if record.timer:
            record.timer.cancel()
        if record.request:
            request, on_request_over = record.request
            request.remove_done_callback(on_request_over)
        record.timer = record.request = None
