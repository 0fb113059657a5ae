"""The callbacks and their queues in a database, which is their only state.

Any replica appends to a queue, and any replica may deliver it. A replica holds a queue's lease for one attempt, so its
order holds across replicas. If the holder dies, the lease runs out. The replica that makes a queue due goes to work on
it at once, and every replica looks for due queues once a second.

Invariants: nothing is cached, so what one replica writes holds on all once the call returns. An attempt starts only
after a commit that counted it. So a crash repeats at most one request for each callback, under the same id. A row that
cannot be decrypted is reported, harms no other, and is kept.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

from executor_client.core.callbacks import Callback, IdTaken, Key
from executor_client.core.limits import DEFAULTS, STORED_BYTES, STORED_EVENTS
from executor_client.delivery.composer import ENCODINGS
from executor_client.delivery.events import Event
from executor_client.delivery.fan_out import fan_out
from executor_client.delivery.queue import CROWDED, LEASE_SECONDS, Lease, Settlement, State
from executor_client.delivery.status import CallbackStatus, status_of
from executor_client.delivery.store import Client, Store
from executor_client.sql import failures, statements
from executor_client.sql.buffer import Buffer, Written
from executor_client.sql.database import Database, seconds_for
from executor_client.sql.errors import Outage
from executor_client.sql.payloads import LARGE_BYTES, Payloads
from executor_client.sql.rows import Row
from executor_client.sql.sealing import row_ids, task_digest
from executor_client.sql.transaction import Batcher, Transaction

log = logging.getLogger("executor_client.sql")

POLL_SECONDS = 1
DUE_AT_ONCE = 2048
_UNREADABLE_SECONDS = 60  # for which a queue is set aside if its callback or an event cannot be decrypted
_CLOSING_SECONDS = 3


class SqlQueues(Store):
    def __init__(self, url: str, keys: str | Sequence[str], agent: str) -> None:
        super().__init__()
        self._database = Database(url, keys)
        self._keyring = self._database.keyring
        self._change = Batcher(self._database, self._announce)
        self._agent = agent
        self._senders = {encoding: task_digest(f"{encoding}/{agent}").hex()[:16] for encoding in ENCODINGS}
        """Which processes may deliver a queue: those of the same agent that write events in the same way."""
        self._leases: dict[str, Key] = {}
        self._successes: dict[str, float] = {}
        self._start_afresh()

    def serve(self, client: Client) -> None:
        super().serve(client)
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Not before it is entered, since forked workers must not share a publisher's name."""
        limits, signer = self._client.limits, self._client.signer
        self._publisher = secrets.token_hex(6)
        self._sender = self._senders[self._client.composer.encoding]
        self._signer = task_digest(signer).hex()[:8] if signer else ""
        self._buffer = Buffer(self._database, self._backlog, self._client.report, self._write)
        self._most_events = limits.queue_events if limits.queue_events < DEFAULTS.queue_events else STORED_EVENTS
        self._most_bytes = limits.queue_bytes if limits.queue_bytes < DEFAULTS.queue_bytes else STORED_BYTES
        self._takes_over, self._has_told_of_signer = self._client is not self._nobody, False

    # Callbacks

    async def put(self, callback: Callback, limit: int, *, may_move: bool = True) -> bool:
        key, task = callback.key, task_digest(callback.key.task_id)

        async def put(transaction: Transaction) -> bool | None:
            """None if the id is taken."""
            row = self._find(transaction, key)
            if not row or row.is_finished:
                if sum(not each.is_finished for each in self._ours(transaction.rows.values())) >= limit:
                    return False
            elif not (may_move or row.unreadable or row.callback.url == callback.url):
                return None
            row = row or Row(callback, id=row_ids(key, self._agent)[0], task=task)
            row.sender, row.caller = row.sender or self._sender, self._keyring.digest("caller", *key.caller)
            row.registered_at, row.unreadable = transaction.now, None
            row.on_registered(callback, transaction.now)
            row.sealed = self._keyring.seal(callback, row.id)
            transaction.save(row)
            return True

        await self._buffer.write_now(key.task_id)  # a callback gets what is published after it
        if (is_stored := await self._change(task, put)) is None:
            raise IdTaken
        if is_stored:
            self._buffer.on_registered(key)
        return is_stored

    async def get(self, key: Key) -> Callback | None:
        for row in self._ours(await self._read(statements.WITH_IDS, [*row_ids(key, self._agent)])):
            if row.unreadable:
                raise row.unreadable
            return row.callback
        return None

    async def list(self, task_id: str) -> Sequence[Callback]:
        rows = self._ours(await self._read(statements.OF_TASK, task_digest(task_id)))
        return [row.callback for row in _readable(task_id, rows)]

    async def delete(self, key: Key) -> None:
        async def delete(transaction: Transaction) -> None:
            if row := self._find(transaction, key):
                await transaction.delete(row)

        await self._change(task_digest(key.task_id), delete)

    async def erase(self, task_id: str) -> None:
        async def erase(transaction: Transaction) -> None:
            for row in self._ours(transaction.rows.values()):
                await transaction.delete(row)

        self._buffer.discard(task_id)
        await self._change(task_digest(task_id), erase)

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        """An agent with a name sees its own callbacks, and one without sees all."""
        await self._buffer.write_now(task_id)
        rows, statuses = await self._read(statements.OF_TASK, task_digest(task_id)), []
        for row in _readable(task_id, self._ours(rows) if self._agent else rows):
            stored = sorted(await self._database.fetch(statements.FAILURES_OF, row.id), key=itemgetter("failed_at"))
            failed = [failures.described(row.callback.key, each) for each in stored]
            statuses.append(status_of(row, self._database.now(), failed))
        return sorted(statuses, key=lambda status: status.config_id)

    # For publishers

    def append(self, task_id: str, event: Event) -> None:
        self._buffer.add(task_id, event)

    async def stored(self, task_id: str) -> None:
        await self._buffer.stored(task_id)

    async def has_room(self, task_id: str, size: int) -> bool:
        if self._database.down_since is not None:
            return True
        with suppress(Outage):
            if self._buffer.was_crowded(task_id):
                return not self._holds_back(self._ours(await self._read(statements.OF_TASK, task_digest(task_id))))
        return not self._buffer.is_full(task_id)

    async def _write(self, task_id: str, events: Sequence[Event]) -> Written:
        payloads = Payloads(self._database, task_id)
        append, size = partial(self._append, task_id, events, payloads), sum(event.size for event in events)
        while not (written := await self._change(task_digest(task_id), append, min(size, LARGE_BYTES))):
            await payloads.write_large()
        await payloads.release_large()
        return written

    async def _append(
        self, task_id: str, events: Sequence[Event], payloads: Payloads, transaction: Transaction
    ) -> Written | None:
        """None, and no change, if there are large payloads to write first."""
        now, rows = transaction.now, []
        live = (row for row in self._ours(transaction.rows.values()) if not row.is_finished)
        for row in _readable(task_id, live):
            if self._client.composer.wants_latest_only(row.callback):
                await transaction.load(row)
            rows.append(row := row.copy())
            row.payloads, before = payloads, row.last_position
            for event in events:
                if row.is_news(self._publisher, event):
                    fan_out(self._client.limits, self._client.composer, event, row, now)
            if row.last_position > before:
                row.sender, row.signer = self._sender, self._signer
        if payloads.large():
            return None
        transaction.add_payloads(payloads)
        for row in rows:
            transaction.save(row)
            if row.waiting > self._most_events or row.size > self._most_bytes:
                await transaction.load(row)
                row.trim(now, self._most_events, self._most_bytes)
        return Written(
            next((row.callback.key.caller for row in rows if not row.has_ended), None), self._holds_back(rows)
        )

    def _is_crowded(self, row: Row) -> bool:
        return row.waiting >= CROWDED * self._most_events or row.size >= CROWDED * self._most_bytes

    def _holds_back(self, rows: Iterable[Row]) -> bool:
        return any(self._is_crowded(row) and not row.is_stuck for row in rows)

    # For the worker

    async def lease(self, key: Key, lease_id: str, patience: float) -> Lease | None:
        """Contents that did not come with the row are read under the lease, which is then renewed."""
        payloads, self._leases[lease_id] = Payloads(self._database, key.task_id), key
        begin = partial(self._begin, key, lease_id, patience, payloads)
        while begun := await self._change(task_digest(key.task_id), begin, leasing=row_ids(key, self._agent)):
            lease, missing = begun
            if not missing:
                return lease._replace(events=[*map(payloads.open, lease.events)])
            await payloads.read(missing, sum(missing.values()))
        del self._leases[lease_id]
        return None

    async def _begin(
        self, key: Key, lease_id: str, patience: float, payloads: Payloads, transaction: Transaction
    ) -> tuple[Lease, dict[bytes, int]] | None:
        """Also the payloads that are still to be read, with their sizes."""
        now, row = transaction.now, self._find(transaction, key)
        if not row or row.unreadable or row.sender != self._sender:
            return None
        await transaction.load(row, 1)
        reach, is_behind = self._reach(row, patience, is_crowded=self._is_crowded(row))
        await transaction.load(row, reach)
        transaction.save(row)  # even if it is not due, so that the worker is told when it is
        if not row.waiting or (row.lease != lease_id and row.state(now) is not State.DUE):
            return None
        latest_only = self._client.composer.wants_latest_only(row.callback)
        lease = row.begin(lease_id, now, reach, catching_up=is_behind, latest_only=latest_only)
        wanted = _payloads_of(lease, needs_tasks=latest_only or lease.delivery.receiver.gap > 0)
        payloads.at_hand |= {name: transaction.payloads[name] for name in wanted if name in transaction.payloads}
        missing = {name: size for name, size in wanted.items() if name not in payloads.at_hand}
        row.due_at = now + LEASE_SECONDS + seconds_for(sum(missing.values())) - seconds_for(0)
        if error := payloads.unreadable():
            log.error("task %.256r: %s; it is kept, and holds up its callback", key.task_id, str(error))
            row.put_back(now + _UNREADABLE_SECONDS)
            return None
        if row.signer not in (None, self._signer) and not self._has_told_of_signer:
            self._has_told_of_signer = True
            log.error(
                "this process delivers events that were stored under another signer; if different agents share this "
                "database, give each a name with SqlStore(..., agent=...)"
            )
        if not missing:
            transaction.leases.add(lease_id)
        return lease, missing

    async def settle(self, lease: Lease, settlement: Settlement) -> None:
        async def settle(transaction: Transaction) -> None:
            if row := self._find(transaction, key):
                if row.lease == lease.id and settlement.wait:
                    row.waits_for = self._keyring.digest("place", settlement.waits_for)
                row.settle(lease, settlement, transaction.now)
                transaction.save(row)

        key = lease.callback.key
        self._successes |= dict.fromkeys(settlement.reached, lease.since)  # for the next poll
        self._change.on_attempt_over(lease.id)
        await self._change(task_digest(key.task_id), settle)
        self._leases.pop(lease.id, None)

    async def poll(self) -> None:
        database, successes, self._successes = self._database, self._successes, {}
        since = {self._keyring.digest("place", place): time for place, time in successes.items()}
        for (place,) in await database.fetch_each(statements.AWAITED, [*since]):
            await database.fetch(statements.END_WAITS_FOR, database.now(), place, since[place])
        if self._takes_over:
            soon = database.now() + POLL_SECONDS
            for row in await self._read(statements.DUE, soon, self._sender, [*self._keyring.ids], DUE_AT_ONCE):
                if row.unreadable:
                    log.error("%s; its events are kept, but not delivered", str(row.unreadable))
                    await database.fetch(statements.SET_ASIDE, row.id, soon + _UNREADABLE_SECONDS)
                else:
                    self._announce(row, database.now())

    # For a flush, and the end

    async def flush(self) -> int:
        await self._buffer.flush()
        with suppress(Outage):
            await self.poll()
            return await self.depth()
        return 0

    async def depth(self) -> int:
        return int((await self._database.fetch(statements.DEPTH, self._sender))[0][0] or 0)

    def start_draining(self) -> None:
        self._takes_over = False

    async def hand_over(self) -> None:
        """Our leases run out now. Without the database, they do so later."""

        async def end(lease: str, key: Key, transaction: Transaction) -> None:
            if (row := self._find(transaction, key)) and row.lease == lease:
                row.due_at = transaction.now
                transaction.save(row)

        leases, self._leases = self._leases, {}
        endings = [self._change(task_digest(key.task_id), partial(end, each, key)) for each, key in leases.items()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await asyncio.gather(self._buffer.flush(), *endings, return_exceptions=True)

    def abandon(self) -> int:
        self._buffer.stop()
        return super().abandon()

    # Rows

    async def _read(self, statement: str, *values: object) -> Sequence[Row]:
        return [Row.read(columns, self._keyring) for columns in await self._database.fetch(statement, *values)]

    def _ours(self, rows: Iterable[Row]) -> Sequence[Row]:
        """A row without a sender was stored before agents were kept apart, and has had no event since."""
        return [row for row in rows if not row.sender or row.sender in self._senders.values()]

    def _find(self, transaction: Transaction, key: Key) -> Row | None:
        rows = transaction.rows
        return next(iter(self._ours(rows[name] for name in row_ids(key, self._agent) if name in rows)), None)


def _readable(task_id: str, rows: Iterable[Row]) -> Iterable[Row]:
    for row in rows:
        if row.unreadable:
            log.error("task %.256r: %s; it is kept, but gets no events from this process", task_id, str(row.unreadable))
        else:
            yield row


def _payloads_of(lease: Lease, *, needs_tasks: bool) -> dict[bytes, int]:
    """With their sizes. A task is read only to make up for something, or if it is small and may save requests."""
    sizes = {}
    for event in lease.events:
        if stored := event.stored:
            sizes[stored.body] = event.size - stored.task_size
            if stored.task and (needs_tasks or (lease.delivery.catching_up and stored.task_size <= LARGE_BYTES)):
                sizes[stored.task] = stored.task_size
    return sizes
