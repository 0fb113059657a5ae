"""One write to the database, for everything that this process has to record.

A round saves the progress of held queues, adds events, takes leases and gives them back, in one transaction. On
PostgreSQL, most rounds take a `shortcut`.

A lease is a `holder` and a `due_at`. Each save renews it, and once it has run out any process may take the queue.

Invariants: a round reads holds and never changes one, so it can be run again. It writes only to queues whose lease is
still its own, but for adding events. After a save, a lease outlasts the longest attempt.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.delivery.events import Event, Resent, body_digest
from executor_client.delivery.outbox import Addition, Failure
from executor_client.outcome import Outcome
from executor_client.sql.errors import Unreadable
from executor_client.sql.outbox.encoding import (
    Bookmark,
    event_place,
    failure_place,
    read_bookmark,
    read_events,
    write_bookmark,
)
from executor_client.sql.outbox.hold import Hold, Leaving, first_position
from executor_client.sql.outbox.tables import events
from executor_client.sql.outbox.transaction import Queue, Transaction
from executor_client.sql.sealing import Keyring, Sealed
from executor_client.store import Callback, Key

log = logging.getLogger("executor_client.sql")

LEASE_SECONDS = 25
UNREADABLE_SECONDS = 60  # for which a queue is set aside if its callback or an event cannot be decrypted
RENEW_UNDER_SECONDS = 21  # an unchanged `due_at` spares the database its index
_AFTER_SHEDDING = 15 / 16


class Writer(NamedTuple):
    """This process."""

    id: str
    sender: str
    keyring: Keyring
    most_events: int
    """For one queue, as is `most_bytes`."""
    most_bytes: int
    has_room_for: Callable[[str], bool]
    """Whether it may hold one more queue of this caller's."""


class Save(NamedTuple):
    """A hold as it was when the round began."""

    hold: Hold
    bookmark: Bookmark
    done_through: int
    failures: Sequence[Failure]
    leaving: Leaving | None
    is_tidy: bool
    """If not, the events that are done are deleted."""


class Held(NamedTuple):
    """A queue that is this process's after the round."""

    callback: Callback
    sealed_callback: bytes
    last_position: int
    dropped: int
    newly_leased: Queue | None = None


@dataclass(repr=False)
class Result:
    held: dict[bytes, Held] = field(default_factory=dict)
    appended: dict[bytes, list[Event]] = field(default_factory=dict)
    shed: dict[bytes, list[int]] = field(default_factory=dict)
    losses: list[tuple[Outcome, Key, Event]] = field(default_factory=list)


@dataclass(repr=False)
class Round:
    writer: Writer
    fence: int
    saves: Mapping[bytes, Save]
    additions: Mapping[bytes, Addition]
    offers: Sequence[bytes]
    """Queues that were due a moment ago."""

    async def run(self, connection: AsyncConnection) -> Result:
        writer, transaction, result = self.writer, Transaction(connection, self.writer.keyring), Result()
        new = {each: addition.callback.key for each, addition in self.additions.items() if each not in self.saves}
        await transaction.create([Queue(each, writer.sender, _caller(writer, key)) for each, key in new.items()])
        await transaction.lock({*self.saves, *self.additions, *self.offers})
        for queue in transaction.queues.values():
            save = self.saves.get(queue.id) if queue.holder == writer.id and queue.fence <= self.fence else None
            if save:
                _save(transaction, queue, save)
            if not (sealed := transaction.callbacks.get(queue.id)):
                await self._discard(transaction, queue, result)
                continue
            if addition := self.additions.get(queue.id):
                await self._add(transaction, queue, addition, result)
            has_refilled = save and save.leaving and save.leaving.if_empty and queue.done_through < queue.last_position
            if save and save.leaving and not has_refilled:
                _release(transaction, queue, save.leaving)
            elif save or self._may_take(transaction, queue):
                self._lease(transaction, queue, sealed, save, result)
        await transaction.write()
        return result

    def _may_take(self, transaction: Transaction, queue: Queue) -> bool:
        if queue.due_at is None or queue.sender != self.writer.sender or not self.writer.has_room_for(queue.caller):
            return False
        # The second is a lease that was taken in a round whose answer was lost.
        return queue.due_at <= transaction.now or (queue.holder == self.writer.id and queue.fence <= self.fence)

    def _lease(self, transaction: Transaction, queue: Queue, sealed: Sealed, save: Save | None, result: Result) -> None:
        try:
            is_known = save and save.hold.sealed_callback == sealed.ciphertext
            callback = save.hold.callback if save and is_known else self.writer.keyring.open(sealed)
        except Unreadable as error:
            log.error("%s; its events are kept, but not delivered by this process", str(error))
            _release(transaction, queue, Leaving(UNREADABLE_SECONDS))
            return
        if not save or (queue.due_at or 0) < transaction.now + RENEW_UNDER_SECONDS:
            queue.due_at = transaction.now + LEASE_SECONDS
        queue.holder, queue.fence, queue.parked_at, queue.waits_for = self.writer.id, self.fence, None, None
        result.held[queue.id] = Held(
            callback, sealed.ciphertext, queue.last_position, queue.dropped, None if save else queue
        )

    async def _add(self, transaction: Transaction, queue: Queue, addition: Addition, result: Result) -> None:
        writer, key = self.writer, addition.callback.key
        fresh = self._not_yet_stored(queue, addition)
        if len(fresh) == len(addition.events):
            queue.dropped += addition.dropped
        if not fresh:
            return
        queue.sender, queue.added_by, queue.last_added = writer.sender, writer.id, fresh[-1].id
        if addition.latest_only:
            transaction.delete_progress(queue, after=max(read_bookmark(queue.progress).progress.in_use, default=0))
            fresh = [event for event in fresh if event.is_kept or event is fresh[-1]]
        result.appended[queue.id] = [transaction.append(queue, key, event) for event in fresh]
        if queue.events > writer.most_events or queue.size > writer.most_bytes:
            await self._shed(transaction, queue, key, result)

    def _not_yet_stored(self, queue: Queue, addition: Addition) -> list[Event]:
        stored = queue.last_added if queue.added_by == self.writer.id else 0
        return [event for event in addition.events if event.id > stored]

    async def _shed(self, transaction: Transaction, queue: Queue, key: Key, result: Result) -> None:
        """Count what really waits. If that is too much, the oldest go, but for ends, interruptions and what is open."""
        bookmark = read_bookmark(queue.progress)
        waiting = [stub for stub in await transaction.waiting(queue) if stub.position not in bookmark.done]
        queue.events, queue.size = len(waiting), sum(stub.size for stub in waiting)
        if queue.events <= self.writer.most_events and queue.size <= self.writer.most_bytes:
            return
        most_events = self.writer.most_events - self.writer.most_events // 16
        in_use, shed = set(bookmark.progress.in_use), result.shed.setdefault(queue.id, [])
        for position, size, event in waiting:
            if queue.events <= most_events and queue.size <= self.writer.most_bytes * _AFTER_SHEDDING:
                break
            if not event.is_kept and position not in in_use:
                queue.events, queue.size, queue.dropped = queue.events - 1, queue.size - size, queue.dropped + 1
                shed.append(position)
                result.losses.append((Outcome.OVERFLOW, key, event))
        await transaction.delete(queue, shed)

    async def _discard(self, transaction: Transaction, queue: Queue, result: Result) -> None:
        """Its callback has been deleted."""
        bookmark, addition = read_bookmark(queue.progress), self.additions.get(queue.id)
        lost = [stub.event for stub in await transaction.waiting(queue) if stub.position not in bookmark.done]
        key = addition.callback.key if addition else await self._key_of(transaction, queue)
        lost += self._not_yet_stored(queue, addition) if addition else ()
        result.losses += [(Outcome.DELETED, key, event) for event in lost]
        queue.done_through, queue.progress = queue.last_position, ""
        transaction.delete_done(queue)
        _release(transaction, queue, Leaving())

    async def _key_of(self, transaction: Transaction, queue: Queue) -> Key:
        if save := self.saves.get(queue.id):
            return save.hold.callback.key
        for row in await transaction.connection.execute(select(events).where(events.c.queue == queue.id).limit(1)):
            try:
                place = event_place(row.queue, row.position)
                return read_events(self.writer.keyring.decrypt(row.key_id, row.ciphertext, place))[0]
            except Unreadable:
                break
        return Key("", "")


def _caller(writer: Writer, key: Key) -> str:
    return writer.keyring.digest("caller", key.owner, key.instance)


def _save(transaction: Transaction, queue: Queue, save: Save) -> None:
    queue.progress, queue.done_through = write_bookmark(save.bookmark), save.done_through
    if not save.is_tidy:
        transaction.delete_done(queue)
    for delivery, body, lost, category, status in save.failures:
        first = delivery.id, delivery.sequence, body_digest(body)
        transaction.keep_failure(
            queue,
            save.hold.callback.key,
            [event._replace(resent=Resent(first_position(event), *first)) for event in lost],
            failure_place(queue.id, delivery.id),
            delivery_id=delivery.id,
            position=first_position(lost[-1]),
            category=str(category),
            status=status,
            attempts=delivery.attempts,
        )


def _release(transaction: Transaction, queue: Queue, leaving: Leaving) -> None:
    is_empty = queue.done_through == queue.last_position
    queue.holder, queue.fence, queue.due_at = "", 0, None if is_empty else transaction.now + leaving.seconds
    queue.parked_at, queue.waits_for = (transaction.now, leaving.waits_for) if leaving.waits_for else (None, None)
