"""Deliveries that were given up: listing them, and resending them.

Invariants: nothing that leaves here holds a URL or a body. A resend only queues events, so whoever delivers them
judges the callback as for any attempt.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from executor_client.core.callbacks import Key
from executor_client.delivery.events import Event, Resent, Stored
from executor_client.delivery.queue import FailedDelivery
from executor_client.sql.database import Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.payloads import Payloads
from executor_client.sql.sealing import Sealed
from executor_client.sql.statements import DELETE_FAILURE, FAILURES, HAS_FAILURE, REGISTRATIONS
from executor_client.sql.transaction import BATCH, Batcher, Transaction

_WITH_CALLBACK = f"""
SELECT f.*, c.task, c.key_id, c.ciphertext, c.sender FROM {FAILURES} f JOIN {REGISTRATIONS} c ON c.id = f.queue"""
_ORDER = "f.failed_at, f.queue, f.position, f.delivery_id"
_PAGE = f"({_ORDER}) > ($1, $2, $3, $4) ORDER BY {_ORDER} LIMIT {BATCH}"
_NAMED = f"{_WITH_CALLBACK} WHERE f.delivery_id = ANY($1)"


async def listed(
    database: Database, task: bytes | None, senders: Collection[str] | None
) -> AsyncIterator[FailedDelivery]:
    """Oldest first. The ids are those of the callback, so one that these keys cannot decrypt is shown without."""
    statement, only = f"{_WITH_CALLBACK} WHERE {'c.task = $5 AND' if task else ''} {_PAGE}", [task] if task else []
    after: Sequence[object] = 0.0, b"", 0, ""
    while rows := await database.fetch(statement, *after, *only):
        for row in rows:
            if senders is None or row["sender"] in senders:
                key = Key("", "")
                with suppress(Unreadable):
                    key = _key_of(database, row)
                yield described(key, row)
        after = [rows[-1][name] for name in ("failed_at", "queue", "position", "delivery_id")]


def described(key: Key, row: Any) -> FailedDelivery:
    when, outcome = datetime.fromtimestamp(row["failed_at"], UTC), (row["category"], row["status"], row["attempts"])
    return FailedDelivery(
        row["delivery_id"], key.task_id, key.config_id, when, *outcome, row["kind"], bool(row["is_final"])
    )


async def resend(database: Database, change: Batcher, delivery_ids: Collection[str]) -> list[str]:
    """The ids that were queued again, each callback's in their first order."""
    queued = []
    for failure in sorted(await database.fetch_each(_NAMED, [*{*delivery_ids}]), key=lambda row: row["position"]):
        old, new = (Payloads(database, _key_of(database, failure).task_id) for _ in range(2))
        await old.read([failure["payload"]], failure["size"])
        events = old.events_in(failure["payload"])
        sealed = [_as_resent(new, event, failure, len(events)) for event in events]
        await new.write_large()
        is_queued = bool(sealed) and await change(failure["task"], partial(_queue_again, failure, sealed, new))
        if is_queued:
            queued.append(failure["delivery_id"])
        else:
            await new.release_large()
    return queued


def _as_resent(new: Payloads, event: Event, failure: Any, events_in_all: int) -> Event:
    """A failure without a sequence number has it in its payload, and may hold several events."""
    sent = Resent(failure["position"], failure["delivery_id"], failure["sequence"])
    if failure["sequence"] is None and event.resent:
        sent = event.resent if events_in_all == 1 else event.resent._replace(sequence=0)
    event = new.seal(event._replace(resent=sent))
    if not (event.stored and failure["task_payload"]):
        return event
    stored = Stored(event.stored.body, failure["task_payload"], failure["task_size"])
    return event._replace(size=event.size + stored.task_size, stored=stored)


async def _queue_again(failure: Any, events: Sequence[Event], new: Payloads, transaction: Transaction) -> bool:
    row, name = transaction.rows.get(failure["queue"]), (failure["queue"], failure["delivery_id"])
    if not row or (DELETE_FAILURE, name) in row.writes or not await transaction.connection.fetch(HAS_FAILURE, *name):
        return False
    row.writes.append((DELETE_FAILURE, name))
    transaction.add_payloads(new)
    for event in events:
        row.add(event._replace(position=row.last_position + 1), transaction.now)
    row.give_another_chance(transaction.now)
    transaction.save(row)
    return True


def _key_of(database: Database, row: Any) -> Key:
    return database.keyring.open(Sealed(row["queue"], row["task"], row["key_id"], row["ciphertext"])).key
