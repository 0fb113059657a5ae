"""What the store does for the outbox's tables: pruning them, and moving them to a new key."""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Table, and_, delete, exists, or_, select, tuple_, update

from executor_client.sql.batches import BATCH
from executor_client.sql.database import Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.outbox.encoding import event_place, failure_place
from executor_client.sql.outbox.tables import events, failures, queues
from executor_client.sql.schema import callbacks
from executor_client.sql.sealing import Keyring

IS_OWED_SOMETHING = or_(
    exists().where(queues.c.id == callbacks.c.id, queues.c.due_at.is_not(None)),
    exists().where(failures.c.queue == callbacks.c.id),
)
"""Of a callback, which must then outlast its task."""

_ORPHANS = (
    select(queues.c.id)
    .where(queues.c.due_at.is_(None), ~exists().where(callbacks.c.id == queues.c.id))
    .limit(BATCH)
    .with_for_update(skip_locked=True)
)
_PLACES: dict[Table, Callable[[bytes, Any], bytes]] = {failures: failure_place, events: event_place}


async def prune_queues(database: Database) -> None:
    """The empty ones whose callbacks are gone. One that still has events is emptied by the process that takes it."""
    while (await database.execute(delete(queues).where(queues.c.id.in_(_ORPHANS)))).rowcount:
        pass


async def reencrypt(database: Database, keyring: Keyring) -> list[str]:
    """Move every event to the first key. Return the reason for each that could not be decrypted."""
    problems = []
    for table, place_of in _PLACES.items():
        queue, name = table.primary_key
        page = stale = select(queue, name).where(table.c.key_id != keyring.ids[0]).order_by(queue, name).limit(BATCH)
        while ids := (await database.execute(page)).all():
            page = stale.where(tuple_(queue, name) > tuple(ids[-1]))
            for queue_id, row_name in map(tuple, ids):  # one at a time, since each may be large
                this, place = and_(queue == queue_id, name == row_name), place_of(queue_id, row_name)
                for row in await database.execute(select(table.c.key_id, table.c.ciphertext).where(this)):
                    try:
                        key_id, ciphertext = keyring.encrypt(keyring.decrypt(row.key_id, row.ciphertext, place), place)
                    except Unreadable as error:
                        problems.append(str(error))
                        continue
                    unchanged = update(table).where(this, table.c.ciphertext == row.ciphertext)
                    await database.execute(unchanged.values(key_id=key_id, ciphertext=ciphertext))
    return problems
