"""The next request for a callback of protocol 1.0.

A receiver that keeps up gets the oldest event as it is. One that is behind gets the whole task if an event has brought
it and that saves requests, and otherwise joined chunks or the latest of several statuses.

A receiver has a gap when an event was lost or dropped, or came before the callback did. It is then sent the task at the
next chance. If that is not possible, its artifacts are sent again in pieces when the task ends or is interrupted. An
event that is too large for one request is sent in pieces too.

Invariant: no chunk is appended twice, unless the artifact is replaced later.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent

from executor_client.a2a.sdk_1.bodies import Shown, body_for_1_0, render, status_of, thaw
from executor_client.a2a.sdk_1.cutting import bare_status, piece_at, positions
from executor_client.a2a.sdk_1.folding import Thawed, applied, fold, foldable, requests_needed
from executor_client.core.limits import KIB
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import Request, unsent
from executor_client.delivery.delivery import Contents, Receiver
from executor_client.delivery.events import Event, Kind

_CATCH_UP_BYTES = 1000 * KIB  # under the 1 MiB that many proxies accept
_PIECES = 8  # of a large task, if the receiver takes them, since the whole task is read for each


@dataclass(slots=True, repr=False)
class NextRequest:
    events: Sequence[Event]
    receiver: Receiver
    max_bytes: int
    has_plugins: bool
    """A plugin that keeps some events back would not find them inside a snapshot, so none is sent."""

    def compose(self, *, catching_up: bool) -> Request:
        first, receiver = self.events[0], self.receiver
        if (message := thaw(first)) is None:
            lost = Outcome.INTERNAL_ERROR if first.must_deliver else None
            return unsent([first], receiver.lacking(first.position), lost)
        if receiver.pieces_of == first.position:
            return self._next_piece(first, message)
        if not catching_up and not receiver.gap:
            return self._as_it_is(first, message)

        readable = takewhile(lambda event: event.body or event is first, self.events)
        waiting = [(event, message) for event in readable if (message := thaw(event)) is not None]
        covered = _through_last_task(waiting, can_apply=not receiver.gap)
        if covered and (receiver.gap or _is_worth_a_snapshot(covered)) and (request := self._whole_task(covered)):
            return request
        if covered and receiver.gap and covered[-1][0].must_deliver:  # whose pieces make up for all before it
            earlier = [event for event, _ in covered[:-1]]
            return unsent(earlier, receiver) if earlier else self._next_piece(*covered[0])
        if receiver.gap:  # an end waits for its own turn
            waiting = [each for each in waiting if not each[0].must_deliver] or waiting
        request = (catching_up and self._folded(waiting)) or self._as_it_is(*waiting[0])
        return request._replace(wants_task=self._may_send_snapshots and _is_worth_a_snapshot(waiting))

    @property
    def _accepted_bytes(self) -> int:
        return min(self.max_bytes, self.receiver.body_bytes or self.max_bytes)

    @property
    def _wanted_bytes(self) -> int:
        return min(self._accepted_bytes, _CATCH_UP_BYTES)

    @property
    def _may_send_snapshots(self) -> bool:
        return self.receiver.takes_snapshots and not self.has_plugins

    def _as_it_is(self, event: Event, message: PushNotificationEvent) -> Request:
        message, body, left_out = render(message)
        if len(body) > self.max_bytes:
            return self._next_piece(event, message)
        after = self._after_whole_task(event) if event.kind is Kind.TASK else self.receiver
        lost = self._after_losing([event])
        return Request(Contents((event.position,)), body, after, lost, left_out=left_out, shown=Shown(message))

    def _folded(self, waiting: Sequence[Thawed]) -> Request | None:
        chosen = foldable(waiting, self._wanted_bytes)
        is_chunks = isinstance(chosen[0][1], TaskArtifactUpdateEvent)
        while len(chosen) > 1:
            message, body, left_out = render(fold([message for _, message in chosen]))
            if len(body) <= (self._wanted_bytes if is_chunks else self.max_bytes):
                events = [event for event, _ in chosen]
                smaller = self.receiver._replace(body_bytes=len(body) // 4) if is_chunks else None
                contents, lost = Contents(tuple(event.position for event in events)), self._after_losing(events)
                return Request(contents, body, self.receiver, lost, smaller, smaller, left_out, shown=Shown(message))
            chosen = chosen[: len(chosen) // 2]
        return self._as_it_is(*chosen[0])

    def _whole_task(self, covered: Sequence[Thawed]) -> Request | None:
        receiver, last = self.receiver, covered[-1][0]
        limit = self._accepted_bytes if receiver.gap else self._wanted_bytes
        if not self._may_send_snapshots or len(last.task or last.body) > limit:
            return None
        task, body, left_out = render(_task_after(covered))
        if len(body) > limit:
            return None
        return Request(
            Contents(tuple(event.position for event, _ in covered), is_snapshot=True),
            body,
            if_delivered=self._after_whole_task(last),
            if_lost=receiver.lacking(last.position),
            if_too_large=receiver._replace(body_bytes=len(body) // 4),
            if_not_understood=receiver._replace(takes_snapshots=False),
            left_out=left_out,
            shown=Shown(task),
        )

    def _next_piece(self, event: Event, message: PushNotificationEvent) -> Request:
        """The artifacts that go before the event's status, or that are the event itself, and then that status."""
        is_begun = self.receiver.pieces_of == event.position
        if event.must_deliver and event.task and self.receiver.gap:
            message = Task.FromString(event.task)
        is_artifact = isinstance(message, TaskArtifactUpdateEvent)
        position, end = self.receiver.pieces_sent if is_begun else 0, positions(message)
        if position >= end:
            return self._state_alone(event, message, repairs=isinstance(message, Task) and position == end)
        wanted_bytes = max(self._wanted_bytes, min(self._accepted_bytes, event.size // _PIECES))
        piece = piece_at(message, position, wanted_bytes, self.max_bytes)
        before = self.receiver._replace(pieces_of=event.position, pieces_sent=position)
        after = before._replace(pieces_sent=piece.next_position)
        request = Request(
            Contents((event.position,), piece=position),
            None if piece.update is None else body_for_1_0(piece.update),
            if_delivered=after,
            if_lost=before._replace(pieces_sent=end + 1).lacking(event.position),
            left_out=piece.left_out,
            has_more_pieces=piece.next_position < end or not is_artifact,
            shown=piece.update and Shown(piece.update),
        )
        if request.body and piece.update and len(piece.update.artifact.parts) > 1:
            smaller = before._replace(body_bytes=len(request.body) // 4)
            return request._replace(if_too_large=smaller, if_not_understood=smaller)
        return request

    def _state_alone(self, event: Event, message: PushNotificationEvent, *, repairs: bool) -> Request:
        """Ends the event, with as much of its status as can be sent. With `repairs`, that closes the gap."""
        if isinstance(message, TaskArtifactUpdateEvent):
            return unsent([event], self.receiver)
        status = status_of(message) if isinstance(message, Task) else message
        if isinstance(message, Task) and message.metadata:
            status.metadata.CopyFrom(message.metadata)
        after, too_large = self._after_whole_task(event) if repairs else self.receiver, None
        for each in (status, bare_status(status)):
            shown, body, left_out = render(each)
            if len(body) <= self.max_bytes:
                contents, lost = Contents((event.position,)), self._after_losing([event])
                return Request(contents, body, after, lost, left_out=too_large or left_out, shown=Shown(shown))
            too_large = Outcome.PAYLOAD_TOO_LARGE
        return unsent([event], self.receiver, too_large)

    def _after_whole_task(self, event: Event) -> Receiver:
        is_closed = event.recoverable and event.position >= self.receiver.gap
        return self.receiver._replace(gap=0) if is_closed else self.receiver

    def _after_losing(self, events: Sequence[Event]) -> Receiver:
        """A later status makes up for a lost one. Nothing makes up for content that the task store never had."""
        leaves_a_gap = any(event.has_content and event.recoverable for event in events)
        return self.receiver.lacking(events[-1].position) if leaves_a_gap else self.receiver


def _through_last_task(waiting: Sequence[Thawed], *, can_apply: bool) -> Sequence[Thawed]:
    """The events that a whole task can stand for. One of them has brought it, or is one to which the rest apply."""
    restated = [*takewhile(lambda each: each[0].is_restated, waiting)]
    if can_apply and isinstance(waiting[0][1], Task) and all(event.recoverable for event, _ in restated):
        return restated
    for end in range(len(restated), 0, -1):
        event, message = restated[end - 1]
        if event.recoverable and (event.task or isinstance(message, Task)):
            return restated[:end]
    return ()


def _task_after(covered: Sequence[Thawed]) -> Task:
    later: list[PushNotificationEvent] = []
    for event, message in reversed(covered):
        task = Task.FromString(event.task) if event.task else message
        if isinstance(task, Task):
            return applied(task, later[::-1]) if later else task
        later.append(message)
    raise ValueError("none of the events has a task")


def _is_worth_a_snapshot(waiting: Sequence[Thawed]) -> bool:
    """Two requests are good enough for a task that goes on, since a snapshot repeats what the receiver has."""
    return requests_needed(waiting) > (1 if waiting[-1][0].must_deliver or isinstance(waiting[0][1], Task) else 2)
