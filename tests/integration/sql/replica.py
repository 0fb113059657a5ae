"""One replica of an executor. It takes a JSON command on each line of its input, and answers each on one line.

SIGTERM makes it drain. Its last line holds how many events were left, and how many reports of each kind it made.
"""

import asyncio
import json
import os
import signal
import sys
from collections import Counter
from contextlib import nullcontext

from executor_client import CallbackClient, CallbackRejected, Caller, Limits, StoreUnavailable
from executor_client.sql import SqlStore
from netpolicy import Policy

OUTAGE_SECONDS = 25


class Commands:
    def __init__(self, client, reports, agent):
        self.client, self.counted, self.agent = client, reports, agent

    async def register_both(self, tasks, hosts):
        """For each name, one task of the client's and one of the guard's."""
        for task, host in zip(tasks, hosts, strict=True):
            await self.register("alice", f"opaque-{task}", "a", f"https://{host}/opaque-{task}")
            await self.agent.register(f"a2a-{task}", f"https://{host}/a2a-{task}")

    async def send_both(self, tasks, number, final):
        await asyncio.gather(
            *(self.client.send(f"opaque-{task}", b'{"number": %d}' % number, final=final) for task in tasks),
            *(self.agent.push(f"a2a-{task}", number, final) for task in tasks),
        )
        return "taken"

    async def register(self, owner, task, config, url):
        await self.client.registry.put(Caller(owner), task, config, url, token=f"token of {task}")
        return "registered"

    async def race(self, owner, task, configs, url):
        return await asyncio.gather(*(self.run("register", owner, task, config, url) for config in configs))

    async def list(self, owner, task):
        return {each.key.config_id: each.url for each in await self.client.registry.list(Caller(owner), task)}

    async def delete(self, owner, task, config):
        await self.client.registry.delete(Caller(owner), task, config)

    async def publish(self, tasks, numbers, final=None):
        for number in numbers:
            for task in tasks:
                body = json.dumps({"number": number, "from": os.getpid()}).encode()
                self.client.publish(task, body, final=number == final)
        return len(tasks) * len(numbers)

    async def flush(self):
        await self.client.flush()
        return self.counted

    async def run(self, name, *arguments):
        try:
            return await getattr(self, name)(*arguments)
        except CallbackRejected as refusal:
            return refusal.category
        except StoreUnavailable as outage:
            return str(outage)


class Agent:
    """Its events go straight to the guard's sender, since a real task would end with its replica.

    The SDK is slow to import, so only replicas that need it do.
    """

    def __init__(self, **options):
        from a2a.server.context import ServerCallContext
        from a2a.server.tasks import InMemoryTaskStore

        from executor_client.a2a import PushGuard

        self.tasks, self.context = InMemoryTaskStore(), ServerCallContext()
        self.guard = PushGuard(self.tasks, **options)

    async def register(self, task, url):
        from a2a.types import Task, TaskPushNotificationConfig

        await self.tasks.save(Task(id=task), self.context)
        configs = self.guard.handler_options["push_config_store"]
        await configs.set_info(task, TaskPushNotificationConfig(url=url), self.context)

    async def push(self, task, number, final):
        from a2a.types import TaskArtifactUpdateEvent, TaskStatusUpdateEvent

        if final:
            event = TaskStatusUpdateEvent(task_id=task, status={"state": "TASK_STATE_COMPLETED"})
        else:
            chunk = {"artifact_id": "text", "parts": [{"text": str(number)}]}
            event = TaskArtifactUpdateEvent(task_id=task, artifact=chunk, append=True)
        await self.guard.handler_options["push_sender"].send_notification(task, event)


async def anyone(caller, task_id):
    return True


def say(value):
    print(json.dumps(value), flush=True)


async def main(url, keys, policy, guard):
    reports, lines, loop = Counter(), asyncio.StreamReader(), asyncio.get_running_loop()
    pipe, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    loop.add_signal_handler(signal.SIGTERM, pipe.close)
    options = {
        "policy": Policy.parse(json.loads(policy)),
        "limits": Limits(outage_seconds=OUTAGE_SECONDS),
        "on_report": lambda report: reports.update([f"{report.stage} {report.category}"]),
        "drain_seconds": 300,  # so that a busy machine decides nothing
    }
    client = CallbackClient(anyone, store=SqlStore(url, keys=keys), **options)
    agent = Agent(store=SqlStore(url, keys=keys), **options) if guard else None
    async with client, agent.guard if agent else nullcontext():
        say("ready")
        async for line in lines:
            say(await Commands(client, reports, agent).run(*json.loads(line)))
        say("draining")
        say([await client.aclose(), reports])


asyncio.run(main(*sys.argv[1:]))
