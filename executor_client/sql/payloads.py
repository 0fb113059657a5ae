"""Events' bodies and tasks. Each is stored once, however many queues and failures refer to it.

Invariant: a payload opens only under its own id, and only for its own task.
"""

import logging
import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from executor_client.core.limits import MIB
from executor_client.delivery.events import Event, Stored
from executor_client.sql import statements
from executor_client.sql.database import Database
from executor_client.sql.encoding import read_payload, write_payload
from executor_client.sql.errors import Altered
from executor_client.sql.sealing import Keyring

log = logging.getLogger("executor_client.sql")

LARGE_BYTES = MIB  # a larger payload is moved on its own, so that it holds up nothing else
ROW_BYTES = 512  # counted for each row beside its payloads, so that a bound on bytes bounds rows too
_IDS = 500  # under the 999 values that an older SQLite takes


class Payload(NamedTuple):
    id: bytes
    key_id: str
    ciphertext: bytes


class NewPayloads:
    """Of one task's events, on their way to the database."""

    def __init__(self, keyring: Keyring, task_id: str) -> None:
        self._keyring = keyring
        self._task_id = task_id
        self._ids: dict[tuple[int, bytes], bytes] = {}
        self.unwritten: list[Payload] = []

    def seal(self, event: Event) -> Event:
        """The event as a row holds it."""
        task = self._id_of(event, event.task) if event.task else None
        stored = Stored(self._id_of(event, event.body), task, len(event.task))
        return event._replace(size=len(event.body) + len(event.task) + ROW_BYTES, stored=stored)

    @property
    def are_large(self) -> bool:
        return any(len(payload.ciphertext) > LARGE_BYTES for payload in self.unwritten)

    async def write_large(self, database: Database) -> None:
        for payload in [each for each in self.unwritten if len(each.ciphertext) > LARGE_BYTES]:
            await database.fetch(statements.ADD_PAYLOAD, *payload, database.now(), size=len(payload.ciphertext))
            self.unwritten.remove(payload)

    def _id_of(self, event: Event, contents: bytes) -> bytes:
        if not (name := self._ids.get((event.id, contents))):
            name = self._ids[event.id, contents] = b"payload" + secrets.token_bytes(16)
            plaintext = write_payload(self._task_id, event, contents)
            self.unwritten.append(Payload(name, *self._keyring.encrypt(plaintext, name)))
        return name


async def fetch(database: Database, ids: Iterable[bytes], size: int) -> dict[bytes, Payload]:
    wanted, found = [*ids], {}
    for first in range(0, len(wanted), _IDS):
        for row in await database.fetch(statements.READ_PAYLOADS, wanted[first : first + _IDS], size=size):
            found[row["id"]] = Payload(*row)
    return found


def opened(keyring: Keyring, task_id: str, payload: Payload | None) -> Sequence[Event]:
    """None of its events if it is gone or was altered. Raises Unreadable if its key is missing."""
    if not payload:
        return ()
    try:
        owner, events = read_payload(keyring.decrypt(payload.key_id, payload.ciphertext, payload.id))
        if owner != task_id:
            raise Altered("a stored event was altered, or copied from another row")
    except Altered as error:
        log.error("task %.256r: %s; it is left out", task_id, str(error))
        return ()
    return events
