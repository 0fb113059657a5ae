"""The ADK recipe at /, the same agent unguarded at /control/, and with the config store alone at /half/."""

from contextlib import asynccontextmanager

import httpx
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore, InMemoryTaskStore
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_card_builder import AgentCardBuilder
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai.types import Content, Part

from executor_client.a2a import PushGuard
from tests.integration.frameworks.agents.serving import authenticated, recipe


class Shouting(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        text = llm_request.contents[-1].parts[0].text
        if text == "fail":
            raise RuntimeError("the model is down")
        yield LlmResponse(content=Content(role="model", parts=[Part(text=text.upper())]))


runner = InMemoryRunner(Agent(name="shouter", description="Shouts.", model=Shouting(model="fake")))
names = recipe("google-adk", runner=runner)


@asynccontextmanager
async def with_the_others(app):
    card = await AgentCardBuilder(agent=runner.agent).build()
    card.capabilities.push_notifications = True
    configs, tasks = InMemoryPushNotificationConfigStore(), InMemoryTaskStore()
    options = {"push_config_store": configs, "push_sender": BasePushNotificationSender(httpx.AsyncClient(), configs)}
    control = DefaultRequestHandler(A2aAgentExecutor(runner=runner), InMemoryTaskStore(), card, **options)
    app.routes.extend(create_jsonrpc_routes(control, "/control/", enable_v0_3_compat=True))
    guard = PushGuard(tasks)
    guarded_configs = guard.handler_options["push_config_store"]
    half = to_a2a(runner.agent, agent_card=card, task_store=tasks, push_config_store=guarded_configs)
    app.mount("/half", half)
    async with names["lifespan"](app), guard, half.router.lifespan_context(half):
        yield


names["app"].router.lifespan_context = with_the_others
app = authenticated(names["app"])
