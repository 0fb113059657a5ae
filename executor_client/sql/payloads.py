"""Events' bodies and tasks. Each is stored once, however many queues and failures refer to it.

A payload is one line of JSON that describes some events, followed by their bodies, and is then encrypted. This is a
stored format. Whatever it has written must open in every later version.

Invariant: a payload opens only under its own id, and only for its own task.
"""

import logging
import secrets
from collections.abc import Iterable
from io import BytesIO
from typing import NamedTuple

from pydantic_core import from_json, to_json

from executor_client.core.limits import MIB
from executor_client.delivery.events import Event, Kind, Resent, Stored
from executor_client.sql import statements
from executor_client.sql.database import Database
from executor_client.sql.errors import Altered, Unreadable
from executor_client.sql.sealing import missing_key

log = logging.getLogger("executor_client.sql")

LARGE_BYTES = MIB  # a larger payload is moved on its own, so that it holds up nothing else
ROW_BYTES = 512  # counted for each row beside its payloads, so that a bound on bytes bounds rows too


class Payload(NamedTuple):
    id: bytes
    key_id: str
    ciphertext: bytes


class Payloads:
    """Some of one task's, on their way to the database or from it."""

    def __init__(self, database: Database, task_id: str) -> None:
        self._database = database
        self._task_id = task_id
        self._ids: dict[tuple[int, bytes], bytes] = {}
        self._written: list[bytes] = []
        self.at_hand: dict[bytes, Payload | None] = {}
        """None for one that is gone."""

    def seal(self, event: Event) -> Event:
        """The event as a row holds it."""
        task = self._id_of(event, event.task) if event.task else None
        stored = Stored(self._id_of(event, event.body), task, len(event.task))
        return event._replace(size=len(event.body) + len(event.task) + ROW_BYTES, stored=stored)

    def large(self) -> list[Payload]:
        return [each for each in self.at_hand.values() if each and len(each.ciphertext) > LARGE_BYTES]

    async def write_large(self) -> None:
        for payload in self.large():
            size = len(payload.ciphertext)
            await self._database.fetch(statements.ADD_PAYLOAD, *payload, self._database.now(), size=size)
            self._written.append(payload.id)
            del self.at_hand[payload.id]

    async def release_large(self) -> None:
        """Those that were written, and that no queue has taken after all."""
        await self._database.fetch_each(statements.RELEASE_PAYLOADS, self._written)

    async def read(self, ids: Iterable[bytes], size: int) -> None:
        self.at_hand |= dict.fromkeys(wanted := [*ids])
        for row in await self._database.fetch_each(statements.READ_PAYLOADS, wanted, size):
            self.at_hand[row["id"]] = Payload(*row)

    def unreadable(self) -> Unreadable | None:
        """Why one of those at hand cannot be decrypted, if its key is missing."""
        keyring = self._database.keyring
        lacking = (each.key_id for each in self.at_hand.values() if each and each.key_id not in keyring.ids)
        return next((missing_key("event", key_id) for key_id in lacking), None)

    def open(self, stub: Event) -> Event:
        """With as much of its contents as is at hand."""
        if not stub.stored or not (events := self.events_in(stub.stored.body)):
            return stub._replace(recoverable=True, has_content=True)  # it stands for content that is missing
        tasks = self.events_in(stub.stored.task) if stub.stored.task else ()
        task = tasks[0].body if tasks else events[0].task
        return events[0]._replace(size=stub.size, task=task, position=stub.position, stored=stub.stored)

    def events_in(self, name: bytes) -> list[Event]:
        """None if it is gone or was altered. Raises Unreadable if its key is missing."""
        if not (payload := self.at_hand.get(name)):
            return []
        try:
            stream = BytesIO(self._database.keyring.decrypt(payload.key_id, payload.ciphertext, name))
            if (head := from_json(stream.readline()))["key"][0] != self._task_id:
                raise Altered("a stored event was altered, or copied from another row")
        except Altered as error:
            log.error("task %.256r: %s; it is left out", self._task_id, str(error))
            return []
        return [
            Event(
                number,
                Kind(each["kind"]),
                stream.read(each["body"]),
                0,
                min(each["published_at"], self._database.now()) - self._database.offset,
                each["final"],
                each["recoverable"],
                each["has_content"],
                stream.read(each["task"]),
                resent=(sent := each["resent"]) and Resent(sent["event_id"], sent["delivery_id"], sent["sequence"]),
            )
            for number, each in enumerate(head["events"])
        ]

    def _id_of(self, event: Event, contents: bytes) -> bytes:
        if name := self._ids.get((event.id, contents)):
            return name
        described = {
            "kind": event.kind,
            "published_at": event.published_at + self._database.offset,
            "final": event.final,
            "recoverable": event.recoverable,
            "has_content": event.has_content,
            "resent": event.resent and dict(zip(("event_id", "delivery_id", "sequence"), event.resent, strict=True)),
            "body": len(contents),
            "task": 0,
        }
        head = to_json({"key": [self._task_id], "events": [described]})
        name = self._ids[event.id, contents] = b"payload" + secrets.token_bytes(16)
        self.at_hand[name] = Payload(name, *self._database.keyring.encrypt(b"\n".join([head, contents]), name))
        return name
