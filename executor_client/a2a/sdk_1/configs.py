"""This SDK's config store, and who has a right to a task's callbacks.

Invariants: the task store decides, except for the one request that is creating the task. That request is known by a
mark that the handler's own id generation leaves, never by the task's absence. A tenant needs the application's word.
A refusal is exactly InvalidParamsError, since the SDK answers a subclass with an internal error.
"""

from collections.abc import Awaitable, Callable

from a2a.server.agent_execution import RequestContext, RequestContextBuilder
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.owner_resolver import OwnerResolver
from a2a.server.tasks import PushNotificationConfigStore
from a2a.types import AuthenticationInfo, SendMessageRequest, Task, TaskPushNotificationConfig
from a2a.utils.constants import PROTOCOL_VERSION_0_3
from a2a.utils.errors import InternalError, InvalidParamsError, TaskNotFoundError

from executor_client.a2a.configs import Registrations
from executor_client.a2a.sdk_1.bodies import version_of
from executor_client.a2a.sdk_1.sender import Sender
from executor_client.core.callbacks import Callback
from executor_client.core.registry import Caller
from executor_client.core.report import logger

Authorize = Callable[[ServerCallContext, str], Awaitable[bool]]
"""The application's own check of a caller, `context.tenant` and a task id. It adds to the task store's."""

_CREATING = "executor_client.creating"


class MarkCreation(RequestContextBuilder):
    """A config sent with a task's first message is registered before the task exists."""

    def __init__(self, builder: RequestContextBuilder) -> None:
        self._builder = builder

    async def build(
        self,
        context: ServerCallContext,
        params: SendMessageRequest | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        task: Task | None = None,
    ) -> RequestContext:
        built = await self._builder.build(
            context=context, params=params, task_id=task_id, context_id=context_id, task=task
        )
        context.state[_CREATING] = None if task_id else built.task_id
        return built


class Configs(Registrations, PushNotificationConfigStore):
    def __init__(
        self, sender: Sender, tasks: VersionedTaskStore, owner: OwnerResolver, authorize: Authorize | None
    ) -> None:
        super().__init__(sender)
        self._tasks = tasks
        self._owner = owner
        self._authorize = authorize

    async def has_right(self, caller: Caller, task_id: str) -> bool:
        context: ServerCallContext = caller.context
        if caller.instance != context.tenant:
            return False
        if context.state.get(_CREATING) != task_id and await self._read_task(caller, task_id) is None:
            return False
        if self._authorize:
            return await self._authorize(context, task_id)
        if context.tenant:
            logger.warning("a request that names a tenant is refused, since PushGuard was given no `authorize`")
        return not context.tenant

    async def set_info(
        self, task_id: str, notification_config: TaskPushNotificationConfig, context: ServerCallContext
    ) -> TaskPushNotificationConfig:
        self._check_wiring()
        config, version = notification_config, version_of(context)
        callback = await self._put(
            self._caller(context, config.tenant),
            task_id,
            config.id or (task_id if version == PROTOCOL_VERSION_0_3 else None),
            config.url,
            token=config.token,
            scheme=config.authentication.scheme,
            credentials=config.authentication.credentials,
            version=version,
        )
        return _config(callback)

    async def get_info(self, task_id: str, context: ServerCallContext) -> list[TaskPushNotificationConfig]:
        return [*map(_config, await self._list(self._caller(context), task_id))]

    async def get_info_for_dispatch(self, task_id: str) -> list[TaskPushNotificationConfig]:
        raise RuntimeError("PushGuard's configs go only to its own push_sender; another sender would skip the checks")

    async def delete_info(self, task_id: str, context: ServerCallContext, config_id: str | None = None) -> None:
        await self._delete(self._caller(context), task_id, config_id)

    def _caller(self, context: ServerCallContext, tenant: str = "") -> Caller:
        return Caller(self._owner(context), tenant or context.tenant, context)

    async def _read_task(self, caller: Caller, task_id: str) -> Task | None:
        stored = await self._tasks.get(task_id, caller.context)
        return stored.task if stored else None

    def _internal_error(self, message: str) -> Exception:
        return InternalError(message)

    def _invalid_params(self, message: str) -> Exception:
        return InvalidParamsError(message)

    def _not_found(self, caller: Caller, task_id: str) -> Exception | None:
        state = caller.context.state
        if state.get(_CREATING) == task_id:
            return None
        return TaskNotFoundError(f"Task {task_id} not found" if _CREATING in state else None)


def _config(callback: Callback) -> TaskPushNotificationConfig:
    key = callback.key
    authentication = AuthenticationInfo(scheme=callback.scheme) if callback.scheme else None
    return TaskPushNotificationConfig(
        tenant=key.instance, id=key.config_id, task_id=key.task_id, url=callback.url, authentication=authentication
    )
