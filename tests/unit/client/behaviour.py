"""What holds with every store, by public names alone. Subclass Behaviour with a `url` fixture: None for memory."""

import asyncio
import os
import random
from datetime import UTC, datetime

import anyio
import httpx
import pytest
from a2a.server.request_handlers import DefaultRequestHandler, LegacyRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import TaskPushNotificationConfig

from tests.unit.client.guard_rig import caller
from tests.unit.client.rig import ALICE, HOST, PUBLIC
from tests.unit.client.workload import VERSIONS, Receiver, artifact, chunks, knowledge, speaking, status
from tests.unit.client.world import ID, QUICK, SEQUENCE, World, now, numbered, send

DONE, ASKS = status("COMPLETED"), status("INPUT_REQUIRED", "which?")


def down_until(time, code=502):
    return lambda request: code if now() < time else None


def seconds_until(time):
    return (time - datetime.now(UTC)).total_seconds()


class InAWorld:
    @pytest.fixture
    async def world(self, clock, url):
        async with World(url) as world:
            yield world

    @pytest.fixture
    async def client(self, world):
        await world.register(client := await world.start())
        return client


class Behaviour(InAWorld):
    # The schedule

    @pytest.mark.parametrize(("outage", "heard_by"), [(5, 60), (30, 60), (599, 700)])
    async def test_an_end_outlives_a_receivers_outage(self, world, outage, heard_by):
        agent = await world.agent(limits={"backoff_seconds": 1.5, "outage_seconds": 600})  # which equal the defaults
        receivers = {version: Receiver(refuses=down_until(outage)) for version in VERSIONS}
        tasks = [await agent.run([*chunks(5, 0.1), DONE], receivers[version], version) for version in VERSIONS]
        await asyncio.sleep(heard_by - now())
        assert [knowledge(each.task) for each in receivers.values()] == [await agent.stored(each) for each in tasks]
        assert all(len(tries) <= 3 for each in receivers.values() for tries in each.attempts.values())

    async def test_an_end_is_heard_within_a_minute_by_a_receiver_that_hung(self, world):
        receiver = Receiver(lambda: 1000 if now() < 30 else 0)
        await (await world.agent()).run([*chunks(5), DONE], receiver)
        await asyncio.sleep(60)
        assert receiver.states[-1] == "COMPLETED"

    @pytest.mark.parametrize("retry_after", [None, "1", "3600"])
    async def test_opaque_bodies_wait_in_order_and_keep_their_attempts(self, world, client, retry_after):
        world.status = httpx.Response(503, headers={"Retry-After": retry_after} if retry_after else {})
        await send(client, numbered(0, 1, 2), final=True)
        assert await client.flush() == 3
        assert now() < 1
        await asyncio.sleep(600)
        world.status = 204
        await asyncio.sleep(75)
        assert world.bodies() == numbered(0, 1, 2)
        assert [report.attempts for report in world.reports if report.stage == "delivery"] == [3, 1, 1]
        assert 36 <= world.times[1] - world.times[0] <= 41

    async def test_one_failed_request_stalls_a_stream_for_about_a_second(self, world):
        replies = iter([None, None, 503])
        receiver = Receiver(refuses=lambda request: next(replies, None))
        await (await world.agent()).run([*chunks(10, 0.05), 100], receiver, wait=False)
        await asyncio.sleep(1.7)
        assert len(receiver.task.artifacts[0].parts) == 10

    @pytest.mark.parametrize("version", VERSIONS)
    @pytest.mark.parametrize("before", [[*chunks(3), 2], [ASKS]], ids=["progress", "an interruption"])
    async def test_a_new_end_waits_behind_no_pause(self, world, version, before):
        agent, receiver = await world.agent(), Receiver(refuses=down_until(1.9))
        task_id = await agent.run(before, receiver, version)
        await asyncio.sleep(2 - now())
        await agent.run([DONE], task_id=task_id)
        await asyncio.sleep(0.1)
        assert knowledge(receiver.task) == await agent.stored(task_id)

    @pytest.mark.parametrize("version", VERSIONS)
    async def test_an_interruption_keeps_its_id_and_three_attempts_while_the_task_moves_on(self, world, version):
        agent, receiver = (
            await world.agent(),
            Receiver(refuses=lambda r: 503 if b"INPUT" in r.content.upper() else None),
        )
        task_id = await agent.run([*chunks(2), ASKS], receiver, version)
        await agent.run([status("WORKING"), *chunks(3, 0.3, name="more"), DONE], task_id=task_id)
        await agent.settle()
        tries = [each for each in receiver.attempts.values() if b"INPUT" in each[0].content.upper()]
        assert [(len(each), len({request.content for request in each})) for each in tries] == [(3, 1)]
        assert knowledge(receiver.task) == await agent.stored(task_id)

    @pytest.mark.parametrize(
        ("limits", "waits"),
        [
            ({"outage_seconds": 86400}, [38, 88500]),
            ({"attempts": 2}, [615]),
            ({"attempts": 1}, []),
            (QUICK, [0, 0]),
            (QUICK | {"outage_seconds": 300}, [0, 307]),
        ],
    )
    async def test_the_waits_follow_the_limits(self, world, limits, waits):
        await world.register(client := await world.start(limits=limits))
        world.status, waited = 503, []

        def note(report):
            if report.next_attempt:
                waited.append(seconds_until(report.next_attempt))

        await send(client, numbered(0))
        for pause in (0, 41):
            await asyncio.sleep(pause)
            await client.flush()
        for report in world.reports:
            note(report)
        assert waited == pytest.approx(waits, rel=0.03, abs=4)

    async def test_an_update_makes_a_waiting_end_due_now(self, world, client):
        world.status = lambda request: 204 if request.url.path == "/healthy" else 503
        await send(client, numbered(0), final=True)
        await asyncio.sleep(50)
        await world.register(client, path="healthy")
        await asyncio.sleep(0.1)
        assert (world.bodies(), len({*world.headers(ID)})) == (numbered(0), 1)
        assert await client.registry.list(ALICE, "task") == []

    async def test_a_success_ends_only_the_waits_that_it_says_something_about(self, world, client):
        world.internet.dns["other.example.com"] = [PUBLIC]
        await world.register(client, "unreachable", host="other.example.com")
        await world.register(client, "same url", path="shared")
        del world.internet.dns["other.example.com"]
        world.status = httpx.Response(503, headers={"Retry-After": "1"})
        for task in ("task", "unreachable", "same url"):
            await send(client, [task.encode()], task)
        await asyncio.sleep(50)
        world.status, world.internet.dns["other.example.com"] = 204, [PUBLIC]
        for host in (HOST, "other.example.com"):
            await world.register(client, host, host=host, path="shared")
            await send(client, [b"healthy"], host)
        await asyncio.sleep(2)
        assert sorted(world.bodies()) == [b"healthy", b"healthy", b"same url", b"unreachable"]

    async def test_a_receiver_that_is_gone_is_sent_no_more_until_it_is_updated(self, world):
        agent, gone, new = await world.agent(), Receiver(refuses=lambda request: 410), Receiver()
        task_id = await agent.run([*chunks(150, 0.01), ASKS], gone)
        await agent.flush()
        [heard] = await agent.status(task_id)
        assert len(gone.attempts) == 1
        assert [kind for _, kind, _ in agent.losses()] == ["task", "interruption"]
        assert [(failure.kind, failure.status) for failure in heard.failures] == [("interruption", 410)]
        config = agent.config(new)
        config.id = heard.config_id
        await agent.configs.set_info(task_id, config, caller())
        await agent.run([DONE], task_id=task_id)
        await agent.flush()
        assert knowledge(new.task) == await agent.stored(task_id)

    # Who gets what

    @pytest.mark.parametrize("is_heard", [True, False])
    async def test_an_ended_callback_gets_nothing_of_the_next_task_with_its_id(self, world, client, is_heard):
        world.status = 204 if is_heard else 503
        await send(client, [b"alice's"], final=True)
        await client.flush()
        world.status = 204
        await world.register(client, caller="bob", path="bob")
        await send(client, [b"bob's"], final=True)
        await asyncio.sleep(45)
        assert sorted((each.url.path, each.content) for each in world.accepted) == [
            ("/bob", b"bob's"),
            ("/task", b"alice's"),
        ]

    async def test_a_callback_that_is_made_anew_during_an_attempt_gets_its_own_events(self, world, client):
        world.opened.clear()
        await send(client, [b"old"])
        await world.arrival()
        await client.registry.delete(ALICE, "task", "config")
        await world.register(client, path="new")
        await send(client, [b"new"])
        await asyncio.sleep(0.1)
        world.opened.set()
        await asyncio.sleep(0.1)
        assert [(each.url.path, each.content) for each in world.accepted] == [("/task", b"old"), ("/new", b"new")]

    async def test_a_callback_gets_only_what_is_published_after_it(self, world):
        client = await world.start()
        for body in (b"unheard", b"also unheard"):
            await client.send("task", body)
        await world.register(client)
        await client.send("task", b"heard")
        await client.flush()
        assert world.bodies() == [b"heard"]

    @pytest.mark.parametrize("version", VERSIONS)
    @pytest.mark.parametrize("pause", [0, 5])
    async def test_a_callback_that_comes_after_the_end_gets_the_final_task_once(self, world, version, pause):
        agent, early, late = await world.agent(), Receiver(), Receiver()
        task_id = await agent.run([*chunks(3), DONE], early)
        await asyncio.sleep(pause)
        await agent.configs.set_info(task_id, config := agent.config(late), speaking(version))
        await asyncio.sleep(30)
        assert [each.id for each in await agent.configs.get_info(task_id, caller())] == [config.id]
        await asyncio.sleep(31)
        assert await agent.configs.get_info(task_id, caller()) == []
        assert (knowledge(late.task), len(late.attempts)) == (await agent.stored(task_id), 1)
        assert sum("COMPLETED" in str(body) for body in early.bodies) == 1

    async def test_a_task_that_resumes_after_a_restart_brings_what_came_before_the_callback(self, world):
        first, receiver = await world.agent(), Receiver()
        task_id = await first.run([artifact("early", "x"), ASKS])
        await first.aclose()
        second = await world.agent(first.tasks)
        await second.configs.set_info(task_id, second.config(receiver), caller())
        await second.run([status("WORKING"), artifact("late", "y"), 1, DONE], task_id=task_id)
        await second.flush()
        assert knowledge(receiver.task) == await second.stored(task_id)

    async def test_a_callback_that_comes_in_the_middle_of_a_task_misses_nothing(self, world):
        agent, receiver = await world.agent(), Receiver()
        task_id = await agent.run([*chunks(30, 0.1), DONE], wait=False)
        await asyncio.sleep(1.55)
        await agent.configs.set_info(task_id, agent.config(receiver), caller())
        await asyncio.sleep(5)
        assert knowledge(receiver.task) == await agent.stored(task_id)
        assert (receiver.kinds[0], set(receiver.kinds[1:])) == ("task", {"artifactUpdate", "statusUpdate"})

    @pytest.mark.parametrize("kind", [DefaultRequestHandler, LegacyRequestHandler])
    async def test_a_cancellation_and_a_later_save_are_one_end(self, world, kind):
        agent, receiver = await world.agent(kind=kind), Receiver()
        task_id = await agent.run([ASKS], receiver)
        await asyncio.sleep(1)
        task = await agent.tasks.get(task_id, caller())
        task.status.state = "TASK_STATE_CANCELED"
        await agent.tasks.save(task, caller())
        for replica in (agent, None):
            await asyncio.sleep(1)
            replica = replica or await world.agent(agent.tasks)
            task.metadata["archived"] = True
            await replica.tasks.save(task, caller())
        await asyncio.sleep(1)
        assert (receiver.states, len(receiver.bodies)) == (["SUBMITTED", "INPUT_REQUIRED", "CANCELED"], 3)
        assert await agent.configs.get_info(task_id, caller()) == []

    async def test_two_configs_without_ids_both_stay(self, world):
        agent = await world.agent()
        task_id = await agent.run([ASKS])
        urls = [agent.config(Receiver()).url for _ in range(3)]

        def create(url):
            return agent.configs.set_info(task_id, TaskPushNotificationConfig(url=url), caller())

        first = await create(urls[0])
        others = await asyncio.gather(*map(create, urls[1:]))
        assert (first.id, (await create(urls[1])).id) == (task_id, others[0].id)
        assert sorted(each.url for each in await agent.configs.get_info(task_id, caller())) == urls

    async def test_each_request_names_its_protocol(self, world):
        agent = await world.agent()
        for version in VERSIONS:
            await agent.run([DONE], receiver := Receiver(), version)
            await agent.flush()
            assert {each[0].headers["A2A-Version"] for each in receiver.attempts.values()} == {version}

    async def test_a_receiver_that_takes_100_kb_gets_a_larger_task_whole(self, world):
        agent = await world.agent(limits={"queue_events": 8})
        receiver = Receiver(1, lambda request: 413 if len(request.content) > 100_000 else None)
        task_id = await agent.run([*chunks(40, size=20_000), DONE], receiver)
        await agent.settle()
        assert (knowledge(receiver.task), agent.losses()) == (await agent.stored(task_id), [])

    @pytest.mark.parametrize("body", ["text", None, ValueError], ids=["text", "nothing", "an error"])
    async def test_a_body_function_that_fails_is_that_events_own_error(self, world, client, body):
        await send(client, [lambda version: int("x") if body is ValueError else body, b"next"])
        assert await client.flush() == 0
        assert (world.outcomes(), world.outcomes("retry")) == (["internal_error", "delivered"], [])
        assert world.headers(SEQUENCE) == ["2"]

    # What an operator sees and does

    async def test_status_says_what_waits_what_failed_and_what_was_heard(self, world, client):
        world.status = lambda request: {"/task": 503, "/refusing": 401}.get(request.url.path, 204)
        for name in ("refusing", "up"):
            await world.register(client, config=name, path=name)
        await send(client, numbered(0))
        await client.flush()
        down, refusing, up = await client.status("task")
        [retry] = [report for report in world.reports if report.stage == "retry"]
        assert (down.config_id, down.state, down.waiting, down.attempts, down.failures) == (
            "config",
            "waiting",
            1,
            1,
            (),
        )
        assert down.delivery_id == retry.delivery_id in world.headers(ID)
        assert [seconds_until(each.next_attempt) for each in (down, retry)] == pytest.approx([37, 37], abs=4)
        assert [(failure.category, failure.status) for failure in refusing.failures] == [("receiver_refused", 401)]
        assert (up.state, up.waiting, up.next_attempt, up.failures, up.heard_end) == ("idle", 0, None, (), False)
        await send(client, numbered(1), final=True)
        await client.flush()
        statuses = {each.config_id: each for each in await client.status("task")}
        assert [failure.last for failure in statuses["refusing"].failures] == [False, True]
        assert (statuses["refusing"].state, statuses["refusing"].heard_end) == ("closed", False)
        assert statuses["up"].heard_end
        assert HOST not in repr(statuses)

    @pytest.mark.parametrize("what", ["the task", "the callback"])
    async def test_a_deletion_leaves_nothing_to_send_or_to_list(self, world, client, what):
        replies = iter([401, 503])
        world.status = lambda request: next(replies, 204)
        await send(client, numbered(0, 1, 2), final=True)
        await client.flush()
        assert [(each.waiting, len(each.failures)) for each in await client.status("task")] == [(2, 1)]
        await (client.erase("task") if what == "the task" else client.registry.delete(ALICE, "task", "config"))
        await asyncio.sleep(45)
        assert (await client.status("task"), await client.flush(), len(world.requests)) == ([], 0, 2)
        assert world.outcomes() == ["receiver_refused", "deleted", "deleted"]

    @pytest.mark.parametrize(("who", "is_erased"), [("alice", True), ("mallory", False)])
    async def test_a_task_that_its_owner_deletes_is_sent_no_more(self, world, who, is_erased):
        agent, receiver = await world.agent(), Receiver(refuses=down_until(10))
        task_id = await agent.run([artifact("a", "private"), DONE], receiver)
        await agent.flush()
        await agent.tasks.delete(task_id, caller(who))
        await asyncio.sleep(45)
        assert (receiver.bodies == [], await agent.status(task_id) == []) == (is_erased, is_erased)

    # Bounds, and the end

    async def test_a_full_queue_drops_the_oldest_and_never_the_end(self, world):
        await world.register(client := await world.start(limits={"queue_events": 5}))
        world.status = 503
        await send(client, numbered(0))
        await asyncio.sleep(45)
        await send(client, numbered(*range(1, 10)), final=True)
        world.status = 204
        await world.register(client)
        await client.flush()
        assert world.bodies() == numbered(0, 6, 7, 8, 9)
        assert [request.headers[SEQUENCE] for request in world.accepted] == ["1", "7", "8", "9", "10"]
        assert world.outcomes().count("overflow") == 5

    @pytest.mark.parametrize("limits", [{"queue_events": 8}, {"queue_bytes": 20_000}])
    async def test_send_waits_for_a_healthy_receiver_and_so_loses_nothing(self, world, limits):
        async def slowly(request):
            await asyncio.sleep(0.3)
            return await respond(request)

        respond, world.internet.respond = world.internet.respond, slowly
        await world.register(client := await world.start(limits=limits))
        await send(client, bodies := [body.ljust(1000) for body in numbered(*range(40))])
        await client.flush()
        assert world.bodies() == bodies

    async def test_another_caller_waits_under_a_second_for_one_whose_hosts_start_to_hang(self, world, client):
        async def respond(request):
            await asyncio.sleep(1000 if now() > 5 and request.url.path != "/task" else 0)
            return await usual(request)

        usual, world.internet.respond = world.internet.respond, respond
        for pause in (6, 2):
            for task in "abcdef":
                await world.register(client, task, caller="mallory")
                await send(client, [b"hostile"], task)
            await asyncio.sleep(pause)
        await send(client, [b"healthy"])
        await asyncio.sleep(0.9)
        assert world.bodies()[-1] == b"healthy"

    async def test_a_close_that_is_cancelled_keeps_or_reports_each_event(self, world):
        await world.register(client := await world.start(drain_seconds=20))
        world.opened.clear()
        await send(client, numbered(*range(10)))
        with anyio.move_on_after(1):
            await client.aclose()
        reported = world.outcomes().count("shutdown")
        await asyncio.sleep(5)
        world.opened.set()
        await (await world.start()).flush()
        assert (reported, len(world.bodies())) == ((0, 10) if world.url else (10, 0))

    # All at once

    @pytest.mark.parametrize("seed", range(int(os.environ.get("BEHAVIOUR_SEEDS", "3"))))
    async def test_each_receiver_knows_what_get_task_says_or_its_loss_was_reported(self, world, seed):
        """Tasks move between two replicas, which restart and crash, while callbacks come and receivers fail."""
        random.seed(seed)
        draw, tasks, reports, watched = random.Random(seed), InMemoryTaskStore(), [], []
        limits = draw.choice([{}, {"queue_events": 6}, {"payload_bytes": 6000}])

        async def start():
            reports.append((agent := await world.agent(tasks, limits=limits)).reports)
            return agent

        def a_receiver():
            outage, flakiness, slowest = (
                now() + draw.choice([0, 0, 20, 100]),
                draw.choice([0, 0.3]),
                draw.choice([0, 2]),
            )

            def refuses(request):
                return draw.choice([502, 504]) if now() < outage or draw.random() < flakiness else None

            return Receiver(lambda: draw.uniform(0, slowest), refuses)

        async def a_turn(number, ending):
            agent, script = draw.choice(replicas), [status("WORKING")]
            for name in draw.choices("ab", k=draw.choice([1, 4, 12])):
                script += [artifact(name, f"{now()}".ljust(200), append=name in started[number]), draw.uniform(0, 0.4)]
                started[number].add(name)
            running = ids[number] = await agent.run([*script, ending], task_id=ids[number], wait=False)
            await asyncio.sleep(draw.uniform(0, 1))
            config, version = (
                agent.config(receiver := a_receiver()),
                "1.0" if limits.get("payload_bytes") else draw.choice(VERSIONS),
            )
            await draw.choice(replicas).configs.set_info(running, config, speaking(version))
            watched.append((running, config.id, receiver))
            await asyncio.sleep(6)

        replicas = [await start() for _ in range(2 if world.url else 1)]
        ids, started = [None] * 3, [set() for _ in range(3)]
        for ending in (ASKS, status("AUTH_REQUIRED"), DONE):
            await asyncio.gather(*(a_turn(number, ending) for number in range(3)))
            if world.url:
                leaving = replicas.pop(draw.randrange(2))
                await (world.crash(leaving) if draw.random() < 0.5 else leaving.aclose())
                replicas.append(await start())
        for replica in replicas[1:]:
            await replica.aclose()
        await replicas[0].settle()

        lost = {
            (r.task_id, r.config_id)
            for each in reports
            for r in each
            if r.stage == "delivery" and r.category != "delivered" and r.last
        }
        for task_id in ids:  # a piece of an end is reported as an artifact, and kept as a failure of that end
            failures = (failure for each in await replicas[0].status(task_id) for failure in each.failures)
            lost |= {(task_id, failure.config_id) for failure in failures if failure.last}
        for task_id, config_id, receiver in watched:
            assert knowledge(receiver.task) == await replicas[0].stored(task_id) or (task_id, config_id) in lost
            assert receiver.numbers == sorted(set(receiver.numbers))
            assert all(len(each) <= 3 and len({r.content for r in each}) == 1 for each in receiver.attempts.values())
        assert len(lost) < len(watched) / 2
