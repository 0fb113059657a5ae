"""What a receiver gets."""

import asyncio
import json

import pytest
from a2a.types import DataPart, Part, TaskIdParams, TaskQueryParams, TaskState

from executor_client.a2a import tracker
from executor_client.store import MemoryStore
from tests.integration.client.lab import HOOKS, PRIVATE, replying, unguarded_post, until
from tests.integration.frameworks.sdk_0_3.agent import Guard, caller, config, states
from tests.lab.receiver import no_content


def last_task(lab):
    return json.loads(lab.receiver.requests[-1].body)


def losses(guard):
    return [each.category for each in guard.reports if each.stage == "delivery" and each.category != "delivered"]


async def test_a_receiver_that_is_behind_misses_progress_but_no_interruption_and_no_end(lab):
    answer = asyncio.Event()

    async def when_told(request, writer):
        await answer.wait()
        await no_content(request, writer)

    lab.receiver.reply = when_told
    async with Guard() as guard:
        task = await guard.send("ask")
        await guard.register(task)
        for orders in ("ask", "ask", "work,write 1,ask", "work," + "write 2," * 200 + "finish"):
            await guard.send(orders, task=task)
        answer.set()
        stored = await guard.handler.on_get_task(TaskQueryParams(id=task.id), caller())
    assert states(lab.receiver.requests) == ["input-required"] * 3 + ["completed"]
    assert last_task(lab) == stored.model_dump(mode="json", exclude_none=True)
    assert losses(guard) == []


async def test_progress_arrives_while_the_task_works(lab):
    async with Guard() as guard:
        await guard.send("work,write 5,pause,finish", config(), blocking=False)
        await until(lambda: lab.receiver.requests and "artifacts" in last_task(lab))
        assert last_task(lab)["status"]["state"] == "working"
        guard.executor.go_on.set()
        await until(lambda: last_task(lab)["status"]["state"] == "completed")
    bodies = [request.body for request in lab.receiver.requests]
    assert len(set(bodies)) == len(bodies)


@pytest.mark.parametrize("orders", ["ask", "work,pause"])
async def test_a_cancellation_is_sent_once_and_the_callback_goes(lab, orders):
    async with Guard(store=(store := MemoryStore())) as guard:
        task = await guard.send(orders, config(), blocking=orders == "ask")
        await until(lambda: {"working", "input-required"} & {*states(lab.receiver.requests)})
        await guard.handler.on_cancel_task(TaskIdParams(id=task.id), caller())
    assert states(lab.receiver.requests)[-1] == "canceled"
    assert states(lab.receiver.requests).count("canceled") == 1
    assert not await store.list(task.id)


async def test_a_subscriber_that_saves_the_task_too_neither_repeats_the_end_nor_takes_the_task(lab):
    async def subscribe():
        return [event async for event in guard.handler.on_resubscribe_to_task(TaskIdParams(id=task.id), caller("bob"))]

    async with Guard() as guard:
        task = await guard.send("pause,work,write 5,finish", config(), blocking=False)
        subscribing = asyncio.create_task(subscribe())
        queue = await guard.handler._queue_manager.get(task.id)
        await until(lambda: queue._children)
        guard.executor.go_on.set()
        assert await subscribing
        await until(lambda: "completed" in states(lab.receiver.requests))
        await guard.register(task, f"https://{HOOKS}/late", id="still mine")
    assert states(each for each in lab.receiver.requests if each.target != "/late").count("completed") == 1


async def test_a_name_that_turns_private_is_refused_at_delivery(lab):
    async with Guard() as guard:
        await guard.register(task := await guard.send("ask"))
        lab.names.records[HOOKS] = [PRIVATE]
        await guard.send("finish", task=task)
    assert (losses(guard), lab.receiver.requests) == (["private"], [])
    assert "204" in await unguarded_post(PRIVATE, HOOKS)


@pytest.mark.parametrize(
    ("status", "category", "attempts"), [(307, "redirect", 1), (503, "receiver_unavailable", 3)], ids=str
)
async def test_no_redirect_is_followed_and_attempts_are_bounded(lab, status, category, attempts):
    reply = f"HTTP/1.1 {status} No\r\nLocation: https://{PRIVATE}/\r\nContent-Length: 0\r\n\r\n"
    lab.receiver.reply = replying(reply.encode())
    async with Guard() as guard:
        await guard.register(task := await guard.send("ask"))
        await guard.send("finish", task=task)
    assert (losses(guard), len(lab.receiver.requests)) == ([category], attempts)
    assert len({request.headers["x-a2a-delivery-id"] for request in lab.receiver.requests}) == 1


@pytest.mark.parametrize("limited_by", ["us", "the receiver"])
async def test_a_task_that_is_too_large_goes_without_its_history_and_largest_artifact(lab, limited_by):
    async def at_most_4000(request, writer):
        writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % (413 if len(request.body) > 4000 else 200))

    lab.receiver.reply = at_most_4000
    async with Guard(limits={"payload_bytes": 4000} if limited_by == "us" else {}) as guard:
        await guard.send("write 10,write 9000,write 20,finish", config())
    assert [artifact["name"] for artifact in last_task(lab)["artifacts"]] == ["10", "20"]
    assert ("history" in last_task(lab), last_task(lab)["status"]["state"]) == (False, "completed")
    assert set(losses(guard)) == {"payload_too_large"}


async def test_a_receiver_that_finds_everything_too_large_is_given_up(lab):
    lab.receiver.reply = replying(b"HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
    async with Guard() as guard:
        await guard.register(task := await guard.send("write 9000,ask"))
        await guard.send("finish", task=task)
    assert set(last_task(lab)) == {"kind", "id", "contextId", "status"}
    assert losses(guard) == ["receiver_refused"]


@pytest.mark.parametrize("value", [object(), "\ud800"], ids=["object", "surrogate"])
async def test_a_task_that_json_cannot_say_still_has_its_end_sent(lab, value):
    async with Guard() as guard:
        task = await guard.send("finish", config(), metadata={"value": value})
    assert (last_task(lab)["id"], last_task(lab)["status"]["state"]) == (task.id, "completed")


@pytest.mark.parametrize("value", [b"\xff", "\ud800"], ids=["bytes", "surrogate"])
async def test_a_part_that_json_cannot_say_is_all_that_is_left_out(lab, value):
    async with Guard() as guard:
        await guard.register(task := await guard.send("write 5,ask"))
        task.artifacts[0].parts.append(Part(root=DataPart(data={"value": value})))
        task.status.state = TaskState.completed
        await guard.handler_options["push_sender"].send_notification(task)
    assert last_task(lab)["artifacts"][0]["parts"] == [{"kind": "text", "text": "xxxxx"}]
    assert (states(lab.receiver.requests), losses(guard)) == (["completed"], ["internal_error"])


async def test_a_callback_that_comes_after_the_end_gets_the_final_task_once(lab):
    async with Guard() as guard:
        await guard.register(await guard.send("write 5,finish"))
    assert (states(lab.receiver.requests), len(last_task(lab)["artifacts"])) == (["completed"], 1)
    assert lab.receiver.requests[0].headers["a2a-version"] == "0.3"


async def test_a_task_that_is_deleted_is_sent_no_more(lab):
    lab.receiver.reply = replying(b"HTTP/1.1 503 No\r\nRetry-After: 9\r\nContent-Length: 0\r\n\r\n")
    async with Guard() as guard:
        await guard.register(task := await guard.send("ask"))
        await guard.send("finish", task=task)
        assert await guard.flush() == 1
        await guard.tasks.delete(task.id, caller())
        assert (await guard.status(task.id), losses(guard)) == ([], ["deleted"])


async def test_a_signer_signs(lab):
    class Signer:
        def sign(self, attempt):
            return [*attempt.headers, (b"Length-Signed", b"%d" % len(attempt.body))]

    async with Guard(signer=Signer()) as guard:
        await guard.send("finish", config())
    assert int(lab.receiver.requests[-1].headers["length-signed"]) == len(lab.receiver.requests[-1].body)


async def test_a_callback_that_will_never_be_called_is_removed_and_no_other(lab, monkeypatch):
    monkeypatch.setattr(tracker, "ORPHAN_SECONDS", 0)
    async with Guard(store=(store := MemoryStore())) as guard:
        waiting = await guard.send("ask", config())
        await guard.send("reply", config())
        await guard.register(await guard.send("finish"))
        await until(lambda: len(store._tasks) == 1)
    assert len([report for report in guard.reports if report.category == "registered"]) == 3
    assert await store.list(waiting.id)
