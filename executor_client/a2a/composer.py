"""The composer that understands A2A events: it picks the callback's protocol, runs plugins, and learns from answers.

In memory, a request that needs the whole task reads it from the task store when its turn comes. A durable outbox may
give that turn to another replica, long after the task has moved on. There, the task is read as the event is stored,
and goes with it.
"""

import asyncio
import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from http import HTTPStatus

from a2a.utils.constants import PROTOCOL_VERSION_0_3

from executor_client.a2a import protocol_0_3
from executor_client.a2a.notes import Notes
from executor_client.a2a.plugins import PushHooks
from executor_client.a2a.protocol_1_0 import NextRequest
from executor_client.a2a.sender import Sender
from executor_client.a2a.snapshots import Snapshots
from executor_client.delivery.composer import Composer, Parcel, Post, Verdict
from executor_client.delivery.events import Event, Kind, until_kept
from executor_client.delivery.outbox import Receiver
from executor_client.headers import Headers
from executor_client.outcome import Outcome
from executor_client.store import Callback
from executor_client.transport.pinned import Reply


@dataclass(repr=False, eq=False)
class A2AComposer(Composer):
    _sender: Sender
    _snapshots: Snapshots
    _hooks: PushHooks
    _max_bytes: int
    _is_durable: bool

    encoding = "a2a-sdk 1"

    def wants_latest_only(self, callback: Callback) -> bool:
        return callback.version == PROTOCOL_VERSION_0_3

    async def pack(self, callback: Callback, events: Sequence[Event]) -> Sequence[Event]:
        is_0_3, last = callback.version == PROTOCOL_VERSION_0_3, events[-1]
        wanting = {event.id for event in events if event.is_kept}
        if is_0_3 or any(event.is_placeholder for event in events):
            wanting.add(last.id)
        wanting -= {event.id for event in events if event.task or (event.kind is Kind.TASK and event.body)}
        if not wanting or not (
            snapshot := await self._snapshots.needed(self._sender.tracker.find(callback.key.task_id))
        ):
            return events
        if not is_0_3:  # whose receivers append chunks, so the task must hold none that comes later
            wanting &= {snapshot.through}
        task = snapshot.task.SerializeToString()
        return [event._replace(task=task) if event.id in wanting else event for event in events]

    async def compose(
        self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool
    ) -> Parcel:
        record = None if self._is_durable else self._sender.tracker.find(callback.key.task_id)
        if self._is_durable and (catching_up or receiver.has_gaps or events[0].is_placeholder):
            events = _until_last_task(events)
        given = self._snapshots, record, events, receiver, self._max_bytes
        has_plugins = self._hooks.plugins.has_push_hooks
        if callback.version == PROTOCOL_VERSION_0_3:
            return await protocol_0_3.compose(*given, has_plugins=has_plugins)
        return await NextRequest(*given, has_plugins).compose(catching_up=catching_up)

    async def send(self, callback: Callback, parcel: Parcel, headers: Headers, post: Post) -> Reply:
        if not self._hooks.plugins.has_push_hooks:
            return await post(headers, parcel.body or b"")
        # As with the SDK's sender, plugins see the context variables of the task's request, such as its trace.
        record = self._sender.tracker.find(callback.key.task_id)
        variables = record.variables.copy() if record and record.variables else contextvars.Context()
        sending = self._hooks.send(callback, parcel.notes, headers, parcel.body or b"", post)
        return await asyncio.create_task(sending, context=variables)

    def conclude(self, parcel: Parcel, category: StrEnum, status: int | None) -> Verdict:
        notes: Notes = parcel.notes
        if category in (Outcome.DELIVERED, Outcome.SKIPPED):
            return Verdict(notes.if_delivered)
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and notes.if_too_large:
            return Verdict(notes.if_too_large, send_differently=True)
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY) and notes.if_not_understood:
            return Verdict(notes.if_not_understood, send_differently=True)
        if category in (Outcome.PLUGIN_FAILED, Outcome.INVALID_HEADER):  # what a plugin stopped is not sent again
            return Verdict(notes.if_delivered._replace(knows_through=parcel.receiver.knows_through))
        return Verdict(notes.if_lost)

    def on_idle(self, task_id: str) -> None:
        self._sender.tracker.on_idle(self._sender, task_id)


def _until_last_task(events: Sequence[Event]) -> Sequence[Event]:
    """As far as a task that was stored with one of them can stand for them."""
    events = until_kept(events)
    return next((events[:end] for end in range(len(events), 0, -1) if events[end - 1].task), events)
