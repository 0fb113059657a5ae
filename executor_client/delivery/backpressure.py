"""When a task's publisher waits.

It waits while one of the task's queues is long, or while memory is short and the task holds more than its share. It
stops as soon as the receiver that holds things up is no longer making progress, and the bounds then take over.

How soon that is depends on what the bounds would cost. Recoverable events come back from the task store, so their
publisher gives up at the first sign of trouble. Other events would be lost, so theirs sits through retries, and gives
up only when an attempt has timed out or an event has used up its attempts.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from executor_client.delivery.backlog import Backlog, Budget
from executor_client.delivery.courier import Lane
from executor_client.delivery.events import CallerId
from executor_client.delivery.slots import SLOW_SECONDS, Slots
from executor_client.delivery.task import TaskDelivery

_CHECK_SECONDS = 0.1


@dataclass(repr=False)
class Backpressure:
    budget: Budget
    slots: Slots[Lane]
    is_store_down: bool = False
    """As the last call for an inbox found it."""
    _stuck: set[TaskDelivery] = field(default_factory=set)

    def on_change(self, task: TaskDelivery) -> None:
        if any(lane.is_stuck for lane in task.lanes.values()):
            self._stuck.add(task)
        else:
            self._stuck.discard(task)
        if task.moved:
            task.moved.set()
            task.moved = None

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
        return bool(crowded) and any(self._is_moving(task, backlog, patient) for backlog in crowded)

    async def pause(self, task: TaskDelivery | None) -> None:
        """Until something of the task has moved. Others may free memory too, so not for long."""
        moved = (task and task.moved) or asyncio.Event()
        if task:
            task.moved = moved
        with suppress(TimeoutError):
            async with asyncio.timeout(_CHECK_SECONDS):
                await moved.wait()

    def _is_moving(self, task: TaskDelivery, backlog: Backlog, patient: bool) -> bool:
        if self.is_store_down or backlog is task.inbox:
            return not self.is_store_down
        if not (lane := task.lanes.get(backlog.key)) or lane.is_stuck:
            return False
        if patient:
            return True
        now = asyncio.get_running_loop().time()
        if lane.request_started is None:
            return not lane.is_failing and now - lane.moved_at < self.budget.limits.request_seconds
        return now - lane.request_started < SLOW_SECONDS + 2 * (self.slots.last_seconds(lane) or 0)
