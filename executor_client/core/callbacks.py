"""A callback, and what the registry asks of the store that keeps it.

Invariants: a callback's key holds its task, instance and owner, so no config id reaches anyone else's callback.
The cap is decided inside `put`, atomically. A store judges nothing else: the registry authorizes before it calls,
and each attempt checks the URL again.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from netpolicy.core.errors import GuardError

CallerId = tuple[str, str]
"""A caller's name and instance. Slots, memory and lookups are shared by it."""


class Key(NamedTuple):
    """What identifies a callback. Any part but the task id may be empty."""

    task_id: str
    config_id: str
    owner: str = ""
    instance: str = ""

    @property
    def caller(self) -> CallerId:
        return self.owner, self.instance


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
    """Set by the store, once its task has ended and its events are out. Callers no longer see it."""


class StoreUnavailable(GuardError):
    """The store cannot answer now. Neither the message nor the exception chain holds anything that was stored."""

    def __init__(self, reason: str = "the callback store is unavailable; try again") -> None:
        super().__init__(reason)


class IdTaken(Exception):
    """The key names a callback with another URL, which was not to be replaced."""


class CallbackStore(ABC):
    """Every method may raise StoreUnavailable, may be cancelled, and is safe to call again."""

    @abstractmethod
    async def put(self, callback: Callback, limit: int, *, may_move: bool = True) -> bool:
        """Add a callback, or replace the one with its key. False, and no change, if that gives a task over `limit`.

        Unless it `may_move` a callback to another URL, it raises IdTaken for that.
        """

    @abstractmethod
    async def get(self, key: Key) -> Callback | None:
        """The callback as it is now, never from a cache."""

    @abstractmethod
    async def list(self, task_id: str) -> Sequence[Callback]:
        """A task's callbacks, of every owner and instance, in any order."""

    @abstractmethod
    async def delete(self, key: Key) -> None:
        """Remove a callback at once, if it is there, with its waiting events and its failures."""
