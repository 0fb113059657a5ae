"""Events as they are kept, and the body that each protocol version expects: the event in 1.0, the whole task in 0.3."""

import json
import math
from typing import Any

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.server.context import ServerCallContext
from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent
from a2a.utils.constants import (
    INTERRUPTED_TASK_STATES,
    PROTOCOL_VERSION_0_3,
    PROTOCOL_VERSION_1_0,
    TERMINAL_TASK_STATES,
    VERSION_HEADER,
)
from google.protobuf.json_format import Error, MessageToDict  # type: ignore[import-untyped]

from executor_client.delivery.events import Event, Kind, new_event_id

# An event is kept as one of these bytes, and then its protobuf encoding.
_TAGS: dict[type[PushNotificationEvent], bytes] = {
    Task: b"t",
    TaskStatusUpdateEvent: b"s",
    TaskArtifactUpdateEvent: b"a",
}
_TYPES = {tag: message_type for message_type, tag in _TAGS.items()}
_FIELDS = {Task: "task", TaskStatusUpdateEvent: "statusUpdate", TaskArtifactUpdateEvent: "artifactUpdate"}

UNRENDERABLE = (ValueError, Error)
"""Raised for what JSON or protocol 0.3 cannot say, such as NaN or a part without content."""

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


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


def freeze(message: PushNotificationEvent, now: float, *, recoverable: bool) -> Event:
    body = _TAGS[type(message)] + message.SerializeToString()
    if isinstance(message, TaskArtifactUpdateEvent):
        return Event(new_event_id(), Kind.ARTIFACT, body, len(body), now, False, recoverable, True)
    state = message.status.state
    kind = Kind.TASK if isinstance(message, Task) else Kind.STATUS
    kind = Kind.INTERRUPTION if state in INTERRUPTED_TASK_STATES else kind
    has_content = bool(message.metadata or (isinstance(message, Task) and message.artifacts))
    return Event(new_event_id(), kind, body, len(body), now, state in TERMINAL_TASK_STATES, recoverable, has_content)


def thaw(event: Event) -> PushNotificationEvent:
    message: PushNotificationEvent = _TYPES[event.body[:1]].FromString(event.body[1:])
    return message


def status_of(task: Task) -> TaskStatusUpdateEvent:
    return TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id, status=task.status)


def body_for_1_0(message: PushNotificationEvent) -> bytes:
    """A StreamResponse."""
    return _json({_FIELDS[type(message)]: MessageToDict(message)})


def body_for_0_3(task: Task) -> bytes:
    return _json(to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True))


def json_size(message: Any) -> float:
    """Infinite if it cannot be rendered."""
    try:
        return len(_json(MessageToDict(message)))
    except UNRENDERABLE:
        return math.inf


def _json(value: Any) -> bytes:
    return _encode(value).encode()
