"""An a2a-sdk agent whose push notifications are guarded. It answers a message with its text in capitals.

pip install '.[a2a]' 'a2a-sdk[http-server]' uvicorn
python agent.py

With the [signing] extra, and private keys in PEM in SIGNING_KEYS, it also signs them and publishes its public keys.
"""

import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette

from executor_client.a2a import PushGuard

PORT = 8080


class Shouter(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        task = context.current_task or new_task_from_user_message(context.message)
        if not context.current_task:
            await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        await updater.start_work()
        await updater.add_artifact([new_text_part(context.get_user_input().upper())])
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """There is nothing to stop. The handler records the cancellation."""


url = os.environ.get("AGENT_URL", f"http://localhost:{PORT}/")
card = AgentCard(
    name="Shouter",
    description="Repeats a message in capitals.",
    version="1.0.0",
    supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
    capabilities=AgentCapabilities(streaming=True, push_notifications=True),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="shout", name="Shout", description="Repeats a message in capitals.", tags=["example"])],
)

signer = None
if "SIGNING_KEYS" in os.environ:
    from executor_client.signing import JwtSigner

    signer = JwtSigner(os.environ["SIGNING_KEYS"], issuer=url)

task_store = InMemoryTaskStore()
guard = PushGuard(task_store, signer=signer)  # under the policy that NETPOLICY_FILE names
handler = DefaultRequestHandler(Shouter(), task_store, card, **guard.handler_options)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with guard, aclosing(handler):  # on SIGTERM the handler stops, then the guard sends what is queued
        yield


app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")], lifespan=lifespan)
if signer:
    app.add_route("/.well-known/jwks.json", signer.jwks_app)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    listener = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=5)).run([listener])
