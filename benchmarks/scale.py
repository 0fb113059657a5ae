"""How time and memory grow with tasks and with partners."""

import gc
import sys
import time
from collections import Counter
from statistics import median

from benchmarks.isolation import CALLER, anyone
from benchmarks.servers import DOMAIN, RECEIVER4
from benchmarks.stage import Memory, perform_afresh
from executor_client import CallbackClient, Outcome
from netpolicy import Policy

TASK_SIZES = ((10_000, 10_000, 1), (100_000, 100_000, 1))
PARTNER_SIZES = ((100, 100, 100), (1000, 1000, 1000))
PARTNER_ROUNDS = 5  # the smaller run lasts under a second, and one alone is mostly noise


async def measure(tasks, at_once, partners):
    """Each task has one callback and one final event of 1 KB, and a whole wave is queued before any is sent."""
    outcomes, memory, blocks = Counter(), Memory(), sys.getallocatedblocks()
    wall, cpu = time.perf_counter(), time.process_time()
    hosts = [f"partner{number}.{DOMAIN}" for number in range(partners)]
    policy = Policy(partners=[{"host": host, "cidrs": [RECEIVER4]} for host in hosts])
    async with CallbackClient(anyone, policy=policy, on_report=lambda r: outcomes.update([r.category])) as client:
        for wave in (range(first, first + at_once) for first in range(0, tasks, at_once)):
            for number in wave:
                await client.registry.put(CALLER, str(number), "", f"https://{hosts[number % partners]}/204")
            for number in wave:
                client.publish(str(number), bytes(1024), final=True)
            await client.flush()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        assert outcomes[Outcome.DELIVERED] == tasks
        gc.collect()
        return wall, cpu, memory.peak(), memory.now(), sys.getallocatedblocks() - blocks


def scale(policy):
    print("\nGrowth; the last two columns are what remains once the tasks have ended")
    print(f"{'tasks':>8}{'at once':>9}{'partners':>10}{'seconds':>9}{'CPU':>7}{'peak MiB':>10}{'MiB':>7}{'objects':>9}")
    runs = {size: [] for size in TASK_SIZES + PARTNER_SIZES}
    for size in TASK_SIZES + PARTNER_SIZES * PARTNER_ROUNDS:
        runs[size].append(perform_afresh(measure, *size))
    for (tasks, at_once, partners), results in runs.items():
        wall, cpu, peak, left, objects = map(median, zip(*results, strict=True))
        print(f"{tasks:8}{at_once:9}{partners:10}{wall:9.2f}{cpu:7.2f}{peak:10.1f}{left:7.1f}{objects:9}")
