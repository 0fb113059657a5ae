"""The statements of the callbacks and their queues, for both databases. `upkeep` and `failures` have their own.

The tables swing between empty and large. For tables that it last saw empty, PostgreSQL plans a join by `=` as a walk
through all of them. `= ANY(ARRAY ...)` and a subquery for one value leave it no way but to look each row up.
"""

REGISTRATIONS = "callback_guard_registrations"
EVENTS = "callback_guard_events"
FAILURES = "callback_guard_failures"
PAYLOADS = "callback_guard_payloads"

_EVENT = """e.position, e.kind, e.is_final, e.recoverable, e.has_content, e.added_at, e.size AS event_size,
    e.payload, e.task_payload, e.task_size"""

OF_TASK = f"SELECT * FROM {REGISTRATIONS} WHERE task = $1"

WITH_IDS = f"SELECT * FROM {REGISTRATIONS} WHERE id = ANY($1)"

# Some tasks' rows. For those that are about to be leased, also their oldest event and the next, with small bodies.
OF_TASKS = f"""
SELECT c.*, {_EVENT}, p.key_id AS payload_key_id, p.ciphertext AS payload_ciphertext
FROM {REGISTRATIONS} c
LEFT JOIN {EVENTS} e ON e.queue = ANY(ARRAY[c.id])
    AND e.position <= CASE WHEN c.id = ANY($2) THEN (SELECT min(position) + 1 FROM {EVENTS} WHERE queue = c.id) END
LEFT JOIN {PAYLOADS} p ON p.id = ANY(ARRAY[e.payload]) AND e.size - e.task_size <= 32768
WHERE c.task = ANY($1) ORDER BY e.position"""

DELETE_CALLBACK = f"DELETE FROM {REGISTRATIONS} WHERE id = $1"

# Each caller's longest waiting queues, by turns, so that one caller's backlog leaves room for another's.
DUE = f"""
SELECT * FROM {REGISTRATIONS} WHERE id = ANY(ARRAY(
    SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY caller ORDER BY due_at) AS turn FROM {REGISTRATIONS}
        WHERE due_at <= $1 AND sender = $2 AND key_id = ANY($3)
    ) AS due ORDER BY turn LIMIT $4
)) ORDER BY due_at"""

AWAITED = f"SELECT DISTINCT waits_for FROM {REGISTRATIONS} WHERE waits_for = ANY($1)"

# These two take no task's lock, so they pass over a row that is being written.
_HURRY = f"""
UPDATE {REGISTRATIONS} SET due_at = $1, changed_at = $1, waits_for = NULL
WHERE id = ANY(ARRAY(SELECT id FROM {REGISTRATIONS} WHERE due_at > $1 AND {{}} FOR UPDATE SKIP LOCKED))"""

END_WAITS_FOR = _HURRY.format("waits_for = $2 AND changed_at < $3")

END_WAITS_FROM_THE_FUTURE = _HURRY.format("changed_at > $1 + 1")

SET_ASIDE = f"UPDATE {REGISTRATIONS} SET due_at = $2 WHERE id = $1 AND due_at < $2"

DEPTH = f"SELECT sum(waiting) FROM {REGISTRATIONS} WHERE due_at IS NOT NULL AND sender = $1"

OLDEST_EVENTS = f"SELECT {_EVENT} FROM {EVENTS} e WHERE queue = $1 ORDER BY position LIMIT $2"

FAILURES_OF = f"SELECT * FROM {FAILURES} WHERE queue = $1 ORDER BY position, delivery_id"

HAS_FAILURE = f"SELECT 1 FROM {FAILURES} WHERE queue = $1 AND delivery_id = $2"

READ_PAYLOADS = f"SELECT id, key_id, ciphertext FROM {PAYLOADS} WHERE id = ANY($1)"

IS_UNUSED = " AND ".join(
    f"(SELECT 1 FROM {table} WHERE {column} = {PAYLOADS}.id LIMIT 1) IS NULL"
    for table in (EVENTS, FAILURES)
    for column in ("payload", "task_payload")
)

RELEASE_PAYLOADS = f"DELETE FROM {PAYLOADS} WHERE id = ANY($1) AND {IS_UNUSED}"

# What a commit writes, each for one row.

SAVE_QUEUE = f"""
UPDATE {REGISTRATIONS} SET sender = $2, caller = $3, queue = $4, waiting = $5, size = $6, due_at = $7, waits_for = $8,
    finished_at = $9, changed_at = $10
WHERE id = $1"""

_ALL = (
    "id", "sender", "caller", "queue", "waiting", "size", "due_at", "waits_for", "finished_at", "changed_at",
    "task", "key_id", "ciphertext", "registered_at",
)  # fmt: skip

PUT_CALLBACK = f"""
INSERT INTO {REGISTRATIONS} ({", ".join(_ALL)}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _ALL[1:])}"""

ADD_PAYLOAD = f"""
INSERT INTO {PAYLOADS} (id, key_id, ciphertext, stored_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"""

ADD_EVENT = f"""
INSERT INTO {EVENTS} (queue, position, added_at, recoverable, has_content, kind, is_final, size, payload,
    task_payload, task_size)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)"""

ADD_FAILURE = f"""
INSERT INTO {FAILURES} (queue, position, delivery_id, sequence, failed_at, category, status, attempts, kind, is_final,
    size, payload, task_payload, task_size)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) ON CONFLICT DO NOTHING"""

DELETE_EVENT = f"DELETE FROM {EVENTS} WHERE queue = $1 AND position = $2"

DELETE_FAILURE = f"DELETE FROM {FAILURES} WHERE queue = $1 AND delivery_id = $2"

# A payload goes with the last row that refers to it, so what is added is added first.
WRITES_IN_ORDER = PUT_CALLBACK, SAVE_QUEUE, ADD_PAYLOAD, ADD_EVENT, ADD_FAILURE, DELETE_EVENT, DELETE_FAILURE
