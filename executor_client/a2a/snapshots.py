"""Reads a task as it now stands, and says which events that includes.

A snapshot that stands for events must hold all of them and none after them, or a receiver would append a chunk twice.
So the task store is read only between a push and the next save. A task that is never still hands over the very Task
that it saves next.
"""

import asyncio
from contextlib import suppress

from a2a.server.cluster import VersionedTaskStore
from a2a.types import Task

from executor_client.a2a.tracker import Record, Snapshot, State
from executor_client.report import log_bug
from executor_client.store import StoreUnavailable

_READ_SECONDS = 5
_PUSH_SECONDS = 0.25
_OUTAGE_SECONDS = 60  # after which an event goes without the snapshot that it needs


class Snapshots:
    def __init__(self, tasks: VersionedTaskStore) -> None:
        self._tasks = tasks
        self._failing_since: float | None = None
        self._failed_at = float("-inf")

    async def if_easy(self, record: Record | None) -> Snapshot | None:
        """An exact one, for a request that can do without."""
        if not record or asyncio.get_running_loop().time() - self._failed_at < _READ_SECONDS:
            return None
        with suppress(StoreUnavailable):
            return await self._exact(record)
        return None

    async def needed(self, record: Record | None) -> Snapshot | None:
        """An exact one if possible. None if the task is gone. StoreUnavailable if it is worth waiting for."""
        if not record:
            return None
        try:
            if exact := await self._exact(record):
                return exact
            task = await self._read(record)
        except StoreUnavailable:
            if self._failed_at - (self._failing_since or 0) < _OUTAGE_SECONDS:
                raise
            return None
        return Snapshot(task, 0, record.barrier) if task else None

    async def _exact(self, record: Record) -> Snapshot | None:
        for _ in range(3):
            if _is_changing(record):
                if handed_over := await _next_push(record):
                    return handed_over
                if _is_changing(record):
                    return None
            before = record.saves_begun, record.last_event
            task = await self._read(record)
            if (record.saves_begun, record.last_event) == before:
                return Snapshot(task, record.last_event, record.barrier) if task else None
        return None

    async def _read(self, record: Record) -> Task | None:
        if record.context is None:
            return None
        try:
            async with asyncio.timeout(_READ_SECONDS):
                stored = await self._tasks.get(record.id, record.context)
        except Exception as error:
            now = asyncio.get_running_loop().time()
            if self._failing_since is None or now - self._failed_at > _OUTAGE_SECONDS:
                log_bug("the task store's get", error)
                self._failing_since = now
            self._failed_at = now
            raise StoreUnavailable from None
        self._failing_since = None
        return stored.task if stored else None


def _is_changing(record: Record) -> bool:
    return record.saves_running > 0 or record.state is State.SAVED


async def _next_push(record: Record) -> Snapshot | None:
    loop = asyncio.get_running_loop()
    pushed: asyncio.Future[Snapshot | None] = loop.create_future()
    record.readers += (pushed,)
    try:
        async with asyncio.timeout_at((loop.time() if record.saves_running else record.saved_at) + _PUSH_SECONDS):
            return await pushed
    except TimeoutError:
        return None
    finally:
        record.readers = tuple(each for each in record.readers if each is not pushed)
