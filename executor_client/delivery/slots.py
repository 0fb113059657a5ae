"""Who may make an attempt now. Its methods return what is to be done, and call nobody.

1. A free slot goes to the waiting caller that holds the fewest. Its ends and interruptions go first, and its tasks take
   turns.
2. An attempt may hang for 15 s. So a caller's further slots go to new hosts only while one is left for those that
   answer promptly, and to slow hosts only while another is left for new ones.
3. A caller that is alone may hold every slot. Once one that holds none has waited for most of a second, a first attempt
   of a caller that holds several is cut short, as if it had timed out.

Invariants: at most `size` slots are held, and at most four by one task. A retry counts as not prompt and is never cut
short, so retries never give one caller every slot. A hostname earns no share.
"""

import asyncio
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Any

from executor_client.core.callbacks import CallerId, Key
from executor_client.core.limits import CONCURRENCY_PER_TASK

_SLOW_SECONDS = 2
_PATIENCE_SECONDS = 0.7
_REMEMBERED = 4096
_TURN = attrgetter("turn")
_PROMPT, _NEW, _SLOW = range(3)  # how many reserves an attempt at such a host must leave


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """A callback's wish for a slot, and then its hold on one."""

    key: Key
    caller: CallerId
    host: str
    is_urgent: bool
    is_retry: bool
    since: float
    risk: int = _NEW
    turn: int = 0
    timeout: asyncio.Timeout | None = None
    """Of its request, while that may be cut short."""


class Slots:
    def __init__(self, size: int) -> None:
        self._size = size
        self.reserve = max(1, size // 8)
        self.claims: dict[Key, Claim] = {}
        self.waiting: OrderedDict[CallerId, dict[tuple[bool, int], list[Claim]]] = OrderedDict()
        """Each caller has a line for each urgency and risk, in the order of the turns."""
        self._holders: dict[Claim, None] = {}
        self._held: Counter[CallerId | str] = Counter()
        """By caller, and by task."""
        self._held_at_risk = [0, 0, 0]
        self._was_slow: OrderedDict[tuple[CallerId, str] | str, bool] = OrderedDict()
        """The last attempt at a caller's host, and the last for a task."""
        self._turns = count()
        self._claims_of_task: Counter[str] = Counter()

    def enter(self, claim: Claim) -> None:
        """If its callback has a claim already, that stays."""
        if not (earlier := self.claims.get(claim.key)):
            # A round later for each claim that its task has already, so that more callbacks gain a task nothing.
            claim.turn = next(self._turns) + self._claims_of_task[claim.key.task_id] * len(self.claims)
            self.claims[claim.key] = claim
            _add(self._claims_of_task, claim.key.task_id, +1)
            self._line_up(claim)
        elif claim.is_urgent and not earlier.is_urgent and earlier not in self._holders:
            self._leave_line(earlier)
            earlier.is_urgent = True
            self._line_up(earlier)

    def grant(self) -> Iterator[Claim]:
        """The claims that get a slot now. Each must be released."""
        while self.waiting and len(self._holders) < self._size and (claim := self._next()):
            self._leave_line(claim)
            if (risk := self._risk(claim)) > claim.risk:  # its host has turned out slow meanwhile
                claim.turn = next(self._turns) + len(self.claims)
                self._line_up(claim)
                continue
            claim.risk, self._holders[claim] = risk, None
            self._count(claim, +1)
            yield claim

    def release(self, claim: Claim, seconds: float | None) -> None:
        """`seconds` is how long its request took, if it made one."""
        del self._holders[claim], self.claims[claim.key]
        self._count(claim, -1)
        _add(self._claims_of_task, claim.key.task_id, -1)
        if seconds is not None:
            for name in ((claim.caller, claim.host), claim.key.task_id):
                self._was_slow[name] = seconds >= _SLOW_SECONDS
                self._was_slow.move_to_end(name)
                if len(self._was_slow) > _REMEMBERED:
                    self._was_slow.popitem(last=False)

    def starving(self) -> Claim | None:
        """The first that waits, of a caller that holds no slot."""
        lines = next((lines for caller, lines in self.waiting.items() if caller not in self._held), None)
        return min((line[0] for line in lines.values()), key=_order) if lines else None

    def to_cut_short(self, now: float) -> Claim | None:
        if not (waiter := self.starving()) or now - waiter.since < _PATIENCE_SECONDS:
            return None
        holders = [each for each in self._holders if each.timeout and self._held[each.caller] > 1]
        if self._held[task_id := waiter.key.task_id] >= CONCURRENCY_PER_TASK:
            holders = [each for each in holders if each.key.task_id == task_id]
        return max(holders, key=lambda each: self._held[each.caller], default=None)

    def _next(self) -> Claim | None:
        best, fewest = None, self._size
        for caller, lines in self.waiting.items():
            if (held := self._held[caller]) < fewest:
                heads = [self._head(line) for (_, risk), line in lines.items() if not held or self._has_room(risk)]
                if claim := min(filter(None, heads), key=_order, default=None):
                    best, fewest = claim, held
            if not fewest:
                break
        return best

    def _head(self, line: list[Claim]) -> Claim | None:
        """A task that holds no slot goes before one that does."""
        for most in (1, CONCURRENCY_PER_TASK):
            for claim in line:
                if self._held[claim.key.task_id] < most:
                    return claim
        return None

    def _has_room(self, risk: int) -> bool:
        (_, new, slow), most = self._held_at_risk, self._size - self.reserve
        return risk == _PROMPT or (new + slow < most and (risk == _NEW or slow < most - self.reserve))

    def _risk(self, claim: Claim) -> int:
        """A task that was slow has its hosts count as one step slower, so that naming more gains it nothing."""
        was_slow = self._was_slow.get((claim.caller, claim.host))
        risk = _SLOW if was_slow else _NEW if was_slow is None or claim.is_retry else _PROMPT
        return min(_SLOW, risk + self._was_slow.get(claim.key.task_id, False))

    def _line_up(self, claim: Claim) -> None:
        claim.risk, lines = self._risk(claim), self.waiting.setdefault(claim.caller, {})
        insort(lines.setdefault((claim.is_urgent, claim.risk), []), claim, key=_TURN)

    def _leave_line(self, claim: Claim) -> None:
        """Its caller goes to the back."""
        lines = self.waiting.pop(claim.caller)
        line = lines[name := (claim.is_urgent, claim.risk)]
        del line[line.index(claim, bisect_left(line, claim.turn, key=_TURN))]
        if not line:
            del lines[name]
        if lines:
            self.waiting[claim.caller] = lines

    def _count(self, claim: Claim, change: int) -> None:
        _add(self._held, claim.caller, change)
        _add(self._held, claim.key.task_id, change)
        self._held_at_risk[claim.risk] += change


def _add(counter: Counter[Any], name: object, change: int) -> None:
    """It keeps no zeros."""
    if number := counter.pop(name, 0) + change:
        counter[name] = number


def _order(claim: Claim) -> tuple[bool, int]:
    return not claim.is_urgent, claim.turn
