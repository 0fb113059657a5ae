"""Delivers what is due. For each callback that is one straight loop:

    slot, lease, compose, begin, attempt, decide, settle

A callback is active from when the store says that it is due until its queue is empty, or must wait for more than a few
seconds. The store then says when that wait is over.

Invariants: a callback has one turn at a time. A slot is held for a turn, and never for a pause. Each
attempt follows a `begin`, so a delete or an update on any replica counts from the next one. An outage of the store uses
up no attempt.
"""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from executor_client.core.attempt import PinnedTransport, Reply
from executor_client.core.callbacks import Key, StoreUnavailable
from executor_client.core.headers import DELIVERY_ID, SEQUENCE, Headers, callback_headers
from executor_client.core.outcome import AttemptFailed, Outcome, outcome_of
from executor_client.core.report import Report, log_bug, logger
from executor_client.core.signer import Attempt, Signer
from executor_client.delivery.composer import Request, unsent
from executor_client.delivery.decisions import Plan, Result, compose, decide, known_result
from executor_client.delivery.queue import Delivery
from executor_client.delivery.slots import Claim, Slots
from executor_client.delivery.store import Client, Due, Lease, Store
from netpolicy.core.verdict import CallbackRejected, parse_url

T = TypeVar("T")

BEHIND_SECONDS = 5
_BEHIND_SECONDS_WHEN_PRESSED = 1  # when slots are short
_SOON_SECONDS = 5  # a callback stays active for a wait of up to this
_CHECK_SECONDS = 0.05
_HELD_BACK_SECONDS = 1
_STORE_SECONDS = 1


class Worker:
    def __init__(self, store: Store, client: Client, transport: PinnedTransport, signer: Signer | None) -> None:
        self._store = store
        self._limits, self._composer, self._report = client.limits, client.composer, client.report
        self._transport = transport
        self._signer = signer
        self._slots = Slots(client.limits.concurrency)
        self._active: dict[Key, Claim | asyncio.TimerHandle] = {}
        self._turns: dict[Claim, Due | None] = {}
        """Those under way, with what the store has said of their callbacks meanwhile."""
        self._requests: dict[Claim, asyncio.Timeout] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._check: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()
        self._moved: dict[str, asyncio.Event] = {}
        self._has_warned = self._is_draining = self._is_stopped = False

    def start(self) -> None:
        self._spawn(self._follow_the_store())

    async def flush(self) -> int:
        """Until no callback is active. Say how many events wait for later."""
        while True:
            left = await self._store.flush()
            for due in self._store.take_due():
                self._activate(due)
            if not self._active or self._is_stopped:
                return left
            self._start_turns()
            self._idle.clear()
            await self._idle.wait()

    async def moved(self, task_id: str) -> None:
        """Until a turn for the task has ended. Others may make room too, so not for long."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(2 * _CHECK_SECONDS):
                    await self._moved.setdefault(task_id, asyncio.Event()).wait()
        finally:
            self._moved.pop(task_id, None)

    def start_draining(self) -> None:
        self._is_draining = True
        self._slots.keep_none_free()
        self._store.start_draining()

    def stop(self) -> None:
        self._is_stopped = True
        self._idle.set()
        for each in (*self._active.values(), self._check, *self._tasks):
            if each and not isinstance(each, Claim):
                each.cancel()

    async def stopped(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    # Slots

    async def _follow_the_store(self) -> None:
        while True:
            for due in await self._store.next_due():
                self._activate(due)
            self._start_turns()

    def _activate(self, due: Due) -> None:
        key, loop = due.callback.key, asyncio.get_running_loop()
        if isinstance(active := self._active.get(key), Claim):
            if active in self._turns:
                self._turns[active] = due
            elif due.is_urgent:
                self._slots.hasten(active)
            return
        if active:
            active.cancel()
        if due.seconds:
            self._active[key] = loop.call_later(due.seconds, self._after_pause, due, context=contextvars.Context())
            return
        is_spared = due.attempts > 0 or self._limits.attempts == 1
        host, now = _host(due.callback.url), loop.time()
        claim = self._active[key] = Claim(key, host, due.is_urgent, is_spared, since=now, place=now)
        self._slots.enter(claim)

    def _after_pause(self, due: Due) -> None:
        self._activate(due._replace(seconds=0))
        self._start_turns()

    def _start_turns(self) -> None:
        if self._is_stopped:
            return
        loop = asyncio.get_running_loop()
        for claim in self._slots.grant():
            if loop.time() - claim.since > _HELD_BACK_SECONDS:
                self._warn_of_few_slots()
            claim.since, self._turns[claim] = loop.time(), None
            self._spawn(self._run(claim))
        if self._slots.is_contested and not self._check:
            self._check = loop.call_later(_CHECK_SECONDS, self._take_back, context=contextvars.Context())

    def _take_back(self) -> None:
        self._check, loop = None, asyncio.get_running_loop()
        if claim := self._slots.to_cut_short(self._requests, loop.time()):
            self._requests.pop(claim).reschedule(0)
            self._check = loop.call_later(_CHECK_SECONDS / 10, self._take_back, context=contextvars.Context())
        self._start_turns()

    def _warn_of_few_slots(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            advice = "if your receivers are healthy, pass a higher limits=Limits(concurrency=...)"
            logger.warning("deliveries wait for one of the %d slots; %s", self._limits.concurrency, advice)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """In a context of its own, so that it is no part of the request or the span that happened to start it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # One turn

    async def _run(self, claim: Claim) -> None:
        try:
            due = await self._turn(claim)
        except Exception as error:
            log_bug("a callback's turn", error)
            due = None
        self._slots.release(claim, asyncio.get_running_loop().time())
        del self._active[claim.key]
        if news := self._turns.pop(claim):
            due = due if due and not due.seconds else news
        if due and due.seconds <= _SOON_SECONDS:
            self._activate(due)
        self._start_turns()
        if moved := self._moved.pop(claim.key.task_id, None):
            moved.set()
        if not self._active:
            self._idle.set()

    async def _turn(self, claim: Claim) -> Due | None:
        """Say when the callback's next turn is."""
        key, store, clock = claim.key, self._store, asyncio.get_running_loop().time
        lease = await self._patiently(key, partial(store.lease, key, reading_ahead=False))
        is_behind = False
        if isinstance(lease, Lease) and self._composer.joins_events:
            is_behind = self._is_behind(lease)
            if is_behind or lease.queue.delivery or lease.queue.receiver.gap:
                lease = await self._patiently(key, partial(store.lease, key, reading_ahead=True))
        if not isinstance(lease, Lease):
            return lease
        again = Due(lease.callback, claim.is_urgent, lease.queue.delivery.attempts if lease.queue.delivery else 0)
        if _host(lease.callback.url) != claim.host:  # the slot was granted for another host
            return again

        plan = self._compose(lease, is_behind)
        result, delivery = known_result(self._limits, lease, plan), plan.delivery
        if delivery and not result:
            delivery = delivery._replace(attempts=delivery.attempts + 1, is_under_way=True)
            claim.is_spared |= delivery.attempts > 1
        if not await self._patiently(key, partial(store.begin, lease, delivery)):
            return again

        if delivery and not result:
            started = clock()
            result = await self._attempt(claim, lease, plan.request, delivery)
            claim.seconds = math.inf if result.was_cut_short else result.seconds
            if result.category is Outcome.DELIVERED:
                store.on_success((claim.host, lease.callback.url), started)
                self._report.delay(clock() - plan.events[0].published_at)

        plan = Plan(plan.request, plan.events, delivery)
        settlement, reports = decide(self._limits, lease, plan, result or Result(Outcome.SKIPPED), claim.host, clock())
        self._turns[claim] = None  # whatever the store has said so far, `settle` says again
        for report in reports:
            self._report(report)
        return await self._patiently(key, partial(store.settle, lease, settlement))

    def _is_behind(self, lease: Lease) -> bool:
        if lease.queue.waiting == 1:
            return False
        if lease.is_crowded or self._composer.wants_latest_only(lease.callback):
            return True
        waited, caller = asyncio.get_running_loop().time() - lease.events[0].published_at, lease.callback.key.caller
        is_pressed = self._is_draining or self._slots.has_waiting(caller)
        return waited > (_BEHIND_SECONDS_WHEN_PRESSED if is_pressed else BEHIND_SECONDS)

    def _compose(self, lease: Lease, is_behind: bool) -> Plan:
        """An event that meets a bug is given up, so that it does not hold up the rest for ever."""
        try:
            return compose(self._composer, lease, is_behind=is_behind)
        except Exception as error:
            log_bug("composing a request", error)
            first, receiver = lease.events[0], lease.queue.receiver
            request = unsent([first], receiver.lacking(first.position), Outcome.INTERNAL_ERROR)
            return Plan(
                request, [first], Delivery(lease.id, lease.queue.sequence + 1, request.contents, receiver, False)
            )

    async def _attempt(self, claim: Claim, lease: Lease, request: Request, delivery: Delivery) -> Result:
        callback, clock = lease.callback, asyncio.get_running_loop().time
        started, cut = clock(), asyncio.timeout(None)

        async def post(headers: Headers, body: bytes) -> Reply:
            headers = [(DELIVERY_ID, delivery.id.encode()), (SEQUENCE, b"%d" % delivery.sequence), *headers]
            if self._signer:
                headers = self._signer.sign(Attempt(callback, delivery.id, delivery.sequence, headers, body))
            try:
                async with cut:
                    self._requests[claim] = cut
                    return await self._transport.post(callback.url, headers, body)
            except TimeoutError:
                raise AttemptFailed(Outcome.TIMEOUT) from None
            finally:
                self._requests.pop(claim, None)

        try:
            reply = await self._composer.send(callback, request, callback_headers(callback), post)
        except CallbackRejected as denial:
            return Result(denial.category, seconds=clock() - started)
        except AttemptFailed as failure:
            return Result(failure.outcome, seconds=clock() - started, was_cut_short=cut.expired())
        except Exception as error:
            log_bug("an attempt", error)
            return Result(Outcome.INTERNAL_ERROR)
        return Result(outcome_of(reply.status), reply.status, reply.retry_after, clock() - started)

    async def _patiently(self, key: Key, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except StoreUnavailable:
                self._report(Report("retry", Outcome.STORE_UNAVAILABLE, key.task_id, key.config_id))
                await asyncio.sleep(min(_STORE_SECONDS, self._limits.backoff_seconds))


@lru_cache(maxsize=512)
def _host(url: str) -> str:
    """For sharing the slots, and nothing else."""
    with suppress(CallbackRejected):  # the attempt will refuse it
        return parse_url(url).host
    return ""
