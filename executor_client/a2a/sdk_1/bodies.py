"""Events as they are kept, and the body that each protocol version expects: the event in 1.0, the whole task in 0.3."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.server.context import ServerCallContext
from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Artifact, Part, Role, Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent
from a2a.utils.constants import (
    INTERRUPTED_TASK_STATES,
    PROTOCOL_VERSION_0_3,
    PROTOCOL_VERSION_1_0,
    TERMINAL_TASK_STATES,
    VERSION_HEADER,
)
from google.protobuf.json_format import Error, MessageToDict  # type: ignore[import-untyped]
from google.protobuf.message import Error as ProtobufError  # type: ignore[import-untyped]

from executor_client.a2a.whole_tasks import to_json
from executor_client.core.outcome import Outcome
from executor_client.delivery.events import Event, Kind, new_event_id

M = TypeVar("M", bound=PushNotificationEvent)

# An event is kept as one of these bytes, and then its protobuf encoding.
_TAGS: dict[type[PushNotificationEvent], bytes] = {
    Task: b"t",
    TaskStatusUpdateEvent: b"s",
    TaskArtifactUpdateEvent: b"a",
}
_TYPES = {tag: message_type for message_type, tag in _TAGS.items()}
_FIELDS = {Task: "task", TaskStatusUpdateEvent: "statusUpdate", TaskArtifactUpdateEvent: "artifactUpdate"}

_UNRENDERABLE = (ValueError, Error, ProtobufError, RecursionError)
"""Raised for what JSON or protocol 0.3 cannot say, such as NaN or a part without content."""


def version_of(context: ServerCallContext) -> str:
    """The protocol reads a request that names no version as 0.3. A call that came by no transport is current."""
    if grpc := context.state.get("grpc_context"):
        headers = grpc.invocation_metadata() or ()
    elif "headers" in context.state:
        headers = context.state["headers"].items()
    else:
        return PROTOCOL_VERSION_1_0
    named = next((value for name, value in headers if name.lower() == VERSION_HEADER.lower()), "")
    return PROTOCOL_VERSION_0_3 if named.partition(".")[0] in ("", "0") else PROTOCOL_VERSION_1_0


class Shown(NamedTuple):
    """What plugins are shown of a request."""

    message: PushNotificationEvent
    task: Task | None = None
    """In the body for protocol 0.3."""


def freeze(message: PushNotificationEvent, now: float, *, recoverable: bool) -> tuple[Event, bool]:
    """Also whether it holds all of the message."""
    encoded, is_whole = serialized(message)
    body = _TAGS[type(message)] + encoded
    if isinstance(message, TaskArtifactUpdateEvent):
        return Event(new_event_id(), Kind.ARTIFACT, body, len(body), now, False, recoverable, True), is_whole
    state = message.status.state
    kind = Kind.TASK if isinstance(message, Task) else Kind.STATUS
    kind = Kind.INTERRUPTION if state in INTERRUPTED_TASK_STATES else kind
    has_content = bool(message.metadata or (isinstance(message, Task) and message.artifacts))
    final = state in TERMINAL_TASK_STATES
    return Event(new_event_id(), kind, body, len(body), now, final, recoverable, has_content), is_whole


def serialized(message: PushNotificationEvent) -> tuple[bytes, bool]:
    """Also whether that is all of it: protobuf writes values that are nested too deeply for it to read."""
    try:
        return _readable(message), True
    except _UNRENDERABLE:
        return _readable(_without_bad_parts(message, _readable)), False


def thaw(event: Event) -> PushNotificationEvent | None:
    """None if it stands for content that is missing."""
    if not event.body:
        return Task.FromString(event.task) if event.task else None
    message: PushNotificationEvent = _TYPES[event.body[:1]].FromString(event.body[1:])
    return message


def render(message: M, *, whole_task: bool = False) -> tuple[M, bytes, Outcome | None]:
    """As much of the message as its protocol can say, its body, and whether something is left out."""
    encode: Callable[[Any], bytes] = _body_for_0_3 if whole_task else body_for_1_0
    try:
        return message, encode(message), None
    except _UNRENDERABLE:
        sound = _without_bad_parts(message, encode)
        return sound, encode(sound), Outcome.INTERNAL_ERROR


def _without_bad_parts(whole: M, encode: Callable[[Task], object]) -> M:
    """A copy without the parts and the metadata that `encode` cannot say, even where they lie deepest in a task."""

    def is_sound(parts: Sequence[Part], metadata: Any) -> bool:
        task = Task()
        task.status.message.message_id, task.status.message.role = "any", Role.ROLE_AGENT
        for part in parts or [Part(text="")]:
            task.status.message.parts.add().CopyFrom(part)
        if metadata:
            task.status.message.metadata.CopyFrom(metadata)
        try:
            encode(task)
        except _UNRENDERABLE:
            return False
        return True

    message = type(whole)()
    message.CopyFrom(whole)
    for holder in _holders(message):
        if holder.metadata and not is_sound((), holder.metadata):
            holder.ClearField("metadata")
        parts = getattr(holder, "parts", [])
        for index in reversed(range(len(parts))):
            if not is_sound([parts[index]], None):
                del parts[index]
    return message


def _holders(message: PushNotificationEvent) -> list[Any]:
    """Of parts, or of metadata."""
    if isinstance(message, TaskArtifactUpdateEvent):
        return [message, message.artifact]
    return [
        message,
        message.status.message,
        *((*message.artifacts, *message.history) if isinstance(message, Task) else ()),
    ]


def _readable(message: PushNotificationEvent) -> bytes:
    encoded: bytes = message.SerializeToString()
    type(message).FromString(encoded)
    return encoded


def status_of(task: Task) -> TaskStatusUpdateEvent:
    return TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id, status=task.status)


def update_of(task: Task, artifact: Artifact) -> TaskArtifactUpdateEvent:
    return TaskArtifactUpdateEvent(task_id=task.id, context_id=task.context_id, artifact=artifact)


def body_for_1_0(message: PushNotificationEvent) -> bytes:
    """A StreamResponse."""
    return to_json({_FIELDS[type(message)]: MessageToDict(message)})


def _body_for_0_3(task: Task) -> bytes:
    return to_json(to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True))


def json_size(message: Any) -> float:
    """Infinite if it cannot be rendered."""
    try:
        return len(to_json(MessageToDict(message)))
    except _UNRENDERABLE:
        return math.inf
