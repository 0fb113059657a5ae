"""The events that wait in a process's memory, the bounds on them, and who pays when there is too much.

Progress is bounded by `queue_events` for each queue, and by `queue_bytes` in all. With ends and interruptions, all is
bounded by MAX_FINAL_BYTES.

Invariants: a body or a task that several queues share counts once. An event that is being sent stays.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from executor_client.core.callbacks import Callback, CallerId
from executor_client.core.limits import MAX_FINAL_BYTES, Limits
from executor_client.delivery.events import Event
from executor_client.delivery.queue import CROWDED, Queue, after_shedding

T = TypeVar("T")

# Our own bookkeeping, so that empty events are bounded too.
_EVENT_BYTES = 192
_QUEUE_BYTES = 1280


class MemoryQueue(Queue):
    __slots__ = ("backlog",)

    def __init__(self, callback: Callback, backlog: "Backlog") -> None:
        super().__init__(callback)
        self.backlog = backlog

    def add(self, event: Event, now: float) -> None:
        super().add(event, now)
        self.backlog.count(self, event, +1)

    def remove(self, event: Event) -> None:
        super().remove(event)
        self.backlog.count(self, event, -1)


class Backlog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.queues: dict[Queue, CallerId] = {}
        """Those that hold events, and who is charged for them."""
        self._sharers: dict[tuple[int, int], int] = {}
        self._callers: dict[CallerId, int] = {}
        self.events = self._progress_size = self._events_size = 0

    @property
    def size(self) -> int:
        return self._events_size + _QUEUE_BYTES * len(self.queues)

    def count(self, queue: Queue, event: Event, sign: int) -> None:
        size = _EVENT_BYTES + self._share(event, event.body, event.size - len(event.task), sign)
        if event.task:
            size += self._share(event, event.task, len(event.task), sign)
        self.events += sign
        self._events_size += sign * size
        if not event.must_deliver:
            self._progress_size += sign * size
        caller = self.queues.setdefault(queue, queue.callback.key.caller) if queue.waiting else self.queues.pop(queue)
        if own := self._callers.pop(caller, 0) + sign * (event.size + _EVENT_BYTES):
            self._callers[caller] = own

    def shed(self, grown: Queue, now: float) -> Iterable[Queue]:
        """Drop what is over a bound, now that this queue has grown. Return it, and those that have paid."""
        changed = {grown: None}
        if grown.waiting > self._limits.queue_events:
            grown.trim(now, self._limits.queue_events)
        for any_kind, bound in ((False, self._limits.queue_bytes), (True, MAX_FINAL_BYTES)):
            if (self.size if any_kind else self._progress_size) <= bound:
                continue
            for queue, event in heaviest_first(self._expendable(any_kind=any_kind), math.inf):
                queue.drop(event, now)
                changed[queue] = None
                if (self.size if any_kind else self._progress_size) <= after_shedding(bound):
                    break
        return changed

    def is_crowded(self, queue: Queue, size: int = 0, stuck: Iterable[Queue] = ()) -> bool:
        """Whether it is long, or else memory is short and its caller holds its share, mostly outside `stuck`."""
        if queue.waiting >= CROWDED * self._limits.queue_events:
            return True
        crowded = CROWDED * self._limits.queue_bytes
        if self._progress_size + size < crowded and self.size + size < CROWDED * MAX_FINAL_BYTES:
            return False
        own = self._callers.get(caller := queue.callback.key.caller, 0)
        standing = sum(each.size + _EVENT_BYTES * each.waiting for each in stuck if self.queues.get(each) == caller)
        return (own + size) * len(self._callers) >= crowded and 2 * standing < own

    def _expendable(self, *, any_kind: bool) -> Iterator[tuple[CallerId, list[tuple[int, tuple[Queue, Event]]]]]:
        for queue, caller in self.queues.items():
            events = (event for event in queue.expendable() if any_kind or not event.must_deliver)
            yield caller, [(event.size + _EVENT_BYTES, (queue, event)) for event in events]

    def _share(self, event: Event, contents: bytes, size: int, sign: int) -> int:
        """The size for the first event to hold these contents and for the last to let them go, and otherwise 0."""
        name = event.id, id(contents)
        before = self._sharers.pop(name, 0)
        if after := before + sign:
            self._sharers[name] = after
        return 0 if before and after else size


def heaviest_first(
    queues: Iterable[tuple[Hashable, Sequence[tuple[int, T]]]], excess: float, most_each: float = math.inf
) -> Iterator[T]:
    """What must go, to be rid of `excess` and to leave no caller more than `most_each`.

    Each queue is its caller, and its items with their sizes in the order in which they may go. The heaviest caller
    pays, from its heaviest queue.
    """
    by_caller: defaultdict[Hashable, list[tuple[int, int, deque[tuple[int, T]]]]] = defaultdict(list)
    for number, (caller, items) in enumerate(queues):
        if items:
            heapq.heappush(by_caller[caller], (-sum(size for size, _ in items), number, deque(items)))
    callers = [(sum(each[0] for each in own), number, own) for number, own in enumerate(by_caller.values())]
    heapq.heapify(callers)
    while callers and (excess > 0 or -callers[0][0] > most_each):
        caller_weight, caller_number, own = heapq.heappop(callers)
        weight, number, left = heapq.heappop(own)
        size, item = left.popleft()
        excess -= size
        yield item
        if left:
            heapq.heappush(own, (weight + size, number, left))
        if own:
            heapq.heappush(callers, (caller_weight + size, caller_number, own))
