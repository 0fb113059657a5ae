"""The SDK's push plugins."""

import asyncio
from contextvars import ContextVar

import pytest
from a2a import plugins
from a2a.types import TaskArtifactUpdateEvent

from executor_client import Outcome
from tests.unit.client.guard_rig import caller
from tests.unit.client.scripted import message
from tests.unit.client.workload import VERSIONS, Agent, Receiver, artifact, chunks, status

SCRIPT = [status("WORKING"), artifact("a", "private"), status("COMPLETED")]


class Hooked(plugins.PushPlugin):
    def __init__(self, before=lambda request: None):
        self.before, self.requests, self.results = before, [], []

    async def before_push_send(self, request):
        self.requests.append(request)
        self.before(request)

    async def on_push_sent(self, result):
        self.results.append(result)


async def run(plugin, receiver, script=SCRIPT, version="1.0"):
    async with Agent(plugins=plugins.sequential(plugin), drain_seconds=300) as agent:
        await agent.run(script, receiver, version)
    assert [result.request for result in plugin.results] == plugin.requests
    return agent


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seconds", [0, 6], ids=["keeping up", "behind"])
async def test_a_global_plugin_adds_a_header_and_keeps_artifacts_back(clock, monkeypatch, version, seconds):
    def sign_and_filter(request):
        request.headers["X-Signature"] = "signed"
        request.skip = isinstance(request.event, TaskArtifactUpdateEvent)

    monkeypatch.setattr(plugins.manager, "_global_manager", plugins.sequential(plugin := Hooked(sign_and_filter)))
    async with Agent() as agent:
        await agent.run(SCRIPT, receiver := Receiver(seconds), version)
    assert {request.headers["X-Signature"] for request in agent.internet.requests} == {"signed"}
    assert "private" not in str(receiver.bodies)
    assert (receiver.states[-1], receiver.numbers) == ("COMPLETED", list(range(1, len(receiver.numbers) + 1)))
    outcomes = {(result.skipped, result.status_code, result.error) for result in plugin.results}
    assert outcomes == {(False, 204, None), (True, None, None)}


async def test_a_plugin_is_shown_the_very_event_that_is_sent_when_chunks_are_joined(clock):
    await run(plugin := Hooked(), receiver := Receiver(6), [*chunks(20), status("COMPLETED")])
    assert receiver.kinds == ["task", "artifactUpdate", "statusUpdate"]
    assert plugin.requests[1].event.artifact == receiver.task.artifacts[0]
    assert [result.duration_s for result in plugin.results] == pytest.approx([6] * 3)


async def test_both_hooks_run_for_each_attempt_and_no_error_holds_the_url(clock):
    replies = iter([503, None, 404, None, None])
    script = [2, status("COMPLETED")]
    await run(plugin := Hooked(), Receiver(refuses=lambda request: next(replies)), script)
    results = [(result.status_code, result.error and str(result.error)) for result in plugin.results]
    assert results == [(503, "receiver_unavailable"), (204, None), (404, "receiver_refused")]


async def test_a_plugin_cannot_change_the_destination_or_the_framing(clock):
    def meddle(request):
        request.url = "https://other.example/"
        request.headers |= {"hOst": "other.example", "Content-Length": "1", "Transfer-Encoding": "chunked"}
        request.headers |= {"X-A2A-Sequence": "9", "X-A2A-Delivery-Id": "same", "Content-Type": "application/a2a+json"}

    agent = await run(Hooked(meddle), receiver := Receiver())
    assert {str(request.url) for request in agent.internet.requests} == {"https://receiver0.example/"}
    assert {request.headers["Content-Type"] for request in agent.internet.requests} == {"application/a2a+json"}
    assert receiver.numbers == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "header", [{"X-A": "1\r\nX-B: 2"}, {"X A": "1"}, {"X-A": 1}, {"X-A": "é"}, {"": "1"}], ids=range(5)
)
async def test_a_broken_header_fails_the_delivery(clock, header):
    agent = await run(Hooked(lambda request: request.headers.update(header)), Receiver())
    assert (agent.internet.requests, {loss[0] for loss in agent.losses()}) == ([], {Outcome.INVALID_HEADER})


async def test_a_plugin_that_raises_fails_that_delivery_alone_and_its_text_is_not_logged(clock, caplog):
    def veto(request):
        if isinstance(request.event, TaskArtifactUpdateEvent):
            raise ValueError(request.url)

    agent = await run(plugin := Hooked(veto), receiver := Receiver())
    assert (receiver.numbers, agent.losses()) == ([1, 2, 4], [(Outcome.PLUGIN_FAILED, "artifact", False)])
    assert isinstance(plugin.results[2].error, ValueError)
    assert "receiver0" not in caplog.text


@pytest.mark.parametrize("hook", ["before_push_send", "on_push_sent"])
async def test_a_hook_that_hangs_does_not_keep_its_slot(clock, hook):
    plugin = plugins.PushPlugin()
    setattr(plugin, hook, lambda _: asyncio.Event().wait())
    async with Agent(plugins=plugins.sequential(plugin)) as agent:
        await agent.run([status("COMPLETED")], Receiver())
        await agent.flush()
    assert clock() == pytest.approx(30)


async def test_a_plugin_sees_the_callers_secrets_and_the_requests_context(clock):
    trace = ContextVar("trace", default="none")

    def rewrite(request):
        request.headers["authorization"] = f"{request.headers['Authorization']} in {trace.get()}"

    async with Agent(plugins=plugins.sequential(Hooked(rewrite))) as agent:
        trace.set("a trace")
        agent.player.scripts["go"] = SCRIPT
        config = agent.config(Receiver(), authentication={"scheme": "Bearer", "credentials": "s3cret"})
        await agent.requests.on_message_send(message("go", config), caller())
    assert {request.headers["Authorization"] for request in agent.internet.requests} == {"Bearer s3cret in a trace"}
