"""Cuts a task or an event into pieces that each fit into a request of protocol 1.0."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Artifact, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent

from executor_client.a2a.sdk_1.bodies import json_size, update_of
from executor_client.core.outcome import Outcome

_ENVELOPE_BYTES = 72  # for the StreamResponse, the list of parts, `append` and `lastChunk`


class Piece(NamedTuple):
    update: TaskArtifactUpdateEvent | None
    """None if the part at the position fits into no request."""
    next_position: int
    left_out: Outcome | None = None


def positions(message: PushNotificationEvent) -> int:
    """A position counts parts, through all the artifacts. One without parts takes a position too."""
    return sum(max(1, len(artifact.parts)) for artifact in _artifacts(message))


def piece_at(message: PushNotificationEvent, position: int, wanted_bytes: int, max_bytes: int) -> Piece:
    """As many parts of one artifact as fit into `wanted_bytes`, or one that fits into `max_bytes`."""
    first = position
    for artifact in _artifacts(message):
        if first < max(1, len(artifact.parts)):
            break
        first -= max(1, len(artifact.parts))
    parts, piece = artifact.parts, _without_parts(message, artifact)
    size = envelope = json_size(piece) + _ENVELOPE_BYTES
    for index in range(first, len(parts)):
        size += json_size(parts[index]) + 1
        if size > (wanted_bytes if piece.artifact.parts else max_bytes):
            break
        piece.artifact.parts.append(parts[index])
    taken = len(piece.artifact.parts)
    if envelope > max_bytes or (parts and not taken):
        is_too_large = json_size(parts[first] if parts else piece) < math.inf
        return Piece(None, position + 1, Outcome.PAYLOAD_TOO_LARGE if is_too_large else Outcome.INTERNAL_ERROR)
    piece.append = piece.append or any(envelope + json_size(parts[index]) < max_bytes for index in range(first))
    piece.last_chunk &= first + taken == len(parts)
    return Piece(piece, position + max(1, taken))


def _artifacts(message: PushNotificationEvent) -> Sequence[Artifact]:
    if isinstance(message, TaskArtifactUpdateEvent):
        return [message.artifact]
    return message.artifacts if isinstance(message, Task) else ()


def _without_parts(message: PushNotificationEvent, artifact: Artifact) -> TaskArtifactUpdateEvent:
    """This is done for each piece, so it does not copy them first."""
    bare = Artifact(**_fields(artifact, but="parts"))
    if isinstance(message, Task):
        return update_of(message, bare)
    return TaskArtifactUpdateEvent(**_fields(message, but="artifact"), artifact=bare)


def _fields(message: Any, *, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def bare_status(update: TaskStatusUpdateEvent) -> TaskStatusUpdateEvent:
    bare = TaskStatusUpdateEvent(task_id=update.task_id, context_id=update.context_id, status=update.status)
    bare.status.ClearField("message")
    return bare
