"""Takes a task's events, and puts each in the outbox of the task's callbacks.

Publishing only adds the event to its task's inbox. A reader then has `handout` ask the store who is registered, and
move the inbox to the outbox, where the `courier` takes over. A task that had no callback is asked about at most once a
second, unless it ends or gets one. Once a task has ended and everything is out, a reader finishes its callbacks in the
store. A durable outbox may leave a callback to another process, or hand this one a task that it has never seen.

Invariants: publishing does no I/O. A store outage reorders nothing. An event reaches every callback that was registered
before it. A task is in `_busy` exactly while it has an event waiting, a lane or a call to the store ahead.
"""

import asyncio
import contextvars
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery import retry
from executor_client.delivery.backlog import Account, Backlog, Budget
from executor_client.delivery.backpressure import Backpressure
from executor_client.delivery.composer import Composer
from executor_client.delivery.courier import Courier
from executor_client.delivery.events import CallerId, Event
from executor_client.delivery.handout import Handout
from executor_client.delivery.lane import Lane
from executor_client.delivery.memory_outbox import MemoryOutbox
from executor_client.delivery.outbox import DurableStore
from executor_client.delivery.task import Render, TaskDelivery
from executor_client.limits import IDLE_TASKS, KIB, Limits
from executor_client.outcome import Outcome
from executor_client.report import Report, Reporter, log_bug
from executor_client.signer import Signer
from executor_client.store import Callback, CallbackStore, Key, StoreUnavailable
from executor_client.transport.pinned import PinnedTransport

_READERS = 128
_UNWATCHED_BYTES = 256 * KIB  # an inbox that holds more does not wait out the second
_LAST_WRITE_SECONDS = 3
_NOBODY = ("", "")


class Dispatcher:
    def __init__(
        self,
        policy: CurrentPolicy,
        limits: Limits,
        store: CallbackStore,
        composer: Composer,
        transport: PinnedTransport,
        signer: Signer | None,
        report: Reporter,
    ) -> None:
        self._limits = limits
        self._store = store
        self._composer = composer
        self._report = report
        self.budget = Budget(limits, self._on_drop)
        if isinstance(store, DurableStore):
            self._outbox = store.outbox(self, limits, composer.encoding)
        else:
            self._outbox = MemoryOutbox(store, self, self._new_backlog)
        self._courier = Courier(
            policy, limits, self._outbox, composer, transport, signer, report, self._is_crowded, self._after_turn
        )
        self._handout = Handout(store, self._outbox, composer, self.budget, self)
        self._backpressure = Backpressure(self.budget, self._courier.slots, self._outbox)
        self._busy: dict[str, TaskDelivery] = {}
        self._idle: OrderedDict[str, TaskDelivery] = OrderedDict()
        self._for_the_store: deque[TaskDelivery] = deque()
        self._readers: set[asyncio.Task[None]] = set()
        self._readers_running = self._readers_starting = 0
        self._flushes: list[asyncio.Future[None]] = []
        self._is_closed = False

    def start(self) -> None:
        self._outbox.start()

    def publish(
        self,
        task_id: str,
        event: Event,
        payer: Callable[[], CallerId | None] | None = None,
        render: Render | None = None,
    ) -> bool:
        """`payer` is asked whose task it is, if no callback has told yet. True if there is now work to let run."""
        if self._is_closed:
            self.on_lost(Outcome.SHUTDOWN, Key(task_id, ""), event)
            self._composer.on_idle(task_id)
            return False
        task = self._busy.get(task_id) or self._wake(task_id, payer)
        task.has_ended |= event.final
        if render:
            task.renders = task.renders or {}
            task.renders[event.id] = render
        task.inbox.add(event)
        self.budget.enforce()
        if task.may_have_callbacks or event.is_kept or self._flushes or not self._can_put_off(task):
            self._ask_store(task)
        elif not task.timer and not task.needs_store:
            loop = asyncio.get_running_loop()
            task.timer = loop.call_at(task.next_read, self._ask_store, task, context=contextvars.Context())
        return task.needs_store

    def passes_over(self, task_id: str, event: Event) -> bool:
        """True if the event need not be published: the task has no callback, and no other replica can give it one."""
        task = self._idle.get(task_id)
        if not task or task.may_have_callbacks or self._store.shared:
            return False
        if event.is_kept or event.published_at >= task.next_read:
            return False
        if event.has_content and event.recoverable:
            task.last_content = event.id
        return True

    def end(self, task_id: str) -> None:
        """For a task that ends without a final event."""
        if not self._is_closed:
            task = self._busy.get(task_id) or self._wake(task_id, None)
            task.has_ended = task.may_have_callbacks = True
            self._ask_store(task)

    def on_registered(self, key: Key, after_event: int | None) -> None:
        """`after_event` is an id from just before a new callback was stored."""
        if not (task := self._busy.get(key.task_id) or self._idle.get(key.task_id)):
            self._rest(task := self._new_task(key.task_id, (key.owner, key.instance)))
        task.may_have_callbacks = task.was_registered = True
        if after_event and (task.inbox.events or key in task.callbacks):
            task.registered_after = (task.registered_after or {}) | {key: after_event}
        if task.inbox.events:
            self._ask_store(task)

    def on_owed(self, callback: Callback, *, urgent: bool) -> None:
        if self._is_closed:
            return
        key = callback.key
        task = self._busy.get(key.task_id) or self._wake(key.task_id, lambda: (key.owner, key.instance))
        if lane := task.lanes.get(key):
            lane.has_more = True
            if urgent:
                self._courier.slots.hasten(lane)
        else:
            task.lanes[key] = self._courier.open_lane(callback, task.usage, urgent=urgent)

    def on_lost(self, outcome: Outcome, key: Key, event: Event) -> None:
        self._report(Report("delivery", outcome, key.task_id, key.config_id, kind=event.kind, last=event.final))

    async def wait_until_stored(self, task_id: str) -> None:
        """Until what has been published would survive a crash, if the outbox is durable."""
        if self._outbox.is_durable and (task := self._busy.get(task_id)) and task.inbox.events:
            last_id = next(reversed(task.inbox.events))
            while self._backpressure.is_storing(task, last_id) and not self._is_closed:
                await self._backpressure.pause_for_store(task)

    async def wait_for_receivers(self, task_id: str, *, patient: bool) -> None:
        while (task := self._busy.get(task_id)) and self._backpressure.holds_back(task, patient=patient):
            await self._backpressure.pause(task)

    async def wait_for_room(self, task_id: str, size: int, *, final: bool) -> None:
        """Until an event of this size can be published without pushing out another, or waiting makes no room."""
        while True:
            await self.wait_for_receivers(task_id, patient=True)
            task = self._busy.get(task_id) or self._idle.get(task_id)
            if not self._backpressure.lacks_room(task.account.caller if task else _NOBODY, size, kept=final):
                return
            await self._backpressure.pause(task)

    async def flush(self) -> None:
        await self._wait_until_idle()
        while await self._outbox.flush() or self._busy:
            await self._wait_until_idle()

    async def _wait_until_idle(self) -> None:
        while self._busy:
            self._flushes.append(flushed := asyncio.get_running_loop().create_future())
            try:
                for task in [task for task in self._busy.values() if task.timer]:
                    self._ask_store(task)
                await flushed
            finally:
                self._flushes.remove(flushed)

    async def aclose(self, seconds: float, publish_the_rest: Callable[[], None]) -> int:
        """Deliver for this long. Report the events that are then lost, and return their number."""
        self._courier.slots.start_draining()
        self._outbox.start_draining()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self._busy:
                        await self.flush()
                        publish_the_rest()
            await self._store_the_rest(publish_the_rest)
        finally:
            publish_the_rest()
            left = await self._abandon_all()
        return left

    async def _store_the_rest(self, publish_the_rest: Callable[[], None]) -> None:
        if self._outbox.is_durable and not self._backpressure.is_store_down:
            self._courier.slots.close()
            publish_the_rest()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WRITE_SECONDS):
                    for task in [task for task in self._busy.values() if task.inbox.events]:
                        self._ask_store(task)
                    for task_id in list(self._busy):
                        await self.wait_until_stored(task_id)

    async def _abandon_all(self) -> int:
        self._is_closed, left = True, 0
        for reader in self._readers:
            reader.cancel()
        await self._courier.aclose([lane for task in self._busy.values() for lane in task.lanes.values()])
        if self._readers:
            await asyncio.wait(self._readers)
        for task in list(self._busy.values()):
            if task.timer:
                task.timer.cancel()
            for key in task.lanes:
                left += self._courier.abandon(key, Outcome.SHUTDOWN)
            left += self._abandon_inbox(task, Outcome.SHUTDOWN)
            task.on_store_answered()
            self._retire(task)
        self._idle.clear()
        await self._outbox.aclose()
        return left

    def _new_task(self, task_id: str, caller: CallerId | None) -> TaskDelivery:
        account = Account(caller or _NOBODY)
        return TaskDelivery(task_id, account, Backlog(Key(task_id, ""), account, self.budget))

    def _new_backlog(self, key: Key) -> Backlog:
        return Backlog(key, self._busy[key.task_id].account, self.budget)

    def _wake(self, task_id: str, payer: Callable[[], CallerId | None] | None) -> TaskDelivery:
        task = self._idle.pop(task_id) if task_id in self._idle else self._new_task(task_id, payer() if payer else None)
        self._busy[task_id] = task
        return task

    def _rest(self, task: TaskDelivery) -> None:
        self._idle[task.id] = task
        if len(self._idle) > IDLE_TASKS:
            for key in self._idle.popitem(last=False)[1].callbacks:
                self._outbox.forget(key)

    def _retire(self, task: TaskDelivery) -> None:
        del self._busy[task.id]
        self._composer.on_idle(task.id)
        if not self._busy:
            for flushed in self._flushes:
                if not flushed.done():
                    flushed.set_result(None)

    def _can_put_off(self, task: TaskDelivery) -> bool:
        return (
            asyncio.get_running_loop().time() < task.next_read
            and task.account.total < _UNWATCHED_BYTES
            and not self.budget.is_long(task.inbox, task.inbox)
            and not self.budget.is_short()
        )

    def _ask_store(self, task: TaskDelivery) -> None:
        if task.timer:
            task.timer.cancel()
            task.timer = None
        if task.needs_store or self._is_closed:
            return
        task.needs_store = True
        self._for_the_store.append(task)
        self._start_reader()

    def _start_reader(self) -> None:
        if not self._readers_starting and self._readers_running < _READERS:
            self._readers_starting += 1
            self._readers_running += 1
            reader = asyncio.create_task(self._read(), context=contextvars.Context())
            self._readers.add(reader)
            reader.add_done_callback(self._readers.discard)

    async def _read(self) -> None:
        """Serve the line. If the store keeps this reader waiting, another takes the rest."""
        self._readers_starting -= 1
        try:
            while self._for_the_store:
                task = self._for_the_store.popleft()
                if self._for_the_store:
                    self._start_reader()
                task.is_failing_to_store = not await self._call_store(task)
                task.on_store_answered()
                if not task.is_failing_to_store:
                    task.needs_store = False
                    self._advance(task)
                else:
                    self._backpressure.on_change(task)
                    await asyncio.sleep(retry.pause(self._limits, 1))
                    self._for_the_store.append(task)
        finally:
            self._readers_running -= 1

    async def _call_store(self, task: TaskDelivery) -> bool:
        """False if the store is down."""
        try:
            if task.inbox.events:
                await self._handout.empty_inbox(task)
            if task.has_ended and not task.inbox.events and not task.lanes:
                await self._finish(task)
        except StoreUnavailable:
            if not self._backpressure.is_store_down:
                for each in self._busy.values():
                    each.on_store_answered()
            self._backpressure.on_store_call(failed=True)
            self._report(Report("retry", Outcome.STORE_UNAVAILABLE, task.id, ""))
            return False
        except Exception as error:
            log_bug("a call to the store", error)
            self._abandon_inbox(task, Outcome.INTERNAL_ERROR)
            task.has_ended &= bool(task.lanes)
        self._backpressure.on_store_call(failed=False)
        return True

    async def _finish(self, task: TaskDelivery) -> None:
        if task.may_have_callbacks:
            await self._store.finish(task.id)
        if task.inbox.events or task.lanes:
            return  # the task was taken up again meanwhile
        for key in task.callbacks:
            self._outbox.forget(key)
        task.callbacks, task.last_content, task.has_ended, task.is_finished = (), 0, False, True

    def _after_turn(self, lane: Lane) -> None:
        task = self._busy[lane.key.task_id]
        if lane.has_ended and not task.has_ended:  # another process published the end
            task.has_ended = task.may_have_callbacks = True
        if not lane.has_more:
            del task.lanes[lane.key]
        self._advance(task)

    def _advance(self, task: TaskDelivery) -> None:
        self._backpressure.on_change(task)
        if task.needs_store or task.timer:
            return
        if task.inbox.events or (task.has_ended and not task.lanes):
            self._ask_store(task)
        elif not task.lanes:
            self._retire(task)
            if task.callbacks or not task.is_finished:
                self._rest(task)

    def _is_crowded(self, key: Key) -> bool:
        task = self._busy[key.task_id]
        if self.budget.is_heavy(task.account) or self._outbox.is_long(key):
            return True
        return any(backlog.key == key and self.budget.is_long(backlog, task.inbox) for backlog in task.account.backlogs)

    def _abandon_inbox(self, task: TaskDelivery, outcome: Outcome) -> int:
        events, task.renders = task.inbox.remove(list(task.inbox.events)), None
        for event in events:
            self.on_lost(outcome, task.inbox.key, event)
        return len(events)

    def _on_drop(self, key: Key, event: Event) -> None:
        task = self._busy[key.task_id]
        if task.renders and event.id not in task.inbox.events:
            task.renders.pop(event.id, None)
        self.on_lost(Outcome.OVERFLOW, key, event)
