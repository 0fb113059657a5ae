"""What to send for a lease, and what follows from the answer. Nothing here does I/O.

Invariants: a delivery id always names the same contents, and has at most `attempts` attempts. Every event that is lost
is reported.
"""

import secrets
from collections.abc import Sequence
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

from executor_client.core.limits import Limits
from executor_client.core.outcome import Outcome
from executor_client.core.report import Report, Stage
from executor_client.delivery import retry
from executor_client.delivery.composer import Composer, Request, unsent
from executor_client.delivery.events import Event, Kind, Resent, one_request
from executor_client.delivery.queue import Delivery, Failure, Receiver, Settlement
from executor_client.delivery.store import Lease, time_in

_STALE_SECONDS = 2 * 24 * 3600  # after which progress has quick attempts, so that a dead receiver's queue runs out
_STUCK_SECONDS = 60  # a publisher sits out no longer wait


class Plan(NamedTuple):
    request: Request
    events: Sequence[Event]
    """Those that the request is made of."""
    delivery: Delivery | None
    """None if there is nothing to send, and nothing is lost by that."""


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


def compose(composer: Composer, lease: Lease, *, is_behind: bool) -> Plan:
    """The open delivery again, unless an end has come that makes up for it, or else a new one."""
    queue, events, receiver = lease.queue, one_request(lease.events), lease.queue.receiver
    first = events[0]
    if first.resent and first.is_restated and first.first_position < queue.delivered_through:
        return Plan(unsent([first], receiver, Outcome.SUPERSEDED), [first], None)
    tried, overtaken = queue.delivery, []
    if tried:
        own = [event for event in lease.events if event.position in tried.contents.positions]
        has_content = any(event.has_content and event.recoverable for event in own)
        can_make_up = events[-1].must_deliver and (events[-1].task or not has_content)
        if can_make_up and all(event.is_replaceable for event in own):
            overtaken = own
        elif own:
            request = composer.compose(lease.callback, own, tried.receiver, catching_up=tried.catching_up)
            if request.contents == tried.contents:
                return Plan(request, own, tried)
        if has_content:  # it may or may not have arrived
            receiver = receiver.lacking(own[-1].position)
        is_behind = True
    request = composer.compose(lease.callback, events, receiver, catching_up=is_behind)
    if overtaken and events[-1].position not in request.contents.positions:
        return Plan(unsent(overtaken, receiver), overtaken, None)
    positions = set(request.contents.positions)
    own = [event for event in events if event.position in positions]
    if request.body is None and not request.left_out:
        return Plan(request, own, None)
    name, sequence = secrets.token_hex(16), queue.sequence + 1
    if first.resent and first.resent.sequence and request.contents.piece is None:  # in case it did arrive
        _, name, sequence = first.resent
    is_restated = all(event.is_restated for event in own)
    return Plan(request, own, Delivery(name, sequence, request.contents, receiver, is_behind, is_restated=is_restated))


def known_result(limits: Limits, lease: Lease, plan: Plan) -> Result | None:
    """The result, if no attempt is to be made."""
    if plan.request.body is None or not plan.delivery:
        return Result(plan.request.left_out or Outcome.SKIPPED)
    if plan.delivery.is_under_way or plan.delivery.attempts >= limits.attempts:
        return Result(Outcome.INTERRUPTED)
    if lease.queue.is_gone:
        return Result(Outcome.RECEIVER_REFUSED, HTTPStatus.GONE.value)
    return None


def decide(limits: Limits, lease: Lease, plan: Plan, result: Result, host: str, now: float) -> Decision:
    request, events, delivery = plan
    if request.body is None or not delivery:
        return _not_sent(lease, plan)
    if result.category in (Outcome.DELIVERED, Outcome.SKIPPED):
        return _taken(lease, plan, delivery, result)
    if result.category in retry.TRANSIENT and delivery.attempts < limits.attempts:
        wait = _wait(limits, plan, delivery, result, now)
        settlement = Settlement(
            _with_later_gap(lease, delivery, delivery.receiver),
            retry=delivery._replace(is_under_way=False),
            wait=wait,
            waits_for=host if result.category in retry.UNREACHABLE else lease.callback.url,
            yields=all(event.is_replaceable for event in events),
            is_stuck=wait > _STUCK_SECONDS or (result.category is Outcome.TIMEOUT and not result.was_cut_short),
        )
        return Decision(settlement, [_report("retry", lease, events[-1], delivery, result, wait=wait)])
    if differently := _another_way(request, result.status):
        settlement = Settlement(_with_later_gap(lease, delivery, differently))
        return Decision(settlement, [_report("retry", lease, events[-1], delivery, result, wait=0)])
    return _given_up(lease, plan, delivery, result)


def _not_sent(lease: Lease, plan: Plan) -> Decision:
    request, events, delivery = plan
    done = () if request.has_more_pieces else events
    settlement = Settlement(request.if_delivered, done)
    if not request.left_out:
        return Decision(settlement, ())
    result = Result(request.left_out)
    if request.left_out is Outcome.INTERNAL_ERROR and delivery:
        settlement = settlement._replace(failures=_failures(done, delivery, result))
    lost: Sequence[Event | None] = done
    return Decision(settlement, [_report("delivery", lease, event, None, result) for event in lost or [None]])


def _taken(lease: Lease, plan: Plan, delivery: Delivery, result: Result) -> Decision:
    request, done = plan.request, () if plan.request.has_more_pieces else plan.events
    was_delivered = result.category is Outcome.DELIVERED
    settlement = Settlement(
        _with_later_gap(lease, delivery, request.if_delivered),
        done,
        was_delivered,
        unused_sequence=0 if was_delivered or delivery.attempts > 1 else delivery.sequence,
        wants_task=request.wants_task,
    )
    reports = [_report("delivery", lease, done[-1] if done else None, delivery, result, events=len(done))]
    if request.left_out:
        reports.insert(0, _report("delivery", lease, None, delivery, Result(request.left_out)))
    return Decision(settlement, reports)


def _given_up(lease: Lease, plan: Plan, delivery: Delivery, result: Result) -> Decision:
    request, events, _ = plan
    is_stopped = result.category in (Outcome.PLUGIN_FAILED, Outcome.INVALID_HEADER)  # so it is not made up for either
    done = () if request.has_more_pieces else events
    settlement = Settlement(
        _with_later_gap(lease, delivery, request.if_delivered if is_stopped else request.if_lost),
        done,
        failures=_failures(events, delivery, result),
        is_stuck=result.category in retry.TRANSIENT,
        is_gone=result.status == HTTPStatus.GONE,
    )
    lost: Sequence[Event | None] = [*done] or [None]
    if result.status == HTTPStatus.GONE:  # one report says that the rest of the progress is not sent
        lost = [event for event in done if not event.is_replaceable] or ([] if lease.queue.is_gone else lost[-1:])
    return Decision(settlement, [_report("delivery", lease, event, delivery, result) for event in lost])


def _failures(events: Sequence[Event], delivery: Delivery, result: Result) -> list[Failure]:
    """A later event makes up for the others."""
    worth_keeping = [event for event in events if not event.is_replaceable]
    is_whole = len(worth_keeping) == 1 and delivery.contents.piece is None
    failures = []
    for event in worth_keeping:
        name = delivery.id if event is worth_keeping[-1] else secrets.token_hex(16)
        resent = Resent(event.first_position, name, delivery.sequence if is_whole else 0)
        failures.append(Failure(event, resent, result.category, result.status, delivery.attempts))
    return failures


def _wait(limits: Limits, plan: Plan, delivery: Delivery, result: Result, now: float) -> float:
    is_stale = not plan.events[-1].must_deliver and now - plan.events[0].published_at > _STALE_SECONDS
    is_patient = not is_stale and not all(event.is_replaceable for event in plan.events)
    if result.category is Outcome.INTERRUPTED and delivery.attempts == 1:  # nothing says that the receiver is down
        return 0
    return retry.pause(
        limits, delivery.attempts, is_patient=is_patient, took=result.seconds, retry_after=result.retry_after
    )


def _another_way(request: Request, status: int | None) -> Receiver | None:
    """If what was refused is the way that the events were put together."""
    if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        return request.if_too_large
    return request.if_not_understood if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY) else None


def _with_later_gap(lease: Lease, delivery: Delivery, receiver: Receiver) -> Receiver:
    """A retry knows nothing of the events that were dropped since its first attempt."""
    gap = lease.queue.receiver.gap
    return receiver.lacking(gap) if gap > delivery.receiver.gap else receiver


def _report(
    stage: Stage,
    lease: Lease,
    event: Event | None,
    delivery: Delivery | None,
    result: Result,
    *,
    events: int = 1,
    wait: float | None = None,
) -> Report:
    """No event means a part of the task's content."""
    key = lease.callback.key
    kind, last = (event.kind, event.final) if event else (Kind.ARTIFACT, False)
    attempts, name = (delivery.attempts, delivery.id) if delivery else (0, "")
    due = None if wait is None else time_in(wait)
    return Report(
        stage, result.category, key.task_id, key.config_id, attempts, result.status, kind, last, events, name, due
    )
