"""Keeps the tables within their bounds, and moves them to a new key. Every replica may do so at once."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from executor_client.delivery.backlog import heaviest_first
from executor_client.sql.database import Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.payloads import ROW_BYTES
from executor_client.sql.statements import FAILURES, IS_UNUSED, PAYLOADS, REGISTRATIONS
from executor_client.sql.transaction import BATCH, Batcher, Transaction

_UPLOAD_SECONDS = 3600  # for which a large payload may wait for the event that refers to it

_OLD_FAILURES = f"SELECT delivery_id FROM {FAILURES} WHERE failed_at < $1 LIMIT {BATCH}"
_DELETE_FAILURES = f"DELETE FROM {FAILURES} WHERE delivery_id = ANY($1)"
_ALL_FAILURES = f"""SELECT f.delivery_id, f.payload, f.size, c.caller
FROM {FAILURES} f JOIN {REGISTRATIONS} c ON c.id = ANY(ARRAY[f.queue]) ORDER BY f.failed_at, f.position"""
_FAILURE_BYTES = f"SELECT sum(size) FROM {FAILURES}"
_CALLER_BYTES = f"SELECT caller, sum(size) FROM {REGISTRATIONS} WHERE due_at IS NOT NULL GROUP BY caller"
_QUEUES = f"SELECT id, task, caller, size FROM {REGISTRATIONS} WHERE due_at IS NOT NULL"
_UNUSED_PAYLOADS = f"DELETE FROM {PAYLOADS} WHERE stored_at < $1 AND {IS_UNUSED}"
_FINISHED = f"""SELECT id FROM {REGISTRATIONS} c
WHERE finished_at < $1 AND (SELECT 1 FROM {FAILURES} WHERE queue = c.id LIMIT 1) IS NULL LIMIT {BATCH}"""
_DELETE_FINISHED = f"DELETE FROM {REGISTRATIONS} WHERE id = ANY(ARRAY({_FINISHED} FOR UPDATE SKIP LOCKED))"
_EXPIRED = f"SELECT id, task FROM {REGISTRATIONS} WHERE registered_at < $1 AND finished_at IS NULL LIMIT {BATCH}"

KEYS_IN_USE = f"SELECT count(*), key_id FROM {REGISTRATIONS} GROUP BY key_id"


async def prune_finished(database: Database, seconds: float) -> None:
    while await database.fetch(_FINISHED, before := database.now() - seconds):
        await database.fetch(_DELETE_FINISHED, before)


async def expire(database: Database, change: Batcher, seconds: float) -> int:
    async def delete(columns: Any, transaction: Transaction) -> bool:
        row = transaction.rows.get(columns["id"])
        if not row or row.registered_at >= before:  # another replica, or its owner, was quicker
            return False
        await transaction.delete(row)
        return True

    deleted, before = 0, database.now() - seconds
    while found := await database.fetch(_EXPIRED, before):
        deleted += sum(await asyncio.gather(*(change(each["task"], partial(delete, each)) for each in found)))
    return deleted


async def prune_failures(database: Database, seconds: float, most_bytes: int) -> None:
    """The old ones go, and then the oldest of the heaviest caller."""
    while old := await database.fetch(_OLD_FAILURES, database.now() - seconds):
        await database.fetch(_DELETE_FAILURES, [failure["delivery_id"] for failure in old])
    if ((await database.fetch(_FAILURE_BYTES))[0][0] or 0) > most_bytes:
        await database.fetch_each(_DELETE_FAILURES, _failures_over(await database.fetch(_ALL_FAILURES), most_bytes))
    await database.fetch(_UNUSED_PAYLOADS, database.now() - _UPLOAD_SECONDS)


def _failures_over(failures: Sequence[Any], most_bytes: int) -> list[str]:
    """Their ids. The failures of one event share its payloads, so they count once and go together."""
    by_event = defaultdict(list)
    for failure in failures:
        by_event[failure["payload"]].append(failure)
    by_caller = defaultdict(list)
    for same in by_event.values():
        by_caller[same[0]["caller"]].append((same[0]["size"] + ROW_BYTES * (len(same) - 1), same))
    excess = sum(size for own in by_caller.values() for size, _ in own) - most_bytes
    return [failure["delivery_id"] for same in heaviest_first(by_caller.items(), excess) for failure in same]


async def shed(database: Database, change: Batcher, most_bytes: int, most_each: int) -> None:
    """Bring the waiting events within the bound for all callers, and within that for each."""

    async def shrink(columns: Any, size: int, transaction: Transaction) -> None:
        if row := transaction.rows.get(columns["id"]):
            await transaction.load(row)
            for event in row.expendable():
                if row.size > columns["size"] - size:
                    row.drop(event, transaction.now)
            transaction.save(row)

    callers = {caller: int(size) for caller, size in await database.fetch(_CALLER_BYTES)}
    excess = sum(callers.values()) - most_bytes
    if excess > 0 or max(callers.values(), default=0) > most_each:
        queues = ((row["caller"], [(row["size"], row)]) for row in await database.fetch(_QUEUES))
        for row in heaviest_first(queues, excess, most_each):
            await change(row["task"], partial(shrink, row, max(excess, callers.get(row["caller"], 0) - most_each)))
            excess, callers[row["caller"]] = excess - row["size"], callers.get(row["caller"], 0) - row["size"]


async def reencrypt(database: Database, table: str) -> tuple[int, list[str]]:
    """Move a table's rows to the first key. Say how many moved, and why each of the others cannot be decrypted."""
    stale = (
        f"SELECT id, length(ciphertext) AS size FROM {table} WHERE key_id <> $1 AND id > $2 ORDER BY id LIMIT {BATCH}"
    )
    # Unless a client has replaced or deleted it meanwhile, which its nonce shows.
    write = f"UPDATE {table} SET key_id = $2, ciphertext = $3 WHERE id = $1 AND substr(ciphertext, 1, 12) = $4"
    check = f"SELECT 1 FROM {table} WHERE id = $1 AND substr(ciphertext, 1, 12) = $2"
    keyring, moved, problems, after = database.keyring, 0, [], b""
    while page := await database.fetch(stale, keyring.ids[0], after):
        for after, size in page:  # one at a time, since each may be large
            for row in await database.fetch(f"SELECT * FROM {table} WHERE id = $1", after, size=size):
                place, what = (after + row["task"], "callback") if table == REGISTRATIONS else (after, "event")
                try:
                    plaintext = keyring.decrypt(row["key_id"], row["ciphertext"], place, what)
                except Unreadable as error:
                    problems.append(str(error))
                    continue
                key_id, sealed = keyring.encrypt(plaintext, place)
                await database.fetch(write, after, key_id, sealed, row["ciphertext"][:12], size=size)
                moved += len(await database.fetch(check, after, sealed[:12]))
    return moved, problems
