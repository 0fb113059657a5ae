"""Who has a right to a task's callbacks: its owner, if the task store shows them the task and the application agrees.

Invariants: a task without an owner is nobody's. A task that is not in the store is only for the request creating it.
"""

from collections.abc import Awaitable, Callable

from a2a.server.context import ServerCallContext

from executor_client.a2a.sdk_0_3.callers import Call
from executor_client.a2a.sdk_0_3.tasks import OwnedTasks, owner_digest
from executor_client.core.registry import Caller
from executor_client.core.report import logger

Authorize = Callable[[ServerCallContext, str], Awaitable[bool]]


async def has_right(tasks: OwnedTasks, authorize: Authorize | None, caller: Caller, task_id: str) -> bool:
    call: Call = caller.context
    stored = await tasks.read(task_id, call.context)
    if stored and not stored.owner:
        logger.warning(
            "task %.256r has no owner, so nobody may reach its callbacks: it was first saved without PushGuard or "
            "outside a request, or the task store does not keep a task's metadata",
            task_id,
        )
    is_theirs = stored.owner == owner_digest(task_id, caller.name) if stored else call.is_creating
    return is_theirs and (await authorize(call.context, task_id) if authorize else True)
