"""Follows each task from its saves and its pushes, so that receivers hear of all that the task store knows.

               a callback comes with                        the request is over and no task came of it
        ┌───── the first message ─────▶ EXPECTED ───────────────────────────▶ its callbacks are removed
        │                                  │ save
    (unknown) ────────── save ───────▶   SAVED   ◀─────── save ────────┐
                                         │   └── push, or announce ─▶ TOLD
                                         │ push or announce a final state
                                         ▼
                                       ENDED ── a callback comes too late ──▶ it is removed after a minute

The SDK saves an event and then pushes it. But it pushes nothing when an executor raises, when another replica cancels,
or, under its legacy handler, once a streaming client has left. So a task that stays in SAVED for half a second with an
end or an interruption is announced by us. A push that still comes for it is dropped, and so is a second save of an end.

In TOLD and ENDED the task store holds exactly the events that were published, so a snapshot read then can stand for
them.

Invariants: a task has one timer, and only EXPECTED, SAVED and ENDED set it. No Task is held beyond one turn of the
loop. At most IDLE_TASKS records are kept for tasks that have no event waiting.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from a2a.server.context import ServerCallContext
from a2a.server.tasks.push_notification_sender import PushNotificationEvent
from a2a.types import Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent
from a2a.utils.constants import INTERRUPTED_TASK_STATES, TERMINAL_TASK_STATES

from executor_client.a2a.bodies import freeze, status_of
from executor_client.delivery.events import Event, Kind, new_event_id, placeholder
from executor_client.limits import IDLE_TASKS

_PUSH_SECONDS = 0.5  # for the SDK to push what it has saved; its own event says more than ours
_LINGER_SECONDS = 60  # for a caller to read back a callback that will never be called
_EXPECTED_SECONDS = 24 * 3600  # for a task to appear, if the end of its request was not seen


class State(Enum):
    EXPECTED = auto()
    SAVED = auto()
    TOLD = auto()
    ENDED = auto()


class Listener(Protocol):
    """A guard."""

    callbacks: Hashable
    """Equal for guards that send to the same callbacks."""

    def passes_over(self, task_id: str, event: Event) -> bool: ...

    def publish(self, record: "Record", event: Event) -> bool: ...

    def end(self, task_id: str) -> None: ...


class Snapshot(NamedTuple):
    task: Task
    through: int
    """The id of the last event that it includes, or 0 if that is not certain."""
    barrier: int
    """The id of the last event that it cannot stand for: one that was never saved, or a past interruption."""


@dataclass(slots=True, eq=False, repr=False)
class Record:
    id: str
    state: State = State.TOLD
    timer: asyncio.TimerHandle | None = None
    context: ServerCallContext | None = None
    """One under which the task store shows the task."""
    variables: contextvars.Context | None = None
    """Of the last push, for plugins."""
    was_registered: bool = False
    busy_listeners: tuple[Listener, ...] = ()
    """Those with events of this task waiting."""
    orphaned_listeners: tuple[Listener, ...] = ()
    """Those with callbacks that no final event will remove."""
    request: tuple[asyncio.Task[object], Callable[[asyncio.Task[object]], None]] | None = None
    """In EXPECTED: the request that may create the task, and what waits for its end."""

    saves_running: int = 0
    saves_begun: int = 0
    saves_untold: int = 0
    saved_at: float = 0
    saved_artifacts: int = 0
    just_saved: Task | None = None
    untold_status: TaskStatusUpdateEvent | None = None
    readers: tuple[asyncio.Future[Snapshot | None], ...] = ()

    told_state: int | None = None
    told_artifacts: int | None = None
    told_status: int | None = None
    """A hash of the end, or of an interruption that we announced."""
    last_event: int = 0
    last_interruption: int = 0
    barrier: int = 0


class Tracker:
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._busy: dict[str, Record] = {}
        self._idle: OrderedDict[str, Record] = OrderedDict()

    def find(self, task_id: str) -> Record | None:
        return self._busy.get(task_id) or self._idle.get(task_id)

    def before_save(self, task_id: str) -> Record:
        record = self._record(task_id)
        record.saves_running += 1
        record.saves_begun += 1
        return record

    def on_saved(self, record: Record, task: Task, context: ServerCallContext | None) -> None:
        state, loop = task.status.state, asyncio.get_running_loop()
        if record.state is State.ENDED and state == record.told_state:
            return
        if record.timer:
            self._stop_timer(record)
            record.orphaned_listeners = ()  # the task's final event will remove them
        record.state, record.context, record.saved_at = State.SAVED, context or record.context, loop.time()
        record.saves_untold += 1
        record.saved_artifacts, record.untold_status = len(task.artifacts), None
        is_final = state in TERMINAL_TASK_STATES
        if is_final or (state in INTERRUPTED_TASK_STATES and record.told_state not in (None, state)):
            record.untold_status = status_of(task)
            self._set_timer(record, _PUSH_SECONDS)
        if is_final or record.readers:
            record.just_saved = task
            loop.call_soon(setattr, record, "just_saved", None, context=contextvars.Context())
        else:
            record.just_saved = None

    def on_pushed(self, listener: Listener, task_id: str, message: PushNotificationEvent) -> bool:
        """True if there is now work to let run."""
        record = self._record(task_id)
        if record.told_status is not None and _status_hash(message) == record.told_status:
            return False
        was_saved = record.state is State.SAVED
        event = freeze(message, asyncio.get_running_loop().time(), recoverable=was_saved)
        if event.final and record.just_saved and event.kind is not Kind.TASK:
            event = event._replace(task=record.just_saved.SerializeToString())
        if not was_saved and not isinstance(message, Task):
            record.barrier = event.id
        self._tell(record, message, event)
        record.told_status = _status_hash(message) if event.final else None
        if not record.was_registered and listener.passes_over(task_id, event):
            return False
        return self._publish(record, listener, event)

    def on_registered(self, listener: Listener, task_id: str, task: Task | None, context: ServerCallContext) -> None:
        """`task` was read after the callback was stored."""
        record = self._record(task_id)
        record.was_registered = True
        if task is None and not record.saves_begun:
            self._expect(record, listener)
        elif task is None or task.status.state not in TERMINAL_TASK_STATES:
            record.context = record.context or context
        elif not record.untold_status and not record.saves_running:
            record.state, record.told_state = State.ENDED, task.status.state
            record.orphaned_listeners = (*{*record.orphaned_listeners, listener},)
            self._set_timer(record, _LINGER_SECONDS)

    def on_idle(self, listener: Listener, task_id: str) -> None:
        if not (record := self._busy.get(task_id)):
            return
        record.busy_listeners = tuple(each for each in record.busy_listeners if each is not listener)
        if not record.busy_listeners:
            record.variables = None
            if record.state is State.ENDED or (record.state is State.TOLD and not record.was_registered):
                record.context = None
            self._rest(self._busy.pop(task_id))

    def announce_all(self) -> None:
        """Without waiting any longer for the SDK."""
        for record in (*self._busy.values(), *self._idle.values()):
            if record.untold_status:
                self._on_timer(record)

    def on_closing(self, listener: Listener) -> None:
        self.announce_all()
        for record in (*self._busy.values(), *self._idle.values()):
            if listener in record.orphaned_listeners:
                record.orphaned_listeners = tuple(each for each in record.orphaned_listeners if each is not listener)
                listener.end(record.id)
                if not record.orphaned_listeners:
                    self._stop_timer(record)

    def _expect(self, record: Record, listener: Listener) -> None:
        def on_request_over(request: asyncio.Task[object]) -> None:
            record.request = None
            if record.state is State.EXPECTED and record.timer and not request.cancelled():  # or the executor runs on
                self._set_timer(record, _LINGER_SECONDS)

        record.state = State.EXPECTED
        record.orphaned_listeners = (*{*record.orphaned_listeners, listener},)
        self._set_timer(record, _EXPECTED_SECONDS)
        if request := asyncio.current_task():
            request.add_done_callback(on_request_over, context=contextvars.Context())
            record.request = request, on_request_over

    def _on_timer(self, record: Record) -> None:
        self._stop_timer(record)
        if record.untold_status:
            self._announce(record, record.untold_status)
        orphaned, record.orphaned_listeners = record.orphaned_listeners, ()
        for listener in orphaned:
            listener.end(record.id)

    def _announce(self, record: Record, message: TaskStatusUpdateEvent) -> None:
        now, events = asyncio.get_running_loop().time(), []
        if record.saved_artifacts and (
            record.saves_untold > 1 or record.told_artifacts not in (None, record.saved_artifacts)
        ):
            events.append(placeholder(new_event_id(), now))
        event = freeze(message, now, recoverable=True)
        events.append(event._replace(maybe_repeated=event.final))
        self._tell(record, message, event)
        record.told_status = _status_hash(message)
        for listener in {listener.callbacks: listener for listener in reversed(self.listeners)}.values():
            for each in events:
                self._publish(record, listener, each)

    def _tell(self, record: Record, message: PushNotificationEvent, event: Event) -> None:
        """The way out of SAVED."""
        if record.timer:
            self._stop_timer(record)
            record.orphaned_listeners = ()
        if not isinstance(message, TaskArtifactUpdateEvent):
            record.told_state = message.status.state
        record.state = State.ENDED if record.told_state in TERMINAL_TASK_STATES else State.TOLD
        record.told_artifacts, record.saves_untold, record.untold_status = record.saved_artifacts, 0, None
        record.last_event, record.barrier = event.id, max(record.barrier, record.last_interruption)
        if event.kind is Kind.INTERRUPTION:
            record.last_interruption = event.id
        task, record.just_saved = record.just_saved, None
        for reader in record.readers:
            if not reader.done():
                reader.set_result(Snapshot(task, event.id, record.barrier) if task else None)

    def _publish(self, record: Record, listener: Listener, event: Event) -> bool:
        if listener not in record.busy_listeners:
            record.busy_listeners += (listener,)
            self._idle.pop(record.id, None)
            self._busy[record.id] = record
        return listener.publish(record, event)

    def _record(self, task_id: str) -> Record:
        if record := self._busy.get(task_id):
            return record
        if record := self._idle.get(task_id):
            self._idle.move_to_end(task_id)
        else:
            self._rest(record := Record(task_id))
        return record

    def _rest(self, record: Record) -> None:
        self._idle[record.id] = record
        if len(self._idle) > IDLE_TASKS and (oldest := self._idle.popitem(last=False)[1]).timer:
            self._on_timer(oldest)

    def _set_timer(self, record: Record, seconds: float) -> None:
        self._stop_timer(record)
        loop = asyncio.get_running_loop()
        record.timer = loop.call_later(seconds, self._on_timer, record, context=contextvars.Context())

    def _stop_timer(self, record: Record) -> None:
        if record.timer:
            record.timer.cancel()
        if record.request:
            request, on_request_over = record.request
            request.remove_done_callback(on_request_over)
        record.timer = record.request = None


def _status_hash(message: PushNotificationEvent) -> int | None:
    if isinstance(message, TaskArtifactUpdateEvent):
        return None
    return hash(message.status.SerializeToString(deterministic=True))
