"""What the durable outbox costs: deliveries a second against the memory store, and a backlog's time and memory."""

import asyncio
import base64
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import contenders
from benchmarks.isolation import CALLER, anyone
from benchmarks.servers import DOMAIN, RECEIVER4
from benchmarks.stage import Memory, perform, perform_afresh
from benchmarks.throughput import EVENTS, burst
from executor_client import CallbackClient, Limits, Outcome
from executor_client.sql import SqlStore
from executor_client.testing import FakeInternet
from tests.lab.postgres import running_postgres

DATABASE, KEY = "10.20.0.6", base64.b64encode(bytes(32)).decode()
DISK = Path("/var/tmp")  # the lab's own scratch space is in memory, where a commit costs nothing
URL = f"https://one.{DOMAIN}/204"
ROUNDS = 7
LOADS = ((4, 4), (64, 4), (64, 32))  # tasks that publish at once, and `concurrency`
BACKLOGS = ((100, 100), (1000, 100))  # callbacks, and events for each


@asynccontextmanager
async def guard(url, concurrency):
    store = url and SqlStore(url, keys=KEY)
    async with contenders.guard(limits=Limits(concurrency=concurrency), store=store) as contender:
        yield contender


def stored_bursts(policy):
    print("\nA burst to one host, by store")
    print(f"{'tasks':>6}{'slots':>7}  {'store':12}{'a second':>9}{'x memory':>10}{'(range)':>12}{'CPU, us':>9}")
    with running_postgres(DATABASE, parent=DISK) as postgres, tempfile.TemporaryDirectory(dir=DISK) as folder:
        stores = {
            "memory": None,
            "PostgreSQL": postgres.create_database(),
            "SQLite": f"sqlite:///{folder}/callbacks.db",
        }
        for tasks, slots in LOADS:
            makers = [partial(guard, url, slots) for url in stores.values()]
            rounds = [[perform(burst, make, [URL] * tasks, EVENTS, tasks) for make in makers] for _ in range(ROUNDS)]
            for place, name in enumerate(stores):
                wall, cpu = (median(each[place][part] for each in rounds) for part in (0, 1))
                ratios = sorted(each[0][0] / each[place][0] for each in rounds)
                spread = f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
                print(f"{tasks:6}{slots:7}  {name:12}{1 / wall:9.0f}{median(ratios):10.2f}{spread:>12}{cpu * 1e6:9.0f}")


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


def stored_backlog(policy):
    print("\nA backlog of 1 KB events on PostgreSQL")
    print(f"{'callbacks':>10}{'events':>9}{'seconds':>9}{'a second':>10}{'peak MiB':>10}")
    with running_postgres(DATABASE, parent=DISK) as postgres:
        for callbacks, events in BACKLOGS:
            perform(pile_up, url := postgres.create_database(), callbacks, events)
            delivered, seconds, peak = perform_afresh(clear, url)
            assert delivered == callbacks * events
            print(f"{callbacks:10}{delivered:9}{seconds:9.1f}{delivered / seconds:10.0f}{peak:10.1f}")
