"""Every way to register, between the SDK's real clients and servers."""

import json
import logging

import httpx
import pytest
from a2a.client.errors import A2AClientError
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.types import (
    AuthenticationInfo,
    DeleteTaskPushNotificationConfigRequest,
    GetTaskPushNotificationConfigRequest,
    ListTaskPushNotificationConfigsRequest,
    TaskPushNotificationConfig,
)
from a2a.utils import telemetry
from a2a.utils.errors import InvalidParamsError
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.integration.client.agent import BINDINGS, serving
from tests.integration.client.lab import HOOKS, PRIVATE, PUBLIC4, URL, unguarded_post, until
from tests.unit.client.scripted import message

INSIDE = "inside.client.example"


def config(url=URL, **fields):
    authentication = AuthenticationInfo(scheme="Bearer", credentials="SECRET2")
    return TaskPushNotificationConfig(id="config", url=url, token="SECRET1", authentication=authentication, **fields)


async def by_create(client, url):
    task = (await client.send_message(message("wait"))).task
    await client.create_task_push_notification_config(config(url, task_id=task.id))
    await client.send_message(message("finish", task_id=task.id))


async def inline(client, url):
    await client.send_message(message("finish", config(url)))


async def streaming(client, url):
    async for _ in client.send_message_streaming(message("finish", config(url))):
        pass


async def refusal(call):
    """The text of an invalid-params error."""
    with pytest.raises((InvalidParamsError, A2AClientError)) as raised:
        await call
    if raised.type is InvalidParamsError:
        return raised.value.message
    response = raised.value.__cause__.response  # the 0.3 REST client does not read the body of an error
    assert (response.status_code, response.request.url.path[:4]) == (400, "/v1/")
    return response.text


def is_completed(request):
    return b"completed" in request.body.lower()


@pytest.mark.parametrize("handler", [DefaultRequestHandler, LegacyRequestHandler])
@pytest.mark.parametrize("binding", BINDINGS, ids="-".join)
async def test_each_way_to_register_refuses_a_private_callback_and_delivers_a_public_one(lab, handler, binding):
    lab.names.records[INSIDE] = [PUBLIC4, PRIVATE]
    async with serving(handler) as agent:
        for register in (by_create, inline, streaming):
            lab.receiver.requests.clear()
            assert "must be public (private)" in await refusal(register(agent.clients[binding], f"https://{INSIDE}/"))
            await register(agent.clients[binding], URL)
            await until(lambda: any(map(is_completed, lab.receiver.requests)))
            await agent.guard.flush()

            sent = {
                (r.sni, r.headers["x-a2a-notification-token"], r.headers["authorization"])
                for r in lab.receiver.requests
            }
            assert sent == {(HOOKS, "SECRET1", "Bearer SECRET2")}
            *_, completed = bodies = [json.loads(request.body) for request in lab.receiver.requests]
            if binding[1] == "1.0":
                working, artifact = bodies[-3:-1]
                assert working["statusUpdate"]["status"]["state"] == "TASK_STATE_WORKING"
                assert artifact["artifactUpdate"]["artifact"]["parts"] == [{"text": "result"}]
                assert completed["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
            else:
                assert {body["kind"] for body in bodies} == {"task"}
                assert [body for body in bodies if body["status"]["state"] == "completed"] == [completed]
                assert [each["parts"] for each in completed["artifacts"]] == [[{"kind": "text", "text": "result"}]]
    assert "204" in await unguarded_post(PRIVATE, HOOKS)


@pytest.mark.parametrize("binding", [binding for binding in BINDINGS if binding[1] == "1.0"], ids="-".join)
async def test_configs_are_read_without_secrets_and_deleted_and_a_tenant_is_refused(lab, binding):
    async with serving() as agent:
        client = agent.clients[binding]
        task_id = (await client.send_message(message("wait"))).task.id
        listing = ListTaskPushNotificationConfigsRequest(task_id=task_id)
        created = await client.create_task_push_notification_config(config(task_id=task_id))
        assert created == TaskPushNotificationConfig(
            id="config", task_id=task_id, url=URL, authentication=AuthenticationInfo(scheme="Bearer")
        )
        which = {"task_id": task_id, "id": "config"}
        assert await client.get_task_push_notification_config(GetTaskPushNotificationConfigRequest(**which)) == created
        assert list((await client.list_task_push_notification_configs(listing)).configs) == [created]

        request = message("finish", config())
        request.tenant = "acme"
        with pytest.raises(InvalidParamsError, match="not_authorized"):
            await client.send_message(request)

        await client.delete_task_push_notification_config(DeleteTaskPushNotificationConfigRequest(**which))
        assert not (await client.list_task_push_notification_configs(listing)).configs
        await client.send_message(message("finish", task_id=task_id))
    assert not lab.receiver.requests


async def test_no_record_or_span_of_the_sdk_holds_a_url_or_a_secret(lab, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    lab.names.records[INSIDE] = [PRIVATE]
    misshapen = {"url": [URL], "token": {"a": "SECRET1"}, "authentication": "SECRET2"}
    old_call = {"taskId": "1", "pushNotificationConfig": misshapen}
    listed = {"url": URL, "authentication": [{"scheme": "Bearer", "credentials": "SECRET2"}]}
    inline_config = {"configuration": {"taskPushNotificationConfig": listed, "pushNotification": listed}}

    async with serving() as agent, httpx.AsyncClient(base_url=agent.url) as http:
        for client in agent.clients.values():
            for register in (by_create, inline, streaming):
                await register(client, URL)
                for refused in (f"https://{INSIDE}/", f"https://no.{HOOKS}/", f"https://SECRET3@{HOOKS}/"):
                    assert "config refused" in await refusal(register(client, refused))
        before = len(caplog.records)
        for version, path, body in [
            ("1.0", "/rpc", {"method": "CreateTaskPushNotificationConfig", "params": misshapen}),
            ("1.0", "/rpc", {"method": "CreateTaskPushNotificationConfig", "params": {"authentication": "SECRET2"}}),
            ("1.0", "/rpc", {"method": "CreateTaskPushNotificationConfig", "params": URL}),
            ("1.0", "/tasks/1/pushNotificationConfigs", misshapen),
            ("1.0", "/tasks/1/pushNotificationConfigs", listed),
            ("1.0", "/message:send", inline_config),
            ("1.0", "/message:stream", inline_config),
            ("0.3", "/v1/tasks/1/pushNotificationConfigs", {"config": {"pushNotificationConfig": listed}}),
            ("0.3", "/v1/message:send", inline_config),
            ("0.3", "/rpc", {"method": "tasks/pushNotificationConfig/set", "params": old_call}),
            ("0.3", "/v1/tasks/1/pushNotificationConfigs", {"config": old_call}),
        ]:
            envelope = {"jsonrpc": "2.0", "id": "1\nforged"} if path == "/rpc" else {}
            assert "error" in (await http.post(path, json=envelope | body, headers={"A2A-Version": version})).json()

    assert any(span.status.description == "[withheld]" for span in spans.get_finished_spans())
    assert "Request body: [withheld]" in caplog.messages[before:]
    seen = caplog.text + "".join(span.to_json() for span in spans.get_finished_spans())
    assert [line for line in seen.splitlines() if "SECRET" in line or "client.example" in line] == []
    assert "\nforged" not in caplog.text
    assert not logging.getLogger("a2a.server.routes.jsonrpc_dispatcher").filters
    assert telemetry.trace is trace


@pytest.mark.parametrize("binding", [binding for binding in BINDINGS if binding[1] == "1.0"], ids="-".join)
async def test_a_config_that_is_read_changed_and_written_back_is_refused_without_its_secrets(lab, binding):
    async with serving() as agent:
        client = agent.clients[binding]
        task_id = (await client.send_message(message("wait"))).task.id
        read = await client.create_task_push_notification_config(config(task_id=task_id))
        read.url += "/moved"
        assert "send them again" in await refusal(client.create_task_push_notification_config(read))
        await client.create_task_push_notification_config(config(read.url, task_id=task_id))
        await client.send_message(message("finish", task_id=task_id))
    sent = {(request.target, request.headers["authorization"]) for request in lab.receiver.requests}
    assert sent == {("/a2a/moved", "Bearer SECRET2")}
