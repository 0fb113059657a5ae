"""What to send for a lease, and what follows from the answer. Nothing here does I/O.

Invariants: a delivery id always names the same contents, and has at most `attempts` attempts. Every event that is lost
is reported.
"""

import secrets
from collections.abc import Sequence
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

from executor_client.core.callbacks import Key
from executor_client.core.limits import Limits
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Stage, log_bug
from executor_client.delivery import retry
from executor_client.delivery.composer import Composer, Request, unsent
from executor_client.delivery.delivery import Delivery, DeliveryState, Receiver
from executor_client.delivery.events import Event, Kind, Resent
from executor_client.delivery.queue import FailedDelivery, Failure, Lease, Settlement, one_request
from executor_client.delivery.status import time_in

_STALE_SECONDS = 2 * 24 * 3600  # after which progress has quick attempts, so that a dead receiver's queue runs out
_STUCK_SECONDS = 60  # a publisher sits out no longer wait


class Plan(NamedTuple):
    key: Key
    request: Request
    events: Sequence[Event]
    """Those that the request is made of."""
    delivery: Delivery

    @property
    def done(self) -> Sequence[Event]:
        return () if self.request.has_more_pieces else self.events

    def ending(self, state: DeliveryState) -> Delivery:
        return self.delivery._replace(state=state)


class Result(NamedTuple):
    """Of an attempt."""

    category: StrEnum
    status: int | None = None
    retry_after: bytes | None = None
    seconds: float = 0
    was_cut_short: bool = False


class Decision(NamedTuple):
    settlement: Settlement
    reports: Sequence[Report]


def compose(composer: Composer, lease: Lease) -> Plan:
    """A store may not know of a resend before it has opened the events, so they are cut to one request again."""
    delivery, events, first = lease.delivery, one_request(lease.events), lease.events[0]
    receiver = delivery.receiver
    try:
        if first.resent and first.is_restated and first.first_position < lease.delivered_through:
            request = unsent([first], receiver, Outcome.SUPERSEDED)
        else:
            request = composer.compose(lease.callback, events, receiver, catching_up=delivery.catching_up)
    except Exception as error:  # the event is given up, so that it does not hold up the rest for ever
        log_bug("composing a request", error)
        request = unsent([first], receiver.lacking(first.position), Outcome.INTERNAL_ERROR)
    if delivery.contents not in (None, request.contents):  # under other limits or plugins, so it needs another id
        request = unsent([], receiver.lacking(events[-1].position))
    if first.resent and first.resent.sequence and request.contents.piece is None:  # in case it did arrive
        delivery = delivery._replace(id=first.resent.delivery_id, sequence=first.resent.sequence)
    positions = set(request.contents.positions)
    return Plan(lease.callback.key, request, [event for event in events if event.position in positions], delivery)


def known_result(limits: Limits, lease: Lease, request: Request) -> Result | None:
    """The result, if no attempt is to be made."""
    if request.body is None:
        return Result(request.left_out or Outcome.SKIPPED)
    if lease.delivery.state is DeliveryState.INTERRUPTED or lease.delivery.attempts > limits.attempts:
        return Result(Outcome.INTERRUPTED)
    if lease.is_gone:
        return Result(Outcome.RECEIVER_REFUSED, HTTPStatus.GONE.value)
    return None


def decide(limits: Limits, lease: Lease, plan: Plan, result: Result, host: str, now: float) -> Decision:
    _, request, events, delivery = plan
    if request.body is None:
        settlement, reports = _not_sent(plan, result)
    elif result.category is Outcome.DELIVERED:
        settlement, reports = _taken(plan, result, DeliveryState.DELIVERED, reached=(host, lease.callback.url))
    elif result.category is Outcome.SKIPPED:
        settlement, reports = _taken(plan, result, DeliveryState.WITHDRAWN, reached=())
    elif result.category in retry.TRANSIENT and delivery.attempts < limits.attempts:
        settlement = _retried(limits, plan, result, now)
        settlement = settlement._replace(waits_for=host if result.category in retry.UNREACHABLE else lease.callback.url)
        reports = [_report("retry", plan, events[-1], result, wait=settlement.wait)]
    elif differently := _another_way(request, result.status):
        settlement = Settlement(plan.ending(DeliveryState.WITHDRAWN), differently)
        reports = [_report("retry", plan, events[-1], result, wait=0)]
    else:
        settlement, reports = _given_up(plan, result, was_gone=lease.is_gone)
    is_unheard = result.category in (Outcome.SKIPPED, Outcome.SUPERSEDED) and not delivery.contents
    if is_unheard or delivery.sequence != lease.delivery.sequence:
        settlement = settlement._replace(uses_number=False)
    return Decision(settlement, reports)


def _not_sent(plan: Plan, result: Result) -> Decision:
    settlement = Settlement(plan.ending(DeliveryState.WITHDRAWN), plan.request.if_delivered, plan.done)
    if not plan.request.left_out:
        return Decision(settlement, ())
    plan = plan._replace(delivery=plan.delivery._replace(attempts=0))
    if result.category is Outcome.INTERNAL_ERROR:
        settlement = settlement._replace(failures=_failures(plan, plan.done, result))
    lost: Sequence[Event | None] = [*plan.done] or [None]
    nameless = plan._replace(delivery=plan.delivery._replace(id=""))
    return Decision(settlement, [_report("delivery", nameless, event, result) for event in lost])


def _taken(plan: Plan, result: Result, state: DeliveryState, reached: Sequence[str]) -> Decision:
    request, done = plan.request, plan.done
    reports = [_report("delivery", plan, done[-1] if done else None, result, events=len(done))]
    if request.left_out:
        reports.insert(0, _report("delivery", plan, None, Result(request.left_out)))
    settlement = Settlement(
        plan.ending(state), request.if_delivered, done, reached=reached, wants_task=request.wants_task
    )
    return Decision(settlement, reports)


def _retried(limits: Limits, plan: Plan, result: Result, now: float) -> Settlement:
    _, request, events, delivery = plan
    yields = all(event.is_replaceable for event in events)
    is_stale = not events[-1].must_deliver and now - events[0].published_at > _STALE_SECONDS
    wait = retry.pause(
        limits,
        delivery.attempts,
        is_patient=not (yields or is_stale),
        took=result.seconds,
        retry_after=result.retry_after,
    )
    if result.category is Outcome.INTERRUPTED and delivery.attempts == 1:  # nothing says that the receiver is down
        wait = 0
    is_restated = all(event.is_restated for event in events)
    contents, again = request.contents, plan.ending(DeliveryState.RETRY)
    again = again._replace(positions=contents.positions, contents=contents, is_restated=is_restated)
    is_stuck = wait > _STUCK_SECONDS or (result.category is Outcome.TIMEOUT and not result.was_cut_short)
    return Settlement(again, delivery.receiver, wait=wait, yields=yields, is_stuck=is_stuck)


def _another_way(request: Request, status: int | None) -> Receiver | None:
    """If what was refused is the way that the events were put together."""
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return request.if_too_large
    return request.if_not_understood if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY) else None


def _given_up(plan: Plan, result: Result, *, was_gone: bool) -> Decision:
    is_stopped = result.category in (Outcome.PLUGIN_FAILED, Outcome.INVALID_HEADER)  # so it is not made up for either
    settlement = Settlement(
        plan.ending(DeliveryState.FAILED),
        plan.request.if_delivered if is_stopped else plan.request.if_lost,
        plan.done,
        failures=_failures(plan, plan.events, result),
        is_stuck=result.category in retry.TRANSIENT,
        is_gone=result.status == HTTPStatus.GONE,
    )
    lost: Sequence[Event | None] = [*plan.done] or [None]
    if settlement.is_gone:  # one report says that the rest of the progress is not sent
        lost = [event for event in plan.done if not event.is_replaceable] or ([] if was_gone else lost[-1:])
    return Decision(settlement, [_report("delivery", plan, event, result) for event in lost])


def _failures(plan: Plan, events: Sequence[Event], result: Result) -> list[Failure]:
    """A later event makes up for the others."""
    key, request, _, delivery = plan
    worth_keeping, failures = [event for event in events if not event.is_replaceable], []
    is_whole = len(worth_keeping) == 1 and request.contents.piece is None
    outcome = time_in(0), str(result.category), result.status, delivery.attempts
    for event in worth_keeping:
        name = delivery.id if event is worth_keeping[-1] else secrets.token_hex(16)
        described = FailedDelivery(name, key.task_id, key.config_id, *outcome, event.kind.value, event.final)
        failures.append(Failure(event, Resent(event.first_position, name, delivery.sequence * is_whole), described))
    return failures


def _report(
    stage: Stage, plan: Plan, event: Event | None, result: Result, *, events: int = 1, wait: float | None = None
) -> Report:
    """No event means a part of the task's content."""
    ids, delivery = (plan.key.task_id, plan.key.config_id), plan.delivery
    kind, last = (event.kind, event.final) if event else (Kind.ARTIFACT, False)
    due = None if wait is None else time_in(wait)
    return Report(stage, result.category, *ids, delivery.attempts, result.status, kind, last, events, delivery.id, due)
