"""Signed deliveries from the real client, on the in-memory Internet."""

import hashlib
import json

import httpx
import jwt
import pytest
from a2a import plugins
from a2a.compat.v0_3 import types as types_0_3
from a2a.compat.v0_3.conversions import to_core_task
from a2a.types import Task, TaskArtifactUpdateEvent
from google.protobuf.json_format import ParseDict

from examples.receiver.folding import fold
from executor_client import CallbackClient, Limits
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.rig import ALICE, HOST, PUBLIC, anyone
from tests.unit.client.test_plugins import Hooked
from tests.unit.client.workload import VERSIONS, Agent, Receiver, artifact, chunks, knowledge, status
from tests.unit.signing.parties import BODY, HEADER, URL, Receiving, key, signer

SCRIPT = [
    status("WORKING", "thinking", step=1),
    artifact("a", "draft"),
    *chunks(12, size=200),
    artifact("a", 'café 😀 \u2028 "\\ \x7f', big=1e22, small=1e-7),
    artifact("a", "more", append=True, third=1 / 3),
    status("COMPLETED", "done", other=2),
]


async def deliver(respond=None, url=URL, task_id="task", **fields):
    internet = FakeInternet({HOST: [PUBLIC]})
    internet.respond = respond or internet.respond
    async with CallbackClient(anyone, policy=Policy(), network=internet, signer=signer()) as client:
        await client.registry.put(ALICE, task_id, "config", url, **fields)
        await client.send(task_id, BODY)
    return internet.requests


async def run(before=None, version="1.0", receiver=None, authentication=None, **options):
    """The requests for one task of SCRIPT, and what the agent has stored of it."""
    if before:
        options["plugins"] = plugins.sequential(Hooked(before))
    async with Agent(drain_seconds=300, **{"signer": signer()} | options) as agent:
        plain = agent.config
        agent.config = lambda receiver: plain(receiver, authentication=authentication)
        task_id = await agent.run(SCRIPT, receiver or Receiver(), version)
        await agent.flush()
        assert agent.internet.requests
        return agent.internet.requests, await agent.stored(task_id)


@pytest.mark.parametrize(
    ("fields", "authorization"),
    [
        ({}, []),
        ({"scheme": "Bearer"}, ["Bearer {}"]),
        ({"scheme": "bEARER", "token": "t0ken"}, ["Bearer {}"]),
        ({"scheme": "Bearer", "credentials": "theirs"}, ["Bearer theirs"]),
        ({"scheme": "Basic", "credentials": "theirs"}, ["Basic theirs"]),
        ({"scheme": "Basic"}, []),
    ],
)
async def test_it_is_the_bearer_token_only_when_asked_for(clock, fields, authorization):
    [request] = await deliver(**fields)
    assert request.headers.get_list("Authorization") == [each.format(request.headers[HEADER]) for each in authorization]
    assert request.headers.get("X-A2A-Notification-Token") == fields.get("token")
    assert await Receiving().take(request.headers)


async def test_a_token_shows_nothing_of_the_url_and_is_checked_by_the_request_line(clock):
    [request] = await deliver(url=f"{URL}/s3cret?key={{s3cret}}", task_id=(longest := "😀" * 256))
    assert "s3cret" not in str(jwt.decode(request.headers[HEADER], options={"verify_signature": False}))
    assert await Receiving().take(request.headers, target=request.url.raw_path.decode(), task_id=longest)


async def test_an_event_is_applied_once_through_a_failure_and_a_lost_answer(clock):
    receiver, applied, troubles = Receiving(), [], ["fails", "answer is lost", None]

    async def respond(request):
        trouble = troubles.pop(0)
        try:
            async with receiver.receive(request.headers, request.content) as delivery:
                if trouble == "fails":
                    raise OSError
                if not delivery.is_duplicate:
                    applied.append(request.content)
        except OSError:
            return httpx.Response(500)
        return httpx.Response(504 if trouble else 204)

    requests = await deliver(respond)
    assert (applied, len({request.headers[HEADER] for request in requests})) == ([BODY], 3)


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_plugin_keeps_its_authorization_and_cannot_touch_the_signature(clock, version):
    def meddle(request):
        request.headers |= dict.fromkeys([HEADER, HEADER.upper(), HEADER.replace("-", "_")], "forged")
        request.headers["authorization"] = "Bearer the plugin's"
        request.skip = isinstance(request.event, TaskArtifactUpdateEvent)  # which rewrites a 0.3 body

    requests, _ = await run(meddle, version, authentication={"scheme": "Bearer"})
    for request in requests:
        assert "forged" not in str(request.headers.raw)
        assert request.headers.get_list("Authorization") == ["Bearer the plugin's"]
        assert await Receiving(url=str(request.url)).take(request.headers, request.content)


async def test_without_a_signer_there_is_no_token_even_from_a_plugin(clock):
    requests, _ = await run(
        lambda request: request.headers.update({HEADER: "forged"}), authentication={"scheme": "Bearer"}, signer=None
    )
    assert not any(HEADER in request.headers or "Authorization" in request.headers for request in requests)


@pytest.mark.parametrize("version", VERSIONS)
async def test_the_checks_of_an_a2a_samples_receiver_pass(clock, version):
    agent = signer(key("RS256"))
    requests, _ = await run(version=version, authentication={"scheme": "bearer"}, signer=agent)
    for request in requests:
        scheme, token = request.headers["Authorization"].split(" ")
        claims = jwt.decode(token, jwt.PyJWK(agent.jwks["keys"][0]), ["RS256"])  # no audience and no leeway
        rewritten = json.dumps(json.loads(request.content), ensure_ascii=False, separators=(",", ":"))
        assert (scheme, claims["request_body_sha256"]) == ("Bearer", hashlib.sha256(rewritten.encode()).hexdigest())
        assert claims["exp"] - claims["iat"] < 300  # so it is young enough for as long as it is valid


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("manner", ["keeps up", "is behind", "misses an event", "is sent pieces"])
async def test_the_example_receiver_folds_what_it_gets_into_the_stored_task(clock, version, manner):
    receiver = Receiver(seconds=0 if manner == "keeps up" else 3)
    if manner == "misses an event":
        receiver.refuses = lambda request: 404 if request.headers["X-A2A-Sequence"] == "1" else None
    limits = Limits(payload_bytes=1500) if (manner, version) == ("is sent pieces", "1.0") else Limits()
    _, stored = await run(version=version, receiver=receiver, limits=limits)
    task = {}
    for body in receiver.bodies:
        task = fold(task, body)
    folded = ParseDict(task, Task()) if version == "1.0" else to_core_task(types_0_3.Task.model_validate(task))
    assert knowledge(folded) == stored


def test_the_example_receiver_starts_a_task_from_any_event_and_drops_a_chunk_without_its_start():
    ids = {"taskId": "t", "contextId": "c"}
    chunk = {"artifactUpdate": ids | {"append": True, "artifact": {"artifactId": "a", "parts": [{"text": "end"}]}}}
    assert fold({}, chunk) == {"id": "t", "contextId": "c", "artifacts": []}
    assert fold({"id": "t"}, {"message": {}}) == {"id": "t"}
