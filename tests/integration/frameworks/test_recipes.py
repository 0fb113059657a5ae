"""The manual's recipes on the real frameworks, each served by uvicorn in its own environment, with a fake model."""

import json
import socket
import subprocess
from uuid import uuid4

import httpx
import pytest

from tests.integration.client.lab import DNS, HOOKS, PRIVATE, URL, until
from tests.lab import authority, frameworks

SECRETS = {"token": "SECRET1", "authentication": {"schemes": ["Bearer"], "credentials": "SECRET2"}}
NOT_FOUND = "Task not found"


class Agent:
    def __init__(self, url, log):
        self.url, self.log = url, log

    async def call(self, method, params, user="alice", path="/", version="0.3"):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with httpx.AsyncClient(timeout=120, verify=False) as http:
            reply = await http.post(self.url + path, json=request, headers={"X-User": user, "A2A-Version": version})
        return reply.json()

    async def send(self, text, url=None, blocking=True, **options):
        message = {"messageId": uuid4().hex, "role": "user", "parts": [{"kind": "text", "text": text}]}
        configuration = {"blocking": blocking} | ({"pushNotificationConfig": {"url": url, **SECRETS}} if url else {})
        return await self.call("message/send", {"message": message, "configuration": configuration}, **options)


@pytest.fixture(scope="module", params=["strands", "adk"])
def agent(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "policy.yaml").write_text(f"resolver: [{DNS}]")
    variables = {"NETPOLICY_FILE": str(folder / "policy.yaml"), "SSL_CERT_FILE": str(authority.certificate())}
    app = f"tests.integration.frameworks.agents.with_{request.param}:app"
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            [frameworks.python(request.param), "-m", "uvicorn", app, f"--fd={listener.fileno()}"],
            env=frameworks.variables() | variables,
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        )
    try:
        try:
            card = httpx.get(f"{url}/.well-known/agent-card.json", timeout=300).json()
        except httpx.TransportError:
            pytest.fail((folder / "log").read_text())
        assert card["capabilities"]["pushNotifications"] is True
        yield Agent(url, folder / "log")
    finally:
        server.kill()
        server.wait()


async def delivered(lab, text):
    await until(lambda: any(text.encode() in request.body for request in lab.receiver.requests))
    return lab.receiver.requests[-1]


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_public_receiver_gets_the_models_answer(lab, agent, blocking):
    task = (await agent.send("hello", URL, blocking))["result"]
    last = await delivered(lab, '"completed"')
    body = json.loads(last.body)
    assert body == (await agent.call("tasks/get", {"id": task["id"]}))["result"]
    assert "".join(part["text"] for each in body["artifacts"] for part in each["parts"]).strip() == "HELLO"
    assert (last.sni, last.headers["authorization"]) == (HOOKS, "Bearer SECRET2")
    assert last.headers["x-a2a-notification-token"] == "SECRET1"


async def test_a_failure_of_the_model_is_delivered(lab, agent):
    await agent.send("fail", URL)
    assert json.loads((await delivered(lab, '"failed"')).body)["status"]["state"] == "failed"


async def test_a_private_receiver_is_refused_although_the_unguarded_agent_reaches_it(lab, agent):
    lab.names.records["inside.many.example"] = [PRIVATE]
    for host in (PRIVATE, "inside.many.example"):
        assert "config refused" in (await agent.send("hello", f"https://{host}/"))["error"]["message"]
    assert not lab.receiver.requests
    await agent.send("hello", f"https://{PRIVATE}/", path="/control/")
    await until(lambda: any(b"completed" in request.body.lower() for request in lab.receiver.requests))
    assert lab.receiver.requests[0].server == PRIVATE


async def test_only_the_owner_reaches_a_tasks_callbacks(lab, agent):
    task_id = (await agent.send("hello"))["result"]["id"]
    calls = {
        "set": {"taskId": task_id, "pushNotificationConfig": {"id": "mine", "url": URL}},
        "get": {"id": task_id, "pushNotificationConfigId": "mine"},
        "list": {"id": task_id},
        "delete": {"id": task_id, "pushNotificationConfigId": "mine"},
    }
    for verb, params in calls.items():
        method = f"tasks/pushNotificationConfig/{verb}"
        assert (await agent.call(method, params, user="bob"))["error"]["message"] == NOT_FOUND
        assert "error" not in await agent.call(method, params)


async def test_the_config_store_alone_is_an_error_that_names_the_cure(lab, agent):
    refusal = (await agent.send("hello", URL, path="/half/"))["error"]["message"]
    assert "without its push_sender and request_context_builder" in refusal
    assert "**guard.handler_options" in refusal
    assert refusal in agent.log.read_text()


@pytest.mark.parametrize("agent", ["adk"], indirect=True)
async def test_a_client_of_protocol_1_gets_each_event(lab, agent):
    message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": "hello"}]}
    params = {"message": message, "configuration": {"taskPushNotificationConfig": {"url": URL}}}
    await agent.call("SendMessage", params, version="1.0")
    await delivered(lab, "TASK_STATE_COMPLETED")
    kinds = {kind for request in lab.receiver.requests for kind in json.loads(request.body)}
    assert kinds == {"task", "statusUpdate", "artifactUpdate"}
