"""The statements of the callbacks and their queues, for both databases. `upkeep` and `failures` have their own."""

CALLBACKS = "callback_guard_callbacks"
EVENTS = "callback_guard_events"
FAILURES = "callback_guard_failures"
PAYLOADS = "callback_guard_payloads"

ROW = """c.id, c.task, c.key_id, c.ciphertext, c.finished_at,
    c.sender, c.caller, c.queue, c.waiting, c.size, c.due_at, c.waits_for, c.changed_at"""
_EVENT = """e.position, e.kind, e.is_final, e.recoverable, e.has_content, e.size AS event_size,
    e.payload, e.task_payload, e.task_size"""

OF_TASKS = f"SELECT {ROW} FROM {CALLBACKS} c WHERE task = ANY($1)"

WITH_IDS = f"SELECT {ROW} FROM {CALLBACKS} c WHERE id = ANY($1)"

PUT_CALLBACK = f"""
INSERT INTO {CALLBACKS} (id, task, key_id, ciphertext, registered_at) VALUES ($1, $2, $3, $4, $5)
ON CONFLICT (id) DO UPDATE SET key_id = $3, ciphertext = $4, registered_at = $5"""

SAVE_QUEUE = f"""
UPDATE {CALLBACKS} SET sender = $2, caller = $3, queue = $4, waiting = $5, size = $6, due_at = $7, waits_for = $8,
    finished_at = $9, changed_at = $10
WHERE id = $1"""

DELETE_CALLBACK = f"DELETE FROM {CALLBACKS} WHERE id = $1"

# Each caller's longest waiting queues, by turns, so that one caller's backlog leaves room for another's.
DUE = f"""
SELECT {ROW} FROM {CALLBACKS} c WHERE id IN (
    SELECT id FROM (
        SELECT id, row_number() OVER (PARTITION BY caller ORDER BY due_at) AS turn FROM {CALLBACKS}
        WHERE due_at <= $1 AND sender = $2 AND key_id = ANY($3)
    ) AS due ORDER BY turn LIMIT $4
) ORDER BY due_at"""

WAITING_FOR = f"SELECT id, task, waits_for, changed_at FROM {CALLBACKS} WHERE waits_for = ANY($1)"

DEPTH = f"SELECT sum(waiting) FROM {CALLBACKS} WHERE due_at IS NOT NULL AND sender = $1"

# A queue with its oldest event, and that event's body unless it is large.
HEAD = f"""
SELECT {ROW}, {_EVENT}, p.key_id AS payload_key_id, p.ciphertext AS payload_ciphertext
FROM {CALLBACKS} c
JOIN {EVENTS} e ON e.queue = c.id AND e.position = (SELECT min(position) FROM {EVENTS} WHERE queue = c.id)
LEFT JOIN {PAYLOADS} p ON p.id = e.payload AND e.size - e.task_size <= $4
WHERE (c.id = $1 OR c.id = $2) AND c.sender = $3"""

OLDEST_EVENTS = f"SELECT {_EVENT} FROM {EVENTS} e WHERE queue = $1 ORDER BY position LIMIT $2"

ADD_EVENT = f"""
INSERT INTO {EVENTS} (queue, position, kind, is_final, recoverable, has_content, size, payload, task_payload, task_size)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"""

DELETE_EVENT = f"DELETE FROM {EVENTS} WHERE queue = $1 AND position = $2"

ADD_FAILURE = f"""
INSERT INTO {FAILURES} (queue, delivery_id, position, sequence, failed_at, category, status, attempts, kind, is_final,
    size, payload, task_payload, task_size)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14) ON CONFLICT DO NOTHING"""

FAILURES_OF = f"SELECT * FROM {FAILURES} WHERE queue = $1 ORDER BY failed_at, position, delivery_id"

HAS_FAILURE = f"SELECT 1 FROM {FAILURES} WHERE queue = $1 AND delivery_id = $2"

DELETE_FAILURE = f"DELETE FROM {FAILURES} WHERE queue = $1 AND delivery_id = $2"

ADD_PAYLOAD = f"""
INSERT INTO {PAYLOADS} (id, key_id, ciphertext, stored_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING"""

READ_PAYLOADS = f"SELECT id, key_id, ciphertext FROM {PAYLOADS} WHERE id = ANY($1)"

IS_UNUSED = " AND ".join(
    f"NOT EXISTS (SELECT 1 FROM {table} WHERE {column} = {PAYLOADS}.id)"
    for table in (EVENTS, FAILURES)
    for column in ("payload", "task_payload")
)

DELETE_UNUSED_PAYLOAD = f"DELETE FROM {PAYLOADS} WHERE id = $1 AND {IS_UNUSED}"
