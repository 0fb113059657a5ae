"""The composer that understands A2A events: it picks the callback's protocol, runs plugins, and learns from answers."""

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
from executor_client.delivery.events import Event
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

    def wants_latest_only(self, callback: Callback) -> bool:
        return callback.version == PROTOCOL_VERSION_0_3

    async def compose(
        self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool
    ) -> Parcel:
        given = self._snapshots, self._sender.tracker.find(callback.key.task_id), events, receiver, self._max_bytes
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
