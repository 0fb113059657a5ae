"""The store of a single process.

Invariant: no method awaits, which makes each atomic.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from datetime import timedelta

from executor_client.core.callbacks import Callback, IdTaken, Key
from executor_client.core.outcome import Outcome
from executor_client.delivery import retry
from executor_client.delivery.backlog import MemoryQueue
from executor_client.delivery.events import Event
from executor_client.delivery.fan_out import fan_out
from executor_client.delivery.queue import Lease, Queue, Settlement, State
from executor_client.delivery.status import CallbackStatus, status_of
from executor_client.delivery.store import Client, Store, is_lifetime, log_expired

_ENDED_TASKS_KEPT = 1024  # whose status outlasts their callbacks


class MemoryStore(Store):
    """For one process.

    `expire_after` is how long a callback outlives its last registration if its task does not end: by default, for ever.
    """

    def __init__(self, *, expire_after: timedelta | None = None) -> None:
        if expire_after is not None and not is_lifetime(expire_after):
            raise ValueError("expire_after must be a timedelta of at least one second, or None")
        super().__init__()
        self._expire_after = expire_after
        self._tasks: dict[str, dict[Key, MemoryQueue]] = {}
        self._expiries: OrderedDict[Key, float] = OrderedDict()  # the earliest first
        self._ended_tasks: OrderedDict[str, dict[Key, CallbackStatus]] = OrderedDict()
        self._waits: dict[str, dict[Queue, float]] = {}
        """For each host or URL: who waits for a success there, and since when."""
        self._places: dict[Queue, str] = {}
        self._stuck: set[Queue] = set()
        self._is_draining = False

    def serve(self, client: Client) -> None:
        super().serve(client)
        self._is_draining = False
        for queue in (queue for queues in self._tasks.values() for queue in queues.values()):
            queue.backlog = self._backlog

    async def put(self, callback: Callback, limit: int, *, may_move: bool = True) -> bool:
        key, queues = callback.key, self._queues(callback.key.task_id)
        if queue := queues.get(key):
            if not may_move and queue.callback.url != callback.url:
                raise IdTaken
            queue.on_registered(callback, now := _now())
            self._after_change(queue, now)
        elif len(queues) >= limit:
            return False
        else:
            self._tasks[key.task_id] = queues | {key: MemoryQueue(callback, self._backlog)}
        if self._expire_after:
            self._expiries[key] = _now() + self._expire_after.total_seconds()
            self._expiries.move_to_end(key)
        return True

    async def get(self, key: Key) -> Callback | None:
        return queue.callback if (queue := self._queues(key.task_id).get(key)) else None

    async def list(self, task_id: str) -> Sequence[Callback]:
        return tuple(queue.callback for queue in self._queues(task_id).values())

    async def delete(self, key: Key) -> None:
        self._ended_tasks.get(key.task_id, {}).pop(key, None)
        self._remove(key)

    async def erase(self, task_id: str) -> None:
        self._ended_tasks.pop(task_id, None)
        for key in [*self._queues(task_id)]:
            self._remove(key)

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        live = {key: status_of(queue, _now(), queue.failures) for key, queue in self._queues(task_id).items()}
        return [status for _, status in sorted((self._ended_tasks.get(task_id, {}) | live).items())]

    def may_have_callbacks(self, task_id: str) -> bool:
        return task_id in self._tasks

    def append(self, task_id: str, event: Event) -> None:
        now = _now()
        for queue in [*self._queues(task_id).values()]:
            fan_out(self._client.limits, self._client.composer, event, queue, now)
            for changed in self._backlog.shed(queue, now):
                self._after_change(changed, now)

    async def has_room(self, task_id: str, size: int) -> bool:
        moving = (queue for queue in self._queues(task_id).values() if not queue.is_stuck)
        return not any(self._backlog.is_crowded(queue, size, self._stuck) for queue in moving)

    async def lease(self, key: Key, lease_id: str, patience: float) -> Lease | None:
        if not (queue := self._queues(key.task_id).get(key)):
            return None
        if queue.state(now := _now()) is not State.DUE:
            self._announce(queue, now)
            return None
        self._stop_waiting(queue)
        latest_only = self._client.composer.wants_latest_only(queue.callback)
        if latest_only and (last := queue.events.get(queue.last_position)) and last.publication.get_task:
            queue.remove(last)
            queue.add(last.with_task(), now)
        reach, is_behind = self._reach(queue, patience, is_crowded=self._backlog.is_crowded(queue))
        return queue.begin(lease_id, now, reach, catching_up=is_behind, latest_only=latest_only)

    async def settle(self, lease: Lease, settlement: Settlement) -> None:
        now, key = _now(), lease.callback.key
        for place in settlement.reached:
            for waiter in [waiter for waiter, since in self._waits.get(place, {}).items() if since < lease.since]:
                self._hurry(waiter)
        if self._is_draining:
            settlement = settlement._replace(wait=min(settlement.wait, retry.quick(self._client.limits)[-1].most))
        if not (queue := self._queues(key.task_id).get(key)):
            return
        queue.settle(lease, settlement, now)
        if queue.state(now) is State.WAITING:
            self._stop_waiting(queue)
            self._waits.setdefault(settlement.waits_for, {})[queue], self._places[queue] = now, settlement.waits_for
        self._after_change(queue, now)

    async def flush(self) -> int:
        return self._backlog.events

    def start_draining(self) -> None:
        """No event outlasts this process, so each has its attempts now."""
        self._is_draining = True
        for queue in [*self._places]:
            self._hurry(queue)

    def abandon(self) -> int:
        queues, left = [*self._backlog.queues], super().abandon()
        for queue in queues:
            queue.lease = ""
            self._after_change(queue, _now())
        return left

    def _queues(self, task_id: str) -> dict[Key, MemoryQueue]:
        """One task's, once every task's expired callbacks are removed."""
        if before := len(self._expiries):
            while self._expiries and self._expiries[earliest := next(iter(self._expiries))] <= _now():
                self._remove(earliest)
            log_expired(before - len(self._expiries))
        return self._tasks.get(task_id, {})

    def _after_change(self, queue: Queue, now: float) -> None:
        if queue.is_stuck:
            self._stuck.add(queue)
        else:
            self._stuck.discard(queue)
        if not queue.is_finished:
            self._announce(queue, now)
            return
        key = queue.callback.key
        self._ended_tasks.setdefault(key.task_id, {})[key] = status_of(queue, now, queue.failures)
        if len(self._ended_tasks) > _ENDED_TASKS_KEPT:
            self._ended_tasks.popitem(last=False)
        self._remove(key)

    def _remove(self, key: Key) -> None:
        self._expiries.pop(key, None)
        if not (queue := self._tasks.get(key.task_id, {}).pop(key, None)):
            return
        if not self._tasks[key.task_id]:
            del self._tasks[key.task_id]
        self._stuck.discard(queue)
        self._stop_waiting(queue)
        queue.clear(Outcome.DELETED, queue.expendable())  # an attempt that is under way reports its own
        self._announce(queue, _now())

    def _hurry(self, queue: Queue) -> None:
        self._stop_waiting(queue)
        queue.hurry(now := _now())
        self._announce(queue, now)

    def _stop_waiting(self, queue: Queue) -> None:
        if (place := self._places.pop(queue, None)) is not None:
            del self._waits[place][queue]
            if not self._waits[place]:
                del self._waits[place]


def _now() -> float:
    return asyncio.get_running_loop().time()
