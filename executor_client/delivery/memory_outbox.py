"""The outbox of a single process.

Invariant: only `read` awaits, and before it looks at anything, so each method is atomic.
"""

from collections.abc import Callable, Sequence

from executor_client.delivery.backlog import Backlog
from executor_client.delivery.events import Event
from executor_client.delivery.outbox import Addition, Failure, Observer, Outbox, Owed, Progress
from executor_client.store import Callback, CallbackStore, Key

_NOT_STARTED = Progress()


class MemoryOutbox(Outbox):
    def __init__(self, store: CallbackStore, observer: Observer, new_backlog: Callable[[Key], Backlog]) -> None:
        self._store = store
        self._observer = observer
        self._new_backlog = new_backlog
        self._backlogs: dict[Key, Backlog] = {}
        self._progress: dict[Key, Progress] = {}

    async def add(self, additions: Sequence[Addition]) -> None:
        for callback, events, dropped, latest_only in additions:
            key = callback.key
            backlog = self._backlogs.get(key) or self._backlogs.setdefault(key, self._new_backlog(key))
            backlog.dropped += dropped
            known = self._progress.get(key, _NOT_STARTED).receiver.knows_through
            for event in events:
                if event.id > known:
                    backlog.add(_in_place_of_the_last(backlog, event) if latest_only else event)
            if events:
                self._observer.on_owed(callback, urgent=events[-1].is_kept)

    async def read(self, key: Key) -> Owed:
        return self._owed(key, await self._store.get(key))

    async def begin(self, key: Key, progress: Progress) -> bool:
        self._progress[key] = progress
        self._backlogs[key].in_use = frozenset(progress.in_use)
        return True

    def settle(
        self, key: Key, progress: Progress, done: Sequence[int], failure: Failure | None = None
    ) -> Sequence[Event]:
        self._progress[key] = progress
        backlog = self._backlogs[key]
        backlog.in_use = ()
        removed = backlog.remove(done)
        known = progress.receiver.knows_through
        if backlog.events and next(iter(backlog.events)) <= known:
            removed += backlog.remove([event_id for event_id in backlog.events if event_id <= known])
        return removed

    def forget(self, key: Key) -> Owed:
        owed = self._owed(key, None)
        self._progress.pop(key, None)
        if backlog := self._backlogs.pop(key, None):
            backlog.remove(list(backlog.events))
        return owed

    def _owed(self, key: Key, callback: Callback | None) -> Owed:
        if not (backlog := self._backlogs.get(key)):
            return Owed(callback)
        return Owed(callback, tuple(backlog.events.values()), self._progress.get(key, _NOT_STARTED), backlog.dropped)


def _in_place_of_the_last(backlog: Backlog, event: Event) -> Event:
    if backlog.events:
        last = backlog.events[next(reversed(backlog.events))]
        if not last.is_kept and last.id not in backlog.in_use:
            backlog.remove([last.id])
            return event._replace(published_at=last.published_at)
    return event
