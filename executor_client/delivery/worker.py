"""Delivers what is due. Each turn of a callback is one straight line:

    slot, lease, compose, attempt, decide, settle

Invariants: a slot is held for an attempt, and never for a pause. Each attempt follows a `lease`, so a delete or an
update on any replica counts from the next one. An outage of the store uses up no attempt.
"""

import asyncio
import contextvars
import math
import secrets
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from executor_client.core.attempt import PinnedTransport, Reply
from executor_client.core.callbacks import Callback, Key, StoreUnavailable
from executor_client.core.headers import DELIVERY_ID, SEQUENCE, Headers, callback_headers
from executor_client.core.outcome import AttemptFailed, Outcome, outcome_of
from executor_client.core.report import Report, log_bug, logger
from executor_client.core.signer import Attempt, Signer
from executor_client.delivery.decisions import Plan, Result, compose, decide, known_result
from executor_client.delivery.delivery import DeliveryState
from executor_client.delivery.slots import Claim, Slots
from executor_client.delivery.store import Client, Due, Store
from netpolicy.core.verdict import CallbackRejected, parse_url

T = TypeVar("T")

BEHIND_SECONDS = 5
_BEHIND_SECONDS_WHEN_PRESSED = 1  # when slots are short
_SOON_SECONDS = 5  # a flush sits out a pause of up to this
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
        self._pauses: dict[Key, asyncio.TimerHandle] = {}
        self._short_pauses: set[Key] = set()
        self._turns: dict[Claim, asyncio.Task[None]] = {}
        self._check: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()
        self._has_warned = self._is_draining = self._is_stopped = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._follower = self._loop.create_task(self._follow_the_store(), context=_no_context())

    async def flush(self) -> int:
        """Until nothing is due soon. Say how many events wait for later."""
        while True:
            left = await self._store.flush()
            self._schedule(await self._store.next_due(wait=False))
            if self._is_idle():
                return left
            self._idle.clear()
            await self._idle.wait()

    def start_draining(self) -> None:
        self._is_draining, self._slots.reserve = True, 0
        self._store.start_draining()

    def stop(self) -> None:
        self._is_stopped = True
        self._idle.set()
        for each in (*self._pauses.values(), self._check, self._follower, *self._turns.values()):
            if each:
                each.cancel()

    async def stopped(self) -> None:
        await asyncio.wait([self._follower, *self._turns.values()])

    # Slots

    async def _follow_the_store(self) -> None:
        while True:
            self._schedule(await self._store.next_due())

    def _schedule(self, news: Mapping[Key, Due | None]) -> None:
        if self._is_stopped:
            return
        now = self._loop.time()
        for key, due in news.items():
            if pause := self._pauses.pop(key, None):
                pause.cancel()
                self._short_pauses.discard(key)
            if due and due.seconds:
                later = {key: due._replace(seconds=0)}
                self._pauses[key] = self._loop.call_later(due.seconds, self._schedule, later, context=_no_context())
                if due.seconds <= _SOON_SECONDS:
                    self._short_pauses.add(key)
            elif due:
                is_retry = due.is_retry or self._limits.attempts == 1
                self._slots.enter(Claim(key, key.caller, _host(due.url), due.is_urgent, is_retry, now))
        for claim in self._slots.grant():
            if now - claim.since > _HELD_BACK_SECONDS and not self._has_warned:
                self._has_warned = True
                advice = "if your receivers are healthy, pass a higher limits=Limits(concurrency=...)"
                logger.warning("deliveries wait for one of the %d slots; %s", self._limits.concurrency, advice)
            self._turns[claim] = self._loop.create_task(self._run(claim), context=_no_context())
        if self._slots.waiting and not self._check and self._slots.starving():
            self._check = self._loop.call_later(_CHECK_SECONDS, self._take_back, context=_no_context())
        if self._is_idle():
            self._idle.set()

    def _take_back(self) -> None:
        self._check = None
        if (claim := self._slots.to_cut_short(self._loop.time())) and claim.timeout:
            claim.timeout.reschedule(0)
            claim.timeout = None
        self._schedule({})

    def _is_idle(self) -> bool:
        return self._is_stopped or not (self._slots.claims or self._short_pauses or self._turns)

    # One turn

    async def _run(self, claim: Claim) -> None:
        try:
            await self._turn(claim)
        except Exception as error:
            log_bug("a callback's turn", error)
        finally:
            del self._turns[claim]
            if self._is_idle():
                self._idle.set()

    async def _turn(self, claim: Claim) -> None:
        key, store, clock = claim.key, self._store, self._loop.time
        is_pressed = self._is_draining or claim.caller in self._slots.waiting
        patience = _BEHIND_SECONDS_WHEN_PRESSED if is_pressed else BEHIND_SECONDS
        seconds, more = None, {}
        try:
            if not (lease := await self._patiently(key, partial(store.lease, key, secrets.token_hex(8), patience))):
                return
            plan = compose(self._composer, lease)
            if not (result := known_result(self._limits, lease, plan.request)):
                result = await self._attempt(claim, lease.callback, plan)
                seconds = math.inf if result.was_cut_short else result.seconds
            if result.category is Outcome.DELIVERED:
                self._report.delay(clock() - plan.events[0].published_at)
            settlement, reports = decide(self._limits, lease, plan, result, claim.host, clock())
            # The next turn does not wait for `settle`, so that a database can do both in one transaction.
            if lease.waiting > len(settlement.done) and not settlement.wait:
                more[key] = Due(lease.callback.url, claim.is_urgent, settlement.delivery.state is DeliveryState.RETRY)
        finally:
            self._slots.release(claim, seconds)
            self._schedule(more)
        for report in reports:
            self._report(report)
        await self._patiently(key, partial(store.settle, lease, settlement))

    async def _attempt(self, claim: Claim, callback: Callback, plan: Plan) -> Result:
        delivery, clock = plan.delivery, self._loop.time
        started, timeout = clock(), asyncio.timeout(None)

        async def post(headers: Headers, body: bytes) -> Reply:
            headers = [(DELIVERY_ID, delivery.id.encode()), (SEQUENCE, b"%d" % delivery.sequence), *headers]
            if self._signer:
                headers = self._signer.sign(Attempt(callback, delivery.id, delivery.sequence, headers, body))
            try:
                async with timeout:
                    claim.timeout = timeout if delivery.attempts == 1 < self._limits.attempts else None
                    return await self._transport.post(callback.url, headers, body, callback.key)
            except TimeoutError:
                raise AttemptFailed(Outcome.TIMEOUT) from None
            finally:
                claim.timeout = None

        try:
            reply = await self._composer.send(callback, plan.request, callback_headers(callback), post)
        except CallbackRejected as denial:
            return Result(denial.category, seconds=clock() - started)
        except AttemptFailed as failure:
            return Result(failure.outcome, seconds=clock() - started, was_cut_short=timeout.expired())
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


_no_context = contextvars.Context
"""So that our work is no part of the request or the span that happened to start it."""


def _host(url: str) -> str:
    """For sharing the slots, and nothing else."""
    try:
        return parse_url(url).host
    except CallbackRejected:  # the attempt will refuse it
        return ""
