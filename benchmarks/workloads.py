"""Whole tasks under the SDK's handler, with the stock sender and with the guard: what arrives, when, at what cost."""

import asyncio
import json
import time
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from statistics import quantiles
from uuid import uuid4

import httpx
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import TaskUpdater
from a2a.types import Role, SendMessageRequest

from benchmarks import contenders
from benchmarks.servers import DOMAIN
from benchmarks.stage import perform_afresh
from examples.agent.agent import card
from executor_client import Limits

TASKS, HOSTS, EVENTS_A_SECOND, SECONDS = 200, 50, 5, 60
STOCK_SECONDS = 3  # the stock sender's tasks take many times as long as planned


@dataclass
class Chunks(AgentExecutor):
    """One artifact, in chunks that start with their number and the time at which they were made."""

    number: int
    apart: float
    size: int

    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater, start = TaskUpdater(event_queue, context.task_id, context.context_id), time.monotonic()
        for number in range(self.number):
            text = f"{number} {time.monotonic()} ".ljust(self.size, "x")
            await updater.add_artifact([new_text_part(text)], "text", append=number > 0)
            await asyncio.sleep(start + (number + 1) * self.apart - time.monotonic())
        await updater.complete()

    async def cancel(self, context, event_queue):
        pass


async def run_tasks(make, executor, urls, version="1.0"):
    """For each task, when it began and ended. Then the CPU seconds, until all was sent."""
    async with make() as contender:
        handler = DefaultRequestHandler(executor, contender.tasks, card, **contender.options)

        async def run(number, url):
            await asyncio.sleep(number / len(urls) * executor.apart)
            request = SendMessageRequest(message=new_text_message("go", role=Role.ROLE_USER))
            if url:
                request.configuration.task_push_notification_config.url = url
            start = time.monotonic()
            await handler.on_message_send(request, ServerCallContext(state={"headers": {"A2A-Version": version}}))
            return start, time.monotonic()

        async with aclosing(handler):
            cpu = time.process_time()
            spans = await asyncio.gather(*(run(*each) for each in enumerate(urls)))
            await contender.flush()
            return spans, time.process_time() - cpu


async def heard(make, executor, tasks, delay, version="1.0"):
    """As `run_tasks`, and then what each task's receiver recorded."""
    paths = [f"/record/{delay}/{uuid4().hex}" for _ in range(tasks)]
    urls = [f"https://receiver{number % HOSTS}.{DOMAIN}{path}" for number, path in enumerate(paths)]
    spans, cpu = await run_tasks(make, executor, urls, version)
    async with httpx.AsyncClient(timeout=60) as http:
        records = await http.post(f"https://one.{DOMAIN}/records", content=json.dumps(paths))
    return spans, cpu, records.json()


def steady_load(policy):
    print(f"\n{TASKS} tasks at {EVENTS_A_SECOND} chunks of 100 B a second; {HOSTS} hosts take 50 to 300 ms a request")
    columns = "planned s", "task s", "x none", "whole", "requests", "as is %", "p99 s", "end s", "CPU s"
    print(f"{'':28}" + "".join(f"{column:>10}" for column in columns))
    executor = Chunks(SECONDS * EVENTS_A_SECOND, 1 / EVENTS_A_SECOND, 100)
    spans, cpu = perform_afresh(run_tasks, contenders.stock, executor, [None] * TASKS)
    unhindered = max(end - start for start, end in spans)
    print(f"{'no callback':28}{SECONDS:10}{unhindered:10.1f}{1:10.2f}{'':50}{cpu:10.1f}")
    for name, make, seconds in (
        ("PushGuard", contenders.guard, SECONDS),
        ("PushGuard, concurrency=256", partial(contenders.guard, limits=Limits(concurrency=256)), SECONDS),
        ("a2a-sdk, stock", contenders.stock, STOCK_SECONDS),
    ):
        executor = Chunks(seconds * EVENTS_A_SECOND, 1 / EVENTS_A_SECOND, 100)
        spans, cpu, records = perform_afresh(heard, make, executor, TASKS, "50-300")
        slowest = max(end - start for start, end in spans)
        whole = sum(each["chunks"] == list(range(executor.number)) and bool(each["ended_at"]) for each in records)
        as_is = 100 * sum(each["single_chunks"] for each in records) / (TASKS * executor.number)
        p99 = quantiles([delay for each in records for delay in each["delays"]], n=100)[98]
        end = max((each["ended_at"] or float("inf")) - end for (_, end), each in zip(spans, records, strict=True))
        print(
            f"{name:28}{seconds:10}{slowest:10.1f}{slowest / seconds / (unhindered / SECONDS):10.2f}{whole:10}"
            f"{sum(each['requests'] for each in records):10}{as_is:10.2f}{p99:10.2f}{max(end, 0):10.1f}{cpu:10.1f}"
        )


async def cpu_in_turns(rounds):
    executor = Chunks(2000, 0, 100)
    makers = [contenders.stock, contenders.guard]
    results = []
    for number in range(rounds + 1):
        cpu = {make: (await run_tasks(make, executor, [None]))[1] for make in makers[:: -1 if number % 2 else 1]}
        results.append([cpu[make] for make in makers])
    return results[1:]
