"""The events on their way to the database: for a few milliseconds, or for as long as it is down.

A task that had no callback is asked about at most once a second, unless it ends or gets one. Its events wait here
meanwhile. A publisher whose task has a callback sits out the first seconds of an outage, which covers a restart.

Invariants: a task's events are written in order. They are within the backlog's bounds.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from executor_client.core.callbacks import CallerId, Key, StoreUnavailable
from executor_client.core.limits import IDLE_TASKS, KIB, MIB
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Reporter
from executor_client.delivery.backlog import Backlog
from executor_client.delivery.events import Event
from executor_client.sql.database import Database

RESTART_SECONDS = 15
_UNWATCHED_SECONDS = 1
_UNWATCHED_BYTES = 256 * KIB  # a task that has published more does not wait out the second
_RETRY_SECONDS = 1
_WRITE_EVENTS, _WRITE_BYTES = 256, MIB


class Written(NamedTuple):
    caller: CallerId | None
    """Of one of the task's live callbacks, if it has any."""
    is_crowded: bool


Write = Callable[[str, Sequence[Event], int], Awaitable[Written]]
"""Takes a task's id, its next events, and how many were lost before them."""


@dataclass(slots=True, eq=False, repr=False)
class _Task:
    key: Key
    caller: CallerId | None = None
    is_crowded: bool = False
    next_read: float = 0
    unwatched_bytes: int = 0
    lost: int = 0
    has_gap: bool = False
    failing_since: float | None = None
    timer: asyncio.TimerHandle | None = None
    writer: asyncio.Task[None] | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Buffer:
    def __init__(self, database: Database, backlog: Backlog, report: Reporter, write: Write) -> None:
        self._database = database
        self._backlog = backlog
        self._report = report
        self._write = write
        self._busy: dict[str, _Task] = {}
        self._idle: OrderedDict[str, _Task] = OrderedDict()

    def add(self, task_id: str, event: Event) -> None:
        loop, task = asyncio.get_running_loop(), self._wake(task_id)
        if (
            (last := self._backlog.last(task.key))
            and last.publication.get_task
            and (event.task or event.publication.get_task)
        ):
            outdated = last.publication._replace(get_task=None, is_outdated=last.is_replaceable)
            self._backlog.replace(task.key, last._replace(publication=outdated))
        self._backlog.add(task.key, task.caller or ("", ""), event._replace(position=event.id))
        for key, dropped in self._backlog.shed(task.key):
            payer = self._busy[key.task_id]
            payer.has_gap |= dropped.recoverable
            if not dropped.is_replaceable:
                payer.lost += 1
                self._report_lost(Outcome.OVERFLOW, key, dropped)
        task.unwatched_bytes += event.size
        is_large = task.unwatched_bytes > _UNWATCHED_BYTES or self._backlog.is_long(task.key)
        if event.must_deliver or is_large or loop.time() >= task.next_read:
            self._start(task)
        elif not task.timer and not task.writer:
            task.timer = loop.call_at(task.next_read, self._start, task, context=contextvars.Context())

    def on_registered(self, key: Key) -> None:
        task = self._wake(key.task_id)
        task.caller, task.next_read = key.caller, 0
        if self._backlog.of(task.key):
            self._start(task)
        elif not task.writer:
            self._rest(task)

    def is_crowded(self, task_id: str) -> bool:
        """Whether a queue of the task was close to its bound at the last write."""
        task = self._busy.get(task_id) or self._idle.get(task_id)
        return bool(task and task.is_crowded)

    async def stored(self, task_id: str) -> None:
        if not (task := self._busy.get(task_id)) or not (last := self._backlog.last(task.key)):
            return
        while task.writer and self._holds(task, last) and self._is_worth_waiting(task):
            await task.answered.wait()

    async def write_now(self, task_id: str) -> None:
        """All that the task has published so far, or StoreUnavailable."""
        if not (task := self._busy.get(task_id)) or not (last := self._backlog.last(task.key)):
            return
        self._start(task)
        while task.writer and self._holds(task, last):
            await task.answered.wait()
            if task.failing_since is not None:
                raise StoreUnavailable

    async def flush(self) -> None:
        while self._busy:
            await asyncio.wait([self._start(task) for task in [*self._busy.values()]])

    def discard(self, task_id: str) -> None:
        for event in self._backlog.pop(key := Key(task_id, "")):
            self._report_lost(Outcome.DELETED, key, event)

    def abandon(self) -> int:
        for task in self._busy.values():
            if task.timer:
                task.timer.cancel()
            if task.writer:
                task.writer.cancel()
            task.writer = None
            task.answered.set()
        self._busy.clear()
        lost = [(key, event) for key in self._backlog for event in self._backlog.pop(key)]
        return sum(self._report_lost(Outcome.SHUTDOWN, key, event) for key, event in lost)

    def _start(self, task: _Task) -> asyncio.Task[None]:
        if task.timer:
            task.timer.cancel()
            task.timer = None
        task.writer = task.writer or asyncio.create_task(self._write_all(task), context=contextvars.Context())
        return task.writer

    async def _write_all(self, task: _Task) -> None:
        clock, has_ended = asyncio.get_running_loop().time, False
        while events := [*self._next_events(task)]:
            lost, had_gap, task.has_gap = task.lost, task.has_gap, False
            if had_gap:
                events[0] = events[0]._replace(publication=events[0].publication._replace(follows_gap=True))
            self._backlog.protect(task.key, {event.position for event in events})
            try:
                task.caller, task.is_crowded = await self._write(task.key.task_id, events, lost)
            except StoreUnavailable:
                task.has_gap |= had_gap
                task.failing_since = min(
                    each for each in (task.failing_since, self._database.down_since, clock()) if each is not None
                )
                self._report(Report("retry", Outcome.STORE_UNAVAILABLE, task.key.task_id, ""))
            else:
                self._backlog.remove(task.key, events)
                task.lost, task.failing_since, task.unwatched_bytes = task.lost - lost, None, 0
                task.next_read, has_ended = 0 if task.caller else clock() + _UNWATCHED_SECONDS, events[-1].final
            self._backlog.protect(task.key, ())
            task.answered.set()
            task.answered.clear()
            if task.failing_since is not None:
                await asyncio.sleep(_RETRY_SECONDS)
        task.writer = None
        task.answered.set()
        task.answered.clear()
        self._rest(task)
        if has_ended:
            self._idle.pop(task.key.task_id, None)

    def _next_events(self, task: _Task) -> Iterator[Event]:
        """So that each write ends by its deadline, however much an outage has left."""
        size = 0
        for number, event in enumerate(self._backlog.of(task.key)):
            if number == _WRITE_EVENTS or size > _WRITE_BYTES:
                return
            size += event.size
            yield event

    def _holds(self, task: _Task, event: Event) -> bool:
        return any(oldest.id <= event.id for oldest in islice(self._backlog.of(task.key), 1))

    def _is_worth_waiting(self, task: _Task) -> bool:
        since = self._database.down_since if task.failing_since is None else task.failing_since
        return since is None or (
            task.caller is not None and asyncio.get_running_loop().time() - since < RESTART_SECONDS
        )

    def _wake(self, task_id: str) -> _Task:
        task = self._busy.get(task_id) or self._idle.pop(task_id, None) or _Task(Key(task_id, ""))
        self._busy[task_id] = task
        return task

    def _rest(self, task: _Task) -> None:
        self._idle[task.key.task_id] = self._busy.pop(task.key.task_id)
        if len(self._idle) > IDLE_TASKS:
            self._idle.popitem(last=False)

    def _report_lost(self, outcome: Outcome, key: Key, event: Event) -> bool:
        """False for what was never to be sent."""
        if not event.publication.is_silent:
            self._report(Report("delivery", outcome, key.task_id, "", kind=event.kind, last=event.final))
        return not event.publication.is_silent
