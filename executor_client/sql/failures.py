"""Deliveries that were given up: listing them, and resending them.

Invariants: nothing that leaves here holds a URL or a body. A resend only queues events, so whoever delivers them
judges the callback as for any attempt.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from executor_client.core.callbacks import Key
from executor_client.delivery.events import Event, Resent, Stored
from executor_client.delivery.queue import FailedDelivery
from executor_client.sql import payloads
from executor_client.sql.batcher import BATCH, Batcher
from executor_client.sql.database import Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.payloads import NewPayloads
from executor_client.sql.sealing import Keyring, Sealed
from executor_client.sql.statements import CALLBACKS, FAILURES
from executor_client.sql.transaction import Transaction

_WITH_CALLBACK = (
    f"SELECT f.*, c.task, c.key_id, c.ciphertext, c.sender FROM {FAILURES} f JOIN {CALLBACKS} c ON c.id = f.queue"
)
_ORDER = "f.failed_at, f.queue, f.position, f.delivery_id"
_PAGE = f"({_ORDER}) > ($1, $2, $3, $4) ORDER BY {_ORDER} LIMIT {BATCH}"
_NAMED = f"{_WITH_CALLBACK} WHERE f.delivery_id = ANY($1)"


async def listed(
    database: Database, keyring: Keyring, task: bytes | None, senders: Collection[str] | None
) -> AsyncIterator[FailedDelivery]:
    """Oldest first. The ids are those of the callback, so one that these keys cannot decrypt is shown without."""
    statement, only = (
        (f"{_WITH_CALLBACK} WHERE c.task = $5 AND {_PAGE}", [task]) if task else (f"{_WITH_CALLBACK} WHERE {_PAGE}", [])
    )
    after: Sequence[object] = 0.0, b"", 0, ""
    while rows := await database.fetch(statement, *after, *only):
        for row in rows:
            if senders is None or row["sender"] in senders:
                try:
                    yield described(_key_of(keyring, row), row)
                except Unreadable:
                    yield described(Key("", ""), row)
        after = [rows[-1][name] for name in ("failed_at", "queue", "position", "delivery_id")]


def described(key: Key, row: Any) -> FailedDelivery:
    when, outcome = datetime.fromtimestamp(row["failed_at"], UTC), (row["category"], row["status"], row["attempts"])
    return FailedDelivery(
        row["delivery_id"], key.task_id, key.config_id, when, *outcome, row["kind"], bool(row["is_final"])
    )


async def resend(database: Database, keyring: Keyring, change: Batcher, delivery_ids: Collection[str]) -> list[str]:
    """The ids that were queued again, each callback's in their first order."""
    wanted, queued = [*{*delivery_ids}], []
    found = [
        row
        for first in range(0, len(wanted), BATCH)
        for row in await database.fetch(_NAMED, wanted[first : first + BATCH])
    ]
    for failure in sorted(found, key=lambda row: row["position"]):
        task_id = _key_of(keyring, failure).task_id
        stored = await payloads.fetch(database, [failure["payload"]], failure["size"])
        events, new = payloads.opened(keyring, task_id, stored.get(failure["payload"])), NewPayloads(keyring, task_id)
        sealed = [_as_resent(new, event._replace(id=n), failure, len(events)) for n, event in enumerate(events)]
        await new.write_large(database)
        is_queued = bool(sealed) and await change(failure["task"], partial(_queue_again, failure, sealed, new))
        if is_queued:
            queued.append(failure["delivery_id"])
    return queued


def _as_resent(new: NewPayloads, event: Event, failure: Any, events_in_all: int) -> Event:
    """A failure without a sequence number has it in its payload, and may hold several events."""
    sent = Resent(failure["position"], failure["delivery_id"], failure["sequence"])
    if failure["sequence"] is None and event.resent:
        sent = event.resent if events_in_all == 1 else event.resent._replace(sequence=0)
    event = new.seal(event._replace(resent=sent))
    if not (event.stored and failure["task_payload"]):
        return event
    stored = Stored(event.stored.body, failure["task_payload"], failure["task_size"])
    return event._replace(size=event.size + stored.task_size, stored=stored)


async def _queue_again(failure: Any, events: Sequence[Event], new: NewPayloads, transaction: Transaction) -> bool:
    row = transaction.find(failure["task"], [failure["queue"]])
    if not row or not await transaction.has_failure(row, failure["delivery_id"]):
        return False
    transaction.add_payloads(new.unwritten)
    for event in events:
        numbered = event._replace(position=row.queue.last_position + 1)
        transaction.add(row, numbered)
        row.queue.add(numbered, transaction.now)
    row.queue.give_another_chance(transaction.now)
    transaction.remove_failures([failure])
    transaction.save(row)
    return True


def _key_of(keyring: Keyring, row: Any) -> Key:
    return keyring.open(Sealed(row["queue"], row["task"], row["key_id"], row["ciphertext"])).key
