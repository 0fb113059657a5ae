"""The next request for a callback of protocol 0.3: the whole task, as it stands when the callback's turn comes.

An interruption that the task has already left behind is still shown: the snapshot is sent once with that status.
"""

from collections.abc import Sequence

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent
from a2a.utils.constants import TERMINAL_TASK_STATES

from executor_client.a2a.bodies import status_of, thaw
from executor_client.a2a.cutting import fit_0_3
from executor_client.a2a.notes import Notes
from executor_client.a2a.snapshots import Snapshots
from executor_client.a2a.tracker import Record, Snapshot
from executor_client.delivery.composer import Parcel
from executor_client.delivery.events import Event, until_kept
from executor_client.delivery.outbox import Contents, Receiver
from executor_client.outcome import Outcome


async def compose(
    snapshots: Snapshots,
    record: Record | None,
    events: Sequence[Event],
    receiver: Receiver,
    max_bytes: int,
    *,
    has_plugins: bool,
) -> Parcel:
    covered = until_kept(events)
    last, ids = covered[-1], tuple(event.id for event in covered)
    message = None if last.is_placeholder else thaw(last)
    if last.task:
        snapshot: Snapshot | None = Snapshot(Task.FromString(last.task), last.id, 0)
    elif isinstance(message, Task) and (last.is_kept or not last.recoverable):
        snapshot = Snapshot(message, last.id, 0)
    else:
        snapshot = await snapshots.needed(record)

    # Plugins decide on the event that they are shown, so the snapshot must not stand for any later one.
    through = snapshot.through if snapshot and snapshot.barrier < events[0].id and not has_plugins else 0
    if snapshot and not through and not last.is_kept and _is_past_a_kept_event(snapshot, last):
        return Parcel(Contents(ids), None, receiver)  # that event's own request will say all of this
    if snapshot and (message is None or through > last.id):
        task = snapshot.task
    elif message is not None:
        task = _showing(snapshot.task if snapshot else None, message, last)
    else:
        return Parcel(Contents(ids), None, receiver, Outcome.OVERFLOW)

    fitted = fit_0_3(task, min(max_bytes, receiver.body_bytes or max_bytes), max_bytes)
    notes = Notes(
        status_of(task) if message is None else message,
        if_delivered=receiver._replace(knows_through=through),
        if_lost=receiver,
        if_too_large=receiver._replace(body_bytes=len(fitted.body or b"") // 2) if fitted.can_shrink else None,
        task=fitted.task,
    )
    return Parcel(Contents(ids, through), fitted.body, receiver, fitted.left_out, notes)


def _is_past_a_kept_event(snapshot: Snapshot, event: Event) -> bool:
    return snapshot.barrier > event.id or (event.recoverable and snapshot.task.status.state in TERMINAL_TASK_STATES)


def _showing(stored: Task | None, message: PushNotificationEvent, event: Event) -> Task:
    """The task with the event in it. The store may be past the event, or may never have had it."""
    if isinstance(message, Task):
        return message if stored is None else stored
    task = Task(id=message.task_id, context_id=message.context_id)
    if stored is not None:
        task.MergeFrom(stored)
    if isinstance(message, TaskArtifactUpdateEvent):
        if all(artifact.artifact_id != message.artifact.artifact_id for artifact in task.artifacts):
            task.artifacts.append(message.artifact)
    else:
        task.status.CopyFrom(message.status)
    return task
