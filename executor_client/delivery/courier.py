"""Empties the outbox, a request at a time for each callback.

A callback that is owed something has a Lane, which waits for a slot, takes one turn in it, and waits again. A turn
reads what is owed, has it composed into a request, makes one attempt and records the result. A receiver is behind when
its oldest event has waited for a few seconds, or memory is short. The composer is then asked to catch up.

Invariants: a slot is held for a turn and never for a pause. Before each attempt the callback is checked in the store
and judged again, so a delete or an update on any replica counts from the next attempt. A store outage uses up no
attempt. A delivery id always names the same contents. Every event that is lost is reported.
"""

import asyncio
import contextvars
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import cast

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery import retry
from executor_client.delivery.checked_urls import CheckedUrls
from executor_client.delivery.composer import Composer, Parcel
from executor_client.delivery.events import Event, Kind, body_digest
from executor_client.delivery.lane import Lane
from executor_client.delivery.line import TaskUsage
from executor_client.delivery.outbox import Contents, Delivery, Failure, Outbox, Owed, Progress
from executor_client.delivery.slots import Slots
from executor_client.headers import DELIVERY_ID, SEQUENCE, Headers, secret_headers
from executor_client.limits import Limits
from executor_client.outcome import AttemptFailed, Outcome
from executor_client.report import Report, Reporter, Stage, log_bug
from executor_client.signer import Attempt, Signer
from executor_client.store import Callback, Key, StoreUnavailable
from executor_client.transport.pinned import PinnedTransport, Reply
from netpolicy.core.verdict import CallbackRejected, CallbackUrl

BEHIND_SECONDS = 5
_BEHIND_SECONDS_WHEN_PRESSED = 1  # when slots are short, or in a drain
_FEW_EVENTS = 8  # an end that is no further back than this gets a head start
_LONGEST_PAUSE_SECONDS = 5  # that a lane sits out itself, if the outbox can take over
_BUG_SECONDS = 60
_STALE_SECONDS = 2 * 24 * 3600  # after which attempts are no longer spread, so that a dead receiver's queue runs out


@dataclass(repr=False)
class Courier:
    policy: CurrentPolicy
    limits: Limits
    outbox: Outbox
    composer: Composer
    transport: PinnedTransport
    signer: Signer | None
    report: Reporter
    is_crowded: Callable[[Key], bool]
    after_turn: Callable[[Lane], None]
    """The lane is over if it has no more."""

    def __post_init__(self) -> None:
        self.slots: Slots[Lane] = Slots(self.limits.concurrency, self._start)
        self._urls = CheckedUrls(self.policy)
        self._ready: list[Lane] = []
        self._workers: set[asyncio.Task[None]] = set()
        self._workers_looking = 0
        self._is_closed = False

    def open_lane(self, callback: Callback, task: TaskUsage, *, urgent: bool) -> Lane:
        key, now = callback.key, asyncio.get_running_loop().time()
        lane = Lane(
            (key.owner, key.instance),
            self._urls.host(callback.url),
            task,
            urgent,
            key=key,
            url=callback.url,
            moved_at=now,
        )
        lane.is_last_attempt = self._must_run_its_course(None)
        self.slots.claim(lane)
        return lane

    async def aclose(self, lanes: Sequence[Lane]) -> None:
        self._is_closed = True
        self.slots.close()
        for lane in lanes:
            if lane.pause:
                lane.pause.cancel()
        for worker in self._workers:
            worker.cancel()
        if self._workers:
            await asyncio.wait(self._workers)

    def abandon(self, key: Key, outcome: Outcome) -> int:
        """Stop delivering to the callback. Report the events that this loses, and say how many they are."""
        _, events, (_, tried, _), _ = self.outbox.forget(key)
        for event in events:
            attempts = tried.attempts if tried and event.id in tried.contents.event_ids else 0
            self._report("delivery", outcome, key, event, attempts)
        return len(events)

    def _start(self, lane: Lane) -> None:
        self._ready.append(lane)
        if self._workers_looking:
            self._workers_looking -= 1
            return
        # In a context of its own, so that the worker is no part of the request or the span that happened to start it.
        worker = asyncio.create_task(self._work(), context=contextvars.Context())
        self._workers.add(worker)
        worker.add_done_callback(self._workers.discard)

    async def _work(self) -> None:
        """Take a turn, and then the next for as long as releasing a slot grants one."""
        loop = asyncio.get_running_loop()
        while True:
            lane = self._ready.pop(0)
            pause = await self._turn(lane)
            if self._is_closed:
                return
            if pause:
                lane.has_more = True
                lane.pause = loop.call_later(pause, self.slots.claim, lane)
            self._workers_looking = 1
            self.slots.release(lane, lane.request_seconds, again=lane.has_more and not pause)
            found_nothing, self._workers_looking = self._workers_looking, 0
            had_request = lane.request_seconds is not None
            self.after_turn(lane)
            if found_nothing:
                return
            if not had_request or lane.is_failing:
                await asyncio.sleep(0)  # such a turn may never have waited for anything

    async def _turn(self, lane: Lane) -> float:
        """The seconds to pause before the lane's next turn."""
        lane.has_more, lane.request_seconds, lane.pause = False, None, None
        owed = None
        try:
            owed = await self.outbox.read(lane.key)
            if (callback := owed.callback) is None:
                self.abandon(lane.key, Outcome.DELETED)
            elif callback.url != lane.url:  # the slot was granted for another host
                lane.url, lane.host, lane.has_more = callback.url, self._urls.host(callback.url), True
            elif owed.events:
                return await self._deliver(lane, callback, owed)
        except StoreUnavailable:
            lane.is_stuck = True
            self.report(Report("retry", Outcome.STORE_UNAVAILABLE, lane.key.task_id, lane.key.config_id))
            return retry.pause(self.limits, 1)
        except Exception as error:
            log_bug("a callback's turn", error)
            if owed and owed.events and self.outbox.is_durable:
                self._set_aside(lane, owed)
            elif not self.outbox.park(lane.key, _BUG_SECONDS):
                self.abandon(lane.key, Outcome.INTERNAL_ERROR)
        return 0

    async def _deliver(self, lane: Lane, callback: Callback, owed: Owed) -> float:
        parcel, delivery = await self._compose(lane, callback, owed)
        if parcel.body is None:
            progress = Progress(owed.progress.deliveries + bool(parcel.left_out), None, parcel.receiver)
            done = self._settle(lane, owed, progress, parcel.contents.event_ids)
            if parcel.left_out:
                self._report_lost(parcel.left_out, lane.key, done)
            return 0

        deliveries = max(owed.progress.deliveries, delivery.sequence - owed.dropped)
        if delivery.attempts and (delivery.is_under_way or delivery.attempts >= self.limits.attempts):
            progress = Progress(deliveries, delivery._replace(is_under_way=False), parcel.receiver)
            return self._conclude(lane, owed, parcel, progress, Outcome.INTERRUPTED, None)

        delivery = delivery._replace(attempts=delivery.attempts + 1, is_under_way=True)
        if not await self.outbox.begin(lane.key, Progress(deliveries, delivery, parcel.receiver)):
            lane.has_more = True
            return 0
        started = asyncio.get_running_loop().time()
        category, reply = await self._attempt(lane, callback, parcel, delivery)
        if category is Outcome.DELIVERED:
            self.outbox.on_success((lane.host, lane.url), started)
        lane.is_failing = category in retry.TRANSIENT
        was_cut_short = self.slots.is_taking_back(lane)
        lane.is_stuck |= category is Outcome.TIMEOUT and not was_cut_short
        has_failed = delivery.has_failed or (lane.is_failing and not was_cut_short)
        progress = Progress(deliveries, delivery._replace(is_under_way=False, has_failed=has_failed), parcel.receiver)
        return self._conclude(lane, owed, parcel, progress, category, reply)

    def _conclude(
        self, lane: Lane, owed: Owed, parcel: Parcel, progress: Progress, category: StrEnum, reply: Reply | None
    ) -> float:
        """Record what came of an attempt at `progress.open`, and say how long to pause."""
        delivery, status = cast(Delivery, progress.open), reply.status if reply else None
        may_pass = category in retry.TRANSIENT or category is Outcome.INTERRUPTED
        if may_pass and delivery.attempts < self.limits.attempts:
            self._settle(lane, owed, progress, ())
            self._report("retry", category, lane.key, _last_of(parcel, owed), delivery.attempts, status)
            return self._wait(lane, owed, delivery, category, reply.retry_after if reply else None)

        verdict = self.composer.conclude(parcel, category, status)
        is_new = progress.deliveries > owed.progress.deliveries
        progress = Progress(progress.deliveries - (category is Outcome.SKIPPED and is_new), None, verdict.receiver)
        if verdict.send_differently:
            self._settle(lane, owed, progress, ())
            self._report("retry", category, lane.key, _last_of(parcel, owed), delivery.attempts, status)
        elif category in (Outcome.DELIVERED, Outcome.SKIPPED):
            done = self._settle(lane, owed, progress, parcel.contents.event_ids)
            lane.moved_at, lane.is_stuck = asyncio.get_running_loop().time(), False
            if parcel.left_out:
                self._report("delivery", parcel.left_out, lane.key, None)
            if done and category is Outcome.DELIVERED:
                self.report.delay(lane.moved_at - done[0].published_at)
            self._report(
                "delivery", category, lane.key, done[-1] if done else None, delivery.attempts, status, len(done)
            )
        else:
            ids = {*parcel.contents.event_ids, *(parcel.contents.piece or ())[:1]}
            failure = Failure(delivery, parcel.body or b"", [e for e in owed.events if e.id in ids], category, status)
            done = self._settle(lane, owed, progress, parcel.contents.event_ids, failure)
            lane.is_stuck |= may_pass
            self._report_lost(category, lane.key, done, delivery.attempts, status)
        return 0

    def _wait(self, lane: Lane, owed: Owed, delivery: Delivery, category: StrEnum, retry_after: bytes | None) -> float:
        """A long wait is left to the outbox, and ends the lane."""
        oldest = owed.events[0]
        is_stale = not oldest.is_kept and asyncio.get_running_loop().time() - oldest.published_at > _STALE_SECONDS
        if is_stale or not self.outbox.is_durable:
            return retry.pause(self.limits, delivery.attempts, retry_after)
        seconds = retry.spread_pause(self.limits, delivery, category, retry_after)
        place = "" if retry_after else lane.host if category in retry.UNREACHABLE else lane.url
        if seconds > _LONGEST_PAUSE_SECONDS and self.outbox.park(lane.key, seconds, place):
            lane.has_more = False
            return 0
        return seconds

    def _set_aside(self, lane: Lane, owed: Owed) -> None:
        """Keep the oldest event as a failure, so that what a bug cannot send does not hold up the rest for ever."""
        (deliveries, _, receiver), oldest = owed.progress, owed.events[0]
        delivery = _new_delivery(owed, Parcel(Contents((oldest.id,)), None, receiver), catching_up=False)
        failure = Failure(delivery, b"", [oldest], Outcome.INTERNAL_ERROR, None)
        progress = Progress(deliveries + 1, None, receiver._replace(has_gaps=True))
        self._report_lost(failure.category, lane.key, self._settle(lane, owed, progress, [oldest.id], failure))

    async def _compose(self, lane: Lane, callback: Callback, owed: Owed) -> tuple[Parcel, Delivery]:
        """The open delivery again if that is still possible, or else a new one."""
        events, (_, tried, receiver) = owed.events, owed.progress
        catching_up = self._is_behind(lane, events)
        if tried and (ids := set(tried.contents.event_ids)):
            same = [event for event in events if event.id in ids]
            if len(same) == len(ids):
                events, catching_up = same, tried.catching_up
        parcel = await self.composer.compose(callback, events, receiver, catching_up=catching_up)
        if tried and tried.contents == parcel.contents:
            return parcel, tried
        if tried and self.outbox.is_durable and not receiver.has_gaps:  # what may have arrived cannot be sent again
            parcel = await self.composer.compose(callback, events, receiver._replace(has_gaps=True), catching_up=True)
        return parcel, _new_delivery(owed, parcel, catching_up=catching_up)

    def _is_behind(self, lane: Lane, events: Sequence[Event]) -> bool:
        if len(events) == 1:
            return False
        waited = asyncio.get_running_loop().time() - events[0].published_at
        if self.slots.is_draining:
            pace = self.slots.last_seconds(lane) or 0
            return waited + pace * len(events) > _BEHIND_SECONDS_WHEN_PRESSED
        patience = _BEHIND_SECONDS_WHEN_PRESSED if self.slots.has_waiting(lane.caller) else BEHIND_SECONDS
        return waited > patience or self.is_crowded(lane.key)

    async def _attempt(
        self, lane: Lane, callback: Callback, parcel: Parcel, delivery: Delivery
    ) -> tuple[StrEnum, Reply | None]:
        async def post(headers: Headers, body: bytes) -> Reply:
            headers = [(DELIVERY_ID, delivery.id.encode()), (SEQUENCE, b"%d" % delivery.sequence), *headers]
            if self.signer:
                headers = self.signer.sign(Attempt(callback, delivery.id, delivery.sequence, headers, body))
            return await self._post(lane, url, headers, body)

        try:
            url = self._urls.checked(callback.url)
            reply = await self.composer.send(callback, parcel, secret_headers(callback), post)
        except CallbackRejected as denial:
            return denial.category, None
        except AttemptFailed as failure:
            return failure.outcome, None
        except Exception as error:
            log_bug("an attempt", error)
            return Outcome.INTERNAL_ERROR, None
        return retry.outcome_of(reply.status), reply

    async def _post(self, lane: Lane, url: CallbackUrl, headers: Headers, body: bytes) -> Reply:
        clock = asyncio.get_running_loop().time
        lane.request_started = started = clock()
        try:
            async with asyncio.timeout(None) as deadline:
                lane.cut_short = lambda: deadline.reschedule(0)
                return await self.transport.post(url, headers, body)
        except TimeoutError:
            raise AttemptFailed(Outcome.TIMEOUT) from None
        finally:
            lane.cut_short, lane.request_started, lane.request_seconds = None, None, clock() - started

    def _settle(
        self, lane: Lane, owed: Owed, progress: Progress, ids: Sequence[int], failure: Failure | None = None
    ) -> Sequence[Event]:
        done = self.outbox.settle(lane.key, progress, ids, failure)
        lane.has_ended |= any(event.final for event in done)
        left = len(owed.events) - sum(event.id <= owed.events[-1].id for event in done)
        if not lane.has_more:  # or else events came during the turn, and brought their own urgency
            lane.urgent = 0 < left <= _FEW_EVENTS and owed.events[-1].is_kept
        elif left > _FEW_EVENTS or any(event.is_kept for event in done):
            lane.urgent = False
        lane.has_more |= left > 0
        lane.is_last_attempt = self._must_run_its_course(progress.open)
        return done

    def _must_run_its_course(self, tried: Delivery | None) -> bool:
        """The last attempt is never cut short. Nor is the one that must show whether the last is worth a long wait."""
        left = self.limits.attempts - (tried.attempts if tried else 0)
        return left <= 1 or (left == 2 and self.outbox.is_durable and not (tried and tried.has_failed))

    def _report_lost(
        self, category: StrEnum, key: Key, events: Sequence[Event], attempts: int = 0, status: int | None = None
    ) -> None:
        for event in events:
            self._report("delivery", category, key, event, attempts, status)
        if not events:
            self._report("delivery", category, key, None, attempts, status)

    def _report(
        self,
        stage: Stage,
        category: StrEnum,
        key: Key,
        event: Event | None,
        attempts: int = 0,
        status: int | None = None,
        events: int = 1,
    ) -> None:
        """No event means content that was read from the task store."""
        kind, last = (event.kind, event.final) if event else (Kind.ARTIFACT, False)
        self.report(Report(stage, category, key.task_id, key.config_id, attempts, status, kind, last, events))


def _new_delivery(owed: Owed, parcel: Parcel, *, catching_up: bool) -> Delivery:
    """The very request that an operator resends keeps its id and its number, in case it did arrive."""
    resent = owed.events[0].resent
    if resent and parcel.body is not None and resent.body_digest == body_digest(parcel.body):
        return Delivery(resent.delivery_id, resent.sequence, parcel.contents, catching_up, 0)
    return Delivery(secrets.token_hex(16), owed.progress.deliveries + owed.dropped + 1, parcel.contents, catching_up, 0)


def _last_of(parcel: Parcel, owed: Owed) -> Event | None:
    last = max(parcel.contents.event_ids, default=None)
    return next((event for event in owed.events if event.id == last), None)
