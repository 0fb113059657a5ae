"""What the outbox must do on either database. Subclass OutboxContract and supply a `url` fixture."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import count

import httpx
import pytest
from sqlalchemy import select, update

from executor_client import Caller
from executor_client.delivery import backpressure, courier, retry
from executor_client.sql import SqlStore, StoreMisconfigured
from executor_client.sql.errors import Outage
from executor_client.sql.outbox import holds, outbox, tables
from netpolicy import Policy
from tests.integration.sql.in_process import Replicas, cut_off
from tests.lab import release
from tests.unit.client.rig import HOST, PUBLIC
from tests.unit.sql.sql_contract import NEW, OLD, log_everything, sql, until

ID, SEQUENCE = "X-A2A-Delivery-Id", "X-A2A-Sequence"
QUICK = {"backoff_seconds": 0.01}

RELEASED_REPLICA = """
import asyncio, sys
from executor_client.sql import SqlStore
from executor_client.store import Callback, Key

async def main():
    async with SqlStore(sys.argv[1], keys=sys.argv[2]) as store:
        await store.put(Callback(Key("theirs", "config", "alice"), "https://hooks.example.com/theirs"), 16)
        print(*(each.url for each in await store.list("task")))

asyncio.run(main())
"""


def numbered(*numbers):
    return [b"%d" % number for number in numbers]


async def send(client, bodies, task="task", final=False):
    for body in bodies:
        await client.send(task, body, final=final and body is bodies[-1])


async def failures_of(store):
    return [failure async for failure in store.failures()]


async def rows(url, table):
    [(number,)] = await sql(url, f"SELECT count(*) FROM callback_guard_{table}")
    return number


async def command(url, *arguments):
    env = os.environ | {"CALLBACK_DATABASE_URL": url, "CALLBACK_KEYS": OLD}
    words = [sys.executable, "-m", "executor_client.sql", *arguments]
    done = await asyncio.to_thread(subprocess.run, words, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


class WithReplicas:
    @pytest.fixture
    async def world(self, url, monkeypatch):
        """Its replicas look for work only when they are flushed, and retry without much of a pause."""
        monkeypatch.setattr(outbox, "POLL_SECONDS", 3600)
        monkeypatch.setattr(retry.random, "uniform", lambda low, high: 0.01 if high == 1 else low)
        async with Replicas(url) as world:
            yield world

    @pytest.fixture
    async def client(self, world):
        await world.register(client := await world.start())
        return client


class OutboxContract(WithReplicas):
    # Crashes and replicas

    async def test_another_replica_goes_on_after_a_crash_with_the_same_ids_and_numbers(self, world, client):
        await send(client, numbered(0))
        await client.flush()
        world.opened.clear()
        await send(client, numbered(1, 2, 3), final=True)
        await world.arrival(2)
        survivor = await world.start()
        await survivor.flush()
        assert len(world.requests) == 2, "the lease did not hold"
        await world.crash(client)
        world.opened.set()
        await survivor.flush()
        assert world.bodies() == numbered(0, 1, 2, 3)
        assert world.headers(SEQUENCE) == ["1", "2", "2", "3", "4"]
        assert [*Counter(world.headers(ID)).values()] == [1, 2, 1, 1]
        assert await survivor.registry.list(Caller("alice"), "task") == []
        assert world.outcomes() == ["delivered"] * 4

    async def test_a_replica_finds_due_work_by_itself(self, world, client, monkeypatch):
        world.opened.clear()
        await send(client, numbered(0))
        await world.arrival()
        monkeypatch.setattr(outbox, "POLL_SECONDS", 0.02)
        await world.start()
        await world.crash(client)
        await world.arrival(2)
        assert len({*world.headers(ID)}) == 1

    async def test_order_holds_when_replicas_take_turns_to_publish(self, world, client):
        replicas = [client, await world.start(), await world.start()]
        for number in range(60):
            await send(replicas[number % 3], numbered(number))
        await client._dispatcher._outbox.aclose()
        await replicas[1].flush()
        await client.flush()
        assert list(dict.fromkeys(world.bodies())) == numbered(*range(60))
        assert list(dict.fromkeys(world.headers(SEQUENCE))) == [str(number) for number in range(1, 61)]

    async def test_a_rollout_hands_over_at_once_and_loses_nothing(self, world, client):
        world.opened.clear()
        for body in numbered(*range(20)):
            client.publish("task", body)
        assert await client.aclose() == 0
        world.opened.set()
        await (await world.start()).flush()
        assert world.bodies() == numbered(*range(20))
        assert "shutdown" not in world.outcomes()

    async def test_three_crashes_are_three_attempts(self, world, client):
        world.opened.clear()
        await send(client, numbered(0, 1))
        for attempt in (1, 2, 3):
            await world.arrival(attempt)
            await world.crash(client)
            client = await world.start()
        world.opened.set()
        await client.flush()
        assert [request.content for request in world.requests] == numbered(0, 0, 0, 1)
        [failure] = await failures_of(client.store)
        assert (failure.delivery_id, failure.category, failure.attempts) == (world.headers(ID)[0], "interrupted", 3)

    async def test_a_crash_does_not_spend_the_last_attempt_on_a_receiver_that_is_down(self, world, client):
        world.status = lambda request: world.opened.clear() or 503
        await send(client, numbered(0), final=True)
        await world.arrival(2)
        await world.crash(client)
        await (await world.start()).flush()
        assert len(world.requests) == 2
        assert await world.waits() == [pytest.approx(600, abs=30)]

    async def test_a_replica_that_lost_its_lease_sends_nothing_more(self, world, client):
        world.opened.clear()
        await send(client, numbered(0, 1, 2))
        await world.arrival()
        await world.pass_time(25)
        other = await world.start()
        await world.arrival(2)
        world.opened.set()
        await asyncio.gather(client.flush(), other.flush())
        assert world.bodies() == numbered(0, 0, 1, 2)
        assert world.headers(SEQUENCE) == ["1", "1", "2", "3"]

    async def test_a_commit_whose_answer_is_lost_adds_nothing_twice(self, world, client):
        database, lost = client.store._database, []

        async def losing_some_answers(method, *arguments):
            result = await method(*arguments)
            lost.append(len(lost) % 5 == 1)
            if lost[-1]:
                raise Outage("the answer was lost")
            return result

        for name in ("transaction", "express"):
            setattr(database, name, partial(losing_some_answers, getattr(database, name)))
        await send(client, numbered(*range(12)))
        del database.transaction, database.express
        await client.flush()
        assert sum(lost) >= 3
        assert world.bodies() == numbered(*range(12))

    async def test_in_an_outage_events_wait_in_memory_and_use_up_no_attempt(self, world, client, monkeypatch):
        reconnect = cut_off(client)
        sending = asyncio.create_task(send(client, numbered(0)))

        async def has_retried():
            return world.outcomes("retry").count("store_unavailable") > 3

        await until(has_retried)
        assert not sending.done(), "it returned before the event was safe"
        monkeypatch.setattr(backpressure, "_RESTART_SECONDS", 0)
        await sending
        await send(client, numbered(1, 2))
        reconnect()
        await client.flush()
        assert world.bodies() == numbered(0, 1, 2)
        assert {report.attempts for report in world.reports if report.stage == "delivery"} == {1}

    async def test_a_database_that_cannot_write_holds_no_task_up_for_long(self, world, client, url, monkeypatch):
        async def tasks_without_callbacks():
            for number in count():
                await client.send(str(number), b"{}")

        await sql(url, "ALTER TABLE callback_guard_events RENAME TO away")
        monkeypatch.setattr(backpressure, "_RESTART_SECONDS", 0.5)
        others = asyncio.create_task(tasks_without_callbacks())
        await asyncio.wait_for(send(client, numbered(0, 1)), 60)
        others.cancel()
        await sql(url, "ALTER TABLE away RENAME TO callback_guard_events")
        await client.flush()
        assert world.bodies() == numbered(0, 1)

    async def test_agents_that_share_a_database_deliver_only_their_own(self, world, client):
        world.opened.clear()
        await send(client, numbered(0))
        await world.arrival()
        await world.crash(client)
        world.opened.set()
        for other in ({"store": {"agent": "another"}}, {"keys": NEW}):
            await (await world.start(**other)).flush()
        assert world.bodies() == []
        await (await world.start()).flush()
        assert world.bodies() == numbered(0)

    async def test_one_callers_backlog_leaves_room_for_anothers(self, world, monkeypatch):
        monkeypatch.setattr(holds, "MOST_HOLDS_PER_CALLER", 2)
        monkeypatch.setattr(outbox, "POLL_SECONDS", 0.02)
        monkeypatch.setattr(outbox, "_IDLE_SECONDS", 0)
        client = await world.start()
        world.opened.clear()
        for task, caller in [*((f"bulk{n}", "alice") for n in range(8)), ("other", "bob")]:
            await world.register(client, task, caller=caller)
            await send(client, numbered(0), task)
        await world.arrival(3)
        assert sorted(request.url.path for request in world.requests) == ["/bulk0", "/bulk1", "/other"]
        world.opened.set()
        await world.arrival(9)

    @pytest.mark.parametrize("change", ["update", "delete"])
    async def test_a_change_on_another_replica_counts_from_the_next_attempt(self, world, client, change):
        world.opened.clear()
        await send(client, numbered(0, 1, 2))
        await world.arrival()
        other = await world.start()
        if change == "update":
            await world.register(other, path="new")
        else:
            await other.registry.delete(Caller("alice"), "task", "config")
        world.opened.set()
        await client.flush()
        later = [(request.url.path, request.headers[SEQUENCE]) for request in world.requests[1:]]
        assert later == ([("/new", "2"), ("/new", "3")] if change == "update" else [])
        assert world.outcomes() == ["delivered", *["delivered" if change == "update" else "deleted"] * 2]

    # Spreading the attempts

    async def test_an_end_outlives_ten_minutes_and_later_events_keep_their_attempts(self, world, client):
        world.status = 503
        await send(client, numbered(0, 1))
        await client.flush()
        await send(client, numbered(2), final=True)
        await world.pass_time(540)
        await client.flush()
        assert [request.content for request in world.requests] == numbered(0, 0)
        world.status = 204
        await world.pass_time(60)
        await client.flush()
        assert world.bodies() == numbered(0, 1, 2)
        assert [report.attempts for report in world.reports if report.stage == "delivery"] == [3, 1, 1]

    @pytest.mark.parametrize(
        ("limits", "reply", "attempts", "wait"),
        [
            ({}, "unreachable", 1, 60),
            ({"outage_seconds": 86400}, 503, 2, 86400),
            ({"attempts": 2}, 503, 1, 600),
            ({}, httpx.Response(429, headers={"Retry-After": "120"}), 1, 120),
            ({}, httpx.Response(429, headers={"Retry-After": "999999"}), 1, 600),
            ({"retry_after_seconds": 0.01}, httpx.Response(429, headers={"Retry-After": "120"}), 2, 600),
            ({"attempts": 1}, 503, 1, None),
            (QUICK, 503, 3, None),
            (QUICK, "unreachable", 3, None),
            (QUICK | {"outage_seconds": 300}, "unreachable", 2, 300),
        ],
    )
    async def test_the_waits_follow_the_limits_that_were_set(self, world, limits, reply, attempts, wait):
        await world.register(client := await world.start(limits=limits))
        if reply == "unreachable":
            world.internet.dns.clear()
        world.status = reply
        await send(client, numbered(0))
        await client.flush()
        assert world.reports[-1].attempts == attempts
        assert await world.waits() == ([pytest.approx(wait - 15, abs=16)] if wait else [])

    async def test_a_success_brings_forward_only_the_waits_that_it_says_something_about(self, world, client):
        world.internet.dns["other.example.com"] = [PUBLIC]
        await world.register(client, "unreachable", host="other.example.com")
        await world.register(client, "same url", path="shared")
        del world.internet.dns["other.example.com"]
        world.status = 503
        for task in ("task", "unreachable", "same url"):
            await send(client, [task.encode()], task)
        await client.flush()
        await world.pass_time(30)

        world.status, world.internet.dns["other.example.com"] = 204, [PUBLIC]
        healthy = await world.start()
        for host in (HOST, "other.example.com"):
            await world.register(healthy, host, host=host, path="shared")
            await send(healthy, [b"healthy"], host)
        await healthy.flush()
        assert sorted(world.bodies()) == [b"healthy", b"healthy", b"same url", b"unreachable"]
        assert len(await world.waits()) == 1

    async def test_a_callback_outlasts_its_task_while_it_is_owed_something(self, world, url):
        await world.register(client := await world.start(store={"keep_finished": timedelta(seconds=1)}))
        await world.register(client, "done")
        world.status = lambda request: 503 if request.url.path == "/task" else 204
        for task in ("task", "done"):
            await send(client, numbered(0), task, final=True)
        await client.flush()
        await client._dispatcher._outbox.aclose()

        async def one_is_pruned():
            return await rows(url, "queues") == 1

        await until(one_is_pruned)
        world.status = 204
        await world.pass_time(600)
        await (await world.start()).flush()
        assert [request.url.path for request in world.accepted] == ["/done", "/task"]

    # Bounds

    async def test_a_set_queue_limit_drops_the_oldest_and_never_the_end(self, world):
        await world.register(client := await world.start(limits={"queue_events": 5}))
        world.status = 503
        await send(client, numbered(0))
        await client.flush()
        await send(client, numbered(*range(1, 10)), final=True)
        world.status = 204
        await world.pass_time(600)
        await client.flush()
        assert world.bodies() == numbered(0, 6, 7, 8, 9)
        assert [request.headers[SEQUENCE] for request in world.accepted] == ["1", "7", "8", "9", "10"]
        assert world.outcomes().count("overflow") == 5

    @pytest.mark.parametrize("limits", [{"queue_events": 8}, {"queue_bytes": 20_000}])
    async def test_send_waits_for_a_healthy_receiver_and_so_loses_nothing(self, world, limits):
        async def slowly(request):
            await asyncio.sleep(0.03)
            return await respond(request)

        respond, world.internet.respond = world.internet.respond, slowly
        await world.register(client := await world.start(limits=limits))
        await send(client, bodies := [body.ljust(1000) for body in numbered(*range(40))])
        await client.flush()
        assert world.bodies() == bodies

    # Failures

    async def test_what_used_up_its_attempts_is_listed_and_resent_under_the_same_id(self, world, url):
        await world.register(client := await world.start(limits=QUICK), token="SECRET")
        world.status = 503
        await send(client, [b"SECRET"], final=True)
        await client.flush()
        code, listed, _ = await command(url, "list")
        [failure] = map(json.loads, listed.splitlines())
        delivery_id = world.headers(ID)[0]
        assert failure.pop("failed_at").endswith("+00:00")
        assert (code, failure) == (
            0,
            {"delivery_id": delivery_id, "task_id": "task", "config_id": "config", "category": "receiver_unavailable"}
            | {"status": 503, "attempts": 3, "kind": "opaque", "last": True},
        )
        world.status = 204
        code, printed, errors = await command(url, "resend", delivery_id, "nonesuch")
        assert (code, printed) == (1, "1 queued again\n")
        assert errors.startswith("'nonesuch' is not among the failures")
        await client.flush()
        assert world.bodies() == [b"SECRET"]
        assert (world.headers(ID), world.headers(SEQUENCE)) == ([delivery_id] * 4, ["1"] * 4)
        assert (await failures_of(client.store), await client.store.resend([delivery_id])) == ([], [])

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

    async def test_the_queue_of_a_receiver_that_never_comes_back_runs_out(self, world, client, monkeypatch):
        monkeypatch.setattr(courier, "_STALE_SECONDS", 0)
        world.status = 503
        await send(client, numbered(0, 1, 2), final=True)
        await client.flush()
        assert [request.content for request in world.requests] == numbered(0, 0, 0, 1, 1, 1, 2, 2)

    async def test_attempts_that_are_cut_short_do_not_spend_the_last_on_a_hanging_receiver(self, world):
        async def hanging_but_for_bob(request):
            await asyncio.sleep(0.05 if request.url.path == "/bob" else 1000)
            return httpx.Response(204)

        async def all_wait():
            await send(client, numbered(0), "bob")
            await asyncio.sleep(0.2)
            return len(await world.waits()) == 4

        world.internet.respond, client = hanging_but_for_bob, await world.start(limits={"request_seconds": 2})
        await world.register(client, "bob", caller="bob")
        for task in "abcd":
            await world.register(client, task)
            await send(client, numbered(0), task, final=True)
        await until(all_wait)
        assert await failures_of(client.store) == []

    async def test_the_failures_of_a_deleted_callback_are_not_resent(self, world, client):
        world.status = 401
        await send(client, numbered(0))
        await client.flush()
        await client.registry.delete(Caller("alice"), "task", "config")
        assert (await failures_of(client.store), await client.store.resend(world.headers(ID))) == ([], [])

    async def test_failures_are_kept_for_a_bounded_time_and_size(self, world, client, url):
        world.status = 401
        await send(client, [bytes(10_000)] * 5)
        await client.flush()
        ids = world.headers(ID)
        aged = update(tables.failures).values(failed_at=tables.failures.c.failed_at - 8 * 86400)
        await sql(url, aged.where(tables.failures.c.delivery_id == ids[0]))
        for settings, kept in (({}, ids[1:]), ({"failure_bytes": 25_000}, ids[3:]), ({"failure_bytes": 0}, [])):
            async with SqlStore(url, keys=OLD, **settings) as store:

                async def is_pruned(kept=kept):
                    return await rows(url, "failures") <= len(kept)

                await until(is_pruned)
                assert [failure.delivery_id for failure in await failures_of(store)] == kept

    async def test_an_event_that_meets_a_bug_is_set_aside(self, world, client):
        composer = client._dispatcher._composer

        async def compose(callback, events, *arguments, **options):
            assert events[0].body != b"0"
            return await type(composer).compose(composer, callback, events, *arguments, **options)

        composer.compose = compose
        await send(client, numbered(0, 1))
        await client.flush()
        assert world.bodies() == numbered(1)
        assert [failure.category for failure in await failures_of(client.store)] == ["internal_error"]

    # What is stored

    async def stored(self, world, client):
        """One failure, and two events that wait."""
        world.status = 401
        await send(client, [b"SECRET 0"])
        await client.flush()
        world.status = 503
        await send(client, [b"SECRET 1", b"SECRET 2"])
        await client.flush()
        await client.aclose()
        await world.pass_time(600)
        world.status = 204

    async def test_the_database_and_the_logs_see_no_body_host_or_id(self, world, url, caplog):
        log_everything(caplog)
        await world.register(client := await world.start(), caller="SECRET")
        await self.stored(world, client)
        dump = repr([await sql(url, select(table)) for table in tables.metadata.tables.values()])
        assert (await rows(url, "events"), await rows(url, "failures")) == (2, 1)
        assert not any(word in text for word in ("SECRET", HOST) for text in (dump, caplog.text))

    async def test_key_rotation_covers_events_and_failures(self, world, client, url):
        await self.stored(world, client)
        async with SqlStore(url, keys=[NEW, OLD]) as store:
            assert await store.reencrypt() == 1
            await store.resend(world.headers(ID)[:1])
        await (await world.start(keys=NEW)).flush()
        assert world.bodies() == [b"SECRET 1", b"SECRET 2", b"SECRET 0"]

    async def test_an_event_under_a_missing_key_waits_for_it(self, world, client, url, caplog):
        await self.stored(world, client)
        await world.register(lacking := await world.start(keys=NEW))
        await lacking.flush()
        assert "a stored event needs the encryption key" in caplog.text
        with pytest.raises(StoreMisconfigured, match="3 events were not re-encrypted"):
            await lacking.store.reencrypt()
        await lacking.aclose()
        await world.pass_time(60)
        await (await world.start(keys=[NEW, OLD])).flush()
        assert world.bodies() == [b"SECRET 1", b"SECRET 2"]

    async def test_an_event_that_was_copied_to_another_row_is_not_sent(self, world, client, url, caplog):
        await self.stored(world, client)
        events = tables.events
        [(ciphertext,)] = await sql(url, select(events.c.ciphertext).where(events.c.position == 3))
        await sql(url, update(events).where(events.c.position == 2).values(ciphertext=ciphertext))
        await (await world.start()).flush()
        assert world.bodies() == [b"SECRET 2"]
        assert "a stored event was altered" in caplog.text

    async def test_the_released_version_starts_beside_this_one_and_harms_no_event(self, world, client, url):
        await self.stored(world, client)
        printed = await asyncio.to_thread(release.python, "-c", RELEASED_REPLICA, url, OLD)
        assert printed == f"https://{HOST}/task\n"
        client = await world.start()
        await client.flush()
        await send(client, [b"to theirs"], "theirs")
        await client.flush()
        assert world.bodies() == [b"SECRET 1", b"SECRET 2", b"to theirs"]
