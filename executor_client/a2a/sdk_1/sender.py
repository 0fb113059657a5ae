"""The SDK's push sender. It publishes each push, together with the task as it was saved just before.

The SDK saves an event and then pushes it. But it pushes nothing when an executor raises, when another replica cancels,
or, under its legacy handler, once a streaming client has left. So an end or an interruption that is saved and not
pushed within half a second is announced by us. A push that still comes for it is dropped, and so is a second save of
an end.

Invariant: the task that goes with a recoverable event holds that event and no later one, so it can stand for them.
"""

import asyncio
import contextvars
from dataclasses import dataclass
from typing import Any

from a2a.plugins import PluginManager
from a2a.server.cluster import VersionedTaskStore
from a2a.server.context import ServerCallContext
from a2a.server.tasks import PushNotificationSender
from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from executor_client.a2a.sdk_1.bodies import freeze, serialized, status_of
from executor_client.a2a.tracker import Record, State, Tracker
from executor_client.a2a.wrapping import Method
from executor_client.core.report import log_bug
from executor_client.delivery.events import NO_PUBLICATION, Event, Publication

_PUSH_SECONDS = 0.5  # for the SDK to push what it has saved; its own event says more than ours
_READ_SECONDS = 5


@dataclass(slots=True, eq=False, repr=False)
class _Record(Record):
    task: Task | None = None
    context: ServerCallContext | None = None
    """One under which the task store shows the task."""
    variables: contextvars.Context | None = None
    """Of the last push, for plugins."""
    saves_untold: int = 0
    told_state: int | None = None
    told_artifacts: int | None = None
    told_status: int | None = None
    """A hash of the end, or of an interruption that we announced."""


@dataclass(slots=True, repr=False)
class _Snapshot:
    """Serializes the task when the first callback needs it. That may be later: the SDK applies each event to a copy."""

    task: Task
    whole: bytes = b""

    def __call__(self) -> bytes:
        self.whole = self.whole or serialized(self.task)[0]
        return self.whole


class Sender(Tracker[_Record], PushNotificationSender):
    def __init__(self, tasks: VersionedTaskStore, plugins: PluginManager) -> None:
        super().__init__(_Record)
        self._tasks = tasks
        self._plugins = plugins

    async def save(self, save: Method, task: Task, *arguments: Any, **keywords: Any) -> Any:
        result = await save(task, *arguments, **keywords)
        if not self._can_tell():
            return result
        record = self._record(task.id)
        if record.state is not State.ENDED or task.status.state != record.told_state:
            if record.state in (State.ENDED, State.EXPECTED):  # the id may have been another task's
                record.told_state = record.told_artifacts = record.told_status = None
            record.context = (arguments[0] if arguments else keywords.get("context")) or record.context
            record.task, record.saves_untold = task, record.saves_untold + 1
            self._enter(record, State.SAVED, _PUSH_SECONDS)
        return result

    async def send_notification(self, task_id: str, event: PushNotificationEvent) -> None:
        self.engine.now()
        record = self._record(task_id)
        if record.told_status is not None and _status_hash(event) == record.told_status:
            return
        was_saved, is_watched = record.state is State.SAVED, self.engine.store.may_have_callbacks(task_id)
        if is_watched and record.task is None:
            await self._read(record)
        if is_watched and self._plugins.has_push_hooks:
            record.variables = contextvars.copy_context()
        published = self._publish(record, event, NO_PUBLICATION, was_saved=was_saved)
        if record.state is State.ENDED:
            record.told_status = _status_hash(event)
        if published:
            await self.engine.store.stored(task_id)
            if not published.is_restated:
                await self.engine.wait_for_room(task_id, 0)

    def on_registered(self, task_id: str, task: Any, context: Any) -> None:
        record = self._record(task_id)
        record.context = record.context or context
        super().on_registered(task_id, task, context)

    def _final_event(self, record: _Record, task: Task) -> Event | None:
        if task.status.state not in TERMINAL_TASK_STATES:
            return None
        record.told_state, record.told_status = task.status.state, _status_hash(task)
        return self._freeze(record, task, recoverable=True)

    def _announce(self, record: _Record) -> None:
        if (task := record.task) is None:
            return
        state = task.status.state
        if state in TERMINAL_TASK_STATES or (
            state in INTERRUPTED_TASK_STATES and record.told_state not in (None, state)
        ):
            has_grown = record.saves_untold > 1 or record.told_artifacts not in (None, len(task.artifacts))
            publication = Publication(follows_gap=bool(task.artifacts) and has_grown, may_repeat=True)
            self._publish(record, status_of(task), publication, was_saved=True)
            record.told_status = _status_hash(task)

    def _release(self, record: _Record) -> None:
        record.task = None
        if record.state is State.ENDED:
            record.context = None

    def _publish(
        self, record: _Record, message: PushNotificationEvent, publication: Publication, *, was_saved: bool
    ) -> Event | None:
        """None if the task has no callback."""
        task, event = record.task, None
        if self.engine.store.may_have_callbacks(record.id):
            was_saved = was_saved and (task is None or _holds(task, message))
            event = self._freeze(record, message, recoverable=was_saved)
            if task is not None and not isinstance(message, Task):
                if was_saved and event.must_deliver:
                    whole = serialized(task)[0]
                    event = event._replace(task=whole, size=event.size + len(whole))
                get_task = None if event.task else _Snapshot(task)
                publication = publication._replace(follows_content=_had_content(task, message), get_task=get_task)
            self.engine.publish(record.id, event._replace(publication=publication))
        self._note_told(record, message)
        return event

    def _note_told(self, record: _Record, message: PushNotificationEvent) -> None:
        task = record.task
        if not isinstance(message, TaskArtifactUpdateEvent):
            record.told_state = message.status.state
        record.told_status, record.saves_untold = None, 0
        if task is not None:
            record.told_artifacts = len(task.artifacts)
        if record.told_state in TERMINAL_TASK_STATES:
            self._enter(record, State.ENDED)
        elif task is None or record.told_state in INTERRUPTED_TASK_STATES:
            self._enter(record, State.TOLD)
        elif record.state is not State.SAVED or task.status.state not in TERMINAL_TASK_STATES:  # or it was cancelled
            record.state = State.TOLD

    def _freeze(self, record: _Record, message: PushNotificationEvent, *, recoverable: bool) -> Event:
        event, is_whole = freeze(message, asyncio.get_running_loop().time(), recoverable=recoverable)
        if not is_whole:
            self._report_left_out(record.id)
        return event

    async def _read(self, record: _Record) -> None:
        """For a push that follows no save, or comes late. It goes without the task if that cannot be read."""
        if record.context is None:
            return
        try:
            async with asyncio.timeout(_READ_SECONDS):
                stored = await self._tasks.get(record.id, record.context)
        except Exception as error:
            log_bug("the task store's get", error)
            return
        if stored and record.task is None:
            record.task = stored.task
            self._enter(record, record.state or State.TOLD, _PUSH_SECONDS)


def _holds(task: Task, message: PushNotificationEvent) -> bool:
    """An application may save one thing and push another."""
    if isinstance(message, TaskArtifactUpdateEvent):
        return any(each.artifact_id == message.artifact.artifact_id for each in reversed(task.artifacts))
    return bool(task.status.state == message.status.state)


def _had_content(task: Task, message: PushNotificationEvent) -> bool:
    """Before this event."""
    if isinstance(message, TaskArtifactUpdateEvent):
        earlier = (message.append or each.artifact_id != message.artifact.artifact_id for each in task.artifacts)
        return any(earlier) or bool(task.metadata)
    return bool(task.artifacts) or any(name not in message.metadata for name in task.metadata)


def _status_hash(message: PushNotificationEvent) -> int | None:
    if isinstance(message, TaskArtifactUpdateEvent):
        return None
    return hash(message.status.SerializeToString(deterministic=True))
