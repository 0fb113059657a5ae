"""The whole client on the in-memory Internet."""

import asyncio
from collections import Counter

import httpx

from executor_client import CallbackClient, Caller, Limits, StoreUnavailable
from executor_client.store import MemoryStore
from executor_client.testing import FakeInternet
from netpolicy import Policy

PUBLIC, PUBLIC6 = "93.184.216.34", "2606:2800:220:1::34"
HOST = "hooks.example.com"
URL = f"https://{HOST}/a2a"
ALICE = Caller("alice")


class FlakyStore(MemoryStore):
    """Yields in each call, as a database does, and can be down."""

    down = False

    def __getattribute__(self, name):
        method = super().__getattribute__(name)

        async def call(*arguments, **keywords):
            await asyncio.sleep(0)
            if self.down:
                raise StoreUnavailable
            return await method(*arguments, **keywords)

        return call if name in ("put", "get", "list", "delete", "lease", "settle") else method


async def anyone(caller, task_id):
    return True


class Rig(CallbackClient):
    """A receiver takes `delays[host]` seconds and gives the next of `replies`, or else 204."""

    def __init__(self, clock, authorize=anyone, policy=None, store=None, drain_seconds=20, **limits):
        self.clock = clock
        self.internet = FakeInternet({HOST: [PUBLIC]}, self._respond)
        self.store = store or FlakyStore()
        self.reports, self.replies, self.delays, self.arrivals = [], [], {}, []
        self.open, self.peak = Counter(), Counter()  # requests by path, and under None in all
        options = {"policy": policy or Policy(), "limits": Limits(**limits), "drain_seconds": drain_seconds}
        super().__init__(authorize, store=self.store, network=self.internet, on_report=self.reports.append, **options)

    async def register(self, task_id="task", config_id="config", host=HOST, caller=ALICE, **fields):
        self.internet.dns.setdefault(host, [PUBLIC])
        return await self.registry.put(caller, task_id, config_id, f"https://{host}/{task_id}", **fields)

    async def settle(self):
        """Until every event has had all of its attempts."""
        while await self.flush():  # noqa: ASYNC110
            await asyncio.sleep(10)

    def bodies(self, host=HOST):
        return [request.content for request in self.internet.requests if request.url.host == host]

    def numbers(self, host=HOST):
        return [int(each.headers["X-A2A-Sequence"]) for each in self.internet.requests if each.url.host == host]

    def outcomes(self, stage="delivery"):
        return [report.category for report in self.reports if report.stage == stage]

    async def _respond(self, request):
        self.arrivals.append(self.clock())
        self.open.update(counted := [None, request.url.path])
        self.peak |= self.open
        try:
            await asyncio.sleep(self.delays.get(request.headers["host"], 0))
        finally:
            self.open.subtract(counted)
        reply = self.replies.pop(0) if self.replies else 204
        return httpx.Response(reply) if isinstance(reply, int) else reply
