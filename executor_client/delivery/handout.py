"""Moves a task's inbox to the outbox: asks the store who is registered, and gives each callback its share.

A callback gets the events that were published after it was registered. If the task already had content by then, it
first gets a placeholder, for which the composer sends the task as it stands.

Invariant: if the store fails, the inbox stays as it was, and the same call can be made again.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from executor_client.delivery.backlog import Budget
from executor_client.delivery.composer import Composer
from executor_client.delivery.events import Event, Kind, placeholder
from executor_client.delivery.outbox import Addition, Observer, Outbox
from executor_client.delivery.task import TaskDelivery
from executor_client.outcome import Outcome
from executor_client.report import log_bug
from executor_client.store import Callback, CallbackStore

UNWATCHED_SECONDS = 1


@dataclass(repr=False)
class Handout:
    _store: CallbackStore
    _outbox: Outbox
    _composer: Composer
    _budget: Budget
    _observer: Observer

    async def empty_inbox(self, task: TaskDelivery) -> None:
        # Events that come during the read wait for the next, which sees whatever was registered before them.
        last_id = next(reversed(task.inbox.events))
        task.may_have_callbacks, expected = False, task.may_have_callbacks
        try:
            callbacks = await self._store.list(task.id)
        except BaseException:
            task.may_have_callbacks |= expected
            raise
        task.may_have_callbacks |= bool(callbacks)
        task.next_read = asyncio.get_running_loop().time() + UNWATCHED_SECONDS
        events = [event for event in task.inbox.events.values() if event.id <= last_id]
        ids = task.inbox.in_use = {event.id: None for event in events}
        dropped = task.inbox.dropped
        try:
            await self._hand_out(task, events, callbacks)
        finally:
            task.inbox.in_use = ()
        task.inbox.remove(ids)
        task.inbox.dropped -= dropped
        task.last_content = _last_content(events) or task.last_content
        if task.renders:
            task.renders = {each: render for each, render in task.renders.items() if each not in ids}
        if task.registered_after and not task.inbox.events:
            task.registered_after = None
        self._budget.enforce()

    async def _hand_out(self, task: TaskDelivery, events: list[Event], callbacks: Sequence[Callback]) -> None:
        if task.callbacks and (keys := {callback.key for callback in callbacks}) != set(task.callbacks):
            for deleted in [key for key in task.callbacks if key not in keys and key not in task.lanes]:
                self._outbox.forget(deleted)
                task.callbacks = tuple(key for key in task.callbacks if key != deleted)
        if callbacks and not task.callbacks:
            self._budget.transfer(task.account, (callbacks[0].key.owner, callbacks[0].key.instance))
        rendered: dict[str, list[tuple[Event, Outcome | None]]] = {}
        additions, losses = [], []
        for callback in callbacks:
            key, dropped, theirs = callback.key, task.inbox.dropped, []
            first_id = task.registered_after.get(key, 0) if task.registered_after else 0
            is_new = key not in task.callbacks or (first_id and key not in task.lanes)
            if is_new and (missed := _last_content([e for e in events if e.id < first_id]) or task.last_content):
                theirs.append(placeholder(missed, asyncio.get_running_loop().time()))
            if callback.version not in rendered:
                rendered[callback.version] = [self._with_body(task, event, callback.version) for event in events]
            for event, problem in rendered[callback.version]:
                if problem:
                    dropped += 1
                    losses.append((problem, key, event))
                elif event.id > first_id and not (event.maybe_repeated and callback.finished):
                    theirs.append(event)
                elif event.final:
                    theirs.clear()  # not even a placeholder: its end was told before
            packed = await self._packed(callback, theirs) if theirs and self._outbox.is_durable else theirs
            additions.append(Addition(callback, packed, dropped, self._composer.wants_latest_only(callback)))
        await self._outbox.add(additions)
        task.callbacks += tuple(callback.key for callback in callbacks if callback.key not in task.callbacks)
        for loss in losses:
            self._observer.on_lost(*loss)

    async def _packed(self, callback: Callback, events: list[Event]) -> Sequence[Event]:
        if len(events) > 1 and events[0].is_placeholder:  # under an old event's id, it would be taken for that event
            events[0] = events[0]._replace(id=events[1].id - 1)
        return await self._composer.pack(callback, events)

    def _with_body(self, task: TaskDelivery, event: Event, version: str) -> tuple[Event, Outcome | None]:
        if event.kind is not Kind.OPAQUE:
            return event, None
        if task.renders and event.id in task.renders:
            try:
                body = task.renders[event.id](version)
                event = event._replace(body=body, size=len(body))
            except Exception as error:
                log_bug("rendering an event", error)
                return event, Outcome.INTERNAL_ERROR
        return event, Outcome.PAYLOAD_TOO_LARGE if event.size > self._budget.limits.payload_bytes else None


def _last_content(events: Sequence[Event]) -> int:
    return next((event.id for event in reversed(events) if event.has_content and event.recoverable), 0)
