"""What a guard gives a handler, and the mistakes in passing it on, in the same words under either SDK.

Frameworks invite one of them, a handler that has the guard's config store without the rest of `handler_options`: ADK's
`to_a2a` takes only a config store, and Strands' `A2AServer` takes no context builder. The SDK tells a config store
nothing about its handler, so the handler is found on the call stack.

Invariant: this only explains. Where it finds no handler, or one that it cannot read, every check still applies.
"""

import sys
from typing import TypedDict

from a2a.server.agent_execution import RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.request_handlers import RequestHandler
from a2a.server.tasks import PushNotificationConfigStore, PushNotificationSender

from executor_client.core.report import logger
from executor_client.engine import Engine


class HandlerOptions(TypedDict):
    push_config_store: PushNotificationConfigStore
    push_sender: PushNotificationSender
    request_context_builder: RequestContextBuilder


def wiring_mistake() -> str | None:
    """To be called by the very method that the handler called. What it returns is logged too, for the operator."""
    handler = sys._getframe(2).f_locals.get("self")
    if not isinstance(handler, RequestHandler):
        return None
    is_missing = {
        "push_sender": getattr(handler, "_push_sender", True) is None,
        "request_context_builder": type(getattr(handler, "_request_context_builder", 0)) is SimpleRequestContextBuilder,
    }
    if not (missing := " and ".join(name for name in is_missing if is_missing[name])):
        return None
    mistake = (
        f"this agent's request handler has PushGuard's config store without its {missing}; "
        "make the handler with **guard.handler_options"
    )
    logger.error("%s", mistake)
    return mistake


def misuse(engine: Engine) -> str | None:
    return "PushGuard is not running; use it in `async with`" if engine.is_closing else engine.misuse()


def warn_of_callbacks_in_memory(task_store: object) -> None:
    logger.warning(
        "callbacks are kept in this process's memory, but tasks are in a %s. If other workers share it, a "
        "callback misses the events of every worker but the one that took it: pass store=SqlStore(...). "
        "If this is the only one, pass store=MemoryStore() to say so",
        type(task_store).__name__,
    )
