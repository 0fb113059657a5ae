"""PushGuard on the in-memory Internet."""

import asyncio
import json

from a2a.auth.user import User
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Task, TaskState, TaskStatus

from executor_client.a2a import PushGuard
from executor_client.testing import FakeInternet
from netpolicy import Policy
from tests.unit.client.rig import HOST, PUBLIC, FlakyStore
from tests.unit.client.scripted import CARD, Scripted


class Named(User):
    is_authenticated, user_name = True, ""


def caller(name="alice", **fields):
    user = Named()
    user.user_name = name
    return ServerCallContext(user=user, **fields)


class Guard(PushGuard):
    def __init__(self, tasks=None, store=None, **options):
        self.tasks, self.store = tasks or InMemoryTaskStore(), store or FlakyStore()
        self.internet, self.reports = FakeInternet({HOST: [PUBLIC]}), []
        options |= {"policy": Policy(), "network": self.internet, "on_report": self.reports.append}
        super().__init__(self.tasks, store=self.store, **options)
        self.configs, self.sender = self.handler_options["push_config_store"], self.handler_options["push_sender"]

    def handler(self, kind=DefaultRequestHandler, executor=None, **options):
        return kind(executor or Scripted(), self.tasks, CARD, **self.handler_options, **options)

    async def add_task(self, context, state=TaskState.TASK_STATE_WORKING):
        await self.tasks.save(Task(id="task", context_id="context", status=TaskStatus(state=state)), context)

    async def states(self):
        """Those that were announced, once all is quiet."""
        await asyncio.sleep(5)
        events = (next(iter(json.loads(request.content).values())) for request in self.internet.requests)
        return [event["status"]["state"].removeprefix("TASK_STATE_") for event in events if "status" in event]

    async def kept(self):
        return await self.store.list(self.reports[0].task_id)
