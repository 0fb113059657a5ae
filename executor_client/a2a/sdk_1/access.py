"""Who has a right to a task's callbacks.

Invariants: the task store decides, except for the one request that is creating the task. That request is known by a
mark that the handler's own id generation leaves, never by the task's absence. A tenant needs the application's word.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from a2a.server.agent_execution import RequestContext, RequestContextBuilder
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.types import SendMessageRequest, Task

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


def is_creating(context: ServerCallContext, task_id: str) -> bool:
    return context.state.get(_CREATING) == task_id


def is_sending_a_message(context: ServerCallContext) -> bool:
    return _CREATING in context.state


@dataclass
class Access:
    tasks: VersionedTaskStore
    authorize: Authorize | None

    async def __call__(self, caller: Caller, task_id: str) -> bool:
        context: ServerCallContext = caller.context
        if caller.instance != context.tenant:
            return False
        if not is_creating(context, task_id) and await self.tasks.get(task_id, context) is None:
            return False
        if self.authorize:
            return await self.authorize(context, task_id)
        if context.tenant:
            logger.warning("a request that names a tenant is refused, since PushGuard was given no `authorize`")
        return not context.tenant
