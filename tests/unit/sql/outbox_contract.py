"""What the outbox adds, on either database. Subclass OutboxContract and supply a `url` fixture."""

import asyncio
import contextlib
from collections import Counter
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest
from a2a.types import CancelTaskRequest

from executor_client.delivery import decisions
from executor_client.delivery.composer import Composer
from executor_client.sql import SqlStore, StoreMisconfigured, queues
from executor_client.sql.payloads import Payloads
from netpolicy import Policy
from tests.unit.client.behaviour import ASKS, DONE, Behaviour, down_until
from tests.unit.client.guard_rig import caller
from tests.unit.client.rig import ALICE, HOST, PUBLIC
from tests.unit.client.workload import VERSIONS, Receiver, artifact, chunks, knowledge, status
from tests.unit.client.world import ID, QUICK, SEQUENCE, cut_off, losing_answers, now, numbered, send
from tests.unit.sql.sql_contract import NEW, OLD, log_everything, sql

TABLES = [f"callback_guard_{name}" for name in ("registrations", "events", "failures", "payloads")]


async def failures_of(store):
    return [failure async for failure in store.failures()]


async def rows(url, table):
    [(number,)] = await sql(url, f"SELECT count(*) FROM callback_guard_{table}")
    return number


async def stored_bytes(url):
    [(size,)] = await sql(url, "SELECT sum(length(ciphertext)) FROM callback_guard_payloads")
    return size or 0


class OutboxContract(Behaviour):
    # Crashes and replicas

    async def test_another_replica_goes_on_after_a_crash_with_the_same_ids_and_numbers(self, world, client):
        await send(client, numbered(0))
        await client.flush()
        world.opened.clear()
        await send(client, numbered(1, 2, 3), final=True)
        await world.arrival(2)
        survivor = await world.start()
        await world.crash(client)
        await asyncio.sleep(15)
        assert len(world.requests) == 2, "the lease did not hold"
        world.opened.set()
        await asyncio.sleep(30 - now())
        assert world.bodies() == numbered(0, 1, 2, 3)
        assert world.headers(SEQUENCE) == ["1", "2", "2", "3", "4"]
        assert [*Counter(world.headers(ID)).values()] == [1, 2, 1, 1]
        assert await survivor.registry.list(ALICE, "task") == []
        assert world.outcomes() == ["delivered"] * 4

    async def test_order_holds_when_replicas_take_turns_to_publish(self, world, client, url):
        replicas = [client, await world.start(), await world.start()]
        for number in range(60):
            await send(replicas[number % 3], numbered(number))
        await asyncio.sleep(2)
        assert world.bodies() == numbered(*range(60))
        assert world.headers(SEQUENCE) == [str(number) for number in range(1, 61)]
        assert (await rows(url, "events"), await rows(url, "payloads")) == (0, 0)

    async def test_a_rollout_hands_over_at_once_and_loses_nothing(self, world, client):
        world.opened.clear()
        await send(client, numbered(0))
        await world.arrival()
        for body in numbered(*range(1, 20)):
            client.publish("task", body)
        assert await client.aclose() == 0
        world.opened.set()
        await (await world.start()).flush()
        assert world.bodies() == numbered(*range(20))
        assert "shutdown" not in world.outcomes()

    async def test_three_crashes_are_three_attempts(self, world):
        await world.register(client := await world.start(limits=QUICK))
        world.opened.clear()
        await send(client, numbered(0, 1))
        for attempt in (1, 2, 3):
            await world.arrival(attempt)
            await world.crash(client)
            client = await world.start(limits=QUICK)
        world.opened.set()
        await world.arrival(4)
        assert [request.content for request in world.requests] == numbered(0, 0, 0, 1)
        [failure] = await failures_of(client.store)
        assert (failure.delivery_id, failure.category, failure.attempts) == (world.headers(ID)[0], "interrupted", 3)

    async def test_a_crash_does_not_spend_the_last_attempt_on_a_receiver_that_is_down(self, world, client):
        world.status = lambda request: world.opened.clear() or 503
        await send(client, numbered(0), final=True)
        await world.arrival(2)
        await world.crash(client)
        survivor = await world.start()
        await asyncio.sleep(60)
        assert (len(world.requests), [each.state for each in await survivor.status("task")]) == (2, ["waiting"])

    async def test_a_replica_that_lost_its_lease_changes_nothing(self, world, client):
        world.opened.clear()
        await send(client, numbered(0, 1, 2))
        await world.arrival()
        reconnect = cut_off(client)
        world.opened.set()
        await world.start()
        await world.arrival(4)
        reconnect()
        await send(client, numbered(3))
        await asyncio.sleep(5)
        assert world.bodies() == numbered(0, 0, 1, 2, 3)
        assert world.headers(SEQUENCE) == ["1", "1", "2", "3", "4"]

    async def test_a_commit_whose_answer_is_lost_adds_and_sends_nothing_twice(self, world, client):
        other, calls = await world.start(), count()
        losing_answers(client, lambda: next(calls) % 3 == 0)
        for number in range(0, 12, 2):
            client.publish("task", b"%d" % number)
            await asyncio.sleep(0.1)  # the other replica appends before the retry
            await send(other, numbered(number + 1))
            await asyncio.sleep(5)
        assert next(calls) > 9
        assert world.bodies() == numbered(*range(12))

    async def test_events_arrive_after_the_database_has_lost_its_latest_commits(self, world, client, url):
        await send(client, numbered(0))
        await client.flush()
        await sql(url, "CREATE TABLE standby AS SELECT * FROM callback_guard_registrations")
        await send(client, numbered(1, 2, 3))
        await client.flush()
        await sql(url, "DELETE FROM callback_guard_registrations")
        await sql(url, "INSERT INTO callback_guard_registrations SELECT * FROM standby")
        await send(client, numbered(4, 5), final=True)
        await client.flush()
        assert world.bodies() == numbered(*range(6))

    async def test_a_clock_that_stepped_back_stalls_nothing(self, world, client, url):
        world.status = 503
        await send(client, numbered(0))
        await client.flush()
        await client.aclose()
        await sql(
            url, "UPDATE callback_guard_registrations SET due_at = due_at + 86400, changed_at = changed_at + 86400"
        )
        world.status = 204
        await (await world.start()).flush()
        assert world.bodies() == numbered(0)

    @pytest.mark.parametrize("change", ["update", "delete"])
    async def test_a_change_on_another_replica_counts_from_the_next_attempt(self, world, client, change):
        world.opened.clear()
        await send(client, numbered(0, 1, 2))
        await world.arrival()
        other = await world.start()
        if change == "update":
            await world.register(other, path="new")
        else:
            await other.registry.delete(ALICE, "task", "config")
        world.opened.set()
        await asyncio.sleep(2)
        later = [(request.url.path, request.headers[SEQUENCE]) for request in world.requests[1:]]
        assert later == ([("/new", "2"), ("/new", "3")] if change == "update" else [])
        assert sorted(world.outcomes()) == [*["delivered" if change == "update" else "deleted"] * 2, "delivered"]

    async def test_one_callers_backlog_leaves_room_for_anothers(self, world, monkeypatch):
        monkeypatch.setattr(queues, "DUE_AT_ONCE", 2)
        client = await world.start()
        world.opened.clear()
        for task, name in [*((f"bulk{n}", "alice") for n in range(8)), ("other", "bob")]:
            await world.register(client, task, caller=name)
            await send(client, numbered(0), task)
        await client.aclose()
        world.requests.clear()
        await world.start()
        await asyncio.sleep(0.5)
        assert [request.url.path[:5] for request in world.requests].count("/othe") == 1
        world.opened.set()
        await asyncio.sleep(10)
        assert len(world.accepted) == 9

    # Agents that share a database

    async def test_agents_with_names_are_kept_apart(self, world):
        agents = {name: await world.start(store={"agent": name}) for name in ("billing", "travel", "")}
        for name, client in agents.items():
            await world.register(client, path=f"of-{name}")
        await send(agents["billing"], [b"invoice"], final=True)
        await agents["travel"].erase("task")
        await asyncio.sleep(2)
        assert [(request.url.path, request.content) for request in world.requests] == [("/of-billing", b"invoice")]
        assert [len(await client.registry.list(ALICE, "task")) for client in agents.values()] == [0, 0, 1]

    async def test_no_agent_delivers_for_one_with_another_name_or_key(self, world, client):
        world.status = 503
        await send(client, numbered(0))
        await client.flush()
        await client.aclose()
        world.status = 204
        for other in ({"store": {"agent": "another"}}, {"keys": NEW}):
            await world.start(**other)
        await asyncio.sleep(45)
        assert world.bodies() == []
        await (await world.start()).flush()
        assert world.bodies() == numbered(0)

    @pytest.mark.parametrize("issuer", ["billing", "travel"])
    async def test_agents_without_names_are_told_if_their_signers_differ(self, world, caplog, issuer):
        def signer(issuer):
            return SimpleNamespace(issuer=issuer, sign=lambda attempt: attempt.headers)

        await world.register(first := await world.start(signer=signer("billing")))
        first.publish("task", b"{}")
        await first.aclose()
        await (await world.start(signer=signer(issuer))).flush()
        assert (world.bodies(), "agent=..." in caplog.text) == ([b"{}"], issuer != "billing")

    # Outages

    async def test_in_an_outage_events_wait_in_memory_and_use_up_no_attempt(self, world, client):
        reconnect = cut_off(client)
        await send(client, numbered(0))
        assert 14 < now() < 17, "it must sit out a restart, and no more"
        await send(client, numbered(1, 2))
        assert now() < 17
        reconnect()
        await client.flush()
        assert world.bodies() == numbered(0, 1, 2)
        assert {report.attempts for report in world.reports if report.stage == "delivery"} == {1}
        assert set(world.outcomes("retry")) == {"store_unavailable"}

    async def test_events_that_wait_for_the_database_are_bounded_too(self, world):
        await world.register(client := await world.start(limits={"queue_events": 2}))
        reconnect = cut_off(client)
        await send(client, numbered(1, 2, 3, 4), final=True)
        reconnect()
        await client.flush()
        assert (world.bodies(), world.headers(SEQUENCE)) == (numbered(3, 4), ["3", "4"])
        assert world.outcomes().count("overflow") == 2

    async def test_a_shutdown_in_an_outage_reports_what_is_in_memory(self, world, client):
        cut_off(client)
        client.publish("task", b"{}")
        assert (await client.aclose(), world.outcomes(), now() < 10) == (1, ["shutdown"], True)

    async def test_a_database_that_cannot_write_holds_no_task_up_for_long(self, world, client, url):
        await sql(url, "ALTER TABLE callback_guard_events RENAME TO away")
        await send(client, numbered(0, 1))
        assert now() < 17
        await sql(url, "ALTER TABLE away RENAME TO callback_guard_events")
        await client.flush()
        assert world.bodies() == numbered(0, 1)

    async def test_tasks_in_an_outage_stay_within_the_bound_and_arrive_whole(self, world):
        agent = await world.agent(limits={"queue_bytes": 64_000})
        receivers = [Receiver() for _ in range(4)]
        script = [20, *chunks(20, size=2000), 20, DONE]
        tasks = [await agent.run(script, each, VERSIONS[n % 2], wait=False) for n, each in enumerate(receivers)]
        await asyncio.sleep(1)
        reconnect = cut_off(agent)
        await asyncio.sleep(25)
        assert 0 < agent.store.bytes_in_memory < 64_000 + 4 * 2000
        await asyncio.sleep(25)
        reconnect()
        await agent.flush()
        assert [knowledge(each.task) for each in receivers] == [await agent.stored(each) for each in tasks]
        assert agent.losses() == []

    # PushGuard

    @pytest.mark.parametrize("version", VERSIONS)
    @pytest.mark.parametrize("end", [[DONE], [ASKS], [RuntimeError("the executor failed")], []])
    async def test_a_replica_that_never_saw_a_task_finishes_its_deliveries(self, world, version, end):
        agent, receiver = await world.agent(), Receiver(refuses=down_until(0.7))
        with contextlib.suppress(RuntimeError):
            await agent.run([status("WORKING", step=1), *chunks(5), artifact("b", "x"), *end], receiver, version)
        await asyncio.sleep(0.6)
        expected = await agent.stored(agent.reports[0].task_id)
        await world.crash(agent)
        await (survivor := await world.agent()).settle()
        assert knowledge(receiver.task) == expected
        assert (receiver.numbers, survivor.losses()) == (sorted(receiver.numbers), [])

    async def test_a_push_returns_only_once_its_event_is_stored(self, world):
        agent, seen = await world.agent(), []
        push = agent.sender.send_notification

        async def counting(task_id, event):
            await push(task_id, event)
            seen.append(agent.store.events_in_memory)

        agent.sender.send_notification = counting
        task_id = await agent.run([*chunks(3), DONE], Receiver(1000))
        await asyncio.sleep(1)
        assert (seen, [each.waiting for each in await agent.status(task_id)]) == ([0] * 5, [5])

    async def test_a_task_without_a_callback_stores_nothing_and_is_hardly_asked_about(self, world, url):
        agent, calls = await world.agent(), count()
        losing_answers(agent, lambda: next(calls) < 0)
        await agent.run([*chunks(100, 0.03), DONE])
        await agent.flush()
        assert (await rows(url, "payloads"), next(calls) <= 6) == (0, True)
        cut_off(agent)
        async with asyncio.timeout(2):
            assert (await agent.stored(await agent.run([*chunks(20), DONE])))[0] == DONE.status.state

    async def test_for_0_3_only_the_latest_task_is_stored(self, world, url):
        agent = await world.agent()
        await agent.run([*chunks(20, 0.01), DONE], Receiver(1000), "0.3")
        await asyncio.sleep(1)
        assert await rows(url, "events") == 2  # with the one that is being tried

    async def test_a_long_joined_request_that_may_have_arrived_keeps_its_id(self, world):
        agent, receiver = await world.agent(), Receiver(6, lambda request: 504 if 7 < now() < 13 else None)
        expected = await agent.stored(await agent.run(chunks(100), receiver))
        await asyncio.sleep(12.5)
        await world.crash(agent)
        await (await world.agent()).settle()
        assert ([*map(len, receiver.attempts.values())], knowledge(receiver.task)) == ([1, 2], expected)

    async def test_a_callback_that_is_made_anew_gets_what_came_before(self, world):
        agent, old, new = await world.agent(), Receiver(), Receiver()
        task_id = await agent.run([*chunks(3), ASKS], old)
        await agent.flush()
        await agent.configs.delete_info(task_id, caller())
        config = agent.config(new)
        config.id = "1"
        await agent.configs.set_info(task_id, config, caller())
        await agent.run([artifact("text", "more", append=True), DONE], task_id=task_id)
        await agent.flush()
        assert knowledge(new.task) == await agent.stored(task_id)

    @pytest.mark.parametrize("version", VERSIONS)
    async def test_a_task_that_goes_on_at_another_replica_keeps_its_order(self, world, version):
        first, receiver = await world.agent(), Receiver(refuses=down_until(20))
        second = await world.agent(first.tasks)
        task_id = await first.run([*chunks(3), ASKS], receiver, version)
        await asyncio.sleep(25)
        await second.run([status("WORKING"), artifact("text", "more", append=True), DONE], task_id=task_id)
        await asyncio.sleep(2)
        assert knowledge(receiver.task) == await first.stored(task_id)
        assert [state for state in receiver.states if state != "WORKING"] == ["INPUT_REQUIRED", "COMPLETED"]

    async def test_what_another_replica_does_to_a_running_task_counts(self, world):
        first, receiver = await world.agent(), Receiver()
        second = await world.agent(first.tasks)
        task_id = await first.run([*chunks(30, 0.1), ASKS], wait=False)
        await asyncio.sleep(1.55)
        await second.configs.set_info(task_id, second.config(receiver), caller())
        await asyncio.sleep(5)
        await second.requests.on_cancel_task(CancelTaskRequest(id=task_id), caller())
        await asyncio.sleep(2)
        assert knowledge(receiver.task) == await first.stored(task_id)
        assert sum("CANCELED" in str(body) for body in receiver.bodies) == 1

    # Bounds

    async def test_a_large_task_is_stored_once_for_all_its_callbacks(self, world, url):
        agent, receivers = await world.agent(), [Receiver(refuses=down_until(10)) for _ in range(16)]
        task_id = await agent.run([artifact("a", "x" * 1_200_000), ASKS])
        for receiver in receivers:
            await agent.configs.set_info(task_id, agent.config(receiver), caller())
        await agent.run([DONE], task_id=task_id)
        await agent.flush()
        assert 1_200_000 < await stored_bytes(url) < 1_300_000
        await agent.settle()
        assert [knowledge(each.task) for each in receivers] == [await agent.stored(task_id)] * 16
        assert await stored_bytes(url) == 0

    async def test_the_heaviest_caller_pays_for_a_full_outbox(self, world, url):
        client = await world.start(store={"outbox_bytes": 100_000})
        world.status = 503
        await world.register(client)
        await send(client, [bytes(10_000)] * 3, final=True)  # the oldest, and more than any one task of the other
        for task in map(str, range(20)):
            await world.register(client, task, caller="mallory")
            await send(client, [bytes(20_000)], task, final=True)
        await asyncio.sleep(16)
        assert await stored_bytes(url) <= 100_000
        assert [each.waiting for each in await client.status("task")] == [3]
        assert world.outcomes() == ["overflow"] * 17

    async def test_one_caller_cannot_fill_the_outbox_even_with_interruptions(self, world, url):
        agent = await world.agent(store={"caller_bytes": 200_000})
        task_id = await agent.run([artifact("a", "x" * 20_000), ASKS])
        for _ in range(4):
            await agent.configs.set_info(task_id, agent.config(Receiver(refuses=down_until(100))), caller())
        bobs = await agent.run([artifact("a", "x" * 90_000), ASKS], bob := Receiver(refuses=down_until(30)), name="bob")
        for _ in range(10):
            await agent.run([status("WORKING"), ASKS], task_id=task_id)
        await asyncio.sleep(16)
        *_, (heaviest,) = await sql(
            url, "SELECT sum(size) FROM callback_guard_registrations GROUP BY caller ORDER BY 1"
        )
        assert 150_000 < heaviest <= 200_000
        assert {report.task_id for report in agent.reports if report.category == "overflow"} == {task_id}
        await asyncio.sleep(45)
        assert knowledge(bob.task) == await agent.stored(bobs, "bob")

    async def test_the_heaviest_caller_pays_for_too_many_failures(self, world):
        client = await world.start(store={"failure_bytes": 50_000})
        world.status = 401
        for task, name, number in (("task", "alice", 1), ("flood", "mallory", 10)):
            await world.register(client, task, caller=name)
            await send(client, [bytes(10_000)] * number, task)
            await asyncio.sleep(1)
        await asyncio.sleep(60)
        ids = world.headers(ID)
        assert [failure.delivery_id for failure in await failures_of(client.store)] == [ids[0], *ids[-3:]]

    @pytest.mark.parametrize("settings", [{"keep_failures": timedelta(seconds=30)}, {"failure_bytes": 0}])
    async def test_failures_are_kept_for_a_bounded_time_and_size(self, world, url, settings):
        await world.register(client := await world.start(store=settings))
        await asyncio.sleep(1)
        world.status = 401
        await send(client, numbered(0))
        await asyncio.sleep(1)
        assert len(await failures_of(client.store)) == 1
        await asyncio.sleep(61)
        assert (await failures_of(client.store), await stored_bytes(url)) == ([], 0)

    async def test_a_callback_outlasts_its_task_while_it_is_owed_something(self, world, url):
        await world.register(client := await world.start(store={"keep_finished": timedelta(seconds=1)}))
        await world.register(client, "done")
        world.status = lambda request: 503 if request.url.path == "/task" and now() < 30 else 204
        for task in ("task", "done"):
            await send(client, numbered(0), task, final=True)
        await asyncio.sleep(5)
        assert await rows(url, "registrations") == 1
        await asyncio.sleep(40)
        assert [request.url.path for request in world.accepted] == ["/done", "/task"]

    async def test_the_queue_of_a_receiver_that_never_comes_back_runs_out(self, world, client, monkeypatch):
        monkeypatch.setattr(decisions, "_STALE_SECONDS", -1)
        world.status = 503
        await send(client, numbered(0, 1, 2), final=True)
        await client.flush()
        assert [request.content for request in world.requests] == numbered(0, 0, 0, 1, 1, 1, 2)

    # Failures

    async def test_what_used_up_its_attempts_is_resent_under_the_same_id(self, world):
        await world.register(client := await world.start(limits=QUICK))
        world.status = 503
        await send(client, [b"end"], final=True)
        await client.flush()
        [failure] = await failures_of(client.store)
        assert (failure.category, failure.status, failure.attempts, failure.last) == (
            "receiver_unavailable",
            503,
            3,
            True,
        )
        world.status = 204
        assert await client.store.resend([failure.delivery_id, "nonesuch"]) == [failure.delivery_id]
        await client.flush()
        assert (world.bodies(), world.headers(ID), world.headers(SEQUENCE)) == (
            [b"end"],
            [failure.delivery_id] * 4,
            ["1"] * 4,
        )
        assert (await failures_of(client.store), await client.store.resend([failure.delivery_id])) == ([], [])

    async def test_two_resends_at_once_queue_a_failure_once(self, world, client, monkeypatch):
        async def read_together(*arguments):
            await read(*arguments)
            await together.wait()

        world.status = 401
        await send(client, numbered(0))
        await client.flush()
        world.status, read, together = 204, Payloads.read, asyncio.Barrier(2)
        with monkeypatch.context() as patch:
            patch.setattr(Payloads, "read", read_together)
            queued = await asyncio.gather(*(client.store.resend(world.headers(ID)[:1]) for _ in range(2)))
        await client.flush()
        assert (sorted(map(len, queued)), world.bodies()) == ([0, 1], numbered(0))

    async def test_a_resend_makes_what_waits_due_now(self, world, client):
        replies = iter([401, 503])
        world.status = lambda request: next(replies, 204)
        await send(client, numbered(0, 1))
        await client.flush()
        await client.store.resend(world.headers(ID)[0])
        await asyncio.sleep(1.1)
        assert world.bodies() == numbered(1, 0)

    async def test_a_resend_is_judged_by_todays_policy(self, world, client):
        world.status = 401
        await send(client, numbered(0, 1))
        await client.flush()
        await client.aclose()
        world.status = 204
        for policy, bodies in ((Policy(deny_cidrs=[PUBLIC]), []), (Policy(), numbered(0, 1))):
            client = await world.start(policy=policy)
            ids = [failure.delivery_id for failure in await failures_of(client.store)]
            assert await client.store.resend(ids[::-1]) == ids
            await client.flush()
            await client.aclose()
            assert world.bodies() == bodies
        assert world.outcomes() == ["receiver_refused"] * 2 + ["operator_denied"] * 2 + ["delivered"] * 2

    async def test_failures_are_resent_in_their_first_order_however_often_they_failed(self, world, client):
        world.status = 401
        await send(client, numbered(0, 1))
        await client.flush()
        await client.store.resend(world.headers(ID)[0])
        await client.flush()
        world.status = 204
        await client.store.resend(world.headers(ID))
        await client.flush()
        assert (len(world.requests), world.bodies()) == (5, numbered(0, 1))

    async def test_a_resend_never_takes_a_receiver_back(self, world):
        agent, receiver = await world.agent(), Receiver(refuses=down_until(10, 401))
        task_id = await agent.run([status("WORKING"), *chunks(2), ASKS], receiver)
        await agent.run([artifact("b", "x"), DONE], task_id=task_id)
        await asyncio.sleep(10)
        failures = await failures_of(agent.store)
        assert [(each.kind, each.last) for each in failures] == [("interruption", False), ("status", True)]
        for failure in reversed(failures):
            await agent.store.resend([failure.delivery_id])
            await agent.flush()
            assert knowledge(receiver.task) == await agent.stored(task_id)
        assert agent.losses()[-1][0] == "superseded"

    async def test_an_event_that_meets_a_bug_is_set_aside(self, world, client, monkeypatch):
        def compose(composer, callback, events, *arguments, **options):
            assert events[0].body != b"0"
            return usual(composer, callback, events, *arguments, **options)

        usual = Composer.compose
        monkeypatch.setattr(Composer, "compose", compose)
        await send(client, numbered(0, 1))
        await client.flush()
        assert world.bodies() == numbered(1)
        assert [failure.category for failure in await failures_of(client.store)] == ["internal_error"]

    # What is stored

    async def stored(self, world, client):
        """One failure, and two events that are due."""
        world.status = 401
        await send(client, [b"SECRET 0"])
        await client.flush()
        world.status = 503
        await send(client, [b"SECRET 1", b"SECRET 2"])
        await client.flush()
        await client.aclose()
        await asyncio.sleep(41)
        world.status = 204

    async def test_the_database_and_the_logs_see_no_body_host_or_id(self, world, url, caplog):
        log_everything(caplog)
        await world.register(client := await world.start(), caller="SECRET")
        await self.stored(world, client)
        dump = repr([[*map(tuple, await sql(url, f"SELECT * FROM {table}"))] for table in TABLES])
        assert (await rows(url, "events"), await rows(url, "failures")) == (2, 1)
        assert not any(word in text for word in ("SECRET", HOST) for text in (dump, caplog.text))

    async def test_an_erased_task_leaves_no_row(self, world, client, url):
        await self.stored(world, client)
        async with SqlStore(url, keys=OLD).without_pruning() as store:
            await store.erase("task")
        assert [await sql(url, f"SELECT * FROM {table}") for table in TABLES] == [[]] * 4

    @pytest.mark.parametrize("size", [2000, 2_000_000])
    async def test_an_event_that_is_dropped_as_it_is_stored_leaves_no_row(self, world, url, size):
        await world.register(client := await world.start(limits={"queue_bytes": 3 * size}))
        world.opened.clear()
        await send(client, [bytes(2 * size)])
        await world.arrival()
        client.publish("task", bytes(2 * size))
        await asyncio.sleep(1)
        assert (world.outcomes(), await rows(url, "events"), await rows(url, "payloads")) == (["overflow"], 1, 1)

    async def test_a_large_event_leaves_no_row_if_its_task_is_erased_on_the_way(self, world, client, url, monkeypatch):
        async def write_then_erase(payloads):
            await write(payloads)
            assert await rows(url, "payloads") == 1
            await other.erase("task")

        other, write = await world.start(), Payloads.write_large
        monkeypatch.setattr(Payloads, "write_large", write_then_erase)
        await send(client, [bytes(2_000_000)])
        assert [await rows(url, table) for table in ("registrations", "payloads")] == [0, 0]

    async def test_a_large_resend_leaves_no_row_if_its_task_is_erased_on_the_way(self, world, client, url, monkeypatch):
        async def write_then_erase(payloads):
            await write(payloads)
            assert await rows(url, "payloads") == 2
            await client.erase("task")

        world.status, write = 401, Payloads.write_large
        await send(client, [bytes(2_000_000)])
        await client.flush()
        monkeypatch.setattr(Payloads, "write_large", write_then_erase)
        assert (await client.store.resend(world.headers(ID)), await rows(url, "payloads")) == ([], 0)

    async def test_key_rotation_covers_events_and_failures(self, world, client, url):
        await self.stored(world, client)
        async with SqlStore(url, keys=[NEW, OLD]) as store:
            assert await store.reencrypt() == 1
            await store.resend(world.headers(ID)[:1])
        await (await world.start(keys=NEW)).flush()
        assert world.bodies() == [b"SECRET 1", b"SECRET 2", b"SECRET 0"]

    async def test_an_event_under_a_missing_key_waits_for_it(self, world, client, caplog):
        await self.stored(world, client)
        await world.register(lacking := await world.start(keys=NEW))
        await lacking.flush()
        assert "a stored event needs the encryption key" in caplog.text
        with pytest.raises(StoreMisconfigured, match="3 events were not re-encrypted"):
            await lacking.store.reencrypt()
        await lacking.aclose()
        await asyncio.sleep(60)
        await (await world.start(keys=[NEW, OLD])).flush()
        assert world.bodies() == [b"SECRET 1", b"SECRET 2"]

    @pytest.mark.parametrize(("gone", "left"), [("= 2", [b"SECRET 2"]), ("> 0", [])])
    async def test_events_that_someone_has_deleted_hold_up_no_others(self, world, client, url, gone, left):
        await self.stored(world, client)
        await sql(url, f"DELETE FROM callback_guard_events WHERE position {gone}")
        client = await world.start()
        assert await client.flush() == 0
        await send(client, [b"later"])
        await client.flush()
        assert (world.bodies(), "store_unavailable" in world.outcomes("retry")) == ([*left, b"later"], False)

    async def test_a_callback_that_was_altered_is_logged_once_a_minute_and_kept(self, world, client, url, caplog):
        await self.stored(world, client)
        await sql(url, "UPDATE callback_guard_registrations SET ciphertext = id")
        await world.start()
        await asyncio.sleep(90)
        assert (caplog.text.count("a stored callback was altered"), await rows(url, "events")) == (2, 2)

    @pytest.mark.parametrize("attack", ["copied", "pointed at"])
    async def test_an_event_of_another_row_or_task_is_not_sent(self, world, client, url, caplog, attack):
        await world.register(client, "other")
        world.status = 401
        await send(client, [b"another task's"], "other")
        await client.flush()
        await sql(url, "CREATE TABLE stolen AS SELECT * FROM callback_guard_payloads")
        await self.stored(world, client)
        ours = "(SELECT payload FROM callback_guard_events WHERE position = 2)"
        copy = f"UPDATE callback_guard_payloads SET ciphertext = (SELECT ciphertext FROM stolen) WHERE id = {ours}"
        point = "UPDATE callback_guard_events SET payload = (SELECT id FROM stolen) WHERE position = 2"
        await sql(url, copy if attack == "copied" else point)
        await (await world.start()).flush()
        assert (world.bodies(), world.outcomes()[-2:]) == ([b"SECRET 2"], ["internal_error", "delivered"])
        assert "a stored event was altered" in caplog.text
