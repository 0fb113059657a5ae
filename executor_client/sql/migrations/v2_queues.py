"""Keep each queue in its callback's row, and each body once. Take over the rows of the first outbox, if it is there.

Times are Unix times by the database's clock. No ciphertext changes: a payload's id is what its ciphertext is bound to.
"""

import json
from typing import Any

from alembic.operations import Operations
from sqlalchemy import BigInteger, Boolean, Column, Connection, Double, Integer, LargeBinary, Text, inspect, text

revision = "2"
down_revision = "1"

_CALLBACKS, _EVENTS, _FAILURES = (f"callback_guard_{name}" for name in ("callbacks", "events", "failures"))
_PAYLOADS, _QUEUES = "callback_guard_payloads", "callback_guard_queues"


def upgrade(op: Operations) -> None:
    connection = op.get_bind()
    if had_outbox := inspect(connection).has_table(_QUEUES):
        for table in (_EVENTS, _FAILURES):
            op.rename_table(table, f"{table}_1")
        op.drop_index(f"ix_{_FAILURES}_failed_at")
    _create(op)
    op.execute(f"""UPDATE {_CALLBACKS} SET queue = '{{"has_ended": true}}' WHERE finished_at IS NOT NULL""")
    if had_outbox:
        _move_events_and_failures(connection)
        for queue in connection.execute(
            text(f"SELECT * FROM {_QUEUES} WHERE id IN (SELECT id FROM {_CALLBACKS})")
        ).all():
            _move_queue(connection, queue)
        for table in (f"{_EVENTS}_1", f"{_FAILURES}_1", _QUEUES, "callback_guard_outbox_version"):
            op.drop_table(table)


def _create(op: Operations) -> None:
    columns: list[Column[Any]] = [
        Column("sender", Text, nullable=False, server_default=""),  # the processes that may deliver its queue
        Column("caller", Text, nullable=False, server_default=""),  # a digest of its owner and instance
        Column("queue", Text, nullable=False, server_default=""),  # JSON
        Column("waiting", BigInteger, nullable=False, server_default="0"),
        Column("size", BigInteger, nullable=False, server_default="0"),
        Column("due_at", Double),  # the end of a lease or of a wait; null if no event waits
        Column("waits_for", Text),  # a digest of the host or URL at which a success ends the wait
        Column("changed_at", Double, nullable=False, server_default="0"),
    ]
    for column in columns:
        op.add_column(_CALLBACKS, column)
    op.create_table(
        _PAYLOADS,
        Column("id", LargeBinary, primary_key=True),
        Column("key_id", Text, nullable=False),
        Column("ciphertext", LargeBinary, nullable=False),
        Column("stored_at", Double, nullable=False),
    )
    op.create_table(
        _EVENTS,
        Column("queue", LargeBinary, primary_key=True),
        Column("position", BigInteger, primary_key=True, autoincrement=False),
        Column("recoverable", Boolean, nullable=False),
        Column("has_content", Boolean, nullable=False),
        *_event_columns(),
    )
    op.create_table(
        _FAILURES,
        Column("queue", LargeBinary, primary_key=True),
        Column("delivery_id", Text, primary_key=True),
        Column("position", BigInteger, nullable=False),  # as first queued
        Column("sequence", BigInteger),  # null if the payload has it
        Column("failed_at", Double, nullable=False),
        Column("category", Text, nullable=False),
        Column("status", Integer),
        Column("attempts", Integer, nullable=False),
        *_event_columns(),
    )
    indexed = {
        _CALLBACKS: ["due_at", "waits_for"],
        _EVENTS: ["payload", "task_payload"],
        _FAILURES: ["payload", "task_payload", "failed_at", "delivery_id"],
    }
    for table, names in indexed.items():
        for name in names:
            mostly_null = f" WHERE {name} IS NOT NULL" if name in ("due_at", "waits_for", "task_payload") else ""
            op.execute(f"CREATE INDEX ix_{table}_{name} ON {table} ({name}){mostly_null}")


def _event_columns() -> list[Column[Any]]:
    return [
        Column("kind", Text, nullable=False),
        Column("is_final", Boolean, nullable=False),
        Column("size", BigInteger, nullable=False),  # with its task
        Column("payload", LargeBinary, nullable=False),
        Column("task_payload", LargeBinary),
        Column("task_size", BigInteger, nullable=False, server_default="0"),
    ]


def _move_events_and_failures(connection: Connection) -> None:
    def place(word: str, name: str) -> str:
        if connection.dialect.name == "sqlite":
            return f"CAST('{word}' || queue || {name} AS BLOB)"
        return f"convert_to('{word}', 'UTF8') || queue || convert_to(CAST({name} AS TEXT), 'UTF8')"

    owed = f"position > (SELECT done_through FROM {_QUEUES} WHERE id = queue)"
    failure = "delivery_id, failed_at, category, status, attempts"
    for table, payload, columns, values, condition in (
        (_EVENTS, place("event", "position"), "recoverable, has_content", "kind <> 'opaque', kind <> 'opaque'", owed),
        (_FAILURES, place("failure", "delivery_id"), failure, failure, "1 = 1"),
    ):
        source = f"FROM {table}_1 WHERE queue IN (SELECT id FROM {_CALLBACKS}) AND {condition}"
        common = "queue, position, kind, is_final, size"
        connection.execute(text(f"INSERT INTO {_PAYLOADS} SELECT {payload}, key_id, ciphertext, 0 {source}"))
        connection.execute(
            text(f"INSERT INTO {table} ({common}, payload, {columns}) SELECT {common}, {payload}, {values} {source}")
        )


def _move_queue(connection: Connection, old: Any) -> None:
    progress, this = json.loads(old.progress or "{}"), {"id": old.id}
    done = set(progress.get("done", ()))
    for position in done:
        connection.execute(text(f"DELETE FROM {_EVENTS} WHERE queue = :id AND position = :at"), this | {"at": position})
    events = connection.execute(text(f"SELECT * FROM {_EVENTS} WHERE queue = :id"), this).all()
    finished_at = connection.execute(text(f"SELECT finished_at FROM {_CALLBACKS} WHERE id = :id"), this).scalar()

    known, tried = progress.get("receiver", {}), progress.get("open")
    dropped = set(range(old.done_through + 1, old.last_position + 1)) - done - {event.position for event in events}
    gap = max([old.done_through + 1 if known.get("has_gaps") else 0, *dropped])
    receiver = [
        gap,
        known.get("pieces_of", 0),
        known.get("pieces_sent", 0),
        known.get("takes_snapshots", True),
        known.get("body_bytes"),
    ]
    end = max((event.position for event in events if event.is_final), default=0)
    queue = {
        "last_position": old.last_position,
        "sequence": progress.get("deliveries", 0) + old.dropped,
        "delivery": tried and _delivery(tried, receiver),
        "receiver": receiver,
        "urgent_through": max([end, *(event.position for event in events if event.kind == "interruption")]),
        "end_position": end,
        "delivered_through": progress.get("delivered_through", 0),
        "wants_task": gap > 0,
        "has_ended": bool(end) or finished_at is not None,
    }
    values = {
        "sender": old.sender,
        "caller": old.caller,
        "queue": json.dumps(queue),
        "waiting": len(events),
        "size": sum(event.size for event in events),
        "due_at": (old.due_at or 0) if events else None,
        "waits_for": old.waits_for,
        "finished_at": None if events else finished_at,
    }
    assignments = ", ".join(f"{name} = :{name}" for name in values)
    connection.execute(text(f"UPDATE {_CALLBACKS} SET {assignments} WHERE id = :id"), this | values)


def _delivery(tried: dict[str, Any], receiver: list[object]) -> list[object]:
    said = tried["contents"]
    pieces_of, piece = said["piece"] or (0, None)
    contents = [said["event_ids"] or [pieces_of], said["snapshot_through"] > 0, piece]
    return [
        tried["id"],
        tried["sequence"],
        contents,
        receiver,
        tried["catching_up"],
        tried["attempts"],
        tried["is_under_way"],
    ]
