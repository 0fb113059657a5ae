"""The registry behind the SDK's config store interface, which every way to register ends in.

Invariants: a refusal is exactly InvalidParamsError, since the SDK answers a subclass with an internal error.
A caller without a right to a task gets the very answer that the SDK gives for a task that does not exist.
No config that leaves here holds a token or credentials.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.owner_resolver import OwnerResolver
from a2a.server.tasks import PushNotificationConfigStore
from a2a.types import AuthenticationInfo, TaskPushNotificationConfig
from a2a.utils.constants import PROTOCOL_VERSION_0_3
from a2a.utils.errors import InternalError, InvalidParamsError, TaskNotFoundError

from executor_client.a2a.sdk_1.access import is_creating, is_sending_a_message
from executor_client.a2a.sdk_1.bodies import version_of
from executor_client.a2a.sdk_1.sender import Sender
from executor_client.a2a.wiring import misuse, wiring_mistake
from executor_client.core.callbacks import Callback, StoreUnavailable
from executor_client.core.outcome import Outcome
from executor_client.core.registry import Caller, TryAgain
from executor_client.engine import Engine
from netpolicy.core.verdict import CallbackRejected


@dataclass(repr=False, eq=False)
class Configs(PushNotificationConfigStore):
    _engine: Engine
    _tasks: VersionedTaskStore
    _sender: Sender
    _owner: OwnerResolver

    async def set_info(
        self, task_id: str, notification_config: TaskPushNotificationConfig, context: ServerCallContext
    ) -> TaskPushNotificationConfig:
        if mistake := wiring_mistake():
            raise InternalError(mistake)
        config, version = notification_config, version_of(context)
        with self._protocol_errors(task_id, context):
            callback = await self._engine.registry.put(
                self._caller(context, config.tenant),
                task_id,
                config.id or (task_id if version == PROTOCOL_VERSION_0_3 else None),
                config.url,
                token=config.token,
                scheme=config.authentication.scheme,
                credentials=config.authentication.credentials,
                version=version,
            )
        stored = await self._tasks.get(task_id, context)
        self._sender.on_registered(task_id, stored.task if stored else None, context)
        await self._engine.store.stored(task_id)
        return _config(callback)

    async def get_info(self, task_id: str, context: ServerCallContext) -> list[TaskPushNotificationConfig]:
        with self._protocol_errors(task_id, context):
            return [_config(callback) for callback in await self._engine.registry.list(self._caller(context), task_id)]

    async def get_info_for_dispatch(self, task_id: str) -> list[TaskPushNotificationConfig]:
        raise RuntimeError("PushGuard's configs go only to its own push_sender; another sender would skip the checks")

    async def delete_info(self, task_id: str, context: ServerCallContext, config_id: str | None = None) -> None:
        ids = [config.id for config in await self.get_info(task_id, context)] if config_id is None else [config_id]
        with self._protocol_errors(task_id, context):
            for each in ids:
                await self._engine.registry.delete(self._caller(context), task_id, each)

    def _caller(self, context: ServerCallContext, tenant: str = "") -> Caller:
        return Caller(self._owner(context), tenant or context.tenant, context)

    @contextmanager
    def _protocol_errors(self, task_id: str, context: ServerCallContext) -> Iterator[None]:
        if rule := misuse(self._engine):
            raise InternalError(rule)
        try:
            yield
        except (StoreUnavailable, TryAgain) as outage:
            raise InternalError(str(outage)) from None
        except CallbackRejected as refusal:
            if refusal.category is Outcome.NOT_AUTHORIZED and not is_creating(context, task_id):
                named = f"Task {task_id} not found" if is_sending_a_message(context) else None
                raise TaskNotFoundError(named) from None
            raise InvalidParamsError(f"Push notification config refused: {refusal}") from None


def _config(callback: Callback) -> TaskPushNotificationConfig:
    key = callback.key
    authentication = AuthenticationInfo(scheme=callback.scheme) if callback.scheme else None
    return TaskPushNotificationConfig(
        tenant=key.instance, id=key.config_id, task_id=key.task_id, url=callback.url, authentication=authentication
    )
