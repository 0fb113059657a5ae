"""Replicas in one process, on the in-memory Internet and a real database."""

import asyncio
import json
from contextlib import AsyncExitStack

import httpx

from executor_client import CallbackClient, Caller, Limits
from executor_client.a2a import PushGuard
from executor_client.sql import SqlStore
from executor_client.sql.errors import Outage
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.rig import HOST, PUBLIC, anyone
from tests.unit.sql.sql_contract import OLD, sql, until


class Replicas(AsyncExitStack):
    """They share one receiver. It answers with `status`, once `opened` is set."""

    def __init__(self, url):
        super().__init__()
        self.url, self.status, self.opened, self.accepted, self.reports = url, 204, asyncio.Event(), [], []
        self.internet = FakeInternet({HOST: [PUBLIC]}, self._respond)
        self.requests = self.internet.requests
        self.opened.set()

    async def start(self, tasks=None, *, store=None, keys=OLD, policy=None, limits=None, **options):
        """A PushGuard if it is given a task store."""
        store = SqlStore(self.url, keys=keys, **store or {})
        options |= {"store": store, "network": self.internet, "on_report": self.reports.append, "drain_seconds": 0}
        options |= {"policy": policy or Policy(), "limits": Limits(**limits or {})}
        replica = PushGuard(tasks, **options) if tasks else CallbackClient(anyone, **options)
        replica.store = store
        return await self.enter_async_context(replica)

    async def register(self, replica, task="task", *, host=HOST, path=None, caller="alice", **fields):
        await replica.registry.put(Caller(caller), task, "config", f"https://{host}/{path or task}", **fields)

    async def crash(self, replica):
        """It writes nothing more. Its leases then run out."""
        cut_off(replica)
        await replica.aclose()
        await self.pass_time(25)

    async def pass_time(self, seconds):
        await sql(
            self.url, f"UPDATE callback_guard_queues SET due_at = due_at - {seconds}, parked_at = parked_at - {seconds}"
        )

    async def waits(self):
        """The seconds until each parked queue is due."""
        now = "extract(epoch from now())" if "postgres" in self.url else "strftime('%s', 'now')"
        rows = await sql(self.url, f"SELECT due_at - {now} FROM callback_guard_queues WHERE holder = '' AND due_at > 0")
        return sorted(float(seconds) for (seconds,) in rows)

    async def arrival(self, number=1):
        async def arrived():
            return len(self.requests) >= number

        await until(arrived)

    def bodies(self):
        return [request.content for request in self.accepted]

    def events(self):
        return [json.loads(body) for body in self.bodies()]

    def headers(self, name):
        return [request.headers[name] for request in self.requests]

    def outcomes(self, stage="delivery"):
        return [report.category for report in self.reports if report.stage == stage]

    async def _respond(self, request):
        await self.opened.wait()
        reply = self.status(request) if callable(self.status) else self.status
        if reply == 204:
            self.accepted.append(request)
        return httpx.Response(reply) if isinstance(reply, int) else reply


def cut_off(replica):
    """From its database. Returns what connects it again."""

    async def down(*_):
        raise Outage("cut off")

    async def no_shortcut(*_):
        return None

    database = vars(replica.store._database)
    database |= {"_call": down, "express": no_shortcut}
    return lambda: [database.pop(name) for name in ("_call", "express")]
