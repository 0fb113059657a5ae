"""The Strands recipe at /, the same agent unguarded at /control/, and with the config store alone at /half/."""

import httpx
from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore
from strands import Agent
from strands.models import Model
from strands.multiagent.a2a import A2AServer

from tests.integration.frameworks.agents.serving import authenticated, recipe


class Shouting(Model):
    def update_config(self, **config):
        pass

    def get_config(self):
        return {}

    def structured_output(self, *arguments, **keywords):
        raise NotImplementedError

    async def stream(self, messages, *arguments, **keywords):
        text = messages[-1]["content"][0]["text"]
        if text == "fail":
            raise RuntimeError("the model is down")
        yield {"messageStart": {"role": "assistant"}}
        for letter in text.upper():
            yield {"contentBlockDelta": {"delta": {"text": letter}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn"}}


def agent_factory(context_id):
    return Agent(Shouting(), name="shouter", description="Shouts.", callback_handler=None)


def app_with(**options):
    return A2AServer(agent_factory=agent_factory, **options).to_starlette_app()


names = recipe("strands", agent_factory=agent_factory)
configs = InMemoryPushNotificationConfigStore()
sender = BasePushNotificationSender(httpx.AsyncClient(), configs)
names["app"].mount("/control", app_with(push_config_store=configs, push_sender=sender))
guarded_configs = names["guard"].handler_options["push_config_store"]
names["app"].mount("/half", app_with(task_store=names["tasks"], push_config_store=guarded_configs))
app = authenticated(names["app"])
