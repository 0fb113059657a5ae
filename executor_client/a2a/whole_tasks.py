"""The next request for a callback of protocol 0.3, under either SDK: the latest task, whole.

A task that is too large goes without its history, then its largest artifacts, then all but its state.
"""

import json
from collections.abc import Sequence

from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import Request, unsent
from executor_client.delivery.delivery import Contents, Receiver
from executor_client.delivery.events import Event


def request_for(whole: bytes, events: Sequence[Event], receiver: Receiver, max_bytes: int) -> Request:
    """`whole` is the task in JSON, as it stood after the last of the events."""
    body = _cut(whole, min(max_bytes, receiver.body_bytes or max_bytes))
    if len(body) > max_bytes:
        return unsent(events, receiver, Outcome.PAYLOAD_TOO_LARGE)
    can_shrink = any(b'"%s":' % name in body for name in (b"history", b"artifacts", b"metadata", b"message"))
    return Request(
        Contents(tuple(event.position for event in events)),
        body,
        if_delivered=receiver._replace(gap=0),
        if_lost=receiver,
        if_too_large=receiver._replace(body_bytes=len(body) // 2) if can_shrink else None,
        left_out=None if body == whole else Outcome.PAYLOAD_TOO_LARGE,
    )


def _cut(body: bytes, wanted_bytes: int) -> bytes:
    """The task with as much as fits, or else with just its state."""
    if len(body) <= wanted_bytes:
        return body
    task = json.loads(body)
    task.pop("history", None)
    artifacts, excess = task.get("artifacts", []), len(to_json(task)) - wanted_bytes
    sizes = {index: len(to_json(artifact)) for index, artifact in enumerate(artifacts)}
    for index in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            excess -= sizes.pop(index)
    task["artifacts"] = [artifacts[index] for index in sizes]
    if not sizes:
        del task["artifacts"]
    for holder, name in ((task, "metadata"), (task["status"], "message")):
        if len(to_json(task)) > wanted_bytes:
            holder.pop(name, None)
    return to_json(task)


_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def to_json(value: object) -> bytes:
    """To the byte as a2a-samples' receivers write it again, to check its signature. A lone surrogate is escaped."""
    return _encode(value).encode(errors="backslashreplace")
