"""Who pays when there is too much: the heaviest caller, from its heaviest queue, oldest first."""

import heapq
from collections import defaultdict, deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from executor_client.delivery.events import Event

T = TypeVar("T")

CROWDED = 3 / 4  # of a bound: from here on, receivers catch up and publishers wait


def after_shedding(bound: int) -> int:
    """A little under the bound, so that the search for what goes is not repeated for each event."""
    return bound - bound // 16


def oldest_first(events: Sequence[Event], in_use: Container[int], count: int, size: int) -> list[Event]:
    """The progress of one queue that must go, to be rid of this many events and bytes."""
    going = []
    for event in events:
        if count <= 0 and size <= 0:
            break
        if not event.must_deliver and event.position not in in_use:
            going.append(event)
            count, size = count - 1, size - event.size
    return going


def heaviest_first(queues: Iterable[tuple[Hashable, Sequence[tuple[int, T]]]]) -> Iterator[T]:
    """Each queue is its caller, and its items with their sizes in the order in which they may go."""
    by_caller: defaultdict[Hashable, list[tuple[int, int, deque[tuple[int, T]]]]] = defaultdict(list)
    for number, (caller, items) in enumerate(queues):
        if items:
            heapq.heappush(by_caller[caller], (-sum(size for size, _ in items), number, deque(items)))
    callers = [(sum(each[0] for each in own), number, own) for number, own in enumerate(by_caller.values())]
    heapq.heapify(callers)
    while callers:
        caller_weight, caller_number, own = heapq.heappop(callers)
        weight, number, left = heapq.heappop(own)
        size, item = left.popleft()
        yield item
        if left:
            heapq.heappush(own, (weight + size, number, left))
        if own:
            heapq.heappush(callers, (caller_weight + size, caller_number, own))
