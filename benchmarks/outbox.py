"""What the durable outbox costs: deliveries a second against the memory store, and a backlog's time and memory."""

import asyncio
import base64
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import contenders
from benchmarks.isolation import CALLER, anyone
from benchmarks.servers import DOMAIN, RECEIVER4
from benchmarks.stage import Memory
from executor_client import CallbackClient, Limits, Outcome
from executor_client.sql import SqlStore
from executor_client.testing import FakeInternet

DATABASE, KEY = "10.20.0.6", base64.b64encode(bytes(32)).decode()
DISK = Path("/var/tmp")  # the lab's own scratch space is in memory, where a commit costs nothing
URL = f"https://one.{DOMAIN}/204"
LOADS = ((4, 4), (64, 4), (64, 32))  # tasks that publish at once, and `concurrency`


@asynccontextmanager
async def guard(url, concurrency):
    store = url and SqlStore(url, keys=KEY)
    async with contenders.guard(limits=Limits(concurrency=concurrency), store=store) as contender:
        yield contender


async def pile_up(url, callbacks, events):
    """As a process that takes the events and stops before it has had an answer to any."""
    limits = Limits.model_construct(concurrency=1, request_seconds=3600)  # its one attempt hangs until it stops
    network = FakeInternet({f"one.{DOMAIN}": [RECEIVER4]}, lambda _: asyncio.Event().wait())
    client = CallbackClient(anyone, store=SqlStore(url, keys=KEY), drain_seconds=0, limits=limits, network=network)

    async def run(task):
        await client.registry.put(CALLER, task, "", URL)
        for number in range(1, events):
            client.publish(task, number.to_bytes(1024))
        await client.send(task, bytes(1024), final=True)

    async with client:
        for first in range(0, callbacks, 50):
            await asyncio.gather(*(run(str(task)) for task in range(first, min(first + 50, callbacks))))


async def clear(url):
    delivered = 0

    def count(report):
        nonlocal delivered
        delivered += report.category is Outcome.DELIVERED

    async with CallbackClient(anyone, store=SqlStore(url, keys=KEY), on_report=count) as client:
        memory, started = Memory(), time.perf_counter()
        await client.flush()
        return delivered, time.perf_counter() - started, memory.peak()
