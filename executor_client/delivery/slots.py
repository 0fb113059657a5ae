"""Who may make an attempt now. Its methods return what is to be done, and call nobody.

1. A free slot goes to the waiting caller that holds the fewest.
2. A caller's tasks take turns. Those that hold no slot go first, and among them ends and interruptions.
3. An attempt may hang for 15 s. So a caller's further slots go to hosts that are not known to be prompt only while one
   is left for those that are, and to slow hosts only while another is left for new ones.
4. A prompt host may start to hang. So once a caller has waited for most of a second, a first attempt of a caller that
   holds two more is cut short, as if it had timed out.

Invariants: at most `size` slots are held, and at most four by one task. A retry counts as not prompt and is never cut
short, so retries never give one caller every slot. A hostname earns no share.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import count

from executor_client.core.callbacks import CallerId, Key
from executor_client.core.limits import CONCURRENCY_PER_TASK

_SLOW_SECONDS = 2
_TAKE_BACK_SECONDS = 0.7
_HEAD_START_SECONDS = 30  # finite, so that progress does not wait for ever
_SETBACK = 4  # times the length of an attempt: the task's other callbacks go that much later
_PACES_REMEMBERED = 4096


class Pace(IntEnum):
    """How long the caller's last attempt at the host took, whatever came of it."""

    PROMPT = 0
    UNKNOWN = 1
    SLOW = 2


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """A callback's wish for a slot, and then its hold on one."""

    key: Key
    host: str
    is_urgent: bool
    is_spared: bool
    """Its attempt is a retry, or the only one."""
    since: float
    """When it began to wait, or got its slot."""
    place: float
    """Its order among the caller's: the time from which it, or else its task, has been without a slot."""
    pace: Pace = Pace.UNKNOWN
    seconds: float | None = None
    """How long its request took, if it made one."""
    ticket: int = 0
    """Of its entry in a heap, if it has one. Its other entries are stale."""


@dataclass(slots=True, eq=False, repr=False)
class _Caller:
    held: int = 0
    waiting: int = 0
    turn: int = 0
    heaps: tuple[list[tuple[float, int, Claim]], ...] = field(default_factory=lambda: ([], [], []))
    """One for each pace."""
    beside: dict[str, list[Claim]] = field(default_factory=dict)
    """The claims of tasks that hold a slot."""


class Slots:
    def __init__(self, size: int) -> None:
        self._size = size
        self._reserve = max(1, size // 8)
        self._holders: dict[Claim, None] = {}
        self._by_task: Counter[str] = Counter()
        self._by_pace = [0] * len(Pace)
        self._callers: dict[CallerId, _Caller] = {}
        self._holding: dict[_Caller, None] = {}
        self._empty_handed: OrderedDict[_Caller, None] = OrderedDict()
        self._set_aside: dict[str, dict[_Caller, None]] = {}
        self._paces: OrderedDict[Hashable, Pace] = OrderedDict()
        self._tickets = count(1)

    @property
    def is_contested(self) -> bool:
        return len(self._callers) > 1

    def has_waiting(self, caller: CallerId) -> bool:
        return caller in self._callers and self._callers[caller].waiting > 0

    def keep_none_free(self) -> None:
        self._reserve = 0

    def enter(self, claim: Claim) -> None:
        caller = self._callers.get(claim.key.caller) or self._callers.setdefault(claim.key.caller, _Caller())
        caller.waiting += 1
        self._sort_in(caller, claim)
        if not caller.held:
            self._empty_handed[caller] = None

    def hasten(self, claim: Claim) -> None:
        if not claim.is_urgent:
            claim.is_urgent = True
            if claim.ticket:
                self._sort_in(self._callers[claim.key.caller], claim)

    def grant(self) -> Iterator[Claim]:
        """The claims that get a slot now. Each must be released."""
        while len(self._holders) < self._size and (claim := self._next()):
            caller = self._callers[claim.key.caller]
            if not claim.ticket:
                caller.beside[claim.key.task_id].remove(claim)
            claim.ticket, caller.waiting, caller.turn = 0, caller.waiting - 1, next(self._tickets)
            self._holders[claim] = self._holding[caller] = None
            self._empty_handed.pop(caller, None)
            self._count(caller, claim, +1)
            yield claim

    def release(self, claim: Claim, now: float) -> None:
        caller, task_id = self._callers[claim.key.caller], claim.key.task_id
        del self._holders[claim]
        self._count(caller, claim, -1)
        if (seconds := claim.seconds) is not None:
            self._remember(claim, Pace.SLOW if seconds >= _SLOW_SECONDS else Pace.PROMPT)
        if not self._by_task[task_id]:
            del self._by_task[task_id]
            for each in self._set_aside.pop(task_id, ()):
                for other in each.beside.pop(task_id):
                    other.place = now + _SETBACK * min(seconds or 0, _HEAD_START_SECONDS)
                    self._sort_in(each, other)
        if not caller.held:
            del self._holding[caller]
            if caller.waiting:
                self._empty_handed[caller] = None
            else:
                del self._callers[claim.key.caller]

    def to_cut_short(self, under_way: Iterable[Claim], now: float) -> Claim | None:
        overdue = [each for each in under_way if not each.is_spared and now - each.since >= _TAKE_BACK_SECONDS]
        overdue.sort(key=lambda holder: (-self._callers[holder.key.caller].held, holder.since))
        for caller in self._in_order() if overdue else ():
            for waiter in self._heads(caller) + [claims[0] for claims in caller.beside.values() if claims]:
                is_full = self._by_task[waiter.key.task_id] >= CONCURRENCY_PER_TASK
                if now - waiter.since < _TAKE_BACK_SECONDS or not self._leaves_room(caller, waiter, freed=1):
                    continue
                for holder in overdue:
                    holds_more = self._callers[holder.key.caller].held >= caller.held + 2
                    if holds_more and (not is_full or holder.key.task_id == waiter.key.task_id):
                        return holder
        return None

    def _next(self) -> Claim | None:
        for caller in self._in_order():
            for claim in self._heads(caller):
                if self._leaves_room(caller, claim):
                    return claim
            for task_id in sorted(caller.beside, key=self._by_task.__getitem__):
                for claim in caller.beside[task_id] if self._by_task[task_id] < CONCURRENCY_PER_TASK else ():
                    claim.pace = self._pace(claim)
                    if self._leaves_room(caller, claim):
                        return claim
        return None

    def _in_order(self) -> Iterator[_Caller]:
        """The callers that wait."""
        yield from self._empty_handed
        yield from sorted((each for each in self._holding if each.waiting), key=lambda each: (each.held, each.turn))

    def _heads(self, caller: _Caller) -> list[Claim]:
        """The first claim of each pace, in order. A claim's pace is brought up to date when it gets there."""
        heaps = caller.heaps
        while heap := next((heap for heap in heaps if heap and self._is_misplaced(heap[0])), None):
            _, ticket, claim = heapq.heappop(heap)
            if ticket == claim.ticket:
                self._sort_in(caller, claim)
        return [entry[2] for entry in sorted([heap[0] for heap in heaps if heap])]

    def _is_misplaced(self, entry: tuple[float, int, Claim]) -> bool:
        _, ticket, claim = entry
        return ticket != claim.ticket or claim.key.task_id in self._by_task or self._pace(claim) is not claim.pace

    def _sort_in(self, caller: _Caller, claim: Claim) -> None:
        claim.pace, task_id = self._pace(claim), claim.key.task_id
        if task_id in self._by_task:
            claim.ticket = 0
            caller.beside.setdefault(task_id, []).append(claim)
            self._set_aside.setdefault(task_id, {})[caller] = None
        else:
            claim.ticket, place = next(self._tickets), claim.place - _HEAD_START_SECONDS * claim.is_urgent
            heapq.heappush(caller.heaps[claim.pace], (place, claim.ticket, claim))

    def _leaves_room(self, caller: _Caller, claim: Claim, freed: int = 0) -> bool:
        if claim.pace is Pace.PROMPT or not caller.held:
            return True
        _, unknown, slow = self._by_pace
        most = self._size - self._reserve
        return unknown + slow - freed < most and (claim.pace is Pace.UNKNOWN or slow < most - self._reserve)

    def _count(self, caller: _Caller, claim: Claim, change: int) -> None:
        caller.held += change
        self._by_task[claim.key.task_id] += change
        self._by_pace[claim.pace] += change

    def _pace(self, claim: Claim) -> Pace:
        """A task with a slow host has its others count as one step slower, so that naming more gains it nothing."""
        key = claim.key
        pace = self._paces.get((key.owner, key.instance, claim.host), Pace.UNKNOWN)
        if key.task_id in self._paces:
            return Pace.SLOW if pace else Pace.UNKNOWN
        return Pace.UNKNOWN if claim.is_spared and not pace else pace

    def _remember(self, claim: Claim, pace: Pace) -> None:
        key = claim.key
        host = key.owner, key.instance, claim.host
        if self._paces.get(host):
            self._paces.pop(key.task_id, None)
        for name in (host, key.task_id) if pace else (host,):
            self._paces[name] = pace
            self._paces.move_to_end(name)
            if len(self._paces) > _PACES_REMEMBERED:
                self._paces.popitem(last=False)
