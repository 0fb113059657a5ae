"""Makes one event out of several, so that a receiver which applies it ends up where it would with them all."""

from collections.abc import Sequence

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent

from executor_client.delivery.events import Event

Thawed = tuple[Event, PushNotificationEvent]


def requests_needed(waiting: Sequence[Thawed]) -> int:
    """How many requests folding leaves, at the least."""
    return len({m.artifact.artifact_id if isinstance(m, TaskArtifactUpdateEvent) else type(m) for _, m in waiting})


def foldable(waiting: Sequence[Thawed], max_bytes: int) -> list[Thawed]:
    """The events to fold into the next request: statuses, or the chunks of one artifact."""
    until_task = next((index for index, (_, message) in enumerate(waiting) if isinstance(message, Task)), len(waiting))
    if not until_task:
        return [waiting[0]]
    waiting = waiting[:until_task]
    chunks = [(event, message) for event, message in waiting if isinstance(message, TaskArtifactUpdateEvent)]
    # An end or an interruption tells the receiver that all before it is there, so it waits for the chunks.
    if not chunks or (waiting[0][0] is not chunks[0][0] and not waiting[-1][0].must_deliver):
        return [(event, message) for event, message in waiting if isinstance(message, TaskStatusUpdateEvent)]
    chosen: list[Thawed] = []
    for event, message in chunks:
        if message.artifact.artifact_id == chunks[0][1].artifact.artifact_id:
            max_bytes -= event.size
            if chosen and max_bytes < 0:
                break
            chosen.append((event, message))
    return chosen


def fold(messages: Sequence[PushNotificationEvent]) -> PushNotificationEvent:
    """As the SDK's task store applies them. They are all statuses, or all of one artifact."""
    if len(messages) == 1:
        return messages[0]
    statuses = [message for message in messages if isinstance(message, TaskStatusUpdateEvent)]
    chunks = [message for message in messages if isinstance(message, TaskArtifactUpdateEvent)]
    return _last_status(statuses) if statuses else _joined(chunks)


def applied(task: Task, messages: Sequence[PushNotificationEvent]) -> Task:
    """The task after these events, as the SDK's task store holds it."""
    result = Task()
    result.CopyFrom(task)
    for message in messages:
        if isinstance(message, TaskArtifactUpdateEvent):
            append_artifact_to_task(result, message)
        elif isinstance(message, TaskStatusUpdateEvent):
            if result.status.HasField("message"):
                result.history.append(result.status.message)
            if message.metadata:
                result.metadata.MergeFrom(message.metadata)
            result.status.CopyFrom(message.status)
    return result


def _last_status(statuses: Sequence[TaskStatusUpdateEvent]) -> TaskStatusUpdateEvent:
    folded = TaskStatusUpdateEvent()
    folded.CopyFrom(statuses[-1])
    for status in statuses:
        if status.metadata:
            folded.metadata.MergeFrom(status.metadata)
    return folded


def _joined(chunks: Sequence[TaskArtifactUpdateEvent]) -> TaskArtifactUpdateEvent:
    start = max((index for index, chunk in enumerate(chunks) if not chunk.append), default=0)
    joined = TaskArtifactUpdateEvent()
    joined.CopyFrom(chunks[start])
    for chunk in chunks[start + 1 :]:
        joined.artifact.parts.extend(chunk.artifact.parts)
        if chunk.artifact.metadata:
            joined.artifact.metadata.MergeFrom(chunk.artifact.metadata)
        if chunk.metadata:
            joined.metadata.MergeFrom(chunk.metadata)
    joined.last_chunk = chunks[-1].last_chunk
    return joined
