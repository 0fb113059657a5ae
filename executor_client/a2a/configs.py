"""The registry behind the config store of either SDK, which every way to register ends in.

Invariants: a caller without a right to a task gets the very answer that the SDK gives for a task that does not exist.
No config that leaves here holds a token or credentials.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from a2a.server.agent_execution import SimpleRequestContextBuilder
from a2a.server.request_handlers import RequestHandler

from executor_client.a2a.tracker import Tracker
from executor_client.core.callbacks import Callback, StoreUnavailable
from executor_client.core.outcome import Outcome
from executor_client.core.registry import Caller, TryAgain
from executor_client.core.report import logger
from netpolicy.core.verdict import CallbackRejected


class Registrations(ABC):
    """A subclass says who is calling, and speaks its SDK's types."""

    def __init__(self, tracker: Tracker[Any]) -> None:
        self._tracker = tracker

    @abstractmethod
    def _internal_error(self, message: str) -> Exception: ...

    @abstractmethod
    def _invalid_params(self, message: str) -> Exception: ...

    @abstractmethod
    def _not_found(self, caller: Caller, task_id: str) -> Exception | None:
        """None for the caller who is creating the task."""

    @abstractmethod
    async def _read_task(self, caller: Caller, task_id: str) -> Any: ...

    async def _put(self, caller: Caller, task_id: str, config_id: str | None, url: str, **fields: str) -> Callback:
        engine = self._tracker.engine
        with self._protocol_errors(caller, task_id):
            callback = await engine.registry.put(caller, task_id, config_id, url, **fields)
        self._tracker.on_registered(task_id, await self._read_task(caller, task_id), caller.context)
        await engine.store.stored(task_id)
        return callback

    async def _list(self, caller: Caller, task_id: str) -> list[Callback]:
        with self._protocol_errors(caller, task_id):
            return await self._tracker.engine.registry.list(caller, task_id)

    async def _delete(self, caller: Caller, task_id: str, config_id: str | None) -> None:
        """Without an id, all of the caller's."""
        ids = [each.key.config_id for each in await self._list(caller, task_id)] if config_id is None else [config_id]
        with self._protocol_errors(caller, task_id):
            for each in ids:
                await self._tracker.engine.registry.delete(caller, task_id, each)

    def _check_wiring(self) -> None:
        """To be called by the very method that the handler called.

        Frameworks invite a handler that has our config store without the rest of `handler_options`: ADK's `to_a2a`
        takes only a config store, and Strands' `A2AServer` takes no context builder. The SDK tells a config store
        nothing about its handler, so that is found on the call stack. This only explains: every check applies anyway.
        """
        handler = sys._getframe(2).f_locals.get("self")
        if not isinstance(handler, RequestHandler):
            return
        is_missing = {
            "push_sender": getattr(handler, "_push_sender", True) is None,
            "request_context_builder": type(getattr(handler, "_request_context_builder", 0))
            is SimpleRequestContextBuilder,
        }
        if missing := " and ".join(name for name in is_missing if is_missing[name]):
            mistake = (
                f"this agent's request handler has PushGuard's config store without its {missing}; "
                "make the handler with **guard.handler_options"
            )
            logger.error("%s", mistake)
            raise self._internal_error(mistake)

    def _check_running(self) -> None:
        engine = self._tracker.engine
        if rule := "PushGuard is not running; use it in `async with`" if engine.is_closing else engine.misuse():
            raise self._internal_error(rule)

    @contextmanager
    def _protocol_errors(self, caller: Caller, task_id: str) -> Iterator[None]:
        self._check_running()
        try:
            yield
        except (StoreUnavailable, TryAgain) as outage:
            raise self._internal_error(str(outage)) from None
        except CallbackRejected as refusal:
            hidden = self._not_found(caller, task_id) if refusal.category is Outcome.NOT_AUTHORIZED else None
            raise hidden or self._invalid_params(f"Push notification config refused: {refusal}") from None
