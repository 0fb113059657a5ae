"""Publishes a task, whole, whenever it is saved or pushed.

This SDK pushes nothing for a cancellation, or once a streaming client has left, but it saves every change. So a save
counts as a push, and whatever repeats the last one is dropped. A new state is published at once. Progress within a
state is gathered for a moment first, because a model that streams saves the whole task for each word.

A callback that no final event will remove is an orphan: its message got a reply and no task, or its task was already
over. It is removed after a minute.

Invariants: an event is the task's JSON, and needs nothing else to be delivered. Each end and each interruption is
published once. At most IDLE_TASKS records are kept.
"""

import asyncio
import json
from collections import OrderedDict
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass

from a2a.server.tasks import PushNotificationSender
from a2a.types import Task, TaskState, TaskStatus

from executor_client.a2a.sdk_0_3.tasks import copy_of
from executor_client.delivery.dispatcher import Dispatcher
from executor_client.delivery.events import Event, Kind, new_event_id
from executor_client.limits import IDLE_TASKS
from executor_client.report import log_bug

_ENDS = (TaskState.completed, TaskState.canceled, TaskState.failed, TaskState.rejected)
_INTERRUPTIONS = (TaskState.input_required, TaskState.auth_required)

_GATHER_SECONDS = 0.1
_ORPHAN_SECONDS = 60  # for a caller to read back a callback that will never be called
_CREATION_SECONDS = 24 * 3600  # for a task to appear, if the end of its request was not seen


@dataclass(slots=True, eq=False, repr=False)
class _Record:
    id: str
    state: TaskState | None = None
    """None until the task is first seen."""
    timestamp: str | None = None
    message_id: str | None = None
    body_hash: int | None = None
    gathered: Task | None = None
    is_orphaned: bool = False
    timer: asyncio.TimerHandle | None = None


class Sender(PushNotificationSender):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._records: OrderedDict[str, _Record] = OrderedDict()

    async def send_notification(self, task: Task) -> None:
        record = self._record(task.id)
        if record.state in _ENDS and (task.status.state == record.state or task.status.state not in _ENDS):
            return
        if _is_new(task.status, record):
            _stop_timer(record)
            record.state, record.timestamp = task.status.state, task.status.timestamp
            record.message_id = task.status.message.message_id if task.status.message else None
            record.gathered, record.is_orphaned = None, False
            self._publish(record, copy_of(task), is_new_state=True)
        else:
            record.gathered = copy_of(task)
            if not record.timer:
                _set_timer(record, _GATHER_SECONDS, self._on_timer)
        await asyncio.sleep(0)  # lets deliveries run beside an executor that never yields
        await self._dispatcher.wait_until_stored(task.id)

    def on_registered(self, task_id: str, task: Task | None) -> None:
        """`task` was read after the callback was stored."""
        record = self._record(task_id)

        def on_request_over(request: asyncio.Task[object]) -> None:
            if record.is_orphaned and not request.cancelled():  # or the executor runs on
                _set_timer(record, _ORPHAN_SECONDS, self._on_timer)

        if task is None:
            record.state, record.body_hash, record.is_orphaned = None, None, True
            _set_timer(record, _CREATION_SECONDS, self._on_timer)
            if request := asyncio.current_task():
                request.add_done_callback(on_request_over, context=Context())
        elif task.status.state in _ENDS:
            record.gathered, record.is_orphaned = None, True
            _set_timer(record, _ORPHAN_SECONDS, self._on_timer)

    def publish_gathered(self) -> None:
        for record in [record for record in self._records.values() if record.gathered]:
            self._on_timer(record)

    def on_closing(self) -> None:
        for record in [record for record in self._records.values() if record.timer]:
            self._on_timer(record)

    def _on_timer(self, record: _Record) -> None:
        _stop_timer(record)
        if record.gathered:
            self._publish(record, record.gathered, is_new_state=False)
        if record.is_orphaned:
            self._dispatcher.end(record.id)
        record.gathered, record.is_orphaned = None, False

    def _publish(self, record: _Record, task: Task, *, is_new_state: bool) -> None:
        kind = Kind.INTERRUPTION if is_new_state and task.status.state in _INTERRUPTIONS else Kind.TASK
        event = Event(new_event_id(), kind, b"", 0, asyncio.get_running_loop().time(), task.status.state in _ENDS)
        if self._dispatcher.passes_over(task.id, event):
            return
        body = _body(task)
        if is_new_state or hash(body) != record.body_hash:
            record.body_hash = hash(body)
            self._dispatcher.publish(task.id, event._replace(body=body, size=len(body)))

    def _record(self, task_id: str) -> _Record:
        record = self._records.get(task_id) or self._records.setdefault(task_id, _Record(task_id))
        self._records.move_to_end(task_id)
        if len(self._records) > IDLE_TASKS:
            self._on_timer(self._records.popitem(last=False)[1])
        return record


def _is_new(status: TaskStatus, record: _Record) -> bool:
    """A task may ask twice in a row. The SDK takes the question out of the status when the answer comes."""
    if status.state != record.state:
        return True
    asks_another = status.message is not None and status.message.message_id != record.message_id
    return status.state in _INTERRUPTIONS and (asks_another or status.timestamp != record.timestamp)


def _body(task: Task) -> bytes:
    try:
        return task.model_dump_json(by_alias=True, exclude_none=True).encode()
    except ValueError as error:  # it holds something that JSON cannot say, so only its state is told
        log_bug("rendering a task", error)
        status = {"state": task.status.state.value}
        return json.dumps({"kind": "task", "id": task.id, "contextId": task.context_id, "status": status}).encode()


def _set_timer(record: _Record, seconds: float, on_timer: Callable[[_Record], None]) -> None:
    _stop_timer(record)
    record.timer = asyncio.get_running_loop().call_later(seconds, on_timer, record, context=Context())


def _stop_timer(record: _Record) -> None:
    if record.timer:
        record.timer.cancel()
    record.timer = None
