"""An agent to run as several replicas. It slowly repeats a message in capitals. docs/production.md has its settings."""

import asyncio
import hmac
import json
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

import asyncpg  # type: ignore[import-untyped]
import uvicorn
from a2a.helpers import new_task_from_user_message, new_text_part
from a2a.plugins import TaskEventInfo, TaskObserverPlugin, sequential
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.cluster import DatabaseTaskEventStream, VersionedDatabaseTaskStore
from a2a.server.events import EventQueue
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, SecurityScheme, TaskState
from opentelemetry import metrics
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route

from executor_client.a2a import PushGuard
from executor_client.signing import JwtSigner
from executor_client.sql import SqlStore

AGENT_URL = os.environ["AGENT_URL"]
DATABASE_URL = os.environ["CALLBACK_DATABASE_URL"]
CALLER_TOKENS: dict[str, str] = json.loads(os.environ["CALLER_TOKENS"])
PORT = int(os.environ.get("PORT", "8080"))
GRACE_SECONDS = int(os.environ.get("GRACE_SECONDS", "20"))
SECONDS_PER_WORD = float(os.environ.get("SECONDS_PER_WORD", "1"))
SAVE_SECONDS = 10  # for the SDK to save a task's end


async def shout(message: str) -> str:
    """Your agent's work goes here."""
    await asyncio.sleep(SECONDS_PER_WORD * len(message.split()))
    return message.upper()


class Shouter(AgentExecutor, TaskObserverPlugin):
    """Ends each task before the replica stops. Closing the SDK's handler would leave it working for ever."""

    def __init__(self) -> None:
        self.deadline: float | None = None
        self.timeouts: set[asyncio.Timeout] = set()
        self.finished: dict[str, asyncio.Event] = {}

    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        assert context.message
        task = context.current_task or new_task_from_user_message(context.message)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        self.finished[task.id] = asyncio.Event()
        try:
            if not context.current_task:
                await event_queue.enqueue_event(task)
            await updater.start_work()
            try:
                answer = await self.before_deadline(shout(context.get_user_input()))
            except TimeoutError:
                await updater.failed(updater.new_agent_message([new_text_part("Out of time. Try again.")]))
            else:
                await updater.add_artifact([new_text_part(answer)])
                await updater.complete()
            await asyncio.wait_for(self.finished[task.id].wait(), SAVE_SECONDS)  # the updater only queues the end
        finally:
            self.finished.pop(task.id).set()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        """The handler cancels `execute`, and records the cancellation."""

    async def on_task_event(self, info: TaskEventInfo) -> None:
        """The SDK calls this after each save."""
        is_running = info.to_state in (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)
        if not is_running and info.task_id in self.finished:
            self.finished[info.task_id].set()

    async def before_deadline(self, work: Awaitable[str]) -> str:
        async with asyncio.timeout_at(self.deadline) as timeout:
            self.timeouts.add(timeout)
            try:
                return await work
            finally:
                self.timeouts.remove(timeout)

    def start_grace_period(self) -> None:
        if self.deadline is None:
            self.deadline = asyncio.get_running_loop().time() + GRACE_SECONDS
            for timeout in self.timeouts:
                timeout.reschedule(self.deadline)

    async def end_tasks(self) -> None:
        self.start_grace_period()
        await asyncio.gather(*(finished.wait() for finished in self.finished.values()))


class BearerTokens(AuthenticationBackend):
    """The task store and the guard keep callers apart by the name that this gives them."""

    async def authenticate(self, connection: HTTPConnection) -> tuple[AuthCredentials, SimpleUser]:
        header = connection.headers.get("Authorization", "")
        for caller, token in CALLER_TOKENS.items():
            if token and hmac.compare_digest(header.encode(), f"Bearer {token}".encode()):
                return AuthCredentials(), SimpleUser(caller)
        raise HTTPException(401, headers={"WWW-Authenticate": "Bearer"})


card = AgentCard(
    name="Shouter",
    description="Repeats a message in capitals.",
    version="1.0.0",
    supported_interfaces=[AgentInterface(url=AGENT_URL, protocol_binding="JSONRPC", protocol_version="1.0")],
    capabilities=AgentCapabilities(streaming=True, push_notifications=True),
    security_schemes={"bearer": SecurityScheme(http_auth_security_scheme={"scheme": "Bearer"})},
    security_requirements=[{"schemes": {"bearer": {}}}],
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="shout", name="Shout", description="Repeats a message in capitals.", tags=["example"])],
)

meter_provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())])
metrics.set_meter_provider(meter_provider)

# asyncpg reads the URL itself, because SQLAlchemy does not pass on options such as sslmode.
engine = create_async_engine(
    "postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(DATABASE_URL), pool_pre_ping=True
)
task_store = VersionedDatabaseTaskStore(engine)
event_stream = DatabaseTaskEventStream(engine)
signer = JwtSigner(os.environ["SIGNING_KEYS"], issuer=AGENT_URL)
guard = PushGuard(task_store, store=SqlStore(DATABASE_URL, keys=os.environ["CALLBACK_KEYS"]), signer=signer)
executor = Shouter()
handler = DefaultRequestHandler(
    executor, task_store, card, event_stream=event_stream, plugins=sequential(executor), **guard.handler_options
)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[None]:
    async with engine.begin() as connection:  # replicas that start together would race to create the SDK's tables
        await connection.execute(text("SELECT pg_advisory_xact_lock(hashtext('a2a tasks'))"))
        await task_store.initialize()
    async with guard:
        yield
        await executor.end_tasks()
        closing = asyncio.create_task(handler.aclose())
        await asyncio.wait([closing], timeout=2)  # the SDK can hang here, over a task that another replica canceled
    await engine.dispose()
    meter_provider.shutdown()  # exports the last counts


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        executor.start_grace_period()  # before uvicorn waits for open requests, so that they get their task's end
        await super().shutdown(sockets)


rpc_routes = create_jsonrpc_routes(handler, "/", shutdown_grace_period=GRACE_SECONDS + SAVE_SECONDS)
routes = [
    *create_agent_card_routes(card),
    Route("/.well-known/jwks.json", signer.jwks_app),
    Route("/healthz", PlainTextResponse("ok")),
    Mount("", routes=rpc_routes, middleware=[Middleware(AuthenticationMiddleware, BearerTokens())]),
]
app = Starlette(routes=routes, lifespan=lifespan)

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    Server(uvicorn.Config(app, "0.0.0.0", PORT, timeout_graceful_shutdown=GRACE_SECONDS + SAVE_SECONDS)).run()
