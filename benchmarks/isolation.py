"""What a slow, hanging or hostile receiver costs everyone else."""

import asyncio
import time
from contextlib import AsyncExitStack
from statistics import median

from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import TaskUpdater
from a2a.types import Role, SendMessageRequest

from benchmarks import contenders
from benchmarks.servers import DOMAIN
from benchmarks.stage import Memory, perform, perform_afresh
from examples.agent.agent import card
from executor_client import CallbackClient, Caller, Outcome

CALLER = Caller("benchmark")


async def anyone(caller, task_id):
    return True


class SixEvents(AgentExecutor):
    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        for _ in range(4):
            await updater.start_work()
        await updater.complete()

    async def cancel(self, context, event_queue):
        pass


async def task_seconds(make, samples):
    """The median time to answer a message, with a fast receiver and with one that takes a second, in turns."""
    times = {"204": [], "slow": []}
    async with AsyncExitStack() as stack:
        handlers = {}
        for path in times:
            contender = await stack.enter_async_context(make())
            handlers[path] = DefaultRequestHandler(SixEvents(), contender.tasks, card, **contender.options)
            stack.push_async_callback(handlers[path].aclose)
        for path in list(times) * samples:
            request = SendMessageRequest(message=new_text_message("go", role=Role.ROLE_USER))
            request.configuration.task_push_notification_config.url = f"https://one.{DOMAIN}/{path}"
            start = time.perf_counter()
            await handlers[path].on_message_send(request, ServerCallContext())
            times[path].append(time.perf_counter() - start)
            await asyncio.sleep(0.03)
    return [median(each) for each in times.values()]


def slow_receiver(policy):
    print("\nA six-event task, with a fast receiver and with one that takes 1 s")
    for name, make, samples in (("a2a-sdk, stock", contenders.stock, 3), ("PushGuard", contenders.guard, 50)):
        fast, slow = perform(task_seconds, make, samples)
        print(f"{name:16}{fast * 1000:8.1f} ms{slow * 1000:9.1f} ms{slow / fast:8.2f} x")


async def healthy_latencies(samples):
    """From publishing to the receiver's answer."""
    delivered, latencies = asyncio.Queue(), []

    def on_report(report):
        if (report.stage, report.task_id) == ("delivery", "healthy"):
            delivered.put_nowait(report.category)

    async with CallbackClient(anyone, on_report=on_report, drain_seconds=0) as client:
        await client.registry.put(CALLER, "healthy", "", f"https://one.{DOMAIN}/204")
        client.publish("healthy", b"{}")
        await delivered.get()
        for name in ("hang1", "hang2", "hang3", "hang4"):
            await client.registry.put(CALLER, name, "", f"https://{name}.{DOMAIN}/hang")
            for _ in range(10):
                client.publish(name, b"{}")
        for _ in range(samples):
            await asyncio.sleep(0.02)
            start = time.perf_counter()
            client.publish("healthy", bytes(1024))
            assert await delivered.get() is Outcome.DELIVERED
            latencies.append(time.perf_counter() - start)
    return latencies


async def reply_memory(path):
    reports = []
    async with CallbackClient(anyone, on_report=reports.append) as client:
        for each in ("204", path):
            await client.registry.put(CALLER, "task", "", f"https://one.{DOMAIN}/{each}")
            memory = Memory()
            client.publish("task", b"{}")
            await client.flush()
            assert reports[-1].category is Outcome.DELIVERED
        return memory.peak()


def hostile_replies(policy):
    print("\nPeak memory, beyond that after a 204")
    for name, path in (("a 1 GiB reply", "huge"), ("a gzip bomb of 1 GiB", "bomb")):
        print(f"{name:22}{perform_afresh(reply_memory, path):6.2f} MiB")
