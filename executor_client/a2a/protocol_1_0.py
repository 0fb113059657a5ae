"""The next request for a callback of protocol 1.0.

A receiver that keeps up gets the oldest event as it is. One that is behind gets the task as it now stands if that saves
requests, and otherwise joined chunks or the latest of several statuses.

A receiver has gaps when an event was lost, gave way to a placeholder, or came before the callback did. It is then sent
the task at the next chance. If that is not possible, its artifacts are sent again in pieces when the task ends or is
interrupted. An event that is too large for one request is sent in pieces too.

Invariants: no request passes an end or an interruption. No chunk is appended twice, unless the artifact is replaced
later.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent

from executor_client.a2a.bodies import UNRENDERABLE, body_for_1_0, status_of, thaw
from executor_client.a2a.cutting import as_updates, bare_status, piece_at, positions
from executor_client.a2a.folding import Thawed, fold, foldable, requests_needed
from executor_client.a2a.notes import Notes
from executor_client.a2a.snapshots import Snapshots
from executor_client.a2a.tracker import Record, Snapshot
from executor_client.delivery.composer import Parcel
from executor_client.delivery.events import Event, until_kept
from executor_client.delivery.outbox import Contents, Receiver
from executor_client.limits import KIB
from executor_client.outcome import Outcome
from executor_client.report import log_bug

_CATCH_UP_BYTES = 1000 * KIB  # under the 1 MiB that many proxies accept


@dataclass(slots=True, repr=False)
class NextRequest:
    snapshots: Snapshots
    record: Record | None
    events: Sequence[Event]
    receiver: Receiver
    max_bytes: int
    has_plugins: bool
    """A plugin that keeps some events back would not find them inside a snapshot, so none is sent."""

    async def compose(self, *, catching_up: bool) -> Parcel:
        first = self.events[0]
        if self.receiver.pieces_of == first.id:
            return await self._next_piece(first)
        if not (catching_up or self.receiver.has_gaps or first.is_placeholder):
            return await self._as_it_is(first)
        covered = until_kept(self.events)
        placeholders = tuple(event.id for event in covered if event.is_placeholder)
        has_gaps = self.receiver.has_gaps or bool(placeholders)
        waiting = [(event, thaw(event)) for event in covered] if catching_up and not placeholders else []
        if (has_gaps or _is_worth_a_snapshot(waiting)) and (parcel := await self._whole_task(covered, has_gaps)):
            return parcel
        if passed := tuple(each for each in placeholders if each != covered[-1].id or not covered[-1].is_kept):
            return Parcel(Contents(passed), None, self.receiver._replace(has_gaps=True))
        if has_gaps and first.is_kept:
            return await self._next_piece(first)
        if has_gaps:  # a kept event waits for its own turn, when they are closed
            waiting = [(event, message) for event, message in waiting if not event.is_kept]
        return (waiting and self._folded(waiting)) or await self._as_it_is(first)

    @property
    def _wanted_bytes(self) -> int:
        limit = min(self.max_bytes, _CATCH_UP_BYTES)
        return limit if self.receiver.body_bytes is None else min(limit, self.receiver.body_bytes)

    async def _as_it_is(self, event: Event) -> Parcel:
        message = thaw(event)
        body = _render(message)
        if body is None:
            return self._state_alone(event, message, Outcome.INTERNAL_ERROR)
        if len(body) > self.max_bytes:
            return await self._next_piece(event)
        notes = Notes(message, self.receiver, self._after_losing([event]))
        return Parcel(Contents((event.id,)), body, self.receiver, None, notes)

    def _folded(self, waiting: Sequence[Thawed]) -> Parcel | None:
        chosen, receiver = foldable(waiting, self._wanted_bytes), self.receiver
        is_chunks = isinstance(chosen[0][1], TaskArtifactUpdateEvent)
        while True:
            message = fold([message for _, message in chosen])
            body = _render(message)
            if body and len(body) <= (self._wanted_bytes if is_chunks and len(chosen) > 1 else self.max_bytes):
                break
            if len(chosen) == 1:
                return None
            chosen = chosen[: len(chosen) // 2]
        notes = Notes(message, receiver, self._after_losing([event for event, _ in chosen]))
        if is_chunks and len(chosen) > 1:
            smaller = receiver._replace(body_bytes=len(body) // 4)
            notes = notes._replace(if_too_large=smaller, if_not_understood=smaller)
        return Parcel(Contents(tuple(event.id for event, _ in chosen)), body, receiver, None, notes)

    async def _whole_task(self, covered: Sequence[Event], has_gaps: bool) -> Parcel | None:
        receiver, last = self.receiver, covered[-1]
        if self.has_plugins or not receiver.takes_snapshots or len(covered) < len(self.events):
            return None
        if last.task and all(event.recoverable for event in covered):
            snapshot: Snapshot | None = Snapshot(Task.FromString(last.task), last.id, 0)
        elif self.record and self.record.barrier < covered[0].id:
            snapshot = await self.snapshots.if_easy(self.record)
        else:
            return None
        if not snapshot or snapshot.through < last.id or snapshot.barrier >= covered[0].id:
            return None
        limit = min(self.max_bytes, receiver.body_bytes or self.max_bytes) if has_gaps else self._wanted_bytes
        if snapshot.task.ByteSize() > limit or (body := _render(snapshot.task)) is None or len(body) > limit:
            return None
        # Once it may have arrived, only another snapshot can safely follow.
        in_doubt = receiver._replace(has_gaps=True)
        notes = Notes(
            snapshot.task,
            if_delivered=receiver._replace(knows_through=snapshot.through, has_gaps=False),
            if_lost=in_doubt,
            if_too_large=receiver._replace(body_bytes=len(body) // 4),
            if_not_understood=receiver._replace(takes_snapshots=False),
        )
        return Parcel(Contents(tuple(event.id for event in covered), snapshot.through), body, in_doubt, None, notes)

    async def _next_piece(self, event: Event) -> Parcel:
        """The artifacts that go before the event's status, or that are the event itself, and then that status."""
        message = None if event.is_placeholder else thaw(event)
        updates, repairs = [], False
        if isinstance(message, TaskArtifactUpdateEvent):
            updates = [message]
        elif isinstance(message, Task):
            updates, repairs = as_updates(message), True
        elif event.is_kept and (self.receiver.has_gaps or message is None):
            if task := await self._task_right_after(event):
                updates, repairs, message = as_updates(task), True, task
            elif event.final and message is not None:
                return self._state_alone(event, message, Outcome.OVERFLOW)
        if message is None:
            lost = Outcome.OVERFLOW if event.is_kept else None
            return Parcel(Contents((event.id,)), None, self.receiver._replace(has_gaps=True), lost)

        position = self.receiver.pieces_sent if self.receiver.pieces_of == event.id else 0
        end = positions(updates)
        if position >= end:
            return self._state_alone(event, message, None, repairs=repairs and position == end)
        piece = piece_at(updates, position, self._wanted_bytes, self.max_bytes)
        before = self.receiver._replace(pieces_of=event.id, pieces_sent=position)
        after = before._replace(pieces_sent=piece.next_position)
        contents = Contents((event.id,) if piece.next_position == end and not repairs else (), 0, (event.id, position))
        if piece.update is None:
            return Parcel(contents, None, after, Outcome.PAYLOAD_TOO_LARGE)
        body = body_for_1_0(piece.update)
        smaller = before._replace(body_bytes=len(body) // 4) if len(piece.update.artifact.parts) > 1 else None
        given_up = before._replace(pieces_sent=end + 1, has_gaps=True)
        notes = Notes(piece.update, after, given_up, smaller)
        return Parcel(contents, body, before, None, notes)

    async def _task_right_after(self, event: Event) -> Task | None:
        if event.task:
            task: Task = Task.FromString(event.task)
            return task
        snapshot = await self.snapshots.needed(self.record)
        return snapshot.task if snapshot and snapshot.through == event.id else None

    def _state_alone(
        self, event: Event, message: PushNotificationEvent, left_out: Outcome | None, *, repairs: bool = False
    ) -> Parcel:
        """Ends the event, with as much of its status as can be sent. With `repairs`, that closes the last gap."""
        contents, receiver = Contents((event.id,)), self.receiver
        if isinstance(message, TaskArtifactUpdateEvent):
            return Parcel(contents, None, receiver, left_out)
        status = status_of(message) if isinstance(message, Task) else message
        if isinstance(message, Task) and message.metadata:
            status.metadata.CopyFrom(message.metadata)
        after = receiver._replace(has_gaps=False) if repairs else receiver
        for each in (status, bare_status(status)):
            if (body := _render(each)) and len(body) <= self.max_bytes:
                return Parcel(contents, body, receiver, left_out, Notes(each, after, self._after_losing([event])))
            left_out = left_out or Outcome.PAYLOAD_TOO_LARGE
        return Parcel(contents, None, receiver, left_out)

    def _after_losing(self, events: Sequence[Event]) -> Receiver:
        """A later status makes up for a lost one. Nothing makes up for content that the task store never had."""
        leaves_a_gap = any(event.has_content and event.recoverable for event in events)
        return self.receiver._replace(has_gaps=True) if leaves_a_gap else self.receiver


def _is_worth_a_snapshot(waiting: Sequence[Thawed]) -> bool:
    """Two requests are good enough for a task that goes on, since a snapshot repeats what the receiver has."""
    if len(waiting) < 2:
        return False
    return requests_needed(waiting) > (1 if waiting[-1][0].is_kept or isinstance(waiting[0][1], Task) else 2)


def _render(message: PushNotificationEvent) -> bytes | None:
    try:
        return body_for_1_0(message)
    except UNRENDERABLE as error:
        log_bug("rendering an event", error)
        return None
