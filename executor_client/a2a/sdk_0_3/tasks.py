"""Gives each task an owner, which this SDK's task stores do not know, and sees each task that is saved.

The store's `save` and `get` are wrapped on that object. The owner is whoever sent the task's first message. A digest of
their name is saved in the task's metadata, so it lasts as long as the task and reaches every replica that the task
reaches. `get` leaves it out, so no executor, client or receiver sees it.

Invariants: a task that is in the store keeps the owner that it has there, or its lack of one, whoever saves it and
whatever their metadata says. The wrappers stay when a guard closes, so that a late save does not erase the owner.
"""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from a2a.server.context import ServerCallContext
from a2a.server.tasks import TaskStore
from a2a.types import Task

from executor_client.a2a.sdk_0_3.callers import Call, creating_call, note
from executor_client.a2a.wrapping import replace_method
from executor_client.core.limits import IDLE_TASKS

OwnerResolver = Callable[[ServerCallContext], str]

_OWNER = "a2a-callback-guard/owner"  # a stored format, like the digest


class Stored(NamedTuple):
    task: Task
    owner: str | None
    """A digest."""


def owner_digest(task_id: str, name: str) -> str:
    return hashlib.sha256(json.dumps([task_id, name]).encode()).hexdigest()


class OwnedTasks:
    def __init__(self, store: TaskStore, name_of: OwnerResolver) -> None:
        self._save, self._get = store.save, store.get
        self._owners: OrderedDict[str, str | None] = OrderedDict()
        """Spares all but a task's first save a read. No right is ever decided from it."""
        self.name_of = name_of
        self._on_saved: Callable[[Task], Awaitable[None]] | None = None

    @classmethod
    def of(cls, store: Any, name_of: OwnerResolver) -> "OwnedTasks":
        if not isinstance(tasks := getattr(store.save, "__self__", None), cls):
            tasks = cls(store, name_of)
            replace_method(store, "save", tasks.save)
            replace_method(store, "get", tasks.get)
        return tasks

    @contextmanager
    def watched(self, name_of: OwnerResolver, on_saved: Callable[[Task], Awaitable[None]]) -> Iterator[None]:
        if self._on_saved:
            raise RuntimeError("a PushGuard is already running on this task store; one guard can serve many handlers")
        self.name_of, self._on_saved = name_of, on_saved
        try:
            yield
        finally:
            self._on_saved = None

    async def read(self, task_id: str, context: ServerCallContext | None) -> Stored | None:
        task = await self._get(task_id, context)
        return Stored(task, (task.metadata or {}).get(_OWNER)) if task else None

    async def get(self, task_id: str, context: ServerCallContext | None = None) -> Task | None:
        if not (task := await self._get(task_id, context)):
            return None
        if context:
            note(Call(task_id, context))
        return copy_of(task)

    async def save(self, task: Task, context: ServerCallContext | None = None) -> None:
        saved = copy_of(task, await self._owner(task.id, context))
        await self._save(saved, context)
        if self._on_saved:
            await self._on_saved(saved)

    async def _owner(self, task_id: str, context: ServerCallContext | None) -> str | None:
        creating = creating_call(task_id)
        if task_id not in self._owners or (creating and not creating.has_saved):  # a deleted task may have had this id
            if stored := await self.read(task_id, context):
                owner = stored.owner
            else:
                creator = creating.context if creating else context
                owner = owner_digest(task_id, self.name_of(creator)) if creator else None
            self._owners[task_id] = owner
            if creating:
                creating.has_saved = True
        self._owners.move_to_end(task_id)
        if len(self._owners) > IDLE_TASKS:
            self._owners.popitem(last=False)
        return self._owners[task_id]


def copy_of(task: Task, owner: str | None = None) -> Task:
    """With this owner, or none. It shares nothing that the SDK changes in place."""
    metadata = {key: value for key, value in (task.metadata or {}).items() if key != _OWNER}
    artifacts = [each.model_copy(update={"parts": list(each.parts)}) for each in task.artifacts or ()]
    return task.model_copy(
        update={
            "metadata": (metadata | {_OWNER: owner} if owner else metadata) or None,
            "status": task.status.model_copy(),
            "history": None if task.history is None else list(task.history),
            "artifacts": None if task.artifacts is None else artifacts,
        }
    )
