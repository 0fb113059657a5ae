"""Publishes a task, whole, whenever it is saved or pushed.

This SDK pushes nothing for a cancellation, or once a streaming client has left, but it saves every change. So a save
counts as a push, and whatever repeats the last one is dropped. A new state is published at once. Progress within a
state is gathered for a moment first, because a model that streams saves the whole task for each word.

Invariants: an event is the task's JSON, and needs nothing else to be delivered. Each end and each interruption is
published once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from a2a.server.tasks import PushNotificationSender
from a2a.types import Artifact, Message, Task, TaskState, TaskStatus
from pydantic import BaseModel

from executor_client.a2a.sdk_0_3.tasks import copy_of
from executor_client.a2a.tracker import Record, State, Tracker
from executor_client.a2a.whole_tasks import request_for
from executor_client.core.callbacks import Callback
from executor_client.core.outcome import Outcome
from executor_client.delivery.composer import SDK_0_3, Composer, Request, unsent
from executor_client.delivery.delivery import Receiver
from executor_client.delivery.events import Event, Kind, new_event_id

_ENDS = (TaskState.completed, TaskState.canceled, TaskState.failed, TaskState.rejected)
_INTERRUPTIONS = (TaskState.input_required, TaskState.auth_required)

_GATHER_SECONDS = 0.1


@dataclass(slots=True, eq=False, repr=False)
class _Record(Record):
    task_state: TaskState | None = None
    timestamp: str | None = None
    message_id: str | None = None
    body_hash: int | None = None
    gathered: Task | None = None


class Sender(Tracker[_Record], PushNotificationSender):
    def __init__(self) -> None:
        super().__init__(_Record)

    async def on_saved(self, task: Task) -> None:
        if self._can_tell():
            await self.send_notification(task)

    async def send_notification(self, task: Task) -> None:
        self.engine.now()
        record, status = self._record(task.id), task.status
        if record.state is State.ENDED and (status.state == record.task_state or status.state not in _ENDS):
            return
        if record.state is State.EXPECTED or _is_new(status, record):
            record.task_state, record.timestamp, record.body_hash = status.state, status.timestamp, None
            record.message_id = status.message.message_id if status.message else None
            self._enter(record, State.ENDED if status.state in _ENDS else State.TOLD)
            self._publish(record, copy_of(task), Kind.INTERRUPTION if status.state in _INTERRUPTIONS else Kind.TASK)
        else:
            record.gathered = copy_of(task)
            if record.state is not State.SAVED:
                self._enter(record, State.SAVED, _GATHER_SECONDS)
        await self.engine.store.stored(task.id)

    def _final_event(self, record: _Record, task: Task) -> Event | None:
        if task.status.state not in _ENDS:
            return None
        record.task_state = task.status.state
        return self._event(copy_of(task), Kind.TASK)

    def _announce(self, record: _Record) -> None:
        if task := record.gathered:
            self._enter(record, State.TOLD)
            self._publish(record, task, Kind.TASK)

    def _release(self, record: _Record) -> None:
        record.gathered = None

    def _publish(self, record: _Record, task: Task, kind: Kind) -> None:
        """An interruption is always rendered, so that a later callback is not sent the push that repeats it."""
        if kind is not Kind.INTERRUPTION and not self.engine.store.may_have_callbacks(task.id):
            return
        event = self._event(task, kind)
        if hash(event.body) != record.body_hash:
            record.body_hash = hash(event.body)
            self.engine.publish(task.id, event)

    def _event(self, task: Task, kind: Kind) -> Event:
        if (body := _json(task)) is None:
            self._report_left_out(task.id)
            body = _json(_without_bad_parts(task)) or _json(_state_alone(task)) or b""
        return Event(new_event_id(), kind, body, len(body), self.engine.now(), task.status.state in _ENDS)


@dataclass
class WholeTasks(Composer):
    max_bytes: int

    encoding = SDK_0_3

    def wants_latest_only(self, callback: Callback) -> bool:
        return True

    def compose(self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool) -> Request:
        if not (whole := events[-1].body):
            return unsent(events, receiver, Outcome.INTERNAL_ERROR)
        return request_for(whole, events, receiver, self.max_bytes)


def _is_new(status: TaskStatus, record: _Record) -> bool:
    """A task may ask twice in a row. The SDK takes the question out of the status when the answer comes."""
    if status.state != record.task_state:
        return True
    asks_another = status.message is not None and status.message.message_id != record.message_id
    return status.state in _INTERRUPTIONS and (asks_another or status.timestamp != record.timestamp)


def _json(model: BaseModel) -> bytes | None:
    """None if it holds something that JSON cannot say."""
    try:
        return model.model_dump_json(by_alias=True, exclude_none=True).encode()
    except ValueError:
        return None


def _without_bad_parts(whole: Task) -> Task:
    task = copy_of(whole)
    task.history = task.history and [message.model_copy() for message in task.history]
    task.status.message = task.status.message and task.status.message.model_copy()
    for holder in _holders(task):
        if not isinstance(holder, Task):
            holder.parts = [part for part in holder.parts if _json(part)]
        if holder.metadata and not _json(Artifact(artifact_id="", parts=[], metadata=holder.metadata)):
            holder.metadata = None
    return task


def _holders(task: Task) -> Iterator[Task | Artifact | Message]:
    yield task
    yield from (*(task.artifacts or ()), *(task.history or ()))
    if task.status.message:
        yield task.status.message


def _state_alone(task: Task) -> Task:
    return Task(id=task.id, context_id=task.context_id, status=TaskStatus(state=task.status.state))
