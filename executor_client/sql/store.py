"""Callbacks, and the events that they are owed, in a database that replicas share.

Invariants: nothing is cached, so what one replica writes holds on all once the call returns, and is committed by then.
The cap is counted under a lock on the task. A row that cannot be decrypted is reported, harms no other, and is kept.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, Self

from sqlalchemy import ColumnElement, Row, and_, delete, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.delivery.outbox import DurableStore, Observer, Outbox
from executor_client.limits import MIB, Limits
from executor_client.sql.batches import BATCH, DIGESTS, Batches
from executor_client.sql.database import NOW, Database
from executor_client.sql.errors import Outage, StoreMisconfigured, Unreadable
from executor_client.sql.outbox import failures, upkeep
from executor_client.sql.outbox.failures import FailedDelivery
from executor_client.sql.outbox.outbox import SqlOutbox
from executor_client.sql.schema import VERSION_TABLE, callbacks, migrate
from executor_client.sql.sealing import Keyring, Sealed, row_id, task_digest
from executor_client.store import Callback, Key, StoreUnavailable, is_lifetime, log_expired

log = logging.getLogger("executor_client.sql")

# The sum keeps planners off this column's index, in which they would walk every running task's rows to find one's.
_UNFINISHED = (callbacks.c.finished_at + 0).is_(None)
_GET = select(callbacks, callbacks.c.id.label("digest")).where(callbacks.c.id.in_(DIGESTS))
_LIST = select(callbacks, callbacks.c.task.label("digest")).where(callbacks.c.task.in_(DIGESTS))
_EXPRESS_LIST = "SELECT *, task AS digest FROM callback_guard_callbacks WHERE task = ANY ($1::bytea[])"
# Rows are locked in the order of their ids, so that two batches cannot deadlock.
_LOCKED = select(callbacks.c.id).order_by(callbacks.c.id).with_for_update()
_DELETE = delete(callbacks).where(callbacks.c.id.in_(_LOCKED.where(callbacks.c.id.in_(DIGESTS))))
_FINISH = (
    update(callbacks)
    .where(callbacks.c.id.in_(_LOCKED.where(callbacks.c.task.in_(DIGESTS), _UNFINISHED)))
    .values(finished_at=NOW)
)
# Skipping locked rows lets every replica prune at once.
_UNLOCKED = select(callbacks.c.id).limit(BATCH).with_for_update(skip_locked=True)


class SqlStore(DurableStore):
    """Entering it creates or upgrades its tables, and starts pruning.

    `keys` are 32 bytes each in base64, as a list or as one text with commas. The first encrypts, and all decrypt.
    `keep_finished` is how long a finished task's callbacks stay for the events that other replicas have queued.
    `expire_after` is how long a callback outlives its last registration if its task does not end: by default, for ever.
    `keep_failures` and `failure_bytes` bound the deliveries that are kept after they were given up.
    `agent` sets apart agents that share a database and its keys, so that none delivers another's events.
    """

    shared = True

    def __init__(
        self,
        url: str,
        *,
        keys: str | Sequence[str],
        keep_finished: timedelta = timedelta(hours=1),
        expire_after: timedelta | None = None,
        keep_failures: timedelta = timedelta(days=7),
        failure_bytes: int = 256 * MIB,
        agent: str = "",
    ) -> None:
        for name, value in (("keep_finished", keep_finished), ("keep_failures", keep_failures)):
            if not is_lifetime(value):
                raise StoreMisconfigured(f"{name} must be a timedelta of at least one second")
        if not isinstance(failure_bytes, int) or not 0 <= failure_bytes < 2**63:
            raise StoreMisconfigured("failure_bytes must be a whole number of bytes, or 0 to keep no failure")
        if not isinstance(agent, str):
            raise StoreMisconfigured("agent must be text")
        if expire_after is not None and not is_lifetime(expire_after):
            raise StoreMisconfigured("expire_after must be a timedelta of at least one second, or None")
        self._keyring = Keyring(keys)
        self._database = Database(url)
        self._keep_seconds = keep_finished.total_seconds()
        self._expiry_seconds = expire_after.total_seconds() if expire_after else None
        self._failure_seconds, self._failure_bytes = keep_failures.total_seconds(), failure_bytes
        self._agent = agent
        self._get, self._delete, self._finish = (Batches(self._database, each) for each in (_GET, _DELETE, _FINISH))
        self._list = Batches(self._database, _LIST, _EXPRESS_LIST)

    async def __aenter__(self) -> Self:
        await self._connect()
        self._pruner = asyncio.create_task(self._prune_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pruner.cancel()
        await asyncio.wait([self._pruner])
        await self._disconnect()

    @asynccontextmanager
    async def without_pruning(self) -> AsyncIterator[Self]:
        """Open it for an operator's script, which must not prune by other settings than the agent's."""
        await self._connect()
        try:
            yield self
        finally:
            await self._disconnect()

    async def put(self, callback: Callback, limit: int) -> bool:
        sealed = self._keyring.seal(callback)
        counted = select(func.count()).where(callbacks.c.task == sealed.task, _UNFINISHED)
        this = callbacks.c.id == sealed.id
        values = sealed._asdict() | {"registered_at": NOW}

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
        rows = await self._get(row_id(key))
        return self._open(rows[0]) if rows else None

    async def list(self, task_id: str) -> Sequence[Callback]:
        readable = []
        for row in await self._list(task_digest(task_id)):
            try:
                readable.append(self._open(row))
            except Unreadable as error:
                log.error("task %.256r: %s; it is kept, but gets no events from this process", task_id, str(error))
        return readable

    async def delete(self, key: Key) -> None:
        await self._delete(row_id(key))

    async def finish(self, task_id: str) -> None:
        await self._finish(task_digest(task_id))

    def outbox(self, observer: Observer, limits: Limits, encoding: str) -> Outbox:
        sender = task_digest(f"{encoding}/{self._agent}").hex()[:16]
        return SqlOutbox(self._database, self._keyring, sender, observer, limits)

    def failures(self, task_id: str | None = None) -> AsyncIterator[FailedDelivery]:
        """The deliveries that were given up, oldest first."""
        return failures.listed(self._database, self._keyring, None if task_id is None else task_digest(task_id))

    async def resend(self, delivery_ids: Collection[str]) -> Sequence[str]:
        """Queue these failures again, with three new attempts each. Return the ids of those that were still there."""
        ids = [delivery_ids] if isinstance(delivery_ids, str) else delivery_ids
        return await failures.resend(self._database, self._keyring, [each for each in ids if each.isalnum()])

    async def reencrypt(self) -> int:
        """Move everything to the first key, and say how many callbacks moved. Safe beside replicas, and to repeat.

        If it returns, no row needs another key. If some cannot be decrypted, it moves the rest and then raises.
        """
        stale = select(callbacks).where(callbacks.c.key_id != self._keyring.ids[0]).order_by(callbacks.c.id)
        moved, after, problems = 0, b"", []
        while rows := (await self._database.execute(stale.where(callbacks.c.id > after).limit(BATCH))).all():
            after = rows[-1].id
            for row in rows:
                try:
                    sealed = self._keyring.seal(self._open(row))
                except Unreadable as error:
                    problems.append(str(error))
                    continue
                # Unless a client has replaced or deleted it meanwhile.
                unchanged = update(callbacks).where(callbacks.c.id == row.id, callbacks.c.ciphertext == row.ciphertext)
                moved += (await self._database.execute(unchanged.values(sealed._asdict()))).rowcount
        of_events = await upkeep.reencrypt(self._database, self._keyring)
        for what, reasons in (("callbacks", problems), ("events", of_events)):
            if reasons:
                raise StoreMisconfigured(f"{len(reasons)} {what} were not re-encrypted: {reasons[0]}")
        return moved

    async def _connect(self) -> None:
        try:
            await self._database.exclusively(task_digest(VERSION_TABLE), lambda c: c.run_sync(migrate), patience=6)
            await self._report_missing_keys()
        except BaseException as error:
            await self._database.close()
            if isinstance(error, Outage):
                raise StoreUnavailable(f"cannot open the callback store: {error.cause}") from None
            raise

    async def _disconnect(self) -> None:
        for batches in (self._get, self._list, self._delete, self._finish):
            await batches.aclose()
        await self._database.close()

    def _open(self, row: Row[Any]) -> Callback:
        sealed = Sealed(row.id, row.task, row.key_id, row.ciphertext)
        return self._keyring.open(sealed, finished=row.finished_at is not None)

    async def _report_missing_keys(self) -> None:
        missing = select(func.count(), callbacks.c.key_id).where(callbacks.c.key_id.not_in(self._keyring.ids))
        for row in await self._database.execute(missing.group_by(callbacks.c.key_id)):
            log.error("%d stored callbacks need the encryption key %r, which is not among `keys`", *row)

    async def _prune_forever(self) -> None:
        while True:
            with suppress(Outage):  # it is logged, and the next round catches up
                await failures.prune(self._database, self._failure_seconds, self._failure_bytes)
                ended = callbacks.c.finished_at < NOW - self._keep_seconds
                while await self._prune(and_(ended, ~upkeep.IS_OWED_SOMETHING)):
                    pass
                if self._expiry_seconds:
                    await self._expire(self._expiry_seconds)
                await upkeep.prune_queues(self._database)
            await asyncio.sleep(min(self._keep_seconds, self._failure_seconds, self._expiry_seconds or 60, 60))

    async def _expire(self, seconds: float) -> None:
        """In one pass along the ids. An index on the age would be a new schema, which earlier releases refuse."""
        expired = and_(callbacks.c.registered_at < NOW - seconds, _UNFINISHED)
        batch = select(callbacks.c.id).where(expired).order_by(callbacks.c.id).limit(BATCH)
        removed, after = 0, b""
        while ids := (await self._database.execute(batch.where(callbacks.c.id > after))).scalars().all():
            after = ids[-1]
            removed += await self._prune(and_(callbacks.c.id.in_(ids), expired))  # unless registered again meanwhile
        log_expired(removed)

    async def _prune(self, condition: ColumnElement[bool]) -> int:
        statement = delete(callbacks).where(callbacks.c.id.in_(_UNLOCKED.where(condition)))
        return (await self._database.execute(statement)).rowcount
