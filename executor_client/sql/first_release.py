"""Moves the rows of releases 0.1 and 0.2 into today's tables. Only 0.2 has an outbox.

Invariants: no ciphertext changes, since a payload's id is what its ciphertext was bound to. The old tables are locked
before they are read, and are gone afterwards. So a replica of those releases that still runs has each of its writes
either moved or refused, and takes the refusal for an outage, which it reports.
"""

import json
from collections.abc import Sequence
from typing import Any

from executor_client.delivery.delivery import DeliveryState
from executor_client.sql.drivers import Connection
from executor_client.sql.statements import DELETE_EVENT, EVENTS, FAILURES, PAYLOADS, REGISTRATIONS

VERSION = "1"

_OLD = "callback_guard_old_"


async def take_over(connection: Connection, creating: Sequence[str]) -> None:
    has_outbox = await connection.has_table("callback_guard_queues")
    names = ("queues", "callbacks", "events", "failures", "outbox_version") if has_outbox else ("callbacks",)
    callback = "id, task, key_id, ciphertext, registered_at, finished_at"
    for statement in (
        *(f"ALTER TABLE callback_guard_{name} RENAME TO {_OLD}{name}" for name in names),
        *creating,
        f"INSERT INTO {REGISTRATIONS} ({callback}) SELECT {callback} FROM {_OLD}callbacks",
        f"""UPDATE {REGISTRATIONS} SET queue = '{{"has_ended": true}}' WHERE finished_at IS NOT NULL""",
    ):
        await connection.fetch(statement)
    if has_outbox:
        await _move_events_and_failures(connection)
        for old in await connection.fetch(f"SELECT * FROM {_OLD}queues JOIN {_OLD}callbacks USING (id)"):
            await _move_queue(connection, old)
    for name in names:
        await connection.fetch(f"DROP TABLE {_OLD}{name}")


async def _move_events_and_failures(connection: Connection) -> None:
    def place(word: str, name: str) -> str:
        blob = connection.blob
        return f"CAST(CAST('{word}' AS {blob}) || queue || CAST(CAST({name} AS TEXT) AS {blob}) AS {blob})"

    owed = f"position > (SELECT done_through FROM {_OLD}queues WHERE id = queue)"
    failure = "delivery_id, failed_at, category, status, attempts"
    for table, payload, columns, values, condition in (
        (EVENTS, place("event", "position"), "recoverable, has_content", "kind <> 'opaque', kind <> 'opaque'", owed),
        (FAILURES, place("failure", "delivery_id"), failure, failure, "1 = 1"),
    ):
        old, common = table.replace("callback_guard_", _OLD), "queue, position, kind, is_final, size"
        source = f"FROM {old} WHERE queue IN (SELECT id FROM {REGISTRATIONS}) AND {condition}"
        await connection.fetch(f"INSERT INTO {PAYLOADS} SELECT {payload}, key_id, ciphertext, 0 {source}")
        await connection.fetch(
            f"INSERT INTO {table} ({common}, payload, {columns}) SELECT {common}, {payload}, {values} {source}"
        )


async def _move_queue(connection: Connection, old: Any) -> None:
    progress = json.loads(old["progress"] or "{}")
    for position in (done := set(progress.get("done", ()))):
        await connection.fetch(DELETE_EVENT, old["id"], position)
    events = {
        row["position"]: row for row in await connection.fetch(f"SELECT * FROM {EVENTS} WHERE queue = $1", old["id"])
    }

    known, first = progress.get("receiver", {}), old["done_through"] + 1
    dropped = set(range(first, old["last_position"] + 1)) - done - events.keys()
    gap = max([first if known.get("has_gaps") else 0, *dropped])
    defaults = {"pieces_of": 0, "pieces_sent": 0, "takes_snapshots": True, "body_bytes": None}
    receiver = [gap, *(known.get(name, default) for name, default in defaults.items())]
    end = max((position for position, row in events.items() if row["is_final"]), default=0)
    queue = {
        "last_position": old["last_position"],
        "sequence": progress.get("deliveries", 0) + old["dropped"],
        "receiver": receiver,
        "urgent_through": max([end, *(position for position, row in events.items() if row["kind"] == "interruption")]),
        "end_position": end,
        "delivered_through": progress.get("delivered_through", 0),
        "wants_task": gap > 0,
        "has_ended": bool(end) or old["finished_at"] is not None,
    }
    if tried := progress.get("open"):
        said = tried["contents"]
        pieces_of, piece = said["piece"] or (0, None)
        state = DeliveryState.STARTED if tried["is_under_way"] else DeliveryState.RETRY
        positions, how = said["event_ids"] or [pieces_of], (receiver, tried["catching_up"], tried["attempts"], state)
        contents = positions, said["snapshot_through"] > 0, piece
        queue["delivery"] = tried["id"], tried["sequence"], positions, *how, contents
        queue["lease"] = "old" if tried["is_under_way"] else ""
    values = {
        "sender": old["sender"],
        "caller": old["caller"],
        "queue": json.dumps(queue),
        "waiting": len(events),
        "size": sum(row["size"] for row in events.values()),
        "due_at": (old["due_at"] or 0) if events else None,
        "waits_for": old["waits_for"],
        "finished_at": None if events else old["finished_at"],
    }
    assignments = ", ".join(f"{name} = ${number}" for number, name in enumerate(values, 2))
    await connection.fetch(f"UPDATE {REGISTRATIONS} SET {assignments} WHERE id = $1", old["id"], *values.values())
