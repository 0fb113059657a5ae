"""Who is calling the config store, which this SDK does not tell it.

Just before the handler calls the config store, it shows the caller's context to something else: to the task store's
`get`, or for a message to the request context builder. Both leave a Call in a context variable, where the config store
finds it.

Invariants: a Call is for one task, and lapses as soon as its request waits for anything. So neither a later request nor
a push sender can act on it. A task is being created only if the handler's own id generation says so.
"""

import asyncio
from contextvars import Context, ContextVar
from dataclasses import dataclass

from a2a.server.agent_execution import RequestContext, RequestContextBuilder
from a2a.server.context import ServerCallContext
from a2a.types import MessageSendParams, Task


@dataclass(slots=True, repr=False)
class Call:
    task_id: str
    context: ServerCallContext
    is_message: bool = False
    is_creating: bool = False
    has_lapsed: bool = False
    has_saved: bool = False


_latest: ContextVar[Call | None] = ContextVar("latest call", default=None)
_creating: ContextVar[Call | None] = ContextVar("creating call", default=None)


def note(call: Call) -> None:
    _latest.set(call)
    asyncio.get_running_loop().call_soon(setattr, call, "has_lapsed", True, context=Context())


def current_call(task_id: str) -> Call | None:
    call = _latest.get()
    return call if call and call.task_id == task_id and not call.has_lapsed else None


def creating_call(task_id: str) -> Call | None:
    """This one does not lapse, and the executor inherits it."""
    call = _creating.get()
    return call if call and call.task_id == task_id else None


class NoteMessages(RequestContextBuilder):
    def __init__(self, builder: RequestContextBuilder) -> None:
        self._builder = builder

    async def build(
        self,
        params: MessageSendParams | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        task: Task | None = None,
        context: ServerCallContext | None = None,
    ) -> RequestContext:
        built = await self._builder.build(
            params=params, task_id=task_id, context_id=context_id, task=task, context=context
        )
        call = Call(built.task_id or "", context or ServerCallContext(), is_message=True, is_creating=not task_id)
        note(call)
        _creating.set(call if call.is_creating else None)
        return built
