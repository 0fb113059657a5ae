"""Empties one callback's queue, an event at a time.

Invariants: a slot is held for an attempt and never for a wait. Inside the slot the callback is read from the store
and judged again, so a delete or an update on any replica counts from the next attempt. A store outage uses up
no attempt. Every event that leaves the queue is reported.
"""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery import retry
from executor_client.delivery.backlog import Backlog, Entry, Queue
from executor_client.delivery.slots import Slots
from executor_client.headers import DELIVERY_ID, secret_headers
from executor_client.limits import Limits
from executor_client.outcome import AttemptFailed, Outcome
from executor_client.report import Report, Reporter, Stage, log_bug
from executor_client.store import Callback, CallbackStore, StoreUnavailable
from executor_client.transport.pinned import PinnedTransport, Reply
from netpolicy.core.verdict import CallbackRejected, check_url, parse_url


@dataclass(repr=False)
class Courier:
    policy: CurrentPolicy
    limits: Limits
    store: CallbackStore
    transport: PinnedTransport
    backlog: Backlog
    slots: Slots
    report: Reporter

    async def run(self, queue: Queue, url: str, task_slots: asyncio.Semaphore) -> None:
        """`url` is the callback's when it was last read. It decides only whose turn to wait for."""
        host, clock = _host(url), asyncio.get_running_loop().time
        while queue.entries:
            async with task_slots:
                slot, seconds, pause = await self.slots.acquire(host), None, 0.0
                try:
                    callback = await self.store.get(queue.key)
                    if callback is None:
                        self.abandon(queue, Outcome.DELETED)
                    elif callback.url == url and queue.entries:
                        started = clock()
                        pause = await self._attempt(callback, self.backlog.begin(queue))
                        seconds = clock() - started
                except StoreUnavailable:
                    self.report(Report("retry", Outcome.STORE_UNAVAILABLE, queue.key.task_id, queue.key.config_id))
                    callback, pause = None, retry.pause(self.limits, 1)
                finally:
                    self.slots.release(host, slot, seconds)
            if callback and callback.url != url:
                url, host = callback.url, _host(callback.url)
            if pause:
                await asyncio.sleep(pause)

    def abandon(self, queue: Queue, outcome: Outcome) -> None:
        while queue.entries:
            self.backlog.remove(entry := queue.entries[0])
            self._report("delivery", outcome, entry)

    async def _attempt(self, callback: Callback, entry: Entry) -> float:
        """The seconds to wait before the queue's next attempt."""
        category, reply = await self._send(callback, entry)
        if category in retry.TRANSIENT and entry.attempts < self.limits.attempts:
            self._report("retry", category, entry, reply)
            return retry.pause(self.limits, entry.attempts, reply.retry_after if reply else None)
        self.backlog.remove(entry)
        self._report("delivery", category, entry, reply)
        return 0

    async def _send(self, callback: Callback, entry: Entry) -> tuple[StrEnum, Reply | None]:
        entry.attempts += 1
        entry.delivery_id = entry.delivery_id or secrets.token_hex(16).encode()
        try:
            url = check_url(callback.url, self.policy())
            headers = [(DELIVERY_ID, entry.delivery_id), *secret_headers(callback)]
            reply = await self.transport.post(url, headers, entry.event.render(callback.version))
        except CallbackRejected as denial:
            return denial.category, None
        except AttemptFailed as failure:
            return failure.outcome, None
        except Exception as error:
            log_bug("an attempt", error)
            return Outcome.INTERNAL_ERROR, None
        return retry.outcome_of(reply.status), reply

    def _report(self, stage: Stage, category: StrEnum, entry: Entry, reply: Reply | None = None) -> None:
        key = entry.queue.key
        self.report(
            Report(stage, category, key.task_id, key.config_id, entry.attempts, reply.status if reply else None)
        )


def _host(url: str) -> str:
    with suppress(CallbackRejected):  # the attempt will refuse it
        return parse_url(url).host
    return ""
