"""Takes a task's events, and hands each to the queues of the task's callbacks.

Invariants: publishing does no I/O. An event waits in its task's inbox until the store says who gets it, so an outage
neither loses nor reorders it. A queue has a worker exactly while it is listed under its task. A task's callbacks are
finished only after it has ended and all its queues are empty.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery import retry
from executor_client.delivery.backlog import Backlog, Entry, Event, Queue, Render
from executor_client.delivery.courier import Courier
from executor_client.delivery.slots import Slots
from executor_client.limits import CONCURRENCY_PER_TASK, Limits
from executor_client.outcome import Outcome
from executor_client.report import Report, Reporter, log_bug
from executor_client.store import Callback, CallbackStore, Key, StoreUnavailable
from executor_client.transport.pinned import PinnedTransport

T = TypeVar("T")


@dataclass(slots=True, repr=False)
class _Task:
    id: str
    ended: bool = False
    queues: dict[Key | None, Queue] = field(default_factory=dict)
    """By callback. The inbox is under None."""
    slots: asyncio.Semaphore = field(default_factory=partial(asyncio.Semaphore, CONCURRENCY_PER_TASK))


class Dispatcher:
    def __init__(
        self, policy: CurrentPolicy, limits: Limits, store: CallbackStore, transport: PinnedTransport, report: Reporter
    ) -> None:
        self._limits = limits
        self._store = store
        self._report = report
        self._backlog = Backlog(limits, self._overflowed)
        self._courier = Courier(policy, limits, store, transport, self._backlog, Slots(limits.concurrency), report)
        self._tasks: dict[str, _Task] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._closed = False

    def publish(self, task_id: str, render: Render, size: int, *, final: bool) -> None:
        """`size` is the memory that `render` holds on to."""
        if self._closed:
            self._report(Report("delivery", Outcome.SHUTDOWN, task_id, ""))
        else:
            self._backlog.add(self._inbox(task_id, ended=final), Event(render, size, final))

    def end(self, task_id: str) -> None:
        """For a task that ends without a final event."""
        if not self._closed:
            self._inbox(task_id, ended=True)

    async def flush(self) -> None:
        while self._workers:
            await asyncio.wait(self._workers)

    async def aclose(self, seconds: float) -> int:
        """Deliver for this long. Report the events that are then left, and return their number."""
        try:
            await asyncio.wait_for(self.flush(), seconds)
        except TimeoutError:
            pass
        finally:
            self._closed = True
            left = [queue for task in self._tasks.values() for queue in task.queues.values()]
            number = sum(len(queue.entries) for queue in left)
            for worker in self._workers:
                worker.cancel()
            for queue in left:
                self._courier.abandon(queue, Outcome.SHUTDOWN)
            self._tasks.clear()
        await self.flush()
        return number

    def _inbox(self, task_id: str, *, ended: bool) -> Queue:
        task = self._tasks.get(task_id) or self._tasks.setdefault(task_id, _Task(task_id))
        task.ended |= ended
        if None not in task.queues:
            inbox = Queue(Key(task_id, ""))
            self._start(task, None, inbox, partial(self._sort, task, inbox))
        return task.queues[None]

    async def _sort(self, task: _Task, inbox: Queue) -> None:
        while inbox.entries:
            # Events that come during the read wait for the next, which sees whatever was registered before them.
            batch = list(inbox.entries)
            callbacks = await self._patiently(task, self._store.list)
            for entry in batch:
                if inbox.entries and inbox.entries[0] is entry:  # or else it has been dropped meanwhile
                    self._backlog.remove(entry)
                    for version in {callback.version for callback in callbacks}:
                        self._hand_out(task, entry.event, [each for each in callbacks if each.version == version])

    def _hand_out(self, task: _Task, event: Event, callbacks: list[Callback]) -> None:
        """Render the event once for these callbacks, which share a version."""
        try:
            body = event.render(callbacks[0].version)
            problem = Outcome.PAYLOAD_TOO_LARGE if len(body) > self._limits.payload_bytes else None
        except Exception as error:
            log_bug("rendering an event", error)
            body, problem = b"", Outcome.INTERNAL_ERROR
        rendered = Event(lambda _: body, len(body), event.final)
        for callback in callbacks:
            if problem:
                self._report(Report("delivery", problem, task.id, callback.key.config_id))
                continue
            if callback.key not in task.queues:
                queue = Queue(callback.key)
                self._start(task, callback.key, queue, partial(self._courier.run, queue, callback.url, task.slots))
            self._backlog.add(task.queues[callback.key], rendered)

    def _start(self, task: _Task, key: Key | None, queue: Queue, job: Callable[[], Awaitable[None]]) -> None:
        task.queues[key] = queue
        # In a context of its own, so that the worker is no part of the request or the span that happened to start it.
        worker = asyncio.create_task(self._work(task, key, job), context=contextvars.Context())
        self._workers.add(worker)
        worker.add_done_callback(self._workers.discard)

    async def _work(self, task: _Task, key: Key | None, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception as error:
            log_bug("a queue's worker", error)
            self._courier.abandon(task.queues[key], Outcome.INTERNAL_ERROR)
        del task.queues[key]
        if task.queues:
            return
        del self._tasks[task.id]
        if task.ended:
            try:
                await self._patiently(task, self._store.finish)
            except Exception as error:
                log_bug("finishing a task", error)

    async def _patiently(self, task: _Task, call: Callable[[str], Awaitable[T]]) -> T:
        while True:
            try:
                return await call(task.id)
            except StoreUnavailable:
                self._report(Report("retry", Outcome.STORE_UNAVAILABLE, task.id, ""))
            await asyncio.sleep(retry.pause(self._limits, 1))

    def _overflowed(self, entry: Entry) -> None:
        self._report(Report("delivery", Outcome.OVERFLOW, entry.queue.key.task_id, entry.queue.key.config_id))
