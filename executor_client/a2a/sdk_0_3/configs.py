"""The registry behind this SDK's config store interface, which every way to register ends in.

Invariants: nothing is done for a caller who is not known. One without a right to a task gets the very answer that the
SDK gives for a task that does not exist. No config that leaves here holds a token or credentials, or goes to a sender.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from a2a.server.tasks import PushNotificationConfigStore
from a2a.types import (
    InternalError,
    InvalidParamsError,
    PushNotificationAuthenticationInfo,
    PushNotificationConfig,
    TaskNotFoundError,
)
from a2a.utils.errors import ServerError

from executor_client.a2a.sdk_0_3.callers import current_call
from executor_client.a2a.sdk_0_3.sender import Sender
from executor_client.a2a.sdk_0_3.tasks import OwnedTasks
from executor_client.a2a.wiring import misuse, wiring_mistake
from executor_client.core.callbacks import Callback, StoreUnavailable
from executor_client.core.outcome import Outcome
from executor_client.core.registry import Caller, TryAgain
from executor_client.engine import Engine
from netpolicy.core.verdict import CallbackRejected

_UNKNOWN_CALLER = (
    "PushGuard cannot tell who is calling. Its config store serves only a request handler that has the guard's task "
    "store and all of **guard.handler_options, and is called with a context; another sender would skip the checks"
)


@dataclass(repr=False, eq=False)
class Configs(PushNotificationConfigStore):
    _engine: Engine
    _tasks: OwnedTasks
    _sender: Sender

    async def set_info(self, task_id: str, notification_config: PushNotificationConfig) -> None:
        if mistake := wiring_mistake():
            raise ServerError(InternalError(message=mistake))
        config = notification_config
        authentication = config.authentication or PushNotificationAuthenticationInfo(schemes=[])
        with self._as_the_caller(task_id) as caller:
            callback = await self._engine.registry.put(
                caller,
                task_id,
                config.id or task_id,
                config.url,
                token=config.token or "",
                scheme=next(iter(authentication.schemes), ""),
                credentials=authentication.credentials or "",
                version="0.3",
            )
        config.id = callback.key.config_id  # the handler answers with this very object
        stored = await self._tasks.read(task_id, caller.context.context)
        self._sender.on_registered(task_id, stored.task if stored else None, None)
        await self._engine.store.stored(task_id)

    async def get_info(self, task_id: str) -> list[PushNotificationConfig]:
        with self._as_the_caller(task_id) as caller:
            return [_config(callback) for callback in await self._engine.registry.list(caller, task_id)]

    async def delete_info(self, task_id: str, config_id: str | None = None) -> None:
        with self._as_the_caller(task_id) as caller:
            if config_id is not None:
                return await self._engine.registry.delete(caller, task_id, config_id)
            for callback in await self._engine.registry.list(caller, task_id):
                await self._engine.registry.delete(caller, task_id, callback.key.config_id)
        return None

    @contextmanager
    def _as_the_caller(self, task_id: str) -> Iterator[Caller]:
        """Turns refusals into the protocol's errors."""
        if rule := misuse(self._engine):
            raise ServerError(InternalError(message=rule))
        if not (call := current_call(task_id)):
            raise ServerError(InternalError(message=_UNKNOWN_CALLER))
        try:
            yield Caller(self._tasks.name_of(call.context), context=call)
        except (StoreUnavailable, TryAgain) as outage:
            raise ServerError(InternalError(message=str(outage))) from None
        except CallbackRejected as refusal:
            if refusal.category is not Outcome.NOT_AUTHORIZED or call.is_creating:
                raise ServerError(InvalidParamsError(message=f"Push notification config refused: {refusal}")) from None
            missing = TaskNotFoundError(message=f"Task {task_id} was specified but does not exist")
            raise ServerError(missing if call.is_message else TaskNotFoundError()) from None


def _config(callback: Callback) -> PushNotificationConfig:
    authentication = PushNotificationAuthenticationInfo(schemes=[callback.scheme]) if callback.scheme else None
    return PushNotificationConfig(id=callback.key.config_id, url=callback.url, authentication=authentication)
