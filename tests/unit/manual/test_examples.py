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
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from examples.agent.agent import Shouter, card
from executor_client import engine
from executor_client.a2a import PushGuard
from executor_client.testing import FakeInternet
from infra.config import parse_stack_config
from netpolicy import Policy
from netpolicy.cli.app import app
from tests.lab import REPOSITORY
from tests.lab.manual import PAGES, block, blocks

URL = "https://hooks.example.com/a2a"
WITH_THE_SDK, WITHOUT_THE_SDK, IN_A_TEST, IN_THE_SAME_PROCESS = (
    block(f"docs/client.md#{heading}", "python")
    for heading in ("with-a2a-sdk", "without-the-sdk", "testing", "a-receiver-in-the-same-process")
)


def everywhere(language):
    return [each for page in PAGES for each in blocks(page, language)]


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


def running_on(task_store):
    async def run_a_task(guard, callback_url):
        await send_a_message(DefaultRequestHandler(Shouter(), task_store, card, **guard.handler_options), callback_url)

    return run_a_task


async def test_in_a_users_own_test():
    task_store = InMemoryTaskStore()
    names = await run(IN_A_TEST, task_store=task_store, run_a_task=running_on(task_store))
    assert b"HELLO" in b"".join(request.content for request in names["internet"].requests)


async def test_a_receiver_in_the_same_process():
    async def receive(request):
        events.append(await request.json())
        return JSONResponse({})

    events, reports, task_store = [], [], InMemoryTaskStore()
    exec(IN_THE_SAME_PROCESS, names := {"receiver_app": Starlette(routes=[Route("/a2a", receive, methods=["POST"])])})
    async with PushGuard(task_store, network=names["internet"], on_report=reports.append) as guard:
        await running_on(task_store)(guard, URL)
    assert "TASK_STATE_COMPLETED" in str(events[-1])
    assert {report.category for report in reports} == {"registered", "delivered"}


@pytest.mark.parametrize("text", everywhere("yaml"), ids=lambda text: text.partition(":")[0])
def test_settings_are_valid(text):
    settings = yaml.safe_load(text)
    if config := settings.get("config"):
        as_pulumi_does = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.items()}
        assert parse_stack_config("a2a-callback-guard", as_pulumi_does).executor
    else:
        assert Policy.parse(settings) != Policy()


def test_the_console_shows_what_is_printed(netpolicy, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    command, _, printed = block("docs/policy.md#checking-a-url", "console").partition("\n")
    assert netpolicy(*shlex.split(command)[2:]) == (1, printed, "")


def test_commands_take_the_options_that_are_shown(monkeypatch):
    monkeypatch.setenv("NETPOLICY_CALLBACK_URL", URL)
    script = re.sub(r" [<>] \S+", "", "".join(everywhere("sh"))).replace(" | netpolicy", "\nnetpolicy")
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    ours = [words[1 : [*words, "|"].index("|")] for words in lines if words and words[0].endswith("netpolicy")]
    commands = typer.main.get_command(app).commands
    assert {commands[name].make_context(name, arguments).info_name for name, *arguments in ours} >= {"run", "verify"}
