"""How events and a callback's progress are written.

Events become one line of JSON followed by their bodies, and are then encrypted. A stored event's id is its position in
its queue. Progress holds only counters and delivery ids, and is plain JSON.

This is a stored format. Whatever it has written must open in every later version.
"""

import asyncio
import json
import time
from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

from executor_client.delivery.events import Event, Kind, Resent
from executor_client.delivery.outbox import Contents, Delivery, Progress, Receiver
from executor_client.store import Key


class Bookmark(NamedTuple):
    """All that a replica needs to go on where another stopped, beside the queue's `done_through`."""

    progress: Progress = Progress()
    done: frozenset[int] = frozenset()
    """Positions after `done_through` that are done too, since catching up joins events that are not neighbours."""
    delivered_through: int = 0
    """The position, as first queued, of the newest event that has reached the receiver."""


def event_place(queue: bytes, position: int) -> bytes:
    """What a ciphertext is bound to."""
    return b"event" + queue + b"%d" % position


def failure_place(queue: bytes, delivery_id: str) -> bytes:
    return b"failure" + queue + delivery_id.encode()


def write_events(key: Key, events: Sequence[Event]) -> bytes:
    offset = _clock_offset()
    described = [
        {
            "id": event.id,
            "kind": event.kind,
            "published_at": event.published_at + offset,
            "final": event.final,
            "recoverable": event.recoverable,
            "has_content": event.has_content,
            "resent": event.resent and event.resent._asdict(),
            "body": len(event.body),
            "task": len(event.task),
        }
        for event in events
    ]
    head = json.dumps({"key": key, "events": described}).encode()
    return b"".join([head, b"\n", *(part for event in events for part in (event.body, event.task))])


def read_events(plaintext: bytes) -> tuple[Key, list[Event]]:
    stream, offset = BytesIO(plaintext), _clock_offset()
    head = json.loads(stream.readline())
    events = [
        Event(
            each["id"],
            Kind(each["kind"]),
            stream.read(each["body"]),
            each["body"],
            min(each["published_at"], time.time()) - offset,
            each["final"],
            each["recoverable"],
            each["has_content"],
            stream.read(each["task"]),
            resent=each["resent"] and Resent(**each["resent"]),
        )
        for each in head["events"]
    ]
    return Key(*head["key"]), events


def write_bookmark(bookmark: Bookmark) -> str:
    (deliveries, delivery, receiver), done, delivered_through = bookmark
    fields = {
        "deliveries": deliveries,
        "open": delivery and delivery._asdict() | {"contents": delivery.contents._asdict()},
        "receiver": receiver._asdict(),
        "done": sorted(done),
        "delivered_through": delivered_through,
    }
    return json.dumps(fields, separators=(",", ":"))


def read_bookmark(text: str) -> Bookmark:
    if not text:
        return Bookmark()
    fields = json.loads(text)
    if delivery := fields["open"]:
        said = delivery["contents"]
        contents = Contents(tuple(said["event_ids"]), said["snapshot_through"], said["piece"] and tuple(said["piece"]))
        delivery = Delivery(**delivery | {"contents": contents})
    progress = Progress(fields["deliveries"], delivery, Receiver(**fields["receiver"]))
    return Bookmark(progress, frozenset(fields["done"]), fields["delivered_through"])


def _clock_offset() -> float:
    """From the event loop's clock, which means nothing in another process, to Unix time."""
    return time.time() - asyncio.get_running_loop().time()
