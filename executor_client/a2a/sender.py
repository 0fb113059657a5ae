"""The SDK's push sender: it hands each event to the tracker, and what the tracker publishes to the dispatcher."""

import asyncio
import contextvars
from collections.abc import Hashable
from dataclasses import dataclass, field

from a2a.plugins import PluginManager
from a2a.server.owner_resolver import OwnerResolver
from a2a.server.tasks import PushNotificationSender
from a2a.server.tasks.push_notification_sender import PushNotificationEvent

from executor_client.a2a.tracker import Record, State, Tracker
from executor_client.delivery.dispatcher import Dispatcher
from executor_client.delivery.events import CallerId, Event
from executor_client.report import log_bug


@dataclass(repr=False, eq=False)
class Sender(PushNotificationSender):
    _owner: OwnerResolver
    _plugins: PluginManager
    callbacks: Hashable
    dispatcher: Dispatcher = field(init=False)
    tracker: Tracker = field(default_factory=Tracker)
    """Its own until the guard is entered, and then that of the task store."""

    async def send_notification(self, task_id: str, event: PushNotificationEvent) -> None:
        has_work = self.tracker.on_pushed(self, task_id, event)
        if not (record := self.tracker.find(task_id)) or not record.busy_listeners:
            return
        if self._plugins.has_push_hooks:
            record.variables = contextvars.copy_context()
        if has_work:
            await asyncio.sleep(0)  # lets deliveries run beside an executor that never yields
            await self.dispatcher.wait_until_stored(task_id)
            if record.state is not State.ENDED:
                await self.dispatcher.wait_for_receivers(task_id, patient=record.barrier == record.last_event)

    def passes_over(self, task_id: str, event: Event) -> bool:
        return self.dispatcher.passes_over(task_id, event)

    def publish(self, record: Record, event: Event) -> bool:
        return self.dispatcher.publish(record.id, event, lambda: self._caller(record))

    def end(self, task_id: str) -> None:
        self.dispatcher.end(task_id)

    def _caller(self, record: Record) -> CallerId | None:
        try:
            return (self._owner(record.context), record.context.tenant) if record.context else None
        except Exception as error:
            log_bug("owner_resolver", error)
            return None
