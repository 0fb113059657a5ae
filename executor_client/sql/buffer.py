"""The events on their way to the database: for a few milliseconds, or for as long as it is down.

A task that had no callback is asked about at most once a second, unless it ends or gets one. Its events wait here
meanwhile. A publisher whose task has a callback sits out the first seconds of an outage, which covers a restart.

Invariants: a task's events are written in order. They are within the backlog's bounds.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

from executor_client.core.callbacks import Callback, CallerId, Key, StoreUnavailable
from executor_client.core.limits import IDLE_TASKS, KIB, MIB
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Reporter
from executor_client.delivery.backlog import Backlog, MemoryQueue
from executor_client.delivery.events import Event
from executor_client.delivery.store import report_losses
from executor_client.sql.database import Database

RESTART_SECONDS = 15
_UNWATCHED_SECONDS = 1
_UNWATCHED_BYTES = 256 * KIB  # a task that has published more does not wait out the second
_RETRY_SECONDS = 1
_WRITE_EVENTS, _WRITE_BYTES = 256, MIB  # so that each write ends by its deadline, however much an outage has left


class Written(NamedTuple):
    caller: CallerId | None = None
    """Of one of the task's live callbacks, if it has any."""
    is_crowded: bool = False


Write = Callable[[str, Sequence[Event]], Awaitable[Written]]


class _Task(MemoryQueue):
    """The database is its receiver, which is told of what had to be dropped as any other is."""

    def __init__(self, task_id: str, backlog: Backlog) -> None:
        super().__init__(Callback(Key(task_id, ""), ""), backlog)
        self.lease = "buffer"
        self.writing: Collection[int] = ()
        self.written, self.next_write = Written(), 0.0
        self.failing_since: float | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.writer: asyncio.Task[None] | None = None
        self.answered = asyncio.Event()

    @property
    def in_use(self) -> Collection[int]:
        return self.writing

    def holds(self, position: int) -> bool:
        return bool(self.writer and self.events and next(iter(self.events)) <= position)

    def note(self, written: Written) -> None:
        if written.caller != self.written.caller:
            self.callback = Callback(Key(self.callback.key.task_id, "", *written.caller or ()), "")
        self.written = written
        self.next_write = 0 if written.caller else asyncio.get_running_loop().time() + _UNWATCHED_SECONDS


class Buffer:
    def __init__(self, database: Database, backlog: Backlog, report: Reporter, write: Write) -> None:
        self._database = database
        self._backlog = backlog
        self._report = report
        self._write = write
        self._busy: dict[str, _Task] = {}
        self._idle: OrderedDict[str, _Task] = OrderedDict()

    def add(self, task_id: str, event: Event) -> None:
        loop = asyncio.get_running_loop()
        task = self._busy[task_id] = self._find(task_id) or _Task(task_id, self._backlog)
        self._idle.pop(task_id, None)
        last = task.events.get(task.last_position)
        if last and last.publication.get_task and (event.task or event.publication.get_task):
            outdated = last.publication._replace(get_task=None, is_outdated=last.is_replaceable)
            task.events[last.position] = last._replace(publication=outdated)
        task.add(event._replace(position=event.id), 0)
        for payer in self._backlog.shed(task, 0):
            report_losses(payer, self._report)
        is_large = task.size > _UNWATCHED_BYTES or self._backlog.is_crowded(task)
        if event.must_deliver or is_large or loop.time() >= task.next_write:
            self._start(task)
        elif not task.timer and not task.writer:
            task.timer = loop.call_at(task.next_write, self._start, task, context=contextvars.Context())

    def on_registered(self, key: Key) -> None:
        if not (task := self._find(key.task_id)):
            self._rest(task := _Task(key.task_id, self._backlog))
        task.note(Written(key.caller))
        if task.events:
            self._start(task)

    def is_full(self, task_id: str) -> bool:
        return task_id in self._busy and self._backlog.is_crowded(self._busy[task_id])

    def was_crowded(self, task_id: str) -> bool:
        """Whether a queue of the task was close to its bound at the last write."""
        return bool((task := self._find(task_id)) and task.written.is_crowded)

    async def stored(self, task_id: str) -> None:
        task, clock = self._busy.get(task_id), asyncio.get_running_loop().time
        last = task.last_position if task else 0
        if not task or not task.holds(last):
            await asyncio.sleep(0)
        while task and task.holds(last):
            since = self._database.down_since if task.failing_since is None else task.failing_since
            if since is not None and (not task.written.caller or clock() - since >= RESTART_SECONDS):
                return await asyncio.sleep(0)
            await task.answered.wait()
        return None

    async def write_now(self, task_id: str) -> None:
        """All that the task has published so far, or StoreUnavailable."""
        if task := self._busy.get(task_id):
            last, _ = task.last_position, self._start(task)
            while task.holds(last):
                await task.answered.wait()
                if task.failing_since is not None:
                    raise StoreUnavailable

    async def flush(self) -> None:
        while self._busy:
            await asyncio.wait([self._start(task) for task in [*self._busy.values()]])

    def discard(self, task_id: str) -> None:
        if task := self._busy.get(task_id):
            task.clear(Outcome.DELETED, task.events.values())
            report_losses(task, self._report)

    def stop(self) -> None:
        while self._busy:
            _, task = self._busy.popitem()
            for each in (task.timer, task.writer):
                if each:
                    each.cancel()
            task.writer = None
            task.answered.set()

    def _start(self, task: _Task) -> asyncio.Task[None]:
        if task.timer:
            task.timer.cancel()
            task.timer = None
        task.writer = task.writer or asyncio.create_task(self._write_all(task), context=contextvars.Context())
        return task.writer

    async def _write_all(self, task: _Task) -> None:
        task_id, has_ended = task.callback.key.task_id, False
        while events := _next_events(task):
            lost, gap, task.writing = task.sequence, task.receiver.gap, {event.position for event in events}
            if lost or gap:
                publication = events[0].publication._replace(follows_losses=lost)
                events[0] = events[0]._replace(
                    publication=publication._replace(follows_gap=True) if gap else publication
                )
            try:
                task.note(await self._write(task_id, events))
            except StoreUnavailable:
                since = task.failing_since, self._database.down_since, asyncio.get_running_loop().time()
                task.failing_since = min(each for each in since if each is not None)
                self._report(Report("retry", Outcome.STORE_UNAVAILABLE, task_id, ""))
            else:
                for position in task.writing & task.events.keys():
                    task.remove(task.events[position])
                task.sequence, task.failing_since, has_ended = task.sequence - lost, None, events[-1].final
                if task.receiver.gap == gap:
                    task.receiver = task.receiver._replace(gap=0)
            task.writing = ()
            task.answered.set()
            task.answered.clear()
            if task.failing_since is not None:
                await asyncio.sleep(_RETRY_SECONDS)
        task.writer = None
        task.answered.set()
        task.answered.clear()
        del self._busy[task_id]
        if not has_ended:
            self._rest(task)

    def _find(self, task_id: str) -> _Task | None:
        return self._busy.get(task_id) or self._idle.get(task_id)

    def _rest(self, task: _Task) -> None:
        self._idle[task.callback.key.task_id] = task
        if len(self._idle) > IDLE_TASKS:
            self._idle.popitem(last=False)


def _next_events(task: _Task) -> list[Event]:
    events, size = [], 0
    for event in islice(task.events.values(), _WRITE_EVENTS):
        events.append(event)
        if (size := size + event.size) > _WRITE_BYTES:
            break
    return events
