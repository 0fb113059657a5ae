"""What a receiver is sent when it keeps up, falls behind or fails, under a real SDK handler."""

import asyncio
import random
from contextlib import suppress
from unittest.mock import Mock

import httpx
import pytest
from a2a.server.cluster import LegacyTaskStoreAdapter
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.server.tasks import BasePushNotificationSender, InMemoryPushNotificationConfigStore, InMemoryTaskStore
from a2a.types import Part, Task, TaskStatus
from google.protobuf.message import DecodeError

from executor_client import Limits, Outcome
from executor_client.a2a.sdk_1 import sender
from tests.unit.client.guard_rig import caller
from tests.unit.client.scripted import CARD
from tests.unit.client.workload import (
    HANG,
    VERSIONS,
    Agent,
    Receiver,
    SlowTasks,
    artifact,
    chunks,
    knowledge,
    speaking,
    status,
)

DONE = status("COMPLETED")
FOUR_EVENTS = [status("WORKING"), artifact("a", "result"), DONE]  # after the task itself


@pytest.fixture
async def agent(clock):
    async with Agent() as agent:
        yield agent


async def is_up_to_date(agent, receiver, task_id):
    await agent.flush()
    return knowledge(receiver.task) == await agent.stored(task_id)


async def test_a_receiver_that_keeps_up_gets_what_the_stock_sender_sends_and_the_task_never_waits(agent, clock):
    script = [status("WORKING", "é", step=1), *chunks(20, 0.1), status("WORKING"), artifact("b", "x", "y", k="v"), DONE]
    ours, theirs = Receiver(0.09), []
    await agent.run(script, ours)
    assert clock() == pytest.approx(2)

    def record(request):
        theirs.append(httpx.Response(200, content=request.content).json())
        return httpx.Response(204)

    configs, http = InMemoryPushNotificationConfigStore(), httpx.AsyncClient(transport=httpx.MockTransport(record))
    options = {"push_config_store": configs, "push_sender": BasePushNotificationSender(http, configs)}
    stock = DefaultRequestHandler(agent.player, InMemoryTaskStore(), CARD, **options)
    await stock.on_message_send(agent.request(script, Receiver()), caller())
    await stock.aclose()
    await agent.flush()

    def without_ids(bodies):
        return [{k: v for k, v in next(iter(body.values())).items() if not k.endswith("Id")} for body in bodies[1:]]

    assert without_ids(ours.bodies) == without_ids(theirs)
    assert (ours.kinds[0], ours.numbers) == ("task", list(range(1, 26)))


async def test_chunks_are_joined_for_a_receiver_that_falls_behind(agent, clock):
    receiver = Receiver(0.25)
    task_id = await agent.run([*chunks(400, 0.05), DONE], receiver)
    assert clock() == pytest.approx(20)
    assert await is_up_to_date(agent, receiver, task_id)
    assert receiver.numbers == list(range(1, len(receiver.numbers) + 1))
    assert receiver.updated_at < 26
    assert sum(report.events for report in agent.reports if report.stage == "delivery") == 402


async def test_a_0_3_callback_is_sent_the_latest_snapshot_and_never_an_old_one(agent):
    receiver = Receiver(0.1)
    task_id = await agent.run([*chunks(250, 0.002), DONE], receiver, "0.3")
    assert agent.store.events_in_memory <= 3
    assert await is_up_to_date(agent, receiver, task_id)
    parts = [len(body["artifacts"][0]["parts"]) for body in receiver.bodies[1:]]
    assert parts == pytest.approx([50, 100, 150, 200, 250, 250][: len(parts)], abs=1)


@pytest.mark.parametrize("version", VERSIONS)
async def test_a_drain_is_spent_on_what_receivers_still_need(clock, version):
    receivers = [Receiver(0.5) for _ in range(100)]
    async with Agent() as agent:
        tasks = await asyncio.gather(*(agent.run(FOUR_EVENTS, receiver, version) for receiver in receivers))
        await asyncio.sleep(2)
        assert await agent.aclose() == 0
    assert [knowledge(receiver.task) for receiver in receivers] == [await agent.stored(each) for each in tasks]


async def test_far_more_events_than_slots_neither_slow_the_tasks_nor_lose_anything(agent, clock):
    draw = random.Random(1)
    receivers = [Receiver(lambda: draw.uniform(0.5, 3)) for _ in range(20)]
    script = [step for n in range(15) for step in (status("WORKING", str(n)), 2, artifact(str(n), "x"), 2)]
    tasks = await asyncio.gather(*(agent.run([*script, DONE], receiver) for receiver in receivers))
    assert clock() == pytest.approx(60)
    assert [await is_up_to_date(agent, *each) for each in zip(receivers, tasks, strict=True)] == [True] * 20
    assert clock() < 80
    assert agent.losses() == []


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("state", ["INPUT_REQUIRED", "AUTH_REQUIRED"])
async def test_an_interruption_is_kept_like_an_end(clock, version, state):
    async with Agent(limits=Limits(queue_events=4)) as agent:
        receiver = Receiver(10)
        task_id = await agent.run([*chunks(10), status(state, "which one?")], receiver, version)
        await agent.run([status("WORKING"), *chunks(10, name="more"), DONE], task_id=task_id)
        assert await is_up_to_date(agent, receiver, task_id)
    assert state in receiver.states
    assert "which one?" in str(receiver.bodies)


async def test_no_task_waits_for_a_full_queue_and_its_receiver_still_gets_it_whole(clock):
    async def seconds(receiver, name):
        task_id = await agent.run([*chunks(30), DONE], receiver, name=name)
        return clock(), task_id

    async with Agent(limits=Limits(queue_events=8), drain_seconds=0) as agent:
        receivers = {"slow": Receiver(1), "fast": Receiver(), "hanging": Receiver(HANG), "none": None}
        slow, fast, hanging, none = await asyncio.gather(*(seconds(each, name) for name, each in receivers.items()))
        await asyncio.sleep(10)
        assert knowledge(receivers["slow"].task) == await agent.stored(slow[1], "slow")
    assert (slow[0], fast[0], hanging[0], none[0]) == (0, 0, 0, 0)


async def test_an_end_is_announced_to_0_3_without_what_does_not_fit(clock):
    async with Agent(limits=Limits(payload_bytes=10_500)) as agent:
        receiver = Receiver()
        await agent.run([*(artifact(str(n), "x" * 900) for n in range(12)), DONE], receiver, "0.3")
    assert (receiver.states[-1], len(receiver.task.artifacts)) == ("COMPLETED", 10)
    assert set(agent.losses()) == {(Outcome.PAYLOAD_TOO_LARGE, "artifact", False)}


@pytest.mark.parametrize("version", VERSIONS)
async def test_an_end_is_announced_even_if_its_own_message_is_too_large(clock, version):
    async with Agent(limits=Limits(payload_bytes=2000)) as agent:
        receiver = Receiver()
        await agent.run([status("FAILED", "x" * 3000)], receiver, version)
    assert (receiver.states[-1], agent.losses()[0][0]) == ("FAILED", Outcome.PAYLOAD_TOO_LARGE)


async def test_an_event_that_is_too_large_goes_in_pieces_without_the_part_that_fits_nowhere(clock):
    async with Agent(limits=Limits(payload_bytes=2000)) as agent:
        receiver, texts = Receiver(), [str(n) * 800 for n in range(5)]
        await agent.run([artifact("a", "x" * 3000, *texts), DONE], receiver)
    assert [part.text for part in receiver.task.artifacts[0].parts] == texts
    assert (receiver.numbers, agent.losses()) == ([1, 3, 4, 5, 6], [(Outcome.PAYLOAD_TOO_LARGE, "artifact", False)])


def nested(depth):
    value = (part := Part()).data
    for _ in range(depth):
        value = value.list_value.values.add()
    value.string_value = "deep"
    return part


def reads_any_depth():
    """Importing Pulumi lifts protobuf's limit for the whole process."""
    with suppress(DecodeError):
        return Part.FromString(nested(200).SerializeToString()) is not None
    return False


BAD_PARTS = {"NaN": lambda: Part(data={"number_value": float("nan")}), "49 lists": lambda: nested(49), "empty": Part}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seconds", [0, 6], ids=["keeping up", "behind"])
@pytest.mark.parametrize("bad", BAD_PARTS)
async def test_a_part_that_cannot_be_said_is_all_that_is_left_out(agent, version, seconds, bad):
    task, receiver = (
        Task(id="task", context_id="context", status=TaskStatus(state="TASK_STATE_WORKING")),
        Receiver(seconds),
    )
    agent.tasks._store = agent.tasks._impl  # whose copies the SDK itself could not make
    await agent.tasks.save(task, caller())
    await agent.configs.set_info("task", agent.config(receiver), speaking(version))
    mixed, end = artifact("a", "good"), status("COMPLETED", "done")
    for parts in (mixed.artifact.parts, end.status.message.parts):
        parts.add().CopyFrom(BAD_PARTS[bad]())
    for event in (mixed, artifact("b", "x"), end):
        event.task_id, event.context_id = "task", "context"
        task.status.CopyFrom(end.status) if event is end else task.artifacts.add().CopyFrom(event.artifact)
        await agent.tasks.save(task, caller())
        await agent.sender.send_notification("task", event)
    await agent.flush()
    is_sayable = (bad, version) == ("empty", "1.0") or (bad == "49 lists" and reads_any_depth())
    kept = [""] * is_sayable
    assert knowledge(receiver.task) == (
        end.status.state,
        ["done", *kept],
        {},
        [("a", ["good", *kept], {}), ("b", ["x"], {})],
    )
    assert set(agent.losses()) == (set() if is_sayable else {(Outcome.INTERNAL_ERROR, "artifact", False)})


@pytest.mark.parametrize(
    "refuses",
    [
        lambda request: 413 if len(request.content) > 700 else None,
        lambda request: 400 if request.content.count(b'"text"') > 2 else None,
    ],
    ids=["no large bodies", "only single chunks"],
)
async def test_a_receiver_that_takes_only_the_events_as_they_were_still_gets_them_all(agent, refuses):
    receiver = Receiver(1, refuses)
    task_id = await agent.run([*chunks(30, size=200, name="a"), status("WORKING"), DONE], receiver)
    assert await is_up_to_date(agent, receiver, task_id)
    assert agent.losses() == []


async def test_a_lost_chunk_is_reported_leaves_a_gap_in_the_numbers_and_is_made_up_for(agent):
    receiver = Receiver(
        refuses=lambda request: 503 if b'"1 "' in request.content and b"append" in request.content else None
    )
    task_id = await agent.run([*chunks(4, 10), DONE], receiver)
    assert await is_up_to_date(agent, receiver, task_id)
    assert agent.losses() == [(Outcome.RECEIVER_UNAVAILABLE, "artifact", False)]
    assert receiver.numbers == [1, 2, 4, 5, 6]


async def test_all_that_a_hanging_receiver_misses_is_reported(agent):
    await agent.run(FOUR_EVENTS, Receiver(HANG))
    await agent.settle()
    kinds = [("task", False), ("status", False), ("artifact", False), ("status", True)]
    assert agent.losses() == [(Outcome.TIMEOUT, *each) for each in kinds]


@pytest.mark.parametrize(("version", "seconds"), [("0.3", 20), ("1.0", 1000)])
async def test_an_outage_of_the_task_store_loses_nothing(agent, monkeypatch, version, seconds):
    script = [*chunks(3), status("WORKING"), status("INPUT_REQUIRED")]
    task_id = await agent.run(script, receiver := Receiver(6), version)
    with monkeypatch.context() as patch:
        patch.setattr(agent.tasks, "get", None)
        await asyncio.sleep(seconds)
    assert await is_up_to_date(agent, receiver, task_id)


@pytest.mark.parametrize("ending", ["COMPLETED", "INPUT_REQUIRED"])
async def test_what_the_legacy_handler_saves_after_its_client_has_left_is_announced(clock, ending):
    async with Agent(kind=LegacyRequestHandler) as agent:
        request = agent.request([*chunks(5, 1), status(ending)], receiver := Receiver())
        stream = agent.requests.on_message_send_stream(request, caller())
        task_id = (await anext(stream)).id
        await stream.aclose()
        await asyncio.sleep(10)
        assert await is_up_to_date(agent, receiver, task_id)
        assert (receiver.states[-1], len(receiver.task.artifacts[0].parts)) == (ending, 5)


async def test_events_that_were_never_saved_are_not_replaced_by_a_snapshot(clock):
    async with Agent(limits=Limits(queue_events=8)) as agent:
        await agent.add_task(caller())
        await agent.configs.set_info("task", agent.config(receiver := Receiver(3)), caller())
        for number in range(20):
            await agent.sender.send_notification("task", artifact(str(number), "x"))
        await agent.flush()
    assert len(receiver.task.artifacts) == 20


@pytest.mark.parametrize("version", VERSIONS)
async def test_one_callers_large_tasks_and_hanging_host_cost_another_nothing(clock, version):
    async with Agent(limits=Limits(queue_bytes=64_000), drain_seconds=0) as agent:
        for _ in range(8):
            await agent.run([*chunks(9, size=1000), DONE], Receiver(HANG), version, name="mallory")
        receiver, start = Receiver(0.05), clock()
        await agent.run([*chunks(5, 0.1, 1000), status("INPUT_REQUIRED")], receiver)
        await asyncio.sleep(1)
        assert (receiver.numbers, receiver.states[-1]) == (list(range(1, 8)), "INPUT_REQUIRED")
        assert receiver.updated_at - start < 1.55


@pytest.mark.filterwarnings("ignore:A VersionedTaskStore was configured")
@pytest.mark.parametrize("version", VERSIONS)
async def test_a_versioned_task_store_is_read_as_the_tasks_owner(clock, version):
    async with Agent(LegacyTaskStoreAdapter(InMemoryTaskStore())) as agent:
        script = [artifact("a", "x"), artifact("b", "y"), status("INPUT_REQUIRED")]
        task_id = await agent.run(script, receiver := Receiver(6), version)
        assert await is_up_to_date(agent, receiver, task_id)
    assert len(receiver.bodies) <= 2


async def test_a_task_without_callbacks_is_not_even_encoded(agent, monkeypatch):
    monkeypatch.setattr("executor_client.a2a.sdk_1.sender.freeze", None)
    monkeypatch.setattr(agent.store, "append", None)
    task_id = await agent.run([*chunks(100, 0.03), DONE])
    assert ((await agent.stored(task_id))[0], agent.reports) == (DONE.status.state, [])


async def test_a_receiver_that_is_behind_on_many_artifacts_gets_the_task_before_it_ends(agent):
    script = [step for n in range(100) for step in (artifact(str(n), "x"), 0.2)]
    await agent.run([*script, 100], receiver := Receiver(2), wait=False)
    await asyncio.sleep(19)
    assert len(receiver.task.artifacts) > 40


async def test_a_first_turn_that_comes_late_brings_the_task_with_all_that_followed(clock):
    async with Agent(limits=Limits(concurrency=1)) as agent:
        await agent.run([], Receiver(6))
        script = [status("WORKING", "one", step=1), *chunks(5), status("WORKING", "two"), artifact("b", "x")]
        task_id = await agent.run(script, receiver := Receiver())
        await agent.flush()
        assert (receiver.kinds, receiver.task) == (["task"], await agent.tasks.get(task_id, caller()))


async def test_a_new_callback_is_not_sent_the_statuses_from_before_it(agent):
    task_id = await agent.run([0.1, status("WORKING", "early"), 0.2, DONE], wait=False)
    await asyncio.sleep(0.2)
    await agent.configs.set_info(task_id, agent.config(receiver := Receiver()), caller())
    await asyncio.sleep(1)
    assert receiver.states == ["COMPLETED"]


async def test_a_failure_after_many_chunks_comes_after_them_all(agent):
    with suppress(RuntimeError):
        await agent.run([*chunks(50), RuntimeError("as told")], receiver := Receiver(1))
    await agent.flush()
    assert (receiver.states[-1], len(receiver.task.artifacts[0].parts)) == ("FAILED", 50)


async def test_for_0_3_a_task_is_serialized_for_its_requests_and_not_for_each_event(clock, monkeypatch):
    serialized = Mock(wraps=sender.serialized)
    monkeypatch.setattr(sender, "serialized", serialized)
    async with Agent() as agent:
        task_id = await agent.run([*chunks(200, 0.01), DONE], receiver := Receiver(0.5), "0.3")
        await agent.flush()
        assert knowledge(receiver.task) == await agent.stored(task_id)
    assert serialized.call_count <= len(receiver.bodies) < 10


@pytest.mark.parametrize("seconds", [0.3, 0.5, 0.7, 0.9])
async def test_for_0_3_progress_does_not_give_away_an_end_that_is_still_being_saved(clock, seconds):
    async with Agent(SlowTasks(lambda: 0.2)) as agent:
        await agent.run([*chunks(3), DONE], receiver := Receiver(seconds), "0.3")
        await agent.flush()
    assert [body["status"]["state"] for body in receiver.bodies].count("completed") == 1
