"""The store that replicas share: its settings, its life, and what an operator asks of it."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Self

from executor_client.core.callbacks import StoreUnavailable
from executor_client.core.limits import MIB
from executor_client.core.report import log_bug
from executor_client.delivery.queue import FailedDelivery
from executor_client.delivery.store import is_lifetime, log_expired
from executor_client.sql import failures, queues, schema, upkeep
from executor_client.sql.errors import Outage, StoreMisconfigured
from executor_client.sql.queues import SqlQueues
from executor_client.sql.sealing import task_digest
from executor_client.sql.statements import END_WAITS_FROM_THE_FUTURE, PAYLOADS, REGISTRATIONS

log = logging.getLogger("executor_client.sql")

_PRUNE_SECONDS = 60
_MEASURE_SECONDS = 15


class SqlStore(SqlQueues):
    """Entering it creates or upgrades its tables, and starts pruning.

    `keys` are 32 bytes each in base64, as a list or as one text with commas. The first encrypts, and all decrypt.
    `keep_finished` is how long a finished task's callbacks stay, for `status` to show them.
    `expire_after` is how long a callback outlives its last registration if its task does not end: by default, for ever.
    `keep_failures` and `failure_bytes` bound the deliveries that are kept after they were given up.
    `outbox_bytes` and `caller_bytes` bound the events that wait, for all callers and for each.
    `agent` sets apart agents that share a database, so that none sees another's callbacks.
    """

    def __init__(
        self,
        url: str,
        *,
        keys: str | Sequence[str],
        keep_finished: timedelta = timedelta(hours=1),
        expire_after: timedelta | None = None,
        keep_failures: timedelta = timedelta(days=7),
        failure_bytes: int = 256 * MIB,
        outbox_bytes: int = 4096 * MIB,
        caller_bytes: int = 1024 * MIB,
        agent: str = "",
    ) -> None:
        for name, value in (("keep_finished", keep_finished), ("keep_failures", keep_failures)):
            if not is_lifetime(value):
                raise StoreMisconfigured(f"{name} must be a timedelta of at least one second")
        if not isinstance(failure_bytes, int) or not 0 <= failure_bytes < 2**63:
            raise StoreMisconfigured("failure_bytes must be a whole number of bytes, or 0 to keep no failure")
        for name, size in (("outbox_bytes", outbox_bytes), ("caller_bytes", caller_bytes)):
            if not isinstance(size, int) or not 0 < size < 2**63:
                raise StoreMisconfigured(f"{name} must be a whole number of bytes, above 0")
        if not isinstance(agent, str):
            raise StoreMisconfigured("agent must be text")
        if expire_after is not None and not is_lifetime(expire_after):
            raise StoreMisconfigured("expire_after must be a timedelta of at least one second, or None")
        super().__init__(url, keys, agent)
        self._keep_seconds = keep_finished.total_seconds()
        self._expiry_seconds = expire_after.total_seconds() if expire_after else None
        self._failure_seconds, self._failure_bytes = keep_failures.total_seconds(), failure_bytes
        self._outbox_bytes, self._caller_bytes = outbox_bytes, caller_bytes

    async def __aenter__(self) -> Self:
        await self._connect(may_create=True)
        pruning = min(self._keep_seconds, self._failure_seconds, self._expiry_seconds or _PRUNE_SECONDS, _PRUNE_SECONDS)
        chores = (self._look_for_work, queues.POLL_SECONDS), (self._measure, _MEASURE_SECONDS), (self._prune, pruning)
        self._chores = [asyncio.create_task(_repeat(*chore), context=contextvars.Context()) for chore in chores]
        return self

    async def __aexit__(self, *_: object) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        await self._disconnect()

    @asynccontextmanager
    async def without_pruning(self, *, may_create: bool = True) -> AsyncIterator[Self]:
        """Open it for an operator's script, which must not prune by other settings than the agent's."""
        await self._connect(may_create=may_create)
        try:
            yield self
        finally:
            await self._disconnect()

    def failures(self, task_id: str | None = None) -> AsyncIterator[FailedDelivery]:
        """The deliveries that were given up, oldest first. An agent with a name sees its own, and one without all."""
        task, senders = None if task_id is None else task_digest(task_id), self._senders.values()
        return failures.listed(self._database, task, senders if self._agent else None)

    async def resend(self, delivery_ids: Collection[str]) -> Sequence[str]:
        """Queue these failures again, with three new attempts each. Return the ids of those that were still there."""
        ids = [delivery_ids] if isinstance(delivery_ids, str) else delivery_ids
        return await failures.resend(self._database, self._change, [*filter(str.isalnum, ids)])

    async def reencrypt(self) -> int:
        """Move everything to the first key, and say how many callbacks moved. Safe beside replicas, and to repeat.

        If it returns, no row needs another key. If some cannot be decrypted, it moves the rest and then raises.
        """
        moved, of_callbacks = await upkeep.reencrypt(self._database, REGISTRATIONS)
        _, of_events = await upkeep.reencrypt(self._database, PAYLOADS)
        for what, reasons in (("callbacks", of_callbacks), ("events", of_events)):
            if reasons:
                raise StoreMisconfigured(f"{len(reasons)} {what} were not re-encrypted: {reasons[0]}")
        return moved

    async def _connect(self, *, may_create: bool) -> None:
        try:
            await schema.open_tables(self._database, may_create=may_create)
            for number, key_id in await self._database.fetch(upkeep.KEYS_IN_USE):
                if key_id not in self._keyring.ids:
                    log.error(
                        "%d stored callbacks need the encryption key %r, which is not among `keys`", number, key_id
                    )
            await self._follow_the_clock()
        except Outage as outage:
            failure = (StoreMisconfigured if outage.is_mistake else StoreUnavailable)(
                f"cannot open the callback store: {outage.cause}"
            )
        except BaseException:
            await self._disconnect()
            raise
        else:
            return
        await self._disconnect()
        raise failure

    async def _disconnect(self) -> None:
        self.events_in_database = None
        await self._change.aclose()
        await self._database.close()

    async def _look_for_work(self) -> None:
        await self._database.read_clock()
        await self.poll()

    async def _follow_the_clock(self) -> None:
        """A wait that began in the future shows that the clock has stepped back."""
        await self._database.fetch(END_WAITS_FROM_THE_FUTURE, self._database.now())

    async def _measure(self) -> None:
        self.events_in_database = await self.depth()
        await self._follow_the_clock()
        await upkeep.shed(self._database, self._change, self._outbox_bytes, self._caller_bytes)

    async def _prune(self) -> None:
        await upkeep.prune_failures(self._database, self._failure_seconds, self._failure_bytes)
        await upkeep.prune_finished(self._database, self._keep_seconds)
        if self._expiry_seconds:
            log_expired(await upkeep.expire(self._database, self._change, self._expiry_seconds))


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except Outage:
            pass  # it is logged, and the next round catches up
        except Exception as error:
            log_bug("looking after the callback store", error)
        await asyncio.sleep(seconds)
