"""How events and queues are written.

A payload is one line of JSON that describes some events, followed by their bodies, and is then encrypted. A queue holds
only counters and delivery ids, and is plain JSON.

This is a stored format. Whatever it has written must open in every later version.
"""

import asyncio
import json
import time
from io import BytesIO
from typing import Any

from pydantic import TypeAdapter

from executor_client.delivery.events import Event, Kind, Resent, Stored
from executor_client.delivery.queue import Queue

_QUEUE = TypeAdapter(Queue)


def write_payload(task_id: str, event: Event, body: bytes) -> bytes:
    described = {
        "kind": event.kind,
        "published_at": event.published_at + _clock_offset(),
        "final": event.final,
        "recoverable": event.recoverable,
        "has_content": event.has_content,
        "resent": event.resent and dict(zip(("event_id", "delivery_id", "sequence"), event.resent, strict=True)),
        "body": len(body),
        "task": 0,
    }
    return b"\n".join([json.dumps({"key": [task_id], "events": [described]}).encode(), body])


def read_payload(plaintext: bytes) -> tuple[str, list[Event]]:
    """The task's id, and the events."""
    stream, offset = BytesIO(plaintext), _clock_offset()
    head = json.loads(stream.readline())
    events = [
        Event(
            0,
            Kind(each["kind"]),
            stream.read(each["body"]),
            each["body"] + each["task"],
            min(each["published_at"], time.time()) - offset,
            each["final"],
            each["recoverable"],
            each["has_content"],
            stream.read(each["task"]),
            resent=(sent := each["resent"]) and Resent(sent["event_id"], sent["delivery_id"], sent["sequence"]),
        )
        for each in head["events"]
    ]
    return head["key"][0], events


def event_of(row: Any) -> Event:
    """What is known of a stored event without decrypting it."""
    flags = bool(row["is_final"]), bool(row["recoverable"]), bool(row["has_content"])
    payloads = row["payload"], row["task_payload"], row["task_size"]
    return Event(
        0, Kind(row["kind"]), b"", row["event_size"], 0, *flags, position=row["position"], stored=Stored(*payloads)
    )


def write_queue(queue: Queue) -> str:
    return _QUEUE.dump_json(queue, exclude={"waiting", "size", "due_at"}).decode()


def read_queue(row: Any) -> Queue:
    queue = _QUEUE.validate_json(row["queue"] or "{}")
    queue.waiting, queue.size, queue.due_at = row["waiting"], row["size"], row["due_at"]
    return queue


def _clock_offset() -> float:
    """From the event loop's clock, which means nothing in another process, to Unix time."""
    return time.time() - asyncio.get_running_loop().time()
