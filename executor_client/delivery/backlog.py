"""The events that wait in a process's memory, and the bounds on them.

Progress is bounded by `queue_events` for each key, and by `queue_bytes` in all. With ends and interruptions, all is
bounded by MAX_FINAL_BYTES.

Invariants: a key's events keep their order. A body or a task that several keys share counts once. An event that is
being sent stays.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from executor_client.core.callbacks import CallerId, Key
from executor_client.core.limits import MAX_FINAL_BYTES, Limits
from executor_client.delivery.events import Event
from executor_client.delivery.shedding import CROWDED, after_shedding, heaviest_first, oldest_first

# Our own bookkeeping, so that empty events are bounded too.
_EVENT_BYTES = 192
_KEY_BYTES = 1280


@dataclass(slots=True, repr=False)
class _Waiting:
    caller: CallerId
    events: dict[int, Event] = field(default_factory=dict)
    """By position."""
    size: int = 0
    in_use: Collection[int] = ()


class Backlog:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._keys: dict[Key, _Waiting] = {}
        self._sharers: Counter[tuple[int, int]] = Counter()
        self._callers: dict[CallerId, int] = {}
        self.events = self.size = self._progress_size = 0

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._keys])

    def of(self, key: Key) -> Collection[Event]:
        return self._keys[key].events.values() if key in self._keys else ()

    def last(self, key: Key) -> Event | None:
        return next(reversed(self._keys[key].events.values())) if key in self._keys else None

    def replace(self, key: Key, event: Event) -> None:
        """With one of the same position and contents."""
        self._keys[key].events[event.position] = event

    def add(self, key: Key, caller: CallerId, event: Event) -> None:
        """The bounds are left to `shed`."""
        if not (waiting := self._keys.get(key)):
            waiting = self._keys[key] = _Waiting(caller)
            self.size += _KEY_BYTES
        waiting.events[event.position] = event
        self._count(waiting, event, +1)

    def remove(self, key: Key, events: Iterable[Event]) -> None:
        if not (waiting := self._keys.get(key)):
            return
        for event in events:
            if held := waiting.events.pop(event.position, None):
                self._count(waiting, held, -1)
        if not waiting.events:
            del self._keys[key]
            self.size -= _KEY_BYTES

    def pop(self, key: Key) -> Sequence[Event]:
        self.remove(key, events := [*self.of(key)])
        return events

    def protect(self, key: Key, positions: Collection[int]) -> None:
        """These are being sent, in place of any others."""
        if waiting := self._keys.get(key):
            waiting.in_use = positions

    def shed(self, grown: Key, spared: Collection[int] = ()) -> Iterator[tuple[Key, Event]]:
        """Remove what is over a bound, now that this key has grown. Its `spared` go only for the bounds in all."""
        if len(events := self.of(grown)) > self._limits.queue_events:
            excess, in_use = len(events) - after_shedding(self._limits.queue_events), self._keys[grown].in_use
            for event in oldest_first([*events], {*in_use, *spared}, excess, 0):
                self.remove(grown, [event])
                yield grown, event
        if self._progress_size > self._limits.queue_bytes:
            for key, event in self._heaviest_first(any_kind=False):
                self.remove(key, [event])
                yield key, event
                if self._progress_size <= after_shedding(self._limits.queue_bytes):
                    break
        if self.size > MAX_FINAL_BYTES:
            for key, event in self._heaviest_first(any_kind=True):
                self.remove(key, [event])
                yield key, event
                if self.size <= after_shedding(MAX_FINAL_BYTES):
                    break

    def is_long(self, key: Key) -> bool:
        return len(self.of(key)) >= CROWDED * self._limits.queue_events

    def is_heavy(self, caller: CallerId, size: int = 0, stuck: Iterable[Key] = ()) -> bool:
        """Whether memory is short with this much more, and the caller holds its share, mostly outside `stuck`."""
        crowded, own = CROWDED * self._limits.queue_bytes, self._callers.get(caller, 0)
        if self._progress_size + size < crowded and self.size + size < CROWDED * MAX_FINAL_BYTES:
            return False
        standing = sum(self._keys[key].size for key in stuck if key.caller == caller and key in self._keys)
        return (own + size) * len(self._callers) >= crowded and 2 * standing < own

    def _heaviest_first(self, *, any_kind: bool) -> Iterator[tuple[Key, Event]]:
        def may_go(key: Key, waiting: _Waiting) -> list[tuple[int, tuple[Key, Event]]]:
            events = (event for event in waiting.events.values() if any_kind or not event.must_deliver)
            in_order = sorted(events, key=lambda event: event.must_deliver)
            return [(each.size + _EVENT_BYTES, (key, each)) for each in in_order if each.position not in waiting.in_use]

        return heaviest_first([(waiting.caller, may_go(key, waiting)) for key, waiting in self._keys.items()])

    def _count(self, waiting: _Waiting, event: Event, sign: int) -> None:
        size = _EVENT_BYTES + self._share(event, event.body, event.size - len(event.task), sign)
        if event.task:
            size += self._share(event, event.task, len(event.task), sign)
        self.events += sign
        self.size += sign * size
        if not event.must_deliver:
            self._progress_size += sign * size
        weight = sign * (event.size + _EVENT_BYTES)
        waiting.size += weight
        if own := self._callers.pop(waiting.caller, 0) + weight:
            self._callers[waiting.caller] = own

    def _share(self, event: Event, contents: bytes, size: int, sign: int) -> int:
        """The size for the first event to hold these contents and for the last to let them go, and otherwise 0."""
        name = event.id, id(contents)
        before = self._sharers.pop(name, 0)
        if after := before + sign:
            self._sharers[name] = after
        return 0 if before and after else size
