"""GuardedHttpClient under a2a-sdk's own sender, on each of the three ways out."""

import json
import logging

import httpx
import pytest
from a2a.server.tasks import InMemoryTaskStore

from examples.agent.agent import Shouter, card
from executor_client import GuardedHttpClient
from netpolicy import Policy
from tests.integration.client.lab import DNS, HOOKS, OTHER, PRIVATE, PUBLIC4, URL, replying, unguarded_post
from tests.integration.client.test_egress import DENIED
from tests.integration.client.test_egress import middle as middle
from tests.integration.client.test_egress import policy as policy
from tests.lab.manual import block
from tests.unit.manual.test_examples import run, send_a_message

WITH_THE_SDKS_SENDER = block("docs/frameworks.md#a-sender-that-takes-only-an-http-client", "python")


@pytest.fixture
def run_a_task(policy, tmp_path, monkeypatch, caplog):
    """The manual's example, under a policy file. Gives the categories that were logged."""
    (file := tmp_path / "policy.json").write_text(json.dumps({"resolver": [DNS], **policy}))
    monkeypatch.setenv("NETPOLICY_FILE", str(file))
    monkeypatch.setattr(logging.getLogger("a2a.server.tasks.base_push_notification_sender"), "disabled", False)
    caplog.set_level("INFO")

    async def run_a_task():
        agent = {"executor": Shouter(), "task_store": InMemoryTaskStore(), "card": card}
        await run(WITH_THE_SDKS_SENDER, **agent, serve=lambda handler: send_a_message(handler, f"{URL}?key=s3cret"))
        assert "s3cret" not in caplog.text
        return {record.args[1] for record in caplog.records if record.name == "executor_client"}

    return run_a_task


async def test_every_event_arrives(lab, middle, policy, run_a_task):
    assert await run_a_task() == {"delivered"}
    requests = lab.receiver.requests
    assert b"TASK_STATE_COMPLETED" in requests[-1].body
    seen = [(each.server, each.sni, each.target, each.client in middle[1]) for each in requests]
    assert seen == [(PUBLIC4, HOOKS, "/a2a?key=s3cret", bool(policy))] * 4
    assert lab.names.queries.count((HOOKS, "A")) == 4


async def test_a_private_receiver_gets_nothing(lab, run_a_task):
    lab.names.records[HOOKS] = [PRIVATE]
    assert (await run_a_task(), lab.receiver.requests) == ({"private"}, [])
    assert "204" in await unguarded_post(PRIVATE, HOOKS)


@pytest.mark.parametrize("mode", ["gateway", "proxy"])
async def test_a_denial_on_the_way_is_an_error_of_httpx(lab, middle, mode):
    lab.names.records[HOOKS] = [DENIED]
    async with GuardedHttpClient(policy=Policy(resolver=[DNS], **middle[0][mode])) as http:
        with pytest.raises(httpx.RequestError, match="egress_denied"):
            await http.post(URL)
    assert not lab.receiver.requests
    assert "204" in await unguarded_post(DENIED, HOOKS)


async def test_nothing_but_the_url_steers_a_request(lab, middle, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://{middle[1][0]}:3128")
    async with GuardedHttpClient(policy=Policy(resolver=[DNS])) as http:
        await http.post(URL, headers={"Host": OTHER}, extensions={"sni_hostname": OTHER})
    [request] = lab.receiver.requests
    assert (request.sni, request.headers["host"], request.client in middle[1]) == (HOOKS, HOOKS, False)


async def test_a8_a_body_that_never_comes_is_not_waited_for(lab):
    lab.receiver.reply = replying(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 99999\r\n\r\nno gzip")
    async with GuardedHttpClient(policy=Policy(resolver=[DNS])) as http:
        responses = [await http.post(URL) for _ in range(2)]
    assert [(response.status_code, response.content) for response in responses] == [(200, b"")] * 2
