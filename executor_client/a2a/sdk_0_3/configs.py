"""This SDK's config store. A task's callbacks are its owner's, if the task store and the application agree.

Invariants: nothing is done for a caller who is not known, such as another push sender. A task without an owner is
nobody's. A task that is not in the store is only for the request creating it.
"""

from collections.abc import Awaitable, Callable

from a2a.server.context import ServerCallContext
from a2a.server.tasks import PushNotificationConfigStore
from a2a.types import (
    InternalError,
    InvalidParamsError,
    PushNotificationAuthenticationInfo,
    PushNotificationConfig,
    Task,
    TaskNotFoundError,
)
from a2a.utils.errors import ServerError

from executor_client.a2a.configs import Registrations
from executor_client.a2a.sdk_0_3.callers import Call, current_call
from executor_client.a2a.sdk_0_3.sender import Sender
from executor_client.a2a.sdk_0_3.tasks import OwnedTasks, owner_digest
from executor_client.core.callbacks import Callback
from executor_client.core.registry import Caller
from executor_client.core.report import logger

Authorize = Callable[[ServerCallContext, str], Awaitable[bool]]

_UNKNOWN_CALLER = (
    "PushGuard cannot tell who is calling. Its config store serves only a request handler that has the guard's task "
    "store and all of **guard.handler_options, and is called with a context; another sender would skip the checks"
)


class Configs(Registrations, PushNotificationConfigStore):
    def __init__(self, sender: Sender, tasks: OwnedTasks, authorize: Authorize | None) -> None:
        super().__init__(sender)
        self._tasks = tasks
        self._authorize = authorize

    async def has_right(self, caller: Caller, task_id: str) -> bool:
        call: Call = caller.context
        stored = await self._tasks.read(task_id, call.context)
        if stored and not stored.owner:
            logger.warning(
                "task %.256r has no owner, so nobody may reach its callbacks: it was first saved without PushGuard or "
                "outside a request, or the task store does not keep a task's metadata",
                task_id,
            )
        is_theirs = stored.owner == owner_digest(task_id, caller.name) if stored else call.is_creating
        return is_theirs and (await self._authorize(call.context, task_id) if self._authorize else True)

    async def set_info(self, task_id: str, notification_config: PushNotificationConfig) -> None:
        self._check_wiring()
        config = notification_config
        authentication = config.authentication or PushNotificationAuthenticationInfo(schemes=[])
        callback = await self._put(
            self._caller(task_id),
            task_id,
            config.id or task_id,
            config.url,
            token=config.token or "",
            scheme=next(iter(authentication.schemes), ""),
            credentials=authentication.credentials or "",
            version="0.3",
        )
        config.id = callback.key.config_id  # the handler answers with this very object

    async def get_info(self, task_id: str) -> list[PushNotificationConfig]:
        return [*map(_config, await self._list(self._caller(task_id), task_id))]

    async def delete_info(self, task_id: str, config_id: str | None = None) -> None:
        await self._delete(self._caller(task_id), task_id, config_id)

    def _caller(self, task_id: str) -> Caller:
        self._check_running()
        if not (call := current_call(task_id)):
            raise self._internal_error(_UNKNOWN_CALLER)
        return Caller(self._tasks.name_of(call.context), context=call)

    async def _read_task(self, caller: Caller, task_id: str) -> Task | None:
        stored = await self._tasks.read(task_id, caller.context.context)
        return stored.task if stored else None

    def _internal_error(self, message: str) -> Exception:
        return ServerError(InternalError(message=message))

    def _invalid_params(self, message: str) -> Exception:
        return ServerError(InvalidParamsError(message=message))

    def _not_found(self, caller: Caller, task_id: str) -> Exception | None:
        call: Call = caller.context
        missing = TaskNotFoundError(message=f"Task {task_id} was specified but does not exist")
        return None if call.is_creating else ServerError(missing if call.is_message else TaskNotFoundError())


def _config(callback: Callback) -> PushNotificationConfig:
    authentication = PushNotificationAuthenticationInfo(schemes=[callback.scheme]) if callback.scheme else None
    return PushNotificationConfig(id=callback.key.config_id, url=callback.url, authentication=authentication)
