"""A guard's life, under either SDK."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self, TypedDict

from a2a.server.agent_execution import RequestContextBuilder
from a2a.server.tasks import PushNotificationConfigStore, PushNotificationSender

from executor_client.a2a.redaction import redacting
from executor_client.a2a.tracker import Tracker
from executor_client.a2a.wrapping import Method, wrapping
from executor_client.core.report import logger
from executor_client.delivery.status import CallbackStatus
from executor_client.engine import Engine


class HandlerOptions(TypedDict):
    push_config_store: PushNotificationConfigStore
    push_sender: PushNotificationSender
    request_context_builder: RequestContextBuilder


class Guard(ABC):
    handler_options: HandlerOptions

    def __init__(self, task_store: Any, engine: Engine, tracker: Tracker[Any], *, may_miss_callbacks: bool) -> None:
        self._task_store = task_store
        self._engine = tracker.engine = engine
        self._tracker = tracker
        self._may_miss_callbacks = may_miss_callbacks
        self._installed = ExitStack()

    async def __aenter__(self) -> Self:
        with ExitStack() as installing:
            installing.enter_context(self._watching_saves())
            installing.enter_context(wrapping(self._task_store, "delete", self._delete))
            installing.enter_context(redacting())
            await self._engine.open()
            self._installed = installing.pop_all()
        if self._may_miss_callbacks:
            logger.warning(
                "callbacks are kept in this process's memory, but tasks are in a %s. If other workers share it, a "
                "callback misses the events of every worker but the one that took it: pass store=SqlStore(...). "
                "If this is the only one, pass store=MemoryStore() to say so",
                type(self._task_store).__name__,
            )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        """For each of the task's callbacks: what waits, what failed, and when the next attempt is."""
        return await self._engine.store.status(task_id)

    async def erase(self, task_id: str) -> None:
        """Remove the task's callbacks at once, with their waiting events and their failures."""
        self._engine.now()
        self._tracker.forget(task_id)
        await self._engine.store.erase(task_id)

    async def flush(self) -> int:
        """Wait until no event is due within seconds. Return how many wait for later, or for another replica."""
        self._engine.now()
        self._tracker.announce_all()
        return await self._engine.flush()

    async def aclose(self) -> int:
        """Deliver for up to `drain_seconds`, then report each event that is lost, and return their number."""
        with self._installed:
            return await self._engine.aclose(self._tracker.on_closing)

    @abstractmethod
    def _watching_saves(self) -> AbstractContextManager[None]: ...

    async def _delete(self, delete: Method, task_id: str, *arguments: Any, **keywords: Any) -> Any:
        """A store ignores a stranger's delete. The callbacks go first, so that a call which fails can be repeated."""
        if await self._task_store.get(task_id, *arguments, **keywords) is not None:
            await self.erase(task_id)
        return await delete(task_id, *arguments, **keywords)
