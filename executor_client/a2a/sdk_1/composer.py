"""The composer that understands A2A events: it picks the callback's protocol, and runs plugins."""

import asyncio
import contextvars
from collections.abc import Sequence
from dataclasses import dataclass

from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent
from a2a.utils.constants import PROTOCOL_VERSION_0_3

from executor_client.a2a.sdk_1.bodies import Shown, render, thaw
from executor_client.a2a.sdk_1.plugins import PushHooks
from executor_client.a2a.sdk_1.protocol_1_0 import NextRequest
from executor_client.a2a.sdk_1.sender import Sender
from executor_client.a2a.whole_tasks import request_for
from executor_client.core.attempt import Reply
from executor_client.core.callbacks import Callback
from executor_client.core.headers import Headers
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import SDK_1, Composer, Post, Request, unsent
from executor_client.delivery.delivery import Receiver
from executor_client.delivery.events import Event


@dataclass(repr=False, eq=False)
class A2AComposer(Composer):
    _sender: Sender
    _hooks: PushHooks
    _max_bytes: int

    encoding = SDK_1

    def wants_latest_only(self, callback: Callback) -> bool:
        return callback.version == PROTOCOL_VERSION_0_3

    def compose(self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool) -> Request:
        if callback.version == PROTOCOL_VERSION_0_3:
            return self._whole_task(events, receiver)
        has_plugins = self._hooks.plugins.has_push_hooks
        return NextRequest(events, receiver, self._max_bytes, has_plugins).compose(catching_up=catching_up)

    async def send(self, callback: Callback, request: Request, headers: Headers, post: Post) -> Reply:
        if not self._hooks.plugins.has_push_hooks:
            return await post(headers, request.body or b"")
        # As with the SDK's sender, plugins see the context variables of the task's request, such as its trace.
        record = self._sender.find(callback.key.task_id)
        variables = record.variables.copy() if record and record.variables else contextvars.Context()
        sending = self._hooks.send(callback, request.shown, headers, request.body or b"", post)
        return await asyncio.create_task(sending, context=variables)

    def _whole_task(self, events: Sequence[Event], receiver: Receiver) -> Request:
        last = events[-1]
        if (message := thaw(last)) is None:
            return unsent(events, receiver, Outcome.INTERNAL_ERROR if last.must_deliver else None)
        task, body, left_out = render(_showing(message, last.task), whole_task=True)
        request = request_for(body, events, receiver, self._max_bytes)
        return request._replace(left_out=left_out or request.left_out, shown=Shown(message, task))


def _showing(message: PushNotificationEvent, saved: bytes) -> Task:
    """The task with the event in it, which the task store may never have had."""
    if isinstance(message, Task):
        return message
    task = Task.FromString(saved) if saved else Task(id=message.task_id, context_id=message.context_id)
    if not isinstance(message, TaskArtifactUpdateEvent):
        task.status.CopyFrom(message.status)
    elif all(artifact.artifact_id != message.artifact.artifact_id for artifact in task.artifacts):
        task.artifacts.append(message.artifact)
    return task
