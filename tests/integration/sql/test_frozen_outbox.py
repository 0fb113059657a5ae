"""The rows that the first outbox wrote open whole. Never regenerate them: a new format gets a folder of its own.

Beside each dump, a JSON file holds its keys and what its receivers are owed. CallbackClient's tasks are:

    started       one event arrived, the next has had two attempts, and two more wait
    crashed       its replica died during the first attempt, and still holds the lease
    resent        a failure that an operator has queued again
    refused       failures, after a 401
    unreachable   a failure, after three attempts

PushGuard's hold every other kind of event, whole tasks, a placeholder, and failures.
"""

import json
from collections import defaultdict
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

import httpx
import pytest
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Task
from google.protobuf.json_format import ParseDict

from executor_client import CallbackClient
from executor_client.a2a import PushGuard
from executor_client.sql import SqlStore
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.lab import REPOSITORY
from tests.unit.client.rig import HOST, PUBLIC, anyone
from tests.unit.client.workload import Receiver, knowledge
from tests.unit.sql.sql_contract import on_connection

FOLDER = REPOSITORY / "tests/unit/sql/outbox1"
FOR_EVER = dict.fromkeys(("keep_finished", "keep_failures"), timedelta(days=36500))
ID, SEQUENCE = "X-A2A-Delivery-Id", "X-A2A-Sequence"


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    url = f"sqlite:///{tmp_path}/callbacks.db" if request.param == "sqlite" else request.getfixturevalue("url")
    return request.param, url


@pytest.fixture
async def frozen(database):
    """What is owed, and the store, in which every wait and lease is over whatever the date."""
    name, url = database
    statements = (FOLDER / f"{name}.sql").read_text().split(";\n")[:-1]
    statements.append("UPDATE callback_guard_queues SET due_at = 1 WHERE due_at IS NOT NULL")
    await on_connection(url, lambda connection: [connection.exec_driver_sql(each) for each in statements])
    owed = json.loads((FOLDER / f"{name}.json").read_text())
    return owed | {"store": SqlStore(url, keys=owed["keys"], **FOR_EVER)}


@asynccontextmanager
async def running_client(frozen, failing=None):
    """Also yields each task's requests. The delivery whose id is `failing` gets a 503."""
    requests = defaultdict(list)

    def respond(request):
        requests[request.url.path[1:]].append(request)
        return httpx.Response(503 if request.headers[ID] == failing else 204)

    options = {"store": frozen["store"], "policy": Policy(), "network": FakeInternet({HOST: [PUBLIC]}, respond)}
    async with CallbackClient(anyone, drain_seconds=0, **options) as client:
        await client.flush()
        yield client, requests


def assert_arrived(requests, frozen, *tasks):
    assert set(requests) == set(tasks)
    for task in tasks:
        owed, got = frozen["client"][task], requests[task]
        assert [each.content.decode() for each in got] == owed["bodies"]
        assert {each.headers["X-A2A-Notification-Token"] for each in got} == {f"token of {task}"}
        ids, first = {each.headers[SEQUENCE]: each.headers[ID] for each in got}, int(min(owed["ids_by_sequence"]))
        assert ids.items() >= owed["ids_by_sequence"].items()
        assert list(map(int, ids)) == list(range(first, first + len(got)))


async def test_the_clients_events_arrive_under_their_first_ids(frozen):
    async with running_client(frozen) as (_, requests):
        assert_arrived(requests, frozen, "started", "crashed", "resent")


async def test_used_attempts_still_count(frozen):
    [started] = frozen["client"]["started"]["ids_by_sequence"].values()
    async with running_client(frozen, started) as (_, requests):
        assert [each.headers[ID] for each in requests["started"]].count(started) == 1
        failures = {each.delivery_id: each.attempts async for each in frozen["store"].failures("started")}
        assert failures[started] == 3


async def test_failures_are_listed_and_resent(frozen):
    store = frozen["store"]
    expected = [each | {"failed_at": datetime.fromisoformat(each["failed_at"])} for each in frozen["failures"]]
    ids = {each["delivery_id"] for each in expected if each["task_id"] in frozen["client"]}
    async with running_client(frozen) as (client, requests):
        assert [{name: getattr(each, name) for name in expected[0]} async for each in store.failures()] == expected
        requests.clear()
        assert set(await store.resend(ids)) == ids
        await client.flush()
        assert_arrived(requests, frozen, "refused", "unreachable")
        assert ids.isdisjoint([each.delivery_id async for each in store.failures()])


async def test_the_guards_receivers_learn_their_whole_tasks(frozen):
    store, owed = frozen["store"], frozen["guard"]
    receivers = {each["host"]: Receiver() for each in owed.values()}
    internet = FakeInternet(dict.fromkeys(receivers, (PUBLIC,)), lambda request: receivers[request.url.host](request))
    async with PushGuard(InMemoryTaskStore(), store=store, policy=Policy(), network=internet) as guard:
        await guard.flush()
        assert receivers[owed["refused"]["host"]].bodies == []
        await store.resend([each.delivery_id async for each in store.failures(owed["refused"]["task"]["id"])])
        await guard.flush()
    known = {name: knowledge(receivers[each["host"]].task) for name, each in owed.items()}
    assert known == {name: knowledge(ParseDict(each["task"], Task())) for name, each in owed.items()}
    assert {body.get("kind") for body in receivers[owed["protocol 0.3"]["host"]].bodies} == {"task"}
    assert internet.errors == []
