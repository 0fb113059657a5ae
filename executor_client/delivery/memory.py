"""The store of a single process.

Invariant: no method awaits, which makes each atomic.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice

from executor_client.core.callbacks import Callback, IdTaken, Key
from executor_client.core.outcome import Outcome
from executor_client.delivery import retry
from executor_client.delivery.events import Event
from executor_client.delivery.queue import Delivery, FailedDelivery, Queue, Settlement, State
from executor_client.delivery.store import (
    WINDOW_EVENTS,
    CallbackStatus,
    Due,
    Lease,
    Store,
    due_of,
    is_lifetime,
    log_expired,
    status_of,
    time_in,
)

_FAILURES_KEPT = 16  # for one callback
_ENDED_TASKS_KEPT = 1024  # whose status outlasts their callbacks


@dataclass(slots=True, eq=False, repr=False)
class _Entry:
    callback: Callback
    queue: Queue = field(default_factory=Queue)
    failures: tuple[FailedDelivery, ...] = ()
    timer: asyncio.TimerHandle | None = None
    waits_for: str = ""


class MemoryStore(Store):
    """For one process.

    `expire_after` is how long a callback outlives its last registration if its task does not end: by default, for ever.
    """

    def __init__(self, *, expire_after: timedelta | None = None) -> None:
        if expire_after is not None and not is_lifetime(expire_after):
            raise ValueError("expire_after must be a timedelta of at least one second, or None")
        super().__init__()
        self._expire_after = expire_after
        self._tasks: dict[str, dict[Key, _Entry]] = {}
        self._expiries: OrderedDict[Key, float] = OrderedDict()  # the earliest first
        self._ended_tasks: OrderedDict[str, dict[Key, CallbackStatus]] = OrderedDict()
        self._waits: dict[str, dict[_Entry, float]] = {}
        """For each host or URL: who waits for a success there, and since when."""
        self._stuck: set[Key] = set()
        self._is_draining = False

    async def put(self, callback: Callback, limit: int, *, may_move: bool = True) -> bool:
        key, entries = callback.key, self._entries(callback.key.task_id)
        if entry := entries.get(key):
            if not may_move and entry.callback.url != callback.url:
                raise IdTaken
            entry.callback = callback
            entry.queue.on_registered(now := _now())
            self._after_change(entry, now)
        elif len(entries) >= limit:
            return False
        else:
            self._tasks[key.task_id] = entries | {key: _Entry(callback)}
        if self._expire_after:
            self._expiries[key] = _now() + self._expire_after.total_seconds()
            self._expiries.move_to_end(key)
        return True

    async def get(self, key: Key) -> Callback | None:
        return entry.callback if (entry := self._entry(key)) else None

    async def list(self, task_id: str) -> Sequence[Callback]:
        return tuple(entry.callback for entry in self._entries(task_id).values())

    async def delete(self, key: Key) -> None:
        self._ended_tasks.get(key.task_id, {}).pop(key, None)
        self._remove(key)

    async def erase(self, task_id: str) -> None:
        self._ended_tasks.pop(task_id, None)
        for key in [*self._entries(task_id)]:
            self._remove(key)

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        live = {key: status_of(key, each.queue, _now(), each.failures) for key, each in self._entries(task_id).items()}
        return [status for _, status in sorted((self._ended_tasks.get(task_id, {}) | live).items())]

    def may_have_callbacks(self, task_id: str) -> bool:
        return task_id in self._tasks

    def append(self, task_id: str, event: Event) -> None:
        now = _now()
        for key, entry in [*self._entries(task_id).items()]:
            queue = entry.queue
            if isinstance(own := self._fan_out(event, entry.callback, queue), Outcome):
                self._report_lost(own, key, event)
            elif own:
                if self._supersedes(entry.callback, queue, now):
                    old = [e for e in self._backlog.of(key) if e.is_replaceable and e.position not in queue.in_use]
                    self._backlog.remove(key, old)
                    queue.remove(old)
                queue.add(own, now)
                self._backlog.add(key, key.caller, own)
                self._shed(entry, now)
            self._after_change(entry, now)

    async def has_room(self, task_id: str, size: int) -> bool:
        moving = (key for key in self._tasks.get(task_id, ()) if key not in self._stuck)
        backlog = self._backlog
        return not any(backlog.is_long(key) or backlog.is_heavy(key.caller, size, self._stuck) for key in moving)

    async def lease(self, key: Key, *, reading_ahead: bool) -> Lease | Due | None:
        if not (entry := self._entry(key)):
            return None
        if entry.queue.state(now := _now()) is not State.DUE:
            return due_of(entry.callback, entry.queue, now)
        events = tuple(islice(self._backlog.of(key), WINDOW_EVENTS if reading_ahead else 1))
        is_crowded = self._backlog.is_long(key) or self._backlog.is_heavy(key.caller)
        return Lease(str(entry.queue.revision), entry.callback, entry.queue.copy(), events, is_crowded)

    async def begin(self, lease: Lease, delivery: Delivery | None) -> bool:
        entry = self._entry(key := lease.callback.key)
        if not entry or not entry.queue.begin(lease.queue.revision, lease.id, delivery, _now()):
            return False
        self._backlog.protect(key, entry.queue.in_use)
        return True

    async def settle(self, lease: Lease, settlement: Settlement) -> Due | None:
        now, entry = _now(), self._entry(key := lease.callback.key)
        if not entry:
            return None
        if entry.queue.release(lease.id, now):
            if self._is_draining:
                settlement = settlement._replace(wait=min(settlement.wait, retry.quick(self._client.limits)[-1].most))
            entry.queue.settle(lease.queue, settlement, now)
            self._backlog.protect(key, ())
            self._backlog.remove(key, settlement.done)
            if settlement.failures:
                failures = (failure.described(key, time_in(0)) for failure in settlement.failures)
                entry.failures = (*entry.failures, *failures)[-_FAILURES_KEPT:]
            if entry.queue.state(now) is State.WAITING:
                self._start_waiting(entry, settlement.waits_for, now)
            self._after_change(entry, now, announcing=False)
        return due_of(entry.callback, entry.queue, now)

    def on_success(self, places: Sequence[str], started: float) -> None:
        for place in places:
            for entry in [entry for entry, since in self._waits.get(place, {}).items() if since < started]:
                self._hurry(entry)

    async def flush(self) -> int:
        return self._backlog.events

    def start_draining(self) -> None:
        """No event outlasts this process, so each has its attempts now."""
        self._is_draining = True
        for entry in [entry for waiting in self._waits.values() for entry in waiting]:
            self._hurry(entry)

    def abandon(self) -> int:
        self._is_draining, left = False, self._backlog.events
        for key in self._backlog:
            entry, events = self._tasks[key.task_id][key], self._backlog.pop(key)
            entry.queue.lease = ""
            entry.queue.drop(events, now := _now())
            self._after_change(entry, now)
            for event in events:
                self._report_lost(Outcome.SHUTDOWN, key, event)
        return left

    def _entry(self, key: Key) -> _Entry | None:
        return self._entries(key.task_id).get(key)

    def _entries(self, task_id: str) -> dict[Key, _Entry]:
        """One task's callbacks, once every task's expired ones are removed."""
        if before := len(self._expiries):
            while self._expiries and self._expiries[earliest := next(iter(self._expiries))] <= _now():
                self._remove(earliest)
            log_expired(before - len(self._expiries))
        return self._tasks.get(task_id, {})

    def _remove(self, key: Key) -> None:
        self._expiries.pop(key, None)
        self._stuck.discard(key)
        if not (entry := self._tasks.get(key.task_id, {}).pop(key, None)):
            return
        if not self._tasks[key.task_id]:
            del self._tasks[key.task_id]
        self._stop_waiting(entry)
        for event in self._backlog.pop(key):
            if not (entry.queue.lease and event.position in entry.queue.in_use):  # which its attempt reports
                self._report_lost(Outcome.DELETED, key, event)

    def _shed(self, grown: _Entry, now: float) -> None:
        for key, event in self._backlog.shed(grown.callback.key, grown.queue.in_use):
            entry = self._tasks[key.task_id][key]
            entry.queue.drop([event], now)
            if entry is not grown:
                self._after_change(entry, now)
            if not event.is_replaceable:
                self._report_lost(Outcome.OVERFLOW, key, event)

    def _after_change(self, entry: _Entry, now: float, *, announcing: bool = True) -> None:
        key, queue = entry.callback.key, entry.queue
        if queue.is_stuck:
            self._stuck.add(key)
        else:
            self._stuck.discard(key)
        if (state := queue.state(now)) is not State.WAITING:
            self._stop_waiting(entry)
        if announcing and state is State.DUE and (due := due_of(entry.callback, queue, now)):
            self._announce(due)
        if queue.is_finished:
            self._remove(key)
            self._ended_tasks.setdefault(key.task_id, {})[key] = status_of(key, queue, now, entry.failures)
            if len(self._ended_tasks) > _ENDED_TASKS_KEPT:
                self._ended_tasks.popitem(last=False)

    def _hurry(self, entry: _Entry) -> None:
        entry.queue.hurry(now := _now())
        self._after_change(entry, now)

    def _start_waiting(self, entry: _Entry, place: str, now: float) -> None:
        self._stop_waiting(entry)
        self._waits.setdefault(place, {})[entry], entry.waits_for = now, place
        loop = asyncio.get_running_loop()
        entry.timer = loop.call_at(entry.queue.due_at or now, self._hurry, entry, context=contextvars.Context())

    def _stop_waiting(self, entry: _Entry) -> None:
        if entry.timer:
            entry.timer.cancel()
            entry.timer = None
            del self._waits[entry.waits_for][entry]
            if not self._waits[entry.waits_for]:
                del self._waits[entry.waits_for]


def _now() -> float:
    return asyncio.get_running_loop().time()
