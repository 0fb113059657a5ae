"""The next request for a callback of protocol 0.3: the whole task, as it stood after the latest event."""

from collections.abc import Sequence

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent

from executor_client.a2a.sdk_1.bodies import Shown, thaw
from executor_client.a2a.sdk_1.cutting import fit_0_3
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import Request, unsent
from executor_client.delivery.events import Event
from executor_client.delivery.queue import Contents, Receiver


def compose(events: Sequence[Event], receiver: Receiver, max_bytes: int) -> Request:
    last = events[-1]
    if (message := thaw(last)) is None:
        return unsent(events, receiver, Outcome.INTERNAL_ERROR if last.must_deliver else None)
    task = _showing(Task.FromString(last.task) if last.task else None, message)
    fitted = fit_0_3(task, min(max_bytes, receiver.body_bytes or max_bytes), max_bytes)
    return Request(
        Contents(tuple(event.position for event in events)),
        fitted.body,
        if_delivered=receiver._replace(gap=0),
        if_lost=receiver,
        if_too_large=receiver._replace(body_bytes=len(fitted.body or b"") // 2) if fitted.can_shrink else None,
        left_out=fitted.left_out,
        shown=Shown(message, fitted.task),
    )


def _showing(task: Task | None, message: PushNotificationEvent) -> Task:
    """The task with the event in it, which the task store may never have had."""
    if isinstance(message, Task):
        return message
    task = Task(id=message.task_id, context_id=message.context_id) if task is None else task
    if not isinstance(message, TaskArtifactUpdateEvent):
        task.status.CopyFrom(message.status)
    elif all(artifact.artifact_id != message.artifact.artifact_id for artifact in task.artifacts):
        task.artifacts.append(message.artifact)
    return task
