"""What the outbox asks of the database outside its rounds. None of it needs a lock."""

import logging
from collections.abc import Collection, Sequence

from sqlalchemy import bindparam, exists, func, or_, select, update

from executor_client.delivery.events import Event
from executor_client.sql.batches import BATCH
from executor_client.sql.database import NOW, Database
from executor_client.sql.errors import Altered
from executor_client.sql.outbox.encoding import event_place, read_events
from executor_client.sql.outbox.hold import WINDOW_EVENTS, Hold
from executor_client.sql.outbox.round import Writer
from executor_client.sql.outbox.tables import events, queues
from executor_client.sql.schema import callbacks

log = logging.getLogger("executor_client.sql")

OFFERS = 128

_OF_QUEUE = events.c.queue == bindparam("of")
_NEXT = (
    select(events.c.position, events.c.size)
    .where(_OF_QUEUE, events.c.position > bindparam("after"))
    .order_by(events.c.position)
    .limit(WINDOW_EVENTS)
    .subquery()
)
_SIZES = select(
    _NEXT.c.position, (func.sum(_NEXT.c.size).over(order_by=_NEXT.c.position) - _NEXT.c.size).label("size_before")
).subquery()
_FITTING = select(func.max(_SIZES.c.position)).where(
    or_(_SIZES.c.size_before < bindparam("room"), _SIZES.c.position <= bindparam("at_least"))
)
_WINDOW = (
    select(events.c.position, events.c.key_id, events.c.ciphertext)
    .where(_OF_QUEUE, events.c.position > bindparam("after"), events.c.position <= _FITTING.scalar_subquery())
    .order_by(events.c.position)
)
_NEEDS_ANOTHER_KEY = exists().where(
    callbacks.c.id == queues.c.id, callbacks.c.key_id.not_in(bindparam("key_ids", expanding=True))
)
_DUE = (
    select(queues.c.id)
    .where(queues.c.due_at <= NOW, queues.c.sender == bindparam("ours"), ~_NEEDS_ANOTHER_KEY)
    .where(queues.c.caller.not_in(bindparam("full", expanding=True)))
    .order_by(queues.c.due_at)
    .limit(OFFERS)
)
_WAITING = select(queues.c.id).where(
    queues.c.waits_for.in_(bindparam("places", expanding=True)), queues.c.parked_at < NOW - bindparam("age", 0.0)
)
_BRING_FORWARD = (
    update(queues)
    .where(queues.c.id.in_(_WAITING.with_for_update(skip_locked=True)))
    .values(due_at=NOW, parked_at=None, waits_for=None)
)
_DEPTH = select(func.sum(queues.c.last_position - queues.c.done_through)).where(
    queues.c.due_at.is_not(None), queues.c.sender == bindparam("ours")
)


async def next_events(database: Database, writer: Writer, hold: Hold, room: int) -> tuple[list[Event], int]:
    """Those after the hold's window: about `room` bytes, and all of the open delivery. Also the last position read."""
    known, in_use = hold.last_position, max(hold.progress.in_use, default=0)
    found = await database.execute(_WINDOW, of=hold.id, after=hold.loaded_through, room=max(room, 1), at_least=in_use)
    loaded, rows = [], found.all()
    for position, key_id, ciphertext in map(tuple, rows):
        try:
            plaintext = writer.keyring.decrypt(key_id, ciphertext, event_place(hold.id, position))
            loaded += read_events(plaintext)[1]
        except Altered as error:
            log.error("task %.256r: %s; it is left out", hold.callback.key.task_id, str(error))
    return loaded, rows[-1].position if rows else known


async def due_queues(database: Database, writer: Writer, full_callers: Collection[str]) -> Sequence[bytes]:
    found = await database.execute(_DUE, ours=writer.sender, key_ids=writer.keyring.ids, full=[*full_callers])
    return found.scalars().all()


async def bring_forward(database: Database, places: Sequence[str], age: float) -> None:
    """End the waits for these places that are older than `age`. A second is added, since SQLite's clock has no less."""
    for first in range(0, len(places), BATCH):
        await database.execute(_BRING_FORWARD, places=places[first : first + BATCH], age=age + 1)


async def depth(database: Database, writer: Writer) -> int:
    return int((await database.execute(_DEPTH, ours=writer.sender)).scalar() or 0)
