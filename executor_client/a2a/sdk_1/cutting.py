"""Cuts a task or an event into pieces that each fit into a request of protocol 1.0."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from a2a.types import Artifact, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent

from executor_client.a2a.sdk_1.bodies import json_size
from executor_client.core.outcome import Outcome

_ENVELOPE_BYTES = 72  # for the StreamResponse, the list of parts, `append` and `lastChunk`


class Piece(NamedTuple):
    update: TaskArtifactUpdateEvent | None
    """None if the part at the position fits into no request."""
    next_position: int
    left_out: Outcome | None = None


def as_updates(task: Task) -> list[TaskArtifactUpdateEvent]:
    return [TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id, artifact=a) for a in task.artifacts]


def positions(updates: Sequence[TaskArtifactUpdateEvent]) -> int:
    """A position counts parts, through all the updates. One without parts takes a position too."""
    return sum(max(1, len(update.artifact.parts)) for update in updates)


def piece_at(updates: Sequence[TaskArtifactUpdateEvent], position: int, wanted_bytes: int, max_bytes: int) -> Piece:
    """As many parts of one artifact as fit into `wanted_bytes`, or one that fits into `max_bytes`."""
    first = position
    for update in updates:
        if first < max(1, len(update.artifact.parts)):
            break
        first -= max(1, len(update.artifact.parts))
    parts = update.artifact.parts
    piece = _without_parts(update)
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
    piece.append = update.append or any(envelope + json_size(parts[index]) < max_bytes for index in range(first))
    piece.last_chunk = update.last_chunk and first + taken == len(parts)
    return Piece(piece, position + max(1, taken))


def _without_parts(update: TaskArtifactUpdateEvent) -> TaskArtifactUpdateEvent:
    artifact = Artifact(**{field.name: value for field, value in update.artifact.ListFields() if field.name != "parts"})
    piece = TaskArtifactUpdateEvent(task_id=update.task_id, context_id=update.context_id, artifact=artifact)
    if update.metadata:
        piece.metadata.CopyFrom(update.metadata)
    return piece


def bare_status(update: TaskStatusUpdateEvent) -> TaskStatusUpdateEvent:
    bare = TaskStatusUpdateEvent(task_id=update.task_id, context_id=update.context_id, status=update.status)
    bare.status.ClearField("message")
    return bare
