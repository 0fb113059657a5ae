"""The callbacks and their queues in a database, which is their only state.

Any replica appends to a queue, and any replica may deliver it. A replica holds a queue's lease only from `begin` to
`settle`, so its order holds across replicas. If the holder dies, the lease runs out. The replica that makes a queue due
goes to work on it at once, and every replica looks for due queues once a second.

Invariants: nothing is cached, so what one replica writes holds on all once the call returns. An attempt starts only
after a commit that counted it and found the callback unchanged. So a crash repeats at most one request for each
callback, under the same id. A row that cannot be decrypted is reported, harms no other, and is kept.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from executor_client.core.callbacks import Callback, IdTaken, Key, StoreUnavailable
from executor_client.core.limits import DEFAULTS, STORED_BYTES, STORED_EVENTS
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import ENCODINGS
from executor_client.delivery.events import Event
from executor_client.delivery.queue import Delivery, Queue, Settlement, State
from executor_client.delivery.shedding import CROWDED, after_shedding, oldest_first
from executor_client.delivery.store import CallbackStatus, Client, Due, Lease, Store, due_of, status_of
from executor_client.sql import failures, reading, statements
from executor_client.sql.batcher import BATCH, Batcher
from executor_client.sql.buffer import Buffer, Written
from executor_client.sql.database import Database
from executor_client.sql.errors import Outage, Unreadable
from executor_client.sql.payloads import LARGE_BYTES, NewPayloads
from executor_client.sql.sealing import Keyring, row_ids, task_digest
from executor_client.sql.transaction import Row, Transaction

log = logging.getLogger("executor_client.sql")

POLL_SECONDS = 1
DUE_AT_ONCE = 2048
_UNREADABLE_SECONDS = 60  # for which a queue is set aside if its callback or an event cannot be decrypted
_CLOSING_SECONDS = 3


class Effects(NamedTuple):
    """Of a change, for after its commit."""

    due: list[Due | None]
    losses: list[tuple[Outcome, Key, Event]]


class SqlQueues(Store):
    def __init__(self, url: str, keys: str | Sequence[str], agent: str) -> None:
        super().__init__()
        self._keyring = Keyring(keys)
        self._database = Database(url)
        self._change = Batcher(self._database, self._keyring)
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

        async def put(transaction: Transaction) -> Effects | type[IdTaken] | None:
            earlier = self._find(transaction, key)
            if not earlier or earlier.finished_at is not None:
                if sum(row.finished_at is None for row in self._ours(transaction, task)) >= limit:
                    return None
            elif not may_move and any(each.url != callback.url for _, each in self._readable(key.task_id, [earlier])):
                return IdTaken
            row = transaction.put(self._keyring.seal(callback, earlier.id if earlier else row_ids(key, self._agent)[0]))
            row.sender, row.caller = row.sender or self._sender, self._keyring.digest("caller", *key.caller)
            row.queue.on_registered(transaction.now)
            transaction.save(row)
            return Effects([due_of(callback, row.queue, transaction.now)], [])

        await self._buffer.write_now(key.task_id)  # a callback gets what is published after it
        if isinstance(effects := await self._change(task, put), type):
            raise IdTaken
        if effects:
            self._buffer.on_registered(key)
            self._apply(effects)
        return effects is not None

    async def get(self, key: Key) -> Callback | None:
        found = await self._database.fetch(statements.WITH_IDS, [*row_ids(key, self._agent)])
        return next((row.callback for columns in found if self._is_ours(row := Row(columns, self._keyring))), None)

    async def list(self, task_id: str) -> Sequence[Callback]:
        return [callback for _, callback in self._readable(task_id, await self._read_task(task_id))]

    async def delete(self, key: Key) -> None:
        async def delete(transaction: Transaction) -> Effects:
            row = self._find(transaction, key)
            return await self._delete(transaction, [row] if row else [])

        self._apply(await self._change(task_digest(key.task_id), delete))

    async def erase(self, task_id: str) -> None:
        self._buffer.discard(task_id)
        task = task_digest(task_id)
        self._apply(
            await self._change(task, lambda transaction: self._delete(transaction, self._ours(transaction, task)))
        )

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        """An agent with a name sees its own callbacks, and one without sees all."""
        await self._buffer.write_now(task_id)
        found = await self._database.fetch(statements.OF_TASKS, [task_digest(task_id)])
        rows, statuses = [Row(each, self._keyring) for each in found], []
        for row, callback in self._readable(task_id, [row for row in rows if not self._agent or self._is_ours(row)]):
            stored = await self._database.fetch(statements.FAILURES_OF, row.id)
            failed = [failures.described(callback.key, each) for each in stored]
            statuses.append(status_of(callback.key, row.queue, self._database.now(), failed))
        return sorted(statuses, key=lambda status: status.config_id)

    # For publishers

    def append(self, task_id: str, event: Event) -> None:
        self._buffer.add(task_id, event)

    async def stored(self, task_id: str) -> None:
        await self._buffer.stored(task_id)

    async def has_room(self, task_id: str, size: int) -> bool:
        if self._database.down_since is not None:
            return True
        if self._backlog.is_long(Key(task_id, "")):
            return False
        with suppress(Outage):
            return not self._buffer.is_crowded(task_id) or not self._holds_back(await self._read_task(task_id))
        return True

    async def _write(self, task_id: str, events: Sequence[Event], lost: int) -> Written:
        payloads = NewPayloads(self._keyring, task_id)
        append = partial(self._append, task_id, events, lost, payloads)
        size = min(sum(event.size for event in events), LARGE_BYTES)
        while not (appended := await self._change(task_digest(task_id), append, size)):
            await payloads.write_large(self._database)
        self._apply(appended[0])
        return appended[1]

    async def _append(
        self, task_id: str, events: Sequence[Event], lost: int, payloads: NewPayloads, transaction: Transaction
    ) -> tuple[Effects, Written] | None:
        """None, and no change, if there are large payloads to write first."""
        effects, now, plans = Effects([], []), transaction.now, []
        live = [row for row in self._ours(transaction, task_digest(task_id)) if row.finished_at is None]
        for row, callback in self._readable(task_id, live):
            queue, added = row.queue.copy(), []
            supersedes = self._supersedes(callback, queue, now)
            for event in [event for event in events if queue.is_news(self._publisher, event)]:
                queue.sequence += lost if event is events[0] else 0
                if isinstance(own := self._fan_out(event, callback, queue), Outcome):
                    effects.losses.append((own, callback.key, event))
                elif own:
                    added.append(payloads.seal(own))
                    queue.add(added[-1], now)
            plans.append((row, queue, added, supersedes))
        if payloads.are_large:
            return None
        transaction.add_payloads(payloads.unwritten)
        for row, queue, added, supersedes in plans:
            row.queue = queue
            for event in added:
                transaction.add(row, event)
            if added:
                row.sender, queue.signer = self._sender, self._signer
                await self._make_room(transaction, row, effects, supersedes=supersedes)
                effects.due.append(due_of(row.callback, queue, now))
            transaction.save(row)
        callers = [row.callback.key.caller for row, queue, *_ in plans if not queue.has_ended]
        return effects, Written(next(iter(callers), None), self._holds_back(live))

    async def _make_room(self, transaction: Transaction, row: Row, effects: Effects, *, supersedes: bool) -> None:
        queue = row.queue
        if supersedes:
            *earlier, _ = await transaction.waiting(row)
            old = [event for event in earlier if event.is_replaceable and event.position not in queue.in_use]
            transaction.remove(row, old)
            queue.remove(old)
        if queue.waiting > self._most_events or queue.size > self._most_bytes:
            excess = queue.waiting - after_shedding(self._most_events), queue.size - after_shedding(self._most_bytes)
            self._drop(transaction, row, oldest_first(await transaction.waiting(row), queue.in_use, *excess), effects)
        if queue.size > STORED_BYTES:
            await self._shed(transaction, row, queue.size - after_shedding(STORED_BYTES), effects, sparing=1)

    async def _shed(self, transaction: Transaction, row: Row, size: int, effects: Effects, *, sparing: int) -> None:
        """Be rid of this many bytes: progress first, and not the last `sparing` events, or those being sent."""
        waiting, going = await transaction.waiting(row), []
        for event in sorted(waiting[: len(waiting) - sparing], key=lambda event: event.must_deliver):
            if size > 0 and not (row.queue.lease and event.position in row.queue.in_use):
                going.append(event)
                size -= event.size
        self._drop(transaction, row, going, effects)

    def _drop(self, transaction: Transaction, row: Row, events: Sequence[Event], effects: Effects) -> None:
        transaction.remove(row, events)
        row.queue.drop(events, transaction.now)
        effects.losses.extend((Outcome.OVERFLOW, _key_of(row), event) for event in events if not event.is_replaceable)

    def _is_long(self, queue: Queue) -> bool:
        return queue.waiting >= CROWDED * self._most_events or queue.size >= CROWDED * self._most_bytes

    def _holds_back(self, rows: Sequence[Row]) -> bool:
        return any(self._is_long(row.queue) and not row.queue.is_stuck for row in rows)

    # For the worker

    async def lease(self, key: Key, *, reading_ahead: bool) -> Lease | Due | None:
        ids = row_ids(key, self._agent)
        if not (found := await self._database.fetch(statements.HEAD, *ids, self._sender, LARGE_BYTES)):
            return None
        row = Row(found[0], self._keyring)
        try:
            if row.queue.state(now := self._database.now()) is not State.DUE:
                return due_of(row.callback, row.queue, now)
            whole = self._client.composer.wants_latest_only(row.callback)
            read = reading.Reading(self._database, self._keyring, row, needs_tasks=whole)
            events = await (read.window() if reading_ahead else read.oldest(found[0]))
        except Unreadable as error:
            await self._set_aside(row, error)
            return None
        self._check_signer(row.queue)
        return (
            Lease(secrets.token_hex(8), row.callback, row.queue, events, self._is_long(row.queue)) if events else None
        )

    async def begin(self, lease: Lease, delivery: Delivery | None) -> bool:
        async def begin(transaction: Transaction) -> bool:
            row = self._find(transaction, key)
            if not row or not row.queue.begin(lease.queue.revision, lease.id, delivery, transaction.now):
                return False
            transaction.save(row)
            return True

        self._leases[lease.id] = key = lease.callback.key
        if not (has_begun := await self._change(task_digest(key.task_id), begin)):
            del self._leases[lease.id]
        return has_begun

    async def settle(self, lease: Lease, settlement: Settlement) -> Due | None:
        async def settle(transaction: Transaction) -> Due | None:
            if not (row := self._find(transaction, key)):
                return None
            if row.queue.release(lease.id, transaction.now):
                row.queue.settle(lease.queue, settlement, transaction.now)
                row.waits_for = self._keyring.digest("place", settlement.waits_for) if settlement.wait else None
                transaction.remove(row, settlement.done)
                for failure in settlement.failures:
                    transaction.add_failure(row, failure)
                transaction.save(row)
            return due_of(lease.callback, row.queue, transaction.now)

        key = lease.callback.key
        # If a success is forgotten, its request is repeated under the same id, as after any crash.
        due = await self._change(task_digest(key.task_id), settle, must_last=not settlement.was_delivered)
        self._leases.pop(lease.id, None)
        return due

    def on_success(self, places: Sequence[str], started: float) -> None:
        """They are looked for with the next poll."""
        for place in places:
            self._successes[place] = started

    async def poll(self) -> None:
        await self._end_waits()
        if self._takes_over:
            soon = self._database.now() + POLL_SECONDS
            for columns in await self._database.fetch(
                statements.DUE, soon, self._sender, [*self._keyring.ids], DUE_AT_ONCE
            ):
                row = Row(columns, self._keyring)
                try:
                    self._apply(Effects([due_of(row.callback, row.queue, self._database.now())], []))
                except Unreadable as error:
                    await self._set_aside(row, error)

    async def _end_waits(self) -> None:
        successes, self._successes = self._successes, {}
        offset = self._database.now() - asyncio.get_running_loop().time()
        started = {self._keyring.digest("place", place): time + offset for place, time in successes.items()}
        places = [*started]
        for first in range(0, len(places), BATCH):
            found = await self._database.fetch(statements.WAITING_FOR, places[first : first + BATCH])
            await self.hurry([row for row in found if row["changed_at"] < started[row["waits_for"]]])

    async def hurry(self, found: Sequence[Any]) -> None:
        """Make these rows due now, unless they have changed since they were found."""

        async def hurry(columns: Any, transaction: Transaction) -> None:
            if (row := transaction.find(columns["task"], [columns["id"]])) and row.changed_at == columns["changed_at"]:
                row.queue.due_at = row.queue.due_at and transaction.now
                transaction.save(row)

        await asyncio.gather(*(self._change(columns["task"], partial(hurry, columns)) for columns in found))

    async def _set_aside(self, unreadable: Row, error: Unreadable) -> None:
        async def set_aside(transaction: Transaction) -> None:
            if (row := transaction.find(unreadable.sealed.task, [unreadable.id])) and row.queue.due_at is not None:
                row.queue.due_at = transaction.now + _UNREADABLE_SECONDS
                transaction.save(row)

        log.error("task %.256r: %s; it is kept, and holds up its callback", _key_of(unreadable).task_id, str(error))
        await self._change(unreadable.sealed.task, set_aside)

    def _check_signer(self, queue: Queue) -> None:
        if queue.signer not in (None, self._signer) and not self._has_told_of_signer:
            self._has_told_of_signer = True
            log.error(
                "this process delivers events that were stored under another signer; if different agents share this "
                "database, give each a name with SqlStore(..., agent=...)"
            )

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
        """Without the database, the leases run out."""

        async def release(lease: str, key: Key, transaction: Transaction) -> None:
            if (row := self._find(transaction, key)) and row.queue.release(lease, transaction.now):
                transaction.save(row)

        leases, self._leases = self._leases, {}
        releases = [self._change(task_digest(key.task_id), partial(release, each, key)) for each, key in leases.items()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSING_SECONDS):
                await asyncio.gather(self._buffer.flush(), *releases, return_exceptions=True)

    def abandon(self) -> int:
        return self._buffer.abandon()

    # Rows

    def _is_ours(self, row: Row) -> bool:
        """A row without a sender was stored before agents were kept apart, and has had no event since."""
        return not row.sender or row.sender in self._senders.values()

    def _ours(self, transaction: Transaction, task: bytes) -> Sequence[Row]:
        return [row for row in transaction.rows[task] if self._is_ours(row)]

    def _find(self, transaction: Transaction, key: Key) -> Row | None:
        ids = row_ids(key, self._agent)
        return next(
            (row for row in transaction.rows[task_digest(key.task_id)] if row.id in ids and self._is_ours(row)), None
        )

    async def _read_task(self, task_id: str) -> Sequence[Row]:
        found = await self._database.fetch(statements.OF_TASKS, [task_digest(task_id)])
        return [row for columns in found if self._is_ours(row := Row(columns, self._keyring))]

    def _readable(self, task_id: str, rows: Sequence[Row]) -> Iterator[tuple[Row, Callback]]:
        for row in rows:
            try:
                yield row, row.callback
            except Unreadable as error:
                log.error("task %.256r: %s; it is kept, but gets no events from this process", task_id, str(error))

    async def _delete(self, transaction: Transaction, rows: Sequence[Row]) -> Effects:
        effects = Effects([], [])
        for row in rows:
            being_sent = row.queue.in_use if row.queue.state(transaction.now) is State.LEASED else ()
            events = [event for event in await transaction.delete(row) if event.position not in being_sent]
            effects.losses.extend((Outcome.DELETED, _key_of(row), event) for event in events)
        return effects

    def _apply(self, effects: Effects) -> None:
        for due in effects.due:
            if due and due.seconds <= POLL_SECONDS and self._client is not self._nobody:
                self._announce(due)
        for loss in effects.losses:
            self._report_lost(*loss)


def _key_of(row: Row) -> Key:
    with suppress(StoreUnavailable):
        return row.callback.key
    return Key("", "")
