"""The next request when every event is a whole task in JSON: the latest.

A task that is too large goes without its history, then its largest artifacts, then all but its state.

Invariant: a request depends on nothing but the events and the Receiver, so any replica composes the same one.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from executor_client.core.callbacks import Callback
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import SDK_0_3, Composer, Request, unsent
from executor_client.delivery.events import Event
from executor_client.delivery.queue import Contents, Receiver


@dataclass
class WholeTasks(Composer):
    max_bytes: int

    encoding = SDK_0_3

    def wants_latest_only(self, callback: Callback) -> bool:
        return True

    def compose(self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool) -> Request:
        if not (whole := events[-1].body):
            return unsent(events, receiver, Outcome.INTERNAL_ERROR)
        body = _cut(whole, min(self.max_bytes, receiver.body_bytes or self.max_bytes))
        if len(body) > self.max_bytes:
            return unsent(events, receiver, Outcome.PAYLOAD_TOO_LARGE)
        can_shrink = any(b'"%s":' % name in body for name in (b"history", b"artifacts", b"metadata", b"message"))
        return Request(
            Contents(tuple(event.position for event in events)),
            body,
            receiver,
            receiver,
            if_too_large=receiver._replace(body_bytes=len(body) // 2) if can_shrink else None,
            left_out=None if body == whole else Outcome.PAYLOAD_TOO_LARGE,
        )


def _cut(body: bytes, wanted_bytes: int) -> bytes:
    """The task with as much as fits, or else with just its state."""
    if len(body) <= wanted_bytes:
        return body
    task = json.loads(body)
    task.pop("history", None)
    artifacts, excess = task.get("artifacts", []), len(_json(task)) - wanted_bytes
    sizes = {index: len(_json(artifact)) for index, artifact in enumerate(artifacts)}
    for index in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0:
            excess -= sizes.pop(index)
    task["artifacts"] = [artifacts[index] for index in sizes]
    if not sizes:
        del task["artifacts"]
    for holder, name in ((task, "metadata"), (task["status"], "message")):
        if len(_json(task)) > wanted_bytes:
            holder.pop(name, None)
    return _json(task)


def _json(value: object) -> bytes:
    """A lone surrogate, which UTF-8 cannot say, becomes its JSON escape."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
