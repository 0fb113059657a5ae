"""Clients and agents that share a database and a receiver, on the in-memory Internet and a virtual clock."""

import asyncio
from contextlib import AsyncExitStack

import httpx

from executor_client import CallbackClient, Caller, Limits
from executor_client.sql import SqlStore
from executor_client.sql.errors import Outage
from executor_client.store import MemoryStore
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.rig import HOST, PUBLIC, anyone
from tests.unit.client.workload import Agent
from tests.unit.sql.sql_contract import OLD

ID, SEQUENCE = "X-A2A-Delivery-Id", "X-A2A-Sequence"
QUICK = {"backoff_seconds": 0.01}


class World(AsyncExitStack):
    """Without a `url`, its store is in memory. The clients' receiver answers with `status`, once `opened` is set."""

    def __init__(self, url):
        super().__init__()
        self.url, self.status, self.opened, self.accepted, self.reports = url, 204, asyncio.Event(), [], []
        self.internet = FakeInternet({HOST: [PUBLIC]}, self._respond)
        self.requests, self.times = self.internet.requests, []
        self.receivers, self.dns = {}, {}
        self.opened.set()

    def store(self, keys=OLD, **settings):
        return SqlStore(self.url, keys=keys, **settings) if self.url else MemoryStore()

    async def start(self, *, store=None, keys=OLD, policy=None, limits=None, drain_seconds=0, **options):
        options |= {
            "store": self.store(keys, **store or {}),
            "network": self.internet,
            "on_report": self.reports.append,
        }
        options |= {"policy": policy or Policy(), "limits": Limits(**limits or {}), "drain_seconds": drain_seconds}
        client = CallbackClient(anyone, **options)
        client.store = options["store"]
        return await self.enter_async_context(client)

    async def agent(self, tasks=None, *, store=None, limits=None, **options):
        agent = Agent(tasks, store=self.store(**store or {}), limits=Limits(**limits or {}), drain_seconds=0, **options)
        agent.receivers, agent.internet.dns = self.receivers, self.dns
        return await self.enter_async_context(agent)

    async def register(self, client, task="task", *, host=HOST, path=None, caller="alice", config="config", **fields):
        await client.registry.put(Caller(caller), task, config, f"https://{host}/{path or task}", **fields)

    async def crash(self, replica):
        """It writes nothing more."""
        cut_off(replica)
        await replica.aclose()

    async def arrival(self, number=1):
        async with asyncio.timeout(60):
            while len(self.requests) < number:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    def bodies(self):
        return [request.content for request in self.accepted]

    def headers(self, name):
        return [request.headers[name] for request in self.requests]

    def outcomes(self, stage="delivery"):
        return [report.category for report in self.reports if report.stage == stage]

    async def _respond(self, request):
        self.times.append(now())
        await self.opened.wait()
        reply = self.status(request) if callable(self.status) else self.status
        if reply == 204:
            self.accepted.append(request)
        return httpx.Response(reply) if isinstance(reply, int) else reply


def now():
    return asyncio.get_running_loop().time()


def cut_off(replica):
    """From its database. Returns what connects it again."""

    async def down(work):
        raise ConnectionRefusedError(111, "")

    replica.store._database._reconnecting = down
    return lambda: vars(replica.store._database).pop("_reconnecting")


def losing_answers(replica, is_lost):
    """The database does its work, and the replica does not hear of it."""
    change = replica.store._change

    async def changing(*arguments, **options):
        result = await change(*arguments, **options)
        if is_lost():
            raise Outage("the answer was lost")
        return result

    changing.aclose, changing.on_attempt_over = change.aclose, change.on_attempt_over
    replica.store._change = changing


def numbered(*numbers):
    return [b"%d" % number for number in numbers]


async def send(client, bodies, task="task", final=False):
    for number, body in enumerate(bodies, 1):
        await client.send(task, body, final=final and number == len(bodies))
