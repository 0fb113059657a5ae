"""When a task's publisher waits.

It waits while one of the task's queues is long, or while memory is short and the task holds more than its share. It
stops as soon as the receiver that holds things up is no longer making progress, and the bounds then take over.

How soon that is depends on what the bounds would cost. Recoverable events come back from the task store, so their
publisher gives up at the first sign of trouble. Other events would be lost, so theirs sits through retries, and gives
up only when an attempt has timed out or an event has used up its attempts.

With a durable outbox it also waits for each event to be written. If the task has a callback, it sits out the first
seconds of the database's outage, which covers a restart. After that, events wait in memory and the task goes on.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from executor_client.delivery.backlog import Budget
from executor_client.delivery.events import CallerId
from executor_client.delivery.lane import Lane
from executor_client.delivery.outbox import Outbox
from executor_client.delivery.slots import SLOW_SECONDS, Slots
from executor_client.delivery.task import TaskDelivery

_CHECK_SECONDS = 0.1
_RESTART_SECONDS = 15


@dataclass(repr=False)
class Backpressure:
    budget: Budget
    slots: Slots[Lane]
    outbox: Outbox
    is_store_down: bool = False
    """As the last call for an inbox found it."""
    _down_since: float = 0
    _stuck: set[TaskDelivery] = field(default_factory=set)

    def on_change(self, task: TaskDelivery) -> None:
        if any(lane.is_stuck for lane in task.lanes.values()):
            self._stuck.add(task)
        else:
            self._stuck.discard(task)
        if task.moved:
            task.moved.set()
            task.moved = None

    def on_store_call(self, *, failed: bool) -> None:
        if failed and not self.is_store_down:
            self._down_since = asyncio.get_running_loop().time()
        self.is_store_down = failed

    def is_storing(self, task: TaskDelivery, event_id: int) -> bool:
        """Whether the event is on its way to a durable outbox, and worth waiting for."""
        oldest, now = next(iter(task.inbox.events.values()), None), asyncio.get_running_loop().time()
        if not task.needs_store or not oldest or oldest.id > event_id:
            return False
        if task.is_failing_to_store and now - oldest.published_at >= _RESTART_SECONDS:
            return False  # a database that reads and cannot write looks healthy to the other tasks
        if not self.is_store_down:
            return True
        return bool(task.callbacks or task.was_registered) and now - self._down_since < _RESTART_SECONDS

    def lacks_room(self, caller: CallerId, size: int, *, kept: bool) -> bool:
        """Whether an event would push out one of this caller's, most of which are on their way out anyway."""
        if self.is_store_down or not self.budget.would_cost(caller, size, kept=kept):
            return False
        stuck = sum(task.account.total for task in self._stuck if task.account.caller == caller)
        return 2 * stuck < self.budget.held_by(caller)

    def holds_back(self, task: TaskDelivery, *, patient: bool) -> bool:
        crowded = [backlog for backlog in task.account.backlogs if self.budget.is_long(backlog, task.inbox)]
        if self.budget.is_heavy(task.account):
            crowded.append(max(task.account.backlogs, key=lambda backlog: len(backlog.events)))
        lanes = [task.lanes.get(backlog.key) for backlog in crowded if backlog is not task.inbox]
        if self.outbox.is_durable:
            lanes += [lane for key, lane in task.lanes.items() if self.outbox.is_long(key)]
        if self.is_store_down:
            return False
        return task.inbox in crowded or any(lane and self._is_moving(lane, patient) for lane in lanes)

    async def pause(self, task: TaskDelivery | None) -> None:
        """Until something of the task has moved. Others may free memory too, so not for long."""
        moved = (task and task.moved) or asyncio.Event()
        if task:
            task.moved = moved
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await moved.wait()

    async def pause_for_store(self, task: TaskDelivery) -> None:
        """Until the task's call to the store is over. In an outage that call may be far back in line."""
        if self.is_store_down:
            await self.pause(task)
        else:
            task.store_answered = task.store_answered or asyncio.Event()
            await task.store_answered.wait()

    def _is_moving(self, lane: Lane, patient: bool) -> bool:
        if lane.is_stuck:
            return False
        if patient:
            return True
        now = asyncio.get_running_loop().time()
        if lane.request_started is None:
            return not lane.is_failing and now - lane.moved_at < self.budget.limits.request_seconds
        return now - lane.request_started < SLOW_SECONDS + 2 * (self.slots.last_seconds(lane) or 0)
