"""An agent that does as its message says, and a guard that remembers its reports."""

import asyncio
import json
from uuid import uuid4

from a2a.auth.user import User
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import MessageSendParams, PushNotificationConfig, TaskPushNotificationConfig, TextPart
from a2a.utils import new_agent_text_message, new_task

from executor_client import Limits
from executor_client.a2a import PushGuard
from netpolicy import Policy
from tests.integration.client.lab import DNS, URL


class Named(User):
    is_authenticated, user_name = True, ""


def caller(name="alice"):
    user = Named()
    user.user_name = name
    return ServerCallContext(user=user)


def config(url=URL, id="config"):
    authentication = {"schemes": ["Bearer"], "credentials": "SECRET2"}
    return PushNotificationConfig(id=id, url=url, token="SECRET1", authentication=authentication)


def for_task(task_id, *arguments, **keywords):
    return TaskPushNotificationConfig(task_id=task_id, push_notification_config=config(*arguments, **keywords))


def message(order, config=None, task=None, metadata=None, blocking=True):
    ids = {"task_id": task.id, "context_id": task.context_id} if task else {}
    return MessageSendParams(
        message={"message_id": uuid4().hex, "role": "user", "parts": [{"text": order}], "metadata": metadata, **ids},
        configuration={"push_notification_config": config, "blocking": blocking, "accepted_output_modes": []},
    )


def states(requests):
    return [json.loads(request.body)["status"]["state"] for request in requests]


class Scripted(AgentExecutor):
    """Its orders are joined by commas. It copies a message's metadata into the task, as a careless agent might."""

    def __init__(self):
        self.go_on = asyncio.Event()

    async def execute(self, context, queue):
        if context.get_user_input() == "reply":
            return await queue.enqueue_event(new_agent_text_message("hello"))
        task = (context.current_task or new_task(context.message)).model_copy(deep=True)
        task.metadata = context.message.metadata
        if task.metadata or not context.current_task:
            await queue.enqueue_event(task)
        updater = TaskUpdater(queue, task.id, task.context_id)
        for order in context.get_user_input().split(","):
            match order.split():
                case ["work"]:
                    await updater.start_work()
                case ["pause"]:
                    await self.go_on.wait()
                case ["write", size]:
                    await updater.add_artifact([TextPart(text="x" * int(size))], name=size)
                case ["ask"]:
                    await updater.requires_input(updater.new_agent_message([TextPart(text="what?")]), final=True)
                case ["finish"]:
                    await updater.complete()
        return None

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


class Guard(PushGuard):
    def __init__(self, tasks=None, limits=(), **options):
        self.tasks, self.reports, self.executor = tasks or InMemoryTaskStore(), [], Scripted()
        limits, policy = Limits(backoff_seconds=0.01, **dict(limits)), Policy(resolver=[DNS])
        super().__init__(self.tasks, policy=policy, limits=limits, on_report=self.reports.append, **options)
        self.handler = DefaultRequestHandler(self.executor, self.tasks, **self.handler_options)

    async def send(self, *arguments, user="alice", **keywords):
        """In a task of its own, as a server does."""
        return await asyncio.create_task(self.handler.on_message_send(message(*arguments, **keywords), caller(user)))

    async def register(self, task, *arguments, user="alice", **keywords):
        params = for_task(task.id, *arguments, **keywords)
        return await self.handler.on_set_task_push_notification_config(params, caller(user))
