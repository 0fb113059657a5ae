"""The queues that this process has leased, and how many it may lease.

Invariants: memory does not grow with the backlog. Holds are bounded in number, for the process and for each caller,
and share one allowance for their windows.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping

from executor_client.delivery.outbox import Addition, Observer
from executor_client.limits import MIB, Limits
from executor_client.sql.outbox.encoding import read_bookmark
from executor_client.sql.outbox.hold import WINDOW_EVENTS, Hold, size_of
from executor_client.sql.outbox.round import Held, Result, Save
from executor_client.sql.outbox.transaction import Queue
from executor_client.store import Key

MOST_HOLDS = 8192
MOST_HOLDS_PER_CALLER = 2048
_MOST_WINDOW_BYTES = MIB


class Holds:
    def __init__(self, observer: Observer, limits: Limits) -> None:
        self._observer = observer
        self._allowance = limits.queue_bytes // 4
        self._per_caller: Counter[str] = Counter()
        self.by_id: dict[bytes, Hold] = {}
        self.by_key: dict[Key, Hold] = {}

    @property
    def window_bytes(self) -> int:
        return min(_MOST_WINDOW_BYTES, self._allowance // max(1, len(self.by_id)))

    def has_room_for(self, caller: str) -> bool:
        return len(self.by_id) < MOST_HOLDS and self._per_caller[caller] < MOST_HOLDS_PER_CALLER

    def full_callers(self) -> list[str]:
        return [caller for caller, held in self._per_caller.items() if held >= MOST_HOLDS_PER_CALLER]

    def apply(self, result: Result, saves: Mapping[bytes, Save], additions: Mapping[bytes, Addition]) -> None:
        """A round has been committed."""
        for save in saves.values():
            del save.hold.failures[: len(save.failures)]
            if save.hold.id not in result.held:
                self._remove(save.hold)
            elif save.leaving and save.hold.leaving is save.leaving:  # but more has come for it
                save.hold.leaving = None
        for queue_id, held in result.held.items():
            if held.newly_leased:
                if queue_id in saves:  # the lease ran out, and another process has had it since
                    self._remove(saves[queue_id].hold)
                self._add(held.newly_leased, held)
            hold = self.by_id[queue_id]
            hold.callback, hold.sealed_callback = held.callback, held.sealed_callback
            appended = result.appended.get(queue_id, [])
            for event in appended:
                hold.usual_size = (3 * hold.usual_size + size_of(event)) // 4 if hold.usual_size else size_of(event)
                has_room = hold.size + size_of(event) <= self.window_bytes and len(hold.window) < WINDOW_EVENTS
                if has_room and event.id == hold.loaded_through + 1:
                    hold.append(event, latest_only=additions[queue_id].latest_only)
            hold.let_go(result.shed.get(queue_id, ()))
            is_urgent = bool(appended) and appended[-1].is_kept
            has_grown = held.last_position > hold.announced_through
            hold.last_position, hold.dropped = max(hold.last_position, held.last_position), held.dropped
            if has_grown and not hold.leaving and not hold.is_empty:
                hold.announced_through = held.last_position
                self._observer.on_owed(hold.callback, urgent=is_urgent)
        for loss in result.losses:
            self._observer.on_lost(*loss)

    def _add(self, queue: Queue, held: Held) -> None:
        now = asyncio.get_running_loop().time()
        progress, done, delivered_through = read_bookmark(queue.progress)
        hold = self.by_id[queue.id] = self.by_key[held.callback.key] = Hold(
            queue.id,
            queue.caller,
            held.callback,
            held.sealed_callback,
            progress,
            set(done),
            delivered_through,
            done_through=queue.done_through,
            loaded_through=queue.done_through,
            taken_at=now,
            used_at=now,
            tidied_at=now,
        )
        self._per_caller[hold.caller] += 1

    def _remove(self, hold: Hold) -> None:
        del self.by_id[hold.id], self.by_key[hold.callback.key]
        self._per_caller[hold.caller] -= 1
        if not self._per_caller[hold.caller]:
            del self._per_caller[hold.caller]
