"""Every way to a callback, through the SDK's own servers."""

import asyncio
import json
import logging
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import grpc
import httpx
import pytest
import uvicorn
from a2a.grpc import a2a_pb2, a2a_pb2_grpc
from a2a.server.apps import A2ARESTFastAPIApplication, A2AStarletteApplication
from a2a.server.request_handlers.grpc_handler import CallContextBuilder, GrpcHandler
from a2a.types import AgentCard
from a2a.utils.proto_utils import ToProto
from google.protobuf.json_format import MessageToDict
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.integration.client.lab import HOOKS, PRIVATE, PUBLIC4, URL, unguarded_post, until
from tests.integration.frameworks.agents.serving import authenticated
from tests.integration.frameworks.sdk_0_3.agent import Guard, caller, config, for_task, message, states

CARD = AgentCard(
    **dict.fromkeys(("name", "description", "url", "version"), "test"),
    **{name: [] for name in ("skills", "default_input_modes", "default_output_modes")},
    capabilities={"streaming": True, "push_notifications": True},
)
INSIDE = "inside.many.example"


class Refused(Exception):
    pass


class JsonRpc:
    def __init__(self, http, channel, user):
        self.http, self.user = http, user

    async def call(self, method, params):
        params = params if isinstance(params, dict) else params.model_dump(mode="json", exclude_none=True)
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = await self.http.post("/rpc", json=request, headers={"X-User": self.user})
        answer = json.loads(reply.text.strip().splitlines()[-1].removeprefix("data: "))
        if "error" in answer:
            raise Refused(answer["error"]["message"])
        return answer.get("result")

    async def send(self, params):
        await self.call("message/send", params)

    async def stream(self, params):
        await self.call("message/stream", params)

    async def set(self, params):
        await self.call("tasks/pushNotificationConfig/set", params)

    async def get(self, task_id):
        return await self.call("tasks/pushNotificationConfig/get", {"id": task_id})


def as_request(params):
    configuration = a2a_pb2.SendMessageConfiguration(blocking=True)
    if config := params.configuration.push_notification_config:
        configuration.push_notification.CopyFrom(ToProto.push_notification_config(config))
    return a2a_pb2.SendMessageRequest(request=ToProto.message(params.message), configuration=configuration)


def as_creation(params):
    config = ToProto.task_push_notification_config(params)
    return a2a_pb2.CreateTaskPushNotificationConfigRequest(parent=f"tasks/{params.task_id}", config=config)


class Rest:
    def __init__(self, http, channel, user):
        self.http, self.user = http, user

    async def call(self, method, path, request=None):
        body = MessageToDict(request) if request else None
        try:
            reply = await self.http.request(method, f"/v1/{path}", json=body, headers={"X-User": self.user})
        except httpx.RemoteProtocolError:
            raise Refused("a broken stream") from None
        if reply.is_error:
            raise Refused(reply.text)
        return reply

    async def send(self, params):
        await self.call("POST", "message:send", as_request(params))

    async def stream(self, params):
        await self.call("POST", "message:stream", as_request(params))

    async def set(self, params):
        await self.call("POST", f"tasks/{params.task_id}/pushNotificationConfigs", as_creation(params))

    async def get(self, task_id):
        return (await self.call("GET", f"tasks/{task_id}/pushNotificationConfigs/config")).json()


class Grpc:
    def __init__(self, http, channel, user):
        self.stub, self.metadata = a2a_pb2_grpc.A2AServiceStub(channel), [("x-user", user)]

    async def call(self, method, request):
        call = getattr(self.stub, method)(request, metadata=self.metadata)
        try:
            return [each async for each in call] if "Stream" in method else await call
        except grpc.aio.AioRpcError as error:
            raise Refused(error.details()) from None

    async def send(self, params):
        await self.call("SendMessage", as_request(params))

    async def stream(self, params):
        await self.call("SendStreamingMessage", as_request(params))

    async def set(self, params):
        await self.call("CreateTaskPushNotificationConfig", as_creation(params))

    async def get(self, task_id):
        name = f"tasks/{task_id}/pushNotificationConfigs/config"
        request = a2a_pb2.GetTaskPushNotificationConfigRequest(name=name)
        return MessageToDict(await self.call("GetTaskPushNotificationConfig", request))


class NamedInMetadata(CallContextBuilder):
    def build(self, context):
        return caller(dict(context.invocation_metadata())["x-user"])


@asynccontextmanager
async def serving():
    """The guard, and what makes a client of a binding for a user. All clients share their connections."""
    async with AsyncExitStack() as stack:
        guard = await stack.enter_async_context(Guard())
        app = A2ARESTFastAPIApplication(CARD, guard.handler).build()
        app.routes.extend(A2AStarletteApplication(CARD, guard.handler).routes(rpc_url="/rpc"))
        server = uvicorn.Server(uvicorn.Config(authenticated(app), log_config=None))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        running = asyncio.create_task(server.serve([listener]))
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(setattr, server, "should_exit", True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=url, timeout=60, verify=False))

        other = grpc.aio.server()
        a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(CARD, guard.handler, NamedInMetadata()), other)
        port = other.add_insecure_port("127.0.0.1:0")
        await other.start()
        stack.push_async_callback(other.stop, None)
        channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"ipv4:127.0.0.1:{port}"))
        yield guard, lambda binding, user="alice": binding(http, channel, user)


async def by_set(client, task, url):
    await client.set(for_task(task.id, url))
    await client.send(message("finish", task=task))


WAYS = {
    "set": by_set,
    "follow-up": lambda client, task, url: client.send(message("finish", config(url), task)),
    "streaming follow-up": lambda client, task, url: client.stream(message("finish", config(url), task)),
    "first": lambda client, task, url: client.send(message("finish", config(url))),
    "streaming first": lambda client, task, url: client.stream(message("finish", config(url))),
}
every_binding = pytest.mark.parametrize("binding", [JsonRpc, Rest, Grpc])


@every_binding
async def test_every_way_to_register_delivers_to_a_public_receiver_and_refuses_a_private_one(lab, binding):
    lab.names.records[INSIDE] = [PUBLIC4, PRIVATE]
    async with serving() as (guard, client):
        for way, register in WAYS.items():
            task = await guard.send("ask")
            for url in (f"https://{INSIDE}/", f"https://{PRIVATE}/", f"http://{HOOKS}/", f"https://me@{HOOKS}/"):
                reason = "a broken stream" if binding is Rest and "streaming" in way else "config refused"
                with pytest.raises(Refused, match=reason):
                    await register(client(binding), task, url)
            await guard.flush()
            assert not lab.receiver.requests

            await register(client(binding), task, URL)
            await guard.flush()
            assert states(lab.receiver.requests).count("completed") == 1
            last = lab.receiver.requests[-1]
            assert (last.server, last.sni, last.headers["host"]) == (PUBLIC4, HOOKS, HOOKS)
            assert last.headers["authorization"] == "Bearer SECRET2"
            assert last.headers["x-a2a-notification-token"] == "SECRET1"
            lab.receiver.requests.clear()
    assert "204" in await unguarded_post(PRIVATE, INSIDE)


@every_binding
async def test_a_stranger_neither_registers_nor_reads(lab, binding):
    async with serving() as (guard, client):
        await client(binding).send(message("ask", config()))
        [task] = guard.tasks.tasks.values()
        for stranger in (client(binding, "bob"), client(binding, "")):
            for way in ("set", "follow-up", "streaming follow-up"):
                with pytest.raises(Refused, match=r"Task not found|does not exist|a broken stream"):
                    await WAYS[way](stranger, task, f"{URL}/stranger")
            with pytest.raises(Refused, match="Task not found"):
                await stranger.get(task.id)
        read = str(await client(binding).get(task.id))
        assert URL in read
        assert "SECRET" not in read
        await client(binding).send(message("finish", task=task))
    assert {request.target for request in lab.receiver.requests} == {"/a2a"}
    assert [report.category for report in guard.reports].count("not_authorized") == 8


async def test_only_the_owner_lists_and_deletes(lab):
    async with serving() as (guard, client):
        task = await guard.send("ask")
        await guard.register(task)
        listing = "tasks/pushNotificationConfig/list", {"id": task.id}
        deletion = "tasks/pushNotificationConfig/delete", {"id": task.id, "pushNotificationConfigId": "config"}
        for call in (listing, deletion):
            with pytest.raises(Refused, match="Task not found"):
                await client(JsonRpc, "bob").call(*call)
        [listed] = await client(JsonRpc).call(*listing)
        assert listed["pushNotificationConfig"] == {
            "id": "config",
            "url": URL,
            "authentication": {"schemes": ["Bearer"]},
        }
        await client(JsonRpc).call(*deletion)
        assert await client(JsonRpc).call(*listing) == []
        await guard.send("finish", task=task)
    assert not lab.receiver.requests


async def test_the_end_arrives_after_a_streaming_client_has_left(lab):
    async with serving() as (guard, client):
        streaming = asyncio.create_task(client(JsonRpc).stream(message("work,pause,finish", config())))
        await until(lambda: "working" in states(lab.receiver.requests))
        streaming.cancel()
        await until(lambda: any("background_consume" in task.get_name() for task in asyncio.all_tasks()))
        guard.executor.go_on.set()
        await until(lambda: "completed" in states(lab.receiver.requests))


async def test_no_record_or_span_holds_a_url_or_a_secret(lab, caplog, monkeypatch, capfd):
    caplog.set_level(logging.DEBUG)
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    misshapen = [
        {"url": [URL], "token": {"a": "SECRET1"}, "authentication": "SECRET2"},
        {"url": URL, "authentication": [{"credentials": "SECRET2"}]},
    ]
    async with serving() as (guard, client):
        for binding in (JsonRpc, Rest, Grpc):
            for register in WAYS.values():
                await register(client(binding), await guard.send("ask"), URL)
                with pytest.raises(Refused):
                    await register(client(binding), await guard.send("ask"), f"https://SECRET3@{HOOKS}/")
        for each in misshapen:
            with pytest.raises(Refused):
                await client(JsonRpc).set({"taskId": "1", "pushNotificationConfig": each})
            for path, body in [
                ("tasks/1/pushNotificationConfigs", {"config": {"pushNotificationConfig": each}}),
                ("message:send", {"configuration": {"pushNotification": each}}),
                ("message:stream", {"configuration": {"pushNotification": each}}),
            ]:
                with suppress(httpx.RemoteProtocolError):
                    assert (await client(Rest).http.post(f"/v1/{path}", json=body)).is_error

    assert any(span.status.description == "[withheld]" for span in spans.get_finished_spans())
    assert "Request body: [withheld]" in caplog.messages
    seen = caplog.text + "".join(capfd.readouterr()) + "".join(span.to_json() for span in spans.get_finished_spans())
    assert [line for line in seen.splitlines() if "SECRET" in line or "client.example" in line] == []


async def test_the_web_servers_other_lines_and_errors_are_left_alone(caplog):
    async with Guard():
        try:
            raise KeyError("token")
        except KeyError:
            logging.getLogger("uvicorn.error").exception("Running on %s://here", "http")
    assert caplog.messages == ["Running on http://here"]
    assert "KeyError: 'token'" in caplog.text
