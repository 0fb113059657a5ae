"""The next request when every event is a whole task in JSON: the latest, but never one past an end or an interruption.

A task that is too large goes without its history, then its largest artifacts, then all but its state.

Invariant: a request depends on nothing but the events and the Receiver, so any replica composes the same one.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus

from executor_client.delivery.composer import Composer, Parcel, Verdict
from executor_client.delivery.events import Event, until_kept
from executor_client.delivery.outbox import Contents, Receiver
from executor_client.outcome import Outcome
from executor_client.store import Callback


@dataclass
class WholeTasks(Composer):
    max_bytes: int

    encoding = "a2a-sdk 0.3"

    def wants_latest_only(self, callback: Callback) -> bool:
        return True

    async def compose(
        self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool
    ) -> Parcel:
        covered = until_kept(events)
        contents, whole = Contents(tuple(event.id for event in covered)), covered[-1].body
        if covered[-1].is_placeholder:
            return Parcel(contents, None, receiver)
        body = _cut(whole, min(self.max_bytes, receiver.body_bytes or self.max_bytes))
        left_out = None if body == whole else Outcome.PAYLOAD_TOO_LARGE
        if len(body) > self.max_bytes:
            return Parcel(contents, None, receiver, Outcome.PAYLOAD_TOO_LARGE)
        return Parcel(contents, body, receiver, left_out)

    def conclude(self, parcel: Parcel, category: StrEnum, status: int | None) -> Verdict:
        body = parcel.body or b""
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(_cut(body, 0)) < len(body):
            return Verdict(parcel.receiver._replace(body_bytes=len(body) // 2), send_differently=True)
        return Verdict(parcel.receiver)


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
