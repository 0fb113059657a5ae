"""The manual's examples, run as they are written. Those that need a database or a cluster run where there is one."""

import ast
import json
import re
import shlex

import pytest
import typer
import yaml
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import SendMessageRequest

from examples.agent.agent import Shouter, card
from executor_client import engine
from executor_client.testing import FakeInternet
from infra.config import parse_stack_config
from netpolicy import Policy
from netpolicy.cli.app import app
from tests.lab import REPOSITORY
from tests.lab.manual import PAGES, blocks

URL = "https://hooks.example.com/a2a"
WITH_THE_SDK, WITHOUT_THE_SDK = blocks("docs/client.md", "python")


def everywhere(language):
    return [block for page in PAGES for block in blocks(page, language)]


async def run(source, **names):
    await eval(compile(source, "the manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    return names


async def send_a_message(handler, url=URL):
    message = {"message_id": "1", "role": "ROLE_USER", "parts": [{"text": "hello"}]}
    request = SendMessageRequest(message=message, configuration={"task_push_notification_config": {"url": url}})
    await handler.on_message_send(request, ServerCallContext())
    await handler.aclose()


@pytest.fixture
def agent():
    return {"task_store": InMemoryTaskStore(), "executor": Shouter(), "card": card}


@pytest.fixture
def internet(monkeypatch):
    internet = FakeInternet({"hooks.example.com": ["93.184.216.34"]})
    monkeypatch.setattr(engine, "Internet", lambda policy: internet)
    return internet


async def test_the_two_lines(agent, internet):
    [lines] = blocks("README.md", "python")
    await run(
        f"{lines}    await serve(handler)", **agent, serve=send_a_message, DefaultRequestHandler=DefaultRequestHandler
    )
    assert b"TASK_STATE_COMPLETED" in internet.requests[-1].content


async def test_with_the_sdk(agent, internet):
    await run(WITH_THE_SDK, **agent, serve=send_a_message)
    assert b"TASK_STATE_COMPLETED" in internet.requests[-1].content


async def test_without_the_sdk(internet):
    await run(WITHOUT_THE_SDK, owners={"task-1": ("alice", "")})
    assert [json.loads(request.content)["state"] for request in internet.requests] == ["working", "completed"]


@pytest.mark.parametrize("block", everywhere("yaml"), ids=lambda block: block.partition(":")[0])
def test_settings_are_valid(block):
    settings = yaml.safe_load(block)
    if config := settings.get("config"):
        as_pulumi_does = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
        assert parse_stack_config("a2a-callback-guard", as_pulumi_does).executor
    else:
        assert Policy.parse(settings) != Policy()


def test_the_console_shows_what_is_printed(netpolicy, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    [block] = everywhere("console")
    command, _, printed = block.partition("\n")
    assert netpolicy(*shlex.split(command)[2:]) == (1, printed, "")


def test_commands_take_the_options_that_are_shown(monkeypatch):
    monkeypatch.setenv("NETPOLICY_CALLBACK_URL", URL)
    script = re.sub(r" [<>] \S+", "", "".join(everywhere("sh"))).replace(" | netpolicy", "\nnetpolicy")
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    ours = [words[1 : [*words, "|"].index("|")] for words in lines if words and words[0].endswith("netpolicy")]
    commands = typer.main.get_command(app).commands
    assert {commands[name].make_context(name, arguments).info_name for name, *arguments in ours} >= {"init", "verify"}
