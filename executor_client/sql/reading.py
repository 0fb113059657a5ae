"""Reads a queue's oldest events for a lease. It takes no lock: `begin` finds out if the queue has changed since."""

from dataclasses import dataclass
from typing import Any

from executor_client.delivery.events import Event, Stored
from executor_client.delivery.store import WINDOW_BYTES, WINDOW_EVENTS
from executor_client.sql import payloads, statements
from executor_client.sql.database import Database
from executor_client.sql.encoding import event_of
from executor_client.sql.payloads import LARGE_BYTES, Payload
from executor_client.sql.sealing import Keyring
from executor_client.sql.transaction import Row


@dataclass(repr=False)
class Reading:
    """Its methods raise Unreadable for an event whose key is missing."""

    database: Database
    keyring: Keyring
    row: Row
    needs_tasks: bool
    """Whether the callback is sent the whole task in any case."""

    async def oldest(self, head: Any) -> list[Event]:
        found = {}
        if head["payload_key_id"]:
            found[head["payload"]] = Payload(head["payload"], head["payload_key_id"], head["payload_ciphertext"])
        return await self._opened([event_of(head)], found, task_bytes=0)

    async def window(self) -> list[Event]:
        """Through the first end or interruption, within bounds, and with all of the open delivery."""
        events, size, needed = [], 0, max(self.row.queue.in_use, default=0)
        for event in map(event_of, await self.database.fetch(statements.OLDEST_EVENTS, self.row.id, WINDOW_EVENTS)):
            events.append(event)
            size += event.size
            if event.position >= needed and (event.must_deliver or size > WINDOW_BYTES):
                break
        return await self._opened(events, {}, task_bytes=LARGE_BYTES)

    async def _opened(self, events: list[Event], found: dict[bytes, Payload], task_bytes: int) -> list[Event]:
        sizes = {}
        for event in events:
            if stored := event.stored:
                sizes[stored.body] = event.size - stored.task_size
                if stored.task and (stored.task_size <= task_bytes or self._needs_task(event)):
                    sizes[stored.task] = stored.task_size
        found |= await payloads.fetch(self.database, sizes.keys() - found.keys(), sum(sizes.values()))
        return [self._with_contents(event, event.stored, found) for event in events if event.stored]

    def _needs_task(self, event: Event) -> bool:
        """A large task is read only to make up for something."""
        queue, tried = self.row.queue, self.row.queue.delivery
        may_overtake = tried is not None and (tried.receiver.gap > 0 or event.position not in queue.in_use)
        return self.needs_tasks or queue.receiver.gap > 0 or may_overtake

    def _with_contents(self, stub: Event, stored: Stored, found: dict[bytes, Payload]) -> Event:
        task_id = self.row.callback.key.task_id
        if not (events := payloads.opened(self.keyring, task_id, found.get(stored.body))):
            return stub._replace(recoverable=True, has_content=True)  # it stands for content that is missing
        tasks = payloads.opened(self.keyring, task_id, found.get(stored.task or b""))
        task = tasks[0].body if tasks else events[0].task
        return events[0]._replace(size=stub.size, task=task, position=stub.position, stored=stored)
