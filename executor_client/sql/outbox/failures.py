"""Deliveries that were given up: listing them, resending them, and keeping them within bounds.

Invariants: nothing that leaves here holds a URL or a body. A resend only queues events, so whoever delivers them
judges the callback as for any attempt.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Row, and_, delete, exists, func, select, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.sql.batches import BATCH
from executor_client.sql.database import NOW, Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.outbox.encoding import failure_place, read_events
from executor_client.sql.outbox.tables import failures
from executor_client.sql.outbox.transaction import Transaction
from executor_client.sql.schema import callbacks
from executor_client.sql.sealing import Keyring, Sealed

_ID = tuple_(failures.c.queue, failures.c.delivery_id)
_ORDER = failures.c.failed_at, failures.c.queue, failures.c.position, failures.c.delivery_id
_LIST = (
    select(*(column for column in failures.c if column.name not in ("key_id", "ciphertext")), callbacks)
    .join(callbacks, callbacks.c.id == failures.c.queue)
    .order_by(*_ORDER)
    .limit(BATCH)
)


@dataclass(frozen=True, slots=True)
class FailedDelivery:
    delivery_id: str
    task_id: str
    config_id: str
    failed_at: datetime
    category: str
    """Of its last attempt."""
    status: int | None
    attempts: int
    kind: str
    last: bool
    """Whether it would have told the receiver that the task has ended."""


async def listed(database: Database, keyring: Keyring, task: bytes | None) -> AsyncIterator[FailedDelivery]:
    """Oldest first. The ids are those of the callback, so one that these keys cannot decrypt is shown without."""
    page = statement = _LIST if task is None else _LIST.where(callbacks.c.task == task)
    while rows := (await database.execute(page)).all():
        for row in rows:
            yield _failed_delivery(keyring, row)
        page = statement.where(tuple_(*_ORDER) > tuple(getattr(rows[-1], column.name) for column in _ORDER))


async def resend(database: Database, keyring: Keyring, delivery_ids: Collection[str]) -> list[str]:
    """The ids that were queued again, each callback's in their first order."""
    wanted = [*{*delivery_ids}]
    found: list[Row[Any]] = []
    for first in range(0, len(wanted), BATCH):
        these = failures.c.delivery_id.in_(wanted[first : first + BATCH])
        found += await database.execute(select(failures.c.position, *_ID.clauses).where(these))
    return [
        delivery_id
        for _, queue, delivery_id in sorted(map(tuple, found))
        if await database.transaction(partial(_resend, keyring, queue, delivery_id))
    ]


async def prune(database: Database, seconds: float, most_bytes: int) -> None:
    """Those of deleted callbacks go, and then the oldest."""
    await _delete(database, ~exists().where(callbacks.c.id == failures.c.queue))
    await _delete(database, failures.c.failed_at < NOW - seconds)
    newer = func.sum(failures.c.size).over(order_by=[column.desc() for column in _ORDER]).label("with_newer")
    sizes = select(*_ORDER, newer).subquery()
    over = select(sizes).where(sizes.c.with_newer > most_bytes).order_by(sizes.c.with_newer).limit(1)
    for newest_to_go in await database.execute(over):
        await _delete(database, tuple_(*_ORDER) <= tuple(newest_to_go)[:-1])


async def _delete(database: Database, condition: ColumnElement[bool]) -> None:
    some = select(*_ID.clauses).where(condition).limit(BATCH).with_for_update(skip_locked=True)
    while (await database.execute(delete(failures).where(_ID.in_(some)))).rowcount:
        pass


async def _resend(keyring: Keyring, queue_id: bytes, delivery_id: str, connection: AsyncConnection) -> bool:
    transaction = Transaction(connection, keyring)
    await transaction.lock([queue_id])
    this = and_(failures.c.queue == queue_id, failures.c.delivery_id == delivery_id)
    row = (await connection.execute(select(failures).where(this))).first()
    if not row or queue_id not in transaction.callbacks:
        return False
    plaintext = keyring.decrypt(row.key_id, row.ciphertext, failure_place(queue_id, delivery_id))
    key, events = read_events(plaintext)
    for event in events:
        transaction.append(transaction.queues[queue_id], key, event)
    await connection.execute(delete(failures).where(this))
    await transaction.write()
    return True


def _failed_delivery(keyring: Keyring, row: Row[Any]) -> FailedDelivery:
    ids: Sequence[str]
    try:
        ids = keyring.open(Sealed(row.id, row.task, row.key_id, row.ciphertext)).key
    except Unreadable:
        ids = "", ""
    when = datetime.fromtimestamp(row.failed_at, UTC)
    return FailedDelivery(
        row.delivery_id, ids[0], ids[1], when, row.category, row.status, row.attempts, row.kind, row.is_final
    )
