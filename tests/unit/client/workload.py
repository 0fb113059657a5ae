"""Tasks that follow a script under the SDK's own handler, and receivers that fold what they are sent into a task."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from a2a.compat.v0_3 import types as types_0_3
from a2a.compat.v0_3.conversions import to_core_task
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore
from a2a.server.tasks.task_manager import append_artifact_to_task
from a2a.types import (
    Artifact,
    GetTaskRequest,
    StreamResponse,
    Task,
    TaskArtifactUpdateEvent,
    TaskPushNotificationConfig,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from a2a.utils.errors import InvalidAgentResponseError
from google.protobuf.json_format import ParseDict

from executor_client import Outcome
from tests.unit.client.guard_rig import Guard, caller
from tests.unit.client.rig import PUBLIC
from tests.unit.client.scripted import message

VERSIONS = ("1.0", "0.3")
HANG = 1000


def status(state, text=None, **metadata):
    said = new_text_message(text) if text else None
    return TaskStatusUpdateEvent(
        status=TaskStatus(state=f"TASK_STATE_{state}", message=said), metadata=metadata or None
    )


def artifact(name, *texts, append=False, **metadata):
    content = Artifact(artifact_id=name, parts=map(new_text_part, texts), metadata=metadata or None)
    return TaskArtifactUpdateEvent(artifact=content, append=append)


def chunks(number, apart=0.0, size=0, name="text"):
    """A script is a list of events, of seconds to wait, and of errors to raise."""
    return [step for n in range(number) for step in (artifact(name, f"{n} ".ljust(size), append=n > 0), apart)]


class Player(AgentExecutor):
    def __init__(self):
        self.scripts = {}

    async def execute(self, context, event_queue):
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        for step in self.scripts.pop(context.get_user_input()):
            if isinstance(step, Exception):
                raise step
            if isinstance(step, int | float):
                await asyncio.sleep(step)
                continue
            event = type(step)(task_id=context.task_id, context_id=context.context_id)
            event.MergeFrom(step)
            await event_queue.enqueue_event(event)

    async def cancel(self, context, event_queue):
        pass


@dataclass(eq=False)
class Receiver:
    """It applies each delivery id once, after `seconds`, unless `refuses(request)` gives a status."""

    seconds: Any = 0
    refuses: Any = lambda request: None
    task: Task = field(default_factory=Task)
    bodies: list = field(default_factory=list)
    numbers: list = field(default_factory=list)
    states: list = field(default_factory=list)
    attempts: dict = field(default_factory=lambda: defaultdict(list))
    applied: set = field(default_factory=set)
    updated_at: float = 0

    async def __call__(self, request):
        delivery_id = request.headers["X-A2A-Delivery-Id"]
        self.attempts[delivery_id].append(request)
        await asyncio.sleep(self.seconds() if callable(self.seconds) else self.seconds)
        refusal = self.refuses(request)
        if refusal in (None, 504) and delivery_id not in self.applied:  # a 504 hides that it was applied
            self.applied.add(delivery_id)
            self.numbers.append(int(request.headers["X-A2A-Sequence"]))
            self.apply(json.loads(request.content))
        return httpx.Response(refusal or 204)

    def apply(self, body):
        self.bodies.append(body)
        self.updated_at = asyncio.get_running_loop().time()
        if "kind" in body:
            self.task = to_core_task(types_0_3.Task.model_validate(body))
        elif (response := ParseDict(body, StreamResponse())).HasField("task"):
            self.task = response.task
        elif response.HasField("status_update"):
            self.task.status.CopyFrom(response.status_update.status)
            self.task.metadata.MergeFrom(response.status_update.metadata)
        else:
            with suppress(InvalidAgentResponseError):  # the artifact's start was lost
                append_artifact_to_task(self.task, response.artifact_update)
        if [state := TaskState.Name(self.task.status.state).removeprefix("TASK_STATE_")] != self.states[-1:]:
            self.states.append(state)

    @property
    def kinds(self):
        return [next(iter(body)) for body in self.bodies]


def knowledge(task):
    artifacts = [(each.artifact_id, [part.text for part in each.parts], dict(each.metadata)) for each in task.artifacts]
    return task.status.state, [part.text for part in task.status.message.parts], dict(task.metadata), sorted(artifacts)


class SlowTasks(InMemoryTaskStore):
    """Each call takes effect half-way through `seconds()`, as a database's does."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    async def save(self, task, context):
        await self._slowly(super().save(task, context))

    async def get(self, task_id, context):
        return await self._slowly(super().get(task_id, context))

    async def _slowly(self, call):
        try:
            await asyncio.sleep(self.seconds())
            result = await call
        finally:
            call.close()
        await asyncio.sleep(self.seconds())
        return result


class Agent(Guard):
    def __init__(self, tasks=None, kind=DefaultRequestHandler, **options):
        super().__init__(tasks, **options)
        self.player, self.receivers = Player(), {}
        self.requests = self.handler(kind, self.player)
        self.internet.respond = lambda request: self.receivers[request.url.host](request)

    async def aclose(self):
        if hasattr(self.requests, "aclose"):
            await self.requests.aclose()
        left = await super().aclose()
        assert self.internet.errors == []  # a receiver that could not read a body; a retry would hide that
        return left

    def config(self, receiver, **fields):
        self.receivers[host := f"receiver{len(self.receivers)}.example"] = receiver
        self.internet.dns[host] = [PUBLIC]
        return TaskPushNotificationConfig(id=str(len(self.receivers)), url=f"https://{host}/", **fields)

    def request(self, script, receiver=None, task_id=None):
        self.player.scripts[name := str(id(script))] = script
        return message(name, receiver and self.config(receiver), task_id)

    async def run(self, script, receiver=None, version="1.0", task_id=None, name="alice", wait=True):
        """Until the task ends or is interrupted. Gives its id."""
        request = self.request(list(script), receiver, task_id)
        request.configuration.return_immediately = not wait
        return (await self.requests.on_message_send(request, speaking(version, name))).id

    async def settle(self):
        """Until every event has had all of its attempts."""
        while await self.flush():  # noqa: ASYNC110
            await asyncio.sleep(10)

    async def stored(self, task_id, name="alice"):
        return knowledge(await self.requests.on_get_task(GetTaskRequest(id=task_id), caller(name)))

    def losses(self):
        ends = [report for report in self.reports if report.stage == "delivery"]
        return [(each.category, each.kind, each.last) for each in ends if each.category != Outcome.DELIVERED]


def speaking(version, name="alice"):
    return caller(name, state={"headers": {"A2A-Version": version}})
