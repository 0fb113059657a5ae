"""Sees each task that is saved.

The SDK tells a push sender of only some changes, and never of the task as a whole. Its observer plugins see more, but
only under one of its two handlers. What both have in common is the task store, so `save` is wrapped on that object.
Guards that share a task store share the wrapper, and with it one Tracker.

Invariants: the store's own `save` gets the same arguments, and gives the same result and errors. It is put back
afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from a2a.types import Task

from executor_client.a2a.tracker import Listener, Tracker


class _WatchedSave:
    def __init__(self, save: Callable[..., Any]) -> None:
        self.save = save
        self.tracker = Tracker()

    async def __call__(self, task: Task, *arguments: Any, **keywords: Any) -> Any:
        record = self.tracker.before_save(task.id)
        try:
            result = await self.save(task, *arguments, **keywords)
        finally:
            record.saves_running -= 1
        self.tracker.on_saved(record, task, arguments[0] if arguments else keywords.get("context"))
        return result


@contextmanager
def watching(task_store: Any, listener: Listener) -> Iterator[Tracker]:
    if not isinstance(watched := task_store.save, _WatchedSave):
        watched = task_store.save = _WatchedSave(task_store.save)
    watched.tracker.listeners.append(listener)
    try:
        yield watched.tracker
    finally:
        watched.tracker.listeners.remove(listener)
        if not watched.tracker.listeners:
            task_store.save = watched.save
