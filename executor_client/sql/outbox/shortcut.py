"""The usual round as a single statement, for PostgreSQL.

Most rounds only save progress and add events to queues that this process holds. A transaction for that would cost more
than the delivery itself. The holder knows each queue's last position, so it can number and encrypt the events first,
and have the statement check that nothing has changed. Whatever it finds changed is left to a whole round.

Invariant: the result is that of the whole round, which may safely follow it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from executor_client.delivery.events import Event
from executor_client.sql.outbox.encoding import event_place, write_bookmark
from executor_client.sql.outbox.round import LEASE_SECONDS, RENEW_UNDER_SECONDS, Held, Result, Round
from executor_client.sql.outbox.transaction import sealed_columns

STATEMENT = f"""
WITH saved AS (
    UPDATE callback_guard_queues AS queue SET
        fence = $2, progress = ours.progress, done_through = ours.done_through,
        due_at = CASE WHEN due_at < extract(epoch FROM now()) + {RENEW_UNDER_SECONDS}
                      THEN extract(epoch FROM now()) + {LEASE_SECONDS} ELSE due_at END,
        last_position = queue.last_position + ours.events,
        events = queue.events + ours.events,
        size = queue.size + ours.size,
        added_by = CASE WHEN ours.events > 0 THEN $1 ELSE added_by END,
        last_added = CASE WHEN ours.events > 0 THEN ours.last_added ELSE queue.last_added END
    FROM unnest($5::bytea[], $6::text[], $7::int8[], $8::int8[], $9::int8[], $10::int8[], $11::int8[], $12::int8[])
        AS ours (id, progress, done_through, last_position, events, size, first_added, last_added)
    WHERE queue.id = ANY ($5) AND queue.id = ours.id AND holder = $1 AND fence < $2 AND (ours.events = 0 OR (
        queue.last_position = ours.last_position AND (added_by <> $1 OR queue.last_added < ours.first_added)
        AND queue.events + ours.events <= $3 AND queue.size + ours.size <= $4))
    RETURNING queue.id, queue.last_position, queue.dropped
), added AS (
    INSERT INTO callback_guard_events (queue, position, kind, is_final, size, key_id, ciphertext)
    SELECT * FROM unnest($13::bytea[], $14::int8[], $15::text[], $16::bool[], $17::int8[], $18::text[], $19::bytea[])
        AS new (queue) WHERE queue IN (SELECT id FROM saved)
)
SELECT *, (SELECT ciphertext FROM callback_guard_callbacks WHERE id = saved.id) FROM saved
"""


class _QueueRow(NamedTuple):
    id: bytes
    progress: str
    done_through: int
    last_position: int
    events: int
    size: int
    first_added: int
    last_added: int


def applies_to(round_: Round) -> bool:
    if round_.offers or not all(save.is_tidy and not save.failures for save in round_.saves.values()):
        return False
    additions = round_.additions.items()
    return all(each in round_.saves and not (addition.dropped or addition.latest_only) for each, addition in additions)


class Shortcut:
    def __init__(self, round_: Round) -> None:
        self._round = round_
        self._appended: dict[bytes, list[Event]] = {}
        writer, queue_rows, event_rows = round_.writer, [], []
        for queue_id, (hold, bookmark, done_through, *_) in sorted(round_.saves.items()):
            events, size = round_.additions[queue_id].events if queue_id in round_.additions else (), 0
            for position, event in enumerate(events, hold.last_position + 1):
                self._appended.setdefault(queue_id, []).append(stored := event._replace(id=position))
                columns = sealed_columns(writer.keyring, hold.callback.key, [stored], event_place(queue_id, position))
                event_rows.append((queue_id, *columns.values()))
                size += columns["size"]
            saved = write_bookmark(bookmark), done_through, hold.last_position
            ids = (events[0].id, events[-1].id) if events else (0, 0)
            queue_rows.append(_QueueRow(queue_id, *saved, len(events), size, *ids))
        arrays = *zip(*queue_rows, strict=True), *(zip(*event_rows, strict=True) if event_rows else [()] * 7)
        self.values = writer.id, round_.fence, writer.most_events, writer.most_bytes, *arrays

    def result(self, rows: Sequence[Any] | None) -> Result | None:
        """None if a whole round must follow."""
        result = Result(appended=self._appended)
        for queue_id, last_position, dropped, sealed_callback in rows or ():
            hold = self._round.saves[queue_id].hold
            if sealed_callback == hold.sealed_callback:
                result.held[queue_id] = Held(hold.callback, sealed_callback, last_position, dropped)
        return result if len(result.held) == len(self._round.saves) else None
