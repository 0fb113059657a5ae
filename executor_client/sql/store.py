"""Callbacks in a database that replicas share.

Invariants: nothing is cached, so what one replica writes holds on all once the call returns, and is committed by then.
The cap is counted under a lock on the task. A row that cannot be decrypted is reported, harms no other, and is kept.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self

from sqlalchemy import Row, bindparam, delete, extract, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.sql.database import Database
from executor_client.sql.errors import Outage, StoreMisconfigured, Unreadable
from executor_client.sql.schema import VERSION_TABLE, callbacks, migrate
from executor_client.sql.sealing import Keyring, Sealed, row_id, task_digest
from executor_client.store import Callback, CallbackStore, Key, StoreUnavailable

log = logging.getLogger("executor_client.sql")

_BATCH = 500
_NOW = extract("epoch", func.now())
_UNFINISHED = callbacks.c.finished_at.is_(None)
# Run for every event. Building a statement costs nearly as much as running it.
_GET = select(callbacks).where(callbacks.c.id == bindparam("id"))
_LIST = select(callbacks).where(callbacks.c.task == bindparam("task"))


class SqlStore(CallbackStore):
    """Entering it creates or upgrades its tables, and starts pruning.

    `keys` are 32 bytes each in base64, as a list or as one text with commas. The first encrypts, and all decrypt.
    `keep_finished` is how long a finished task's callbacks stay for the events that other replicas have queued.
    """

    shared = True

    def __init__(self, url: str, *, keys: str | Sequence[str], keep_finished: timedelta = timedelta(hours=1)) -> None:
        if not isinstance(keep_finished, timedelta) or keep_finished < timedelta(seconds=1):
            raise StoreMisconfigured("keep_finished must be a timedelta of at least one second")
        self._keyring = Keyring(keys)
        self._database = Database(url)
        self._keep_seconds = keep_finished.total_seconds()

    async def __aenter__(self) -> Self:
        try:
            await self._database.exclusively(task_digest(VERSION_TABLE), lambda c: c.run_sync(migrate), patience=6)
            await self._report_missing_keys()
        except BaseException as error:
            await self._database.close()
            if isinstance(error, Outage):
                raise StoreUnavailable(f"cannot open the callback store: {error.cause}") from None
            raise
        self._pruner = asyncio.create_task(self._prune_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pruner.cancel()
        await asyncio.wait([self._pruner])
        await self._database.close()

    async def put(self, callback: Callback, limit: int) -> bool:
        sealed = self._keyring.seal(callback)
        counted = select(func.count()).where(callbacks.c.task == sealed.task, _UNFINISHED)
        this = callbacks.c.id == sealed.id
        values = sealed._asdict() | {"registered_at": _NOW}

        async def write(connection: AsyncConnection) -> bool:
            if (await connection.execute(update(callbacks).where(this, _UNFINISHED).values(values))).rowcount:
                return True
            if (await connection.execute(counted)).scalar_one() >= limit:
                return False
            await connection.execute(delete(callbacks).where(this))  # a finished one
            await connection.execute(insert(callbacks).values(values))
            return True

        return await self._database.exclusively(sealed.task, write)

    async def get(self, key: Key) -> Callback | None:
        row = (await self._database.execute(_GET, id=row_id(key))).first()
        return self._open(row) if row else None

    async def list(self, task_id: str) -> Sequence[Callback]:
        readable = []
        for row in await self._database.execute(_LIST, task=task_digest(task_id)):
            try:
                readable.append(self._open(row))
            except Unreadable as error:
                log.error("task %.256r: %s; it is kept, but gets no events from this process", task_id, str(error))
        return readable

    async def delete(self, key: Key) -> None:
        await self._database.execute(delete(callbacks).where(callbacks.c.id == row_id(key)))

    async def finish(self, task_id: str) -> None:
        of_the_task = callbacks.c.task == task_digest(task_id)
        await self._database.execute(update(callbacks).where(of_the_task, _UNFINISHED).values(finished_at=_NOW))

    async def reencrypt(self) -> int:
        """Move every callback to the first key, and say how many moved. Safe beside running replicas, and to repeat.

        If it returns, no row needs another key. If some cannot be decrypted, it moves the rest and then raises.
        """
        stale = select(callbacks).where(callbacks.c.key_id != self._keyring.ids[0]).order_by(callbacks.c.id)
        moved, after, failures = 0, b"", []
        while rows := (await self._database.execute(stale.where(callbacks.c.id > after).limit(_BATCH))).all():
            after = rows[-1].id
            for row in rows:
                try:
                    sealed = self._keyring.seal(self._open(row))
                except Unreadable as error:
                    failures.append(str(error))
                    continue
                # Unless a client has replaced or deleted it meanwhile.
                unchanged = update(callbacks).where(callbacks.c.id == row.id, callbacks.c.ciphertext == row.ciphertext)
                moved += (await self._database.execute(unchanged.values(sealed._asdict()))).rowcount
        if failures:
            raise StoreMisconfigured(f"{len(failures)} callbacks were not re-encrypted: {failures[0]}")
        return moved

    def _open(self, row: Row[Any]) -> Callback:
        sealed = Sealed(row.id, row.task, row.key_id, row.ciphertext)
        return self._keyring.open(sealed, finished=row.finished_at is not None)

    async def _report_missing_keys(self) -> None:
        missing = select(func.count(), callbacks.c.key_id).where(callbacks.c.key_id.not_in(self._keyring.ids))
        for row in await self._database.execute(missing.group_by(callbacks.c.key_id)):
            log.error("%d stored callbacks need the encryption key %r, which is not among `keys`", *row)

    async def _prune_forever(self) -> None:
        expired = callbacks.c.finished_at < _NOW - self._keep_seconds
        # Skipping locked rows lets every replica prune at once.
        batch = select(callbacks.c.id).where(expired).limit(_BATCH).with_for_update(skip_locked=True)
        while True:
            with suppress(Outage):  # it is logged, and the next round catches up
                while (await self._database.execute(delete(callbacks).where(callbacks.c.id.in_(batch)))).rowcount:
                    pass
            await asyncio.sleep(min(self._keep_seconds, 60))
