"""Where callbacks are kept: the interface, and the store of a single process.

Invariants: a callback's key holds its task, instance and owner, so no config id reaches anyone else's callback.
The cap is decided inside `put`, atomically. A store judges nothing else: the registry authorizes before it calls,
and the dispatcher reads the store again, and checks the URL again, before every attempt.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, Self

from netpolicy.core.errors import GuardError


class Key(NamedTuple):
    """What identifies a callback. Any part but the task id may be empty."""

    task_id: str
    config_id: str
    owner: str = ""
    instance: str = ""


@dataclass(frozen=True, slots=True)
class Callback:
    """A registration. The fields that the repr leaves out are never logged, and are encrypted if kept on disk."""

    key: Key
    url: str = field(repr=False)
    token: str = field(default="", repr=False)
    scheme: str = field(default="", repr=False)
    credentials: str = field(default="", repr=False)
    version: str = ""
    """The protocol version of the client that registered it, which decides the body that it is sent."""
    finished: bool = False
    """Set by the store, in `finish`. Callers no longer see it, but events that are already queued still go to it."""


class StoreUnavailable(GuardError):
    """The store cannot answer now. Neither the message nor the exception chain holds anything that was stored."""

    def __init__(self, reason: str = "the callback store is unavailable; try again") -> None:
        super().__init__(reason)


class CallbackStore(ABC):
    """Entered once, before its first use. Every method may raise StoreUnavailable, and is safe to call again.

    A method may be cancelled. It may queue behind other calls, but raises within seconds if the store is not answering.
    """

    shared: bool = False
    """Whether other processes see the same callbacks, and so may register one at any time."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    @abstractmethod
    async def put(self, callback: Callback, limit: int) -> bool:
        """Add a callback, or replace the one with its key. False, and no change, if that gives a task over `limit`."""

    @abstractmethod
    async def get(self, key: Key) -> Callback | None:
        """The callback as it is now, never from a cache."""

    @abstractmethod
    async def list(self, task_id: str) -> Sequence[Callback]:
        """A task's callbacks, of every owner and instance, in any order."""

    @abstractmethod
    async def delete(self, key: Key) -> None:
        """Remove a callback at once, if it is there."""

    @abstractmethod
    async def finish(self, task_id: str) -> None:
        """The task has ended, and this process has nothing more to send for it.

        Other replicas may still have events queued. So a store that replicas share marks the task's callbacks
        `finished`, and prunes them by itself once those queues have had time to empty. Any other store removes them.
        """


def is_lifetime(value: object) -> bool:
    return isinstance(value, timedelta) and value >= timedelta(seconds=1)


def log_expired(number: int) -> None:
    if number:
        logging.getLogger("executor_client").warning("%d callbacks expired before their tasks ended", number)


class MemoryStore(CallbackStore):
    """For one process. No method awaits, which makes each atomic.

    `expire_after` is how long a callback outlives its last registration if its task does not end: by default, for ever.
    """

    def __init__(self, *, expire_after: timedelta | None = None) -> None:
        if expire_after is not None and not is_lifetime(expire_after):
            raise ValueError("expire_after must be a timedelta of at least one second, or None")
        self._expire_after = expire_after
        self._tasks: dict[str, dict[Key, Callback]] = {}
        self._expiries: OrderedDict[Key, float] = OrderedDict()  # the earliest first

    async def put(self, callback: Callback, limit: int) -> bool:
        callbacks = self._unexpired(callback.key.task_id)
        if callback.key not in callbacks and len(callbacks) >= limit:
            return False
        self._tasks[callback.key.task_id] = callbacks | {callback.key: callback}
        if self._expire_after:
            self._expiries[callback.key] = asyncio.get_running_loop().time() + self._expire_after.total_seconds()
            self._expiries.move_to_end(callback.key)
        return True

    async def get(self, key: Key) -> Callback | None:
        return self._unexpired(key.task_id).get(key)

    async def list(self, task_id: str) -> Sequence[Callback]:
        return tuple(self._unexpired(task_id).values())

    async def delete(self, key: Key) -> None:
        self._remove(key)

    async def finish(self, task_id: str) -> None:
        for key in self._tasks.pop(task_id, {}):
            self._expiries.pop(key, None)

    def _unexpired(self, task_id: str) -> dict[Key, Callback]:
        """One task's callbacks, once every task's expired ones are removed."""
        if before := len(self._expiries):
            now = asyncio.get_running_loop().time()
            while self._expiries and self._expiries[earliest := next(iter(self._expiries))] <= now:
                self._remove(earliest)
            log_expired(before - len(self._expiries))
        return self._tasks.get(task_id, {})

    def _remove(self, key: Key) -> None:
        self._expiries.pop(key, None)
        callbacks = self._tasks.get(key.task_id, {})
        if callbacks.pop(key, None) and not callbacks:
            del self._tasks[key.task_id]
