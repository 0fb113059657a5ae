"""Keeps the tables within their bounds, and moves them to a new key. Every replica may do so at once."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from executor_client.delivery.shedding import heaviest_first
from executor_client.sql import payloads
from executor_client.sql.batcher import BATCH, Batcher
from executor_client.sql.database import Database
from executor_client.sql.errors import Unreadable
from executor_client.sql.sealing import Keyring
from executor_client.sql.statements import CALLBACKS, FAILURES, IS_UNUSED, PAYLOADS
from executor_client.sql.transaction import Transaction

_UPLOAD_SECONDS = 3600  # for which a large payload may wait for the event that refers to it

_FAILURE = f"""SELECT f.queue, f.delivery_id, f.payload, f.task_payload, f.size, f.task_size, c.task, c.caller
FROM {FAILURES} f JOIN {CALLBACKS} c ON c.id = f.queue"""
_OLD_FAILURES = f"{_FAILURE} WHERE f.failed_at < $1 LIMIT {BATCH}"
_ALL_FAILURES = f"{_FAILURE} ORDER BY f.failed_at, f.position"
_FAILURE_BYTES = f"SELECT sum(size) FROM {FAILURES}"
_QUEUE_BYTES = f"SELECT sum(size) FROM {CALLBACKS} WHERE due_at IS NOT NULL"
_QUEUES = f"SELECT id, task, caller, size FROM {CALLBACKS} WHERE due_at IS NOT NULL"
_HAS_NO_FAILURE = f"NOT EXISTS (SELECT 1 FROM {FAILURES} WHERE queue = {CALLBACKS}.id)"
_UNUSED_PAYLOADS = f"DELETE FROM {PAYLOADS} WHERE stored_at < $1 AND {IS_UNUSED}"

FINISHED = f"SELECT id, task, changed_at FROM {CALLBACKS} WHERE finished_at < $1 AND {_HAS_NO_FAILURE} LIMIT {BATCH}"
EXPIRED = f"SELECT id, task, changed_at FROM {CALLBACKS} WHERE registered_at < $1 AND finished_at IS NULL LIMIT {BATCH}"
FROM_THE_FUTURE = f"SELECT id, task, changed_at FROM {CALLBACKS} WHERE due_at > $1 AND changed_at > $1"
KEYS_IN_USE = f"SELECT count(*), key_id FROM {CALLBACKS} GROUP BY key_id"


async def prune_failures(database: Database, change: Batcher, seconds: float, most_bytes: int) -> None:
    """The old ones go, and then the oldest of the heaviest caller."""
    while old := await database.fetch(_OLD_FAILURES, database.now() - seconds):
        await _remove_failures(change, old)
    if ((await database.fetch(_FAILURE_BYTES))[0][0] or 0) > most_bytes:
        await _remove_failures(change, [*_failures_over(await database.fetch(_ALL_FAILURES), most_bytes)])
    await database.fetch(_UNUSED_PAYLOADS, database.now() - _UPLOAD_SECONDS)


async def queues_over(database: Database, most_bytes: int) -> list[tuple[Any, int]]:
    """The queues that must shed, and how many bytes each."""
    excess, paying = int((await database.fetch(_QUEUE_BYTES))[0][0] or 0) - most_bytes, []
    queues = await database.fetch(_QUEUES) if excess > 0 else ()
    for row in heaviest_first((row["caller"], [(row["size"], row)]) for row in queues):
        if excess > 0:
            paying.append((row, min(excess, row["size"])))
            excess -= row["size"]
    return paying


async def reencrypt(database: Database, keyring: Keyring, table: str) -> tuple[int, list[str]]:
    """Move a table's rows to the first key. Say how many moved, and why each of the others cannot be decrypted."""
    stale = (
        f"SELECT id, length(ciphertext) AS size FROM {table} WHERE key_id <> $1 AND id > $2 ORDER BY id LIMIT {BATCH}"
    )
    # Unless a client has replaced or deleted it meanwhile, which its nonce shows.
    write = f"UPDATE {table} SET key_id = $2, ciphertext = $3 WHERE id = $1 AND substr(ciphertext, 1, 12) = $4"
    check = f"SELECT 1 FROM {table} WHERE id = $1 AND substr(ciphertext, 1, 12) = $2"
    moved, problems, after = 0, [], b""
    while page := await database.fetch(stale, keyring.ids[0], after):
        for after, size in page:  # one at a time, since each may be large
            for row in await database.fetch(f"SELECT * FROM {table} WHERE id = $1", after, size=size):
                place, what = (after + row["task"], "callback") if table == CALLBACKS else (after, "event")
                try:
                    key_id, sealed = keyring.encrypt(
                        keyring.decrypt(row["key_id"], row["ciphertext"], place, what), place
                    )
                except Unreadable as error:
                    problems.append(str(error))
                    continue
                await database.fetch(write, after, key_id, sealed, row["ciphertext"][:12], size=size)
                moved += len(await database.fetch(check, after, sealed[:12]))
    return moved, problems


def _failures_over(failures: Sequence[Any], most_bytes: int) -> Iterator[Any]:
    """The failures of one event share its payloads, so they count once and go together."""
    by_event = defaultdict(list)
    for failure in failures:
        by_event[failure["payload"]].append(failure)
    by_caller = defaultdict(list)
    for same in by_event.values():
        size = same[0]["size"] + payloads.ROW_BYTES * (len(same) - 1)
        by_caller[same[0]["caller"]].append((size, (size, same)))
    excess = sum(size for own in by_caller.values() for size, _ in own) - most_bytes
    for size, same in heaviest_first(by_caller.items()):
        if excess <= 0:
            return
        excess -= size
        yield from same


async def _remove_failures(change: Batcher, failures: Sequence[Any]) -> None:
    async def remove(failure: Any, transaction: Transaction) -> None:
        transaction.remove_failures([failure])

    await asyncio.gather(*(change(failure["task"], partial(remove, failure)) for failure in failures))
