"""Deliveries a second: 1 KB events from four publishers, with the contenders taking turns."""

import asyncio
import gc
import time
from functools import partial
from statistics import median

from a2a.helpers import new_text_status_update_event
from a2a.server.context import ServerCallContext
from a2a.types import Task, TaskPushNotificationConfig, TaskState

from benchmarks import contenders
from benchmarks.servers import DOMAIN, VARYING
from benchmarks.stage import DIRECT, GUARDED, perform

ROUNDS, EVENTS, WAVE, PUBLISHERS = 9, 960, 192, 4
ONE_HOST = [f"https://one.{DOMAIN}/204"] * PUBLISHERS
MANY_HOSTS = [f"https://{VARYING}{number}.{DOMAIN}/200" for number in range(16)]


async def burst(make, urls, events=EVENTS, publishers=PUBLISHERS):
    """Seconds on the clock and of CPU for one delivery, on warm connections. Each URL has a task of its own."""
    async with make() as contender:
        updates = []
        for number, url in enumerate(urls):
            task, context = Task(id=f"task{number}"), ServerCallContext()
            await contender.tasks.save(task, context)
            await contender.options["push_config_store"].set_info(task.id, TaskPushNotificationConfig(url=url), context)
            updates.append(new_text_status_update_event(task.id, "context", TaskState.TASK_STATE_WORKING, "x" * 800))

        async def publish(queue):
            for update in queue:
                await contender.options["push_sender"].send_notification(update.task_id, update)

        async def send(number):
            """In waves too short for the guard to catch up by skipping, so that each event is one request.

            It gives the number of requests, which is lower if the machine stalled and events were joined after all.
            """
            before = contender.delivered
            for _ in range(number // WAVE):
                queue = iter(updates * (WAVE // len(updates)))
                await asyncio.gather(*(publish(queue) for _ in range(publishers)))
                await contender.flush()
            assert 0.8 * number < contender.delivered - before <= number
            return contender.delivered - before

        await send(WAVE)
        gc.collect()  # a full collection takes as long as a hundred deliveries, and would hit a round by chance
        wall, cpu = time.perf_counter(), time.process_time()
        requests = await send(events)
        return (time.perf_counter() - wall) / requests, (time.process_time() - cpu) / requests


def compare(title, urls, guarded_policy):
    field = {
        "a2a-sdk, stock": (contenders.stock, DIRECT),
        "ssrfguard": (contenders.with_ssrfguard, DIRECT),
        "httpx-secure": (contenders.with_httpx_secure, DIRECT),
        "PushGuard, direct": (contenders.guard, DIRECT),
        "PushGuard, gateway and nftables": (partial(contenders.guard, guarded_policy), GUARDED),
        "raw TLS floor": (contenders.floor, DIRECT),
    }
    rounds = [[perform(burst, make, urls, namespace=where) for make, where in field.values()] for _ in range(ROUNDS)]
    print(f"\n{title}\n{'':32}{'a second':>9}{'x stock':>9}{'(range)':>14}{'CPU, us':>9}")
    for place, name in enumerate(field):
        wall, cpu = (median(each[place][part] for each in rounds) for part in (0, 1))
        ratios = sorted(each[0][0] / each[place][0] for each in rounds)
        print(f"{name:32}{1 / wall:9.0f}{median(ratios):9.2f}{ratios[0]:9.2f}-{ratios[-1]:.2f}{cpu * 1e6:9.0f}")
    print(f"gateway against direct: {median(each[3][0] / each[4][0] for each in rounds):.2f}")


def one_host(policy):
    compare("A burst to one host that answers 204", ONE_HOST, policy)


def many_hosts(policy):
    compare("16 hosts that answer 200 with a small body; no DNS reply repeats", MANY_HOSTS, policy)
