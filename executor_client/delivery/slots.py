"""Who may make an attempt now.

A free slot goes to the waiting caller that holds the fewest, and `line` says which of its callbacks gets it. An attempt
may hang for 15 s, so taking turns is not enough, and two more things protect a healthy receiver.

Some slots are kept free. Hosts that a caller has not yet reached, or that were slow for it, leave one to the prompt
ones, and the slow leave another to the new. While other callers are about, only a quick host gets a caller's last slot.

A slot can be taken back. Any host may start to hang, and a caller that is alone uses every slot. So once another caller
has waited for most of a second, one attempt of the caller that holds the most is cut short, as if it had timed out.

Invariants: at most `size` slots are held, and at most four by one task. An event's last attempt is never cut short, so
last attempts never give one caller every slot. A hostname earns no share: it only tells how long an attempt may take.
"""

import asyncio
import contextvars
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count
from typing import Generic, TypeVar, cast

from executor_client.delivery.events import CallerId
from executor_client.delivery.line import Claim, Line, Standing
from executor_client.limits import CONCURRENCY_PER_TASK
from executor_client.report import logger

SLOW_SECONDS = 2
_QUICK_SECONDS = 0.6
_TAKE_BACK_SECONDS = 0.7
_CHECK_SECONDS = 0.05
_COMPANY_SECONDS = 60  # for how long a caller that has left counts as being about
_OVERDUE_SECONDS = 20  # after which a first turn may have the slot of the prompt hosts, if none of them waits
_HELD_BACK_SECONDS = 1
_HOSTS_REMEMBERED = 4096

C = TypeVar("C", bound=Claim)


class Slots(Generic[C]):
    def __init__(self, size: int, start: Callable[[C], None]) -> None:
        """`start` is called when a claim gets its slot, and must lead to `release`."""
        self._size = size
        self._reserve = max(1, size // 8)
        self._start = start
        self._holders: set[Claim] = set()
        self._held = [0] * len(Standing)
        self._callers_holding = self._waiting = 0
        self._lines: dict[CallerId, Line] = {}
        # So that no search is longer than there are slots, lines are listed in two ways: those that hold a slot or
        # share a task that does, and for each standing, in the order of their turns, those that hold none.
        self._engaged: dict[Line, None] = {}
        self._empty_handed: list[OrderedDict[Line, None]] = [OrderedDict() for _ in Standing]
        self._turns = count(1)
        self._seconds: OrderedDict[tuple[CallerId, str], float] = OrderedDict()
        self._last_claim: tuple[CallerId | None, float] = None, float("-inf")
        self._company_until = float("-inf")
        self._check: asyncio.TimerHandle | None = None
        self._taken_back: tuple[Claim, Claim] | None = None  # from whom, and for whom
        self._has_warned = False
        self.is_draining = False

    def claim(self, claim: C) -> None:
        now = asyncio.get_running_loop().time()
        self._enter(claim, now)
        self._grant(now)

    def hasten(self, claim: C) -> None:
        if not claim.urgent:
            claim.urgent = True
            if claim.ticket:
                self._lines[claim.caller].sort_in(claim)
                self._list(self._lines[claim.caller])

    def release(self, claim: C, seconds: float | None, *, again: bool) -> None:
        """`seconds` is how long the request took, if there was one. With `again`, the claim goes back in line."""
        now, line = asyncio.get_running_loop().time(), self._lines[claim.caller]
        self._count(claim, line, -1)
        self._holders.remove(claim)
        successor = None
        if self._taken_back and self.is_taking_back(claim):
            successor, self._taken_back, seconds = self._taken_back[1], None, max(seconds or 0, SLOW_SECONDS)
        if seconds is not None:
            self._remember(claim, seconds, now)
        if self._waiting and not claim.task.held:
            for each in [each for each in self._engaged if claim.task in each.beside_others]:
                each.on_task_idle(claim.task)
                self._list(each)
        if again:
            self._enter(claim, now)
        else:
            self._list(line)
            if not line.held and not line.waiting:
                del self._lines[claim.caller]
        if successor and successor.is_waiting and successor.task.held < CONCURRENCY_PER_TASK:
            self._give(successor, now)
        self._grant(now)
        if successor:
            self._take_back(now)

    def is_taking_back(self, claim: Claim) -> bool:
        return self._taken_back is not None and self._taken_back[0] is claim

    def has_waiting(self, caller: CallerId) -> bool:
        return caller in self._lines and self._lines[caller].waiting > 0

    def last_seconds(self, claim: Claim) -> float | None:
        return self._seconds.get((claim.caller, claim.host))

    def start_draining(self) -> None:
        """Nothing new will come, so no slot is kept free for it."""
        self.is_draining = True
        self._grant(asyncio.get_running_loop().time())

    def close(self) -> None:
        """Grant nothing more."""
        self._size = 0
        if self._check:
            self._check.cancel()

    def _enter(self, claim: Claim, now: float) -> None:
        line = self._lines.get(claim.caller) or self._lines.setdefault(claim.caller, Line(self._standing))
        last_caller, last_time = self._last_claim
        if last_caller != claim.caller:
            self._company_until = last_time + _COMPANY_SECONDS
        self._last_claim = claim.caller, now
        claim.since, claim.standing = now, self._standing(claim)
        is_free = not self._waiting and len(self._holders) < self._size and claim.task.held < CONCURRENCY_PER_TASK
        if is_free and self._leaves_room(claim, now):
            self._hold(claim, line, now)
            return
        if not line.waiting:
            line.turn = next(self._turns)
        line.add(claim)
        self._waiting += 1
        self._list(line)

    def _list(self, line: Line) -> None:
        # First, because looking at a line's heads may move claims to `beside_others`.
        standings = [claim.standing for claim in line.firsts()] if line.waiting and not line.held else ()
        if line.held or line.beside_others:
            self._engaged[line] = None
        else:
            self._engaged.pop(line, None)
        if not standings and not line.is_empty_handed:
            return
        line.is_empty_handed = bool(standings)
        for standing, lines in enumerate(self._empty_handed):
            if standing in standings:
                lines[line] = None
            elif lines:
                lines.pop(line, None)

    def _grant(self, now: float) -> None:
        while self._waiting and len(self._holders) < self._size:
            if not (claim := next((each for each in self._in_order() if self._leaves_room(each, now)), None)):
                break
            self._give(claim, now)
        if self._waiting and len(self._lines) > 1 and self._size and not self._check:
            loop = asyncio.get_running_loop()
            self._check = loop.call_later(_CHECK_SECONDS, self._on_check, context=contextvars.Context())

    def _give(self, claim: Claim, now: float) -> None:
        line = self._lines[claim.caller]
        if now - claim.since > _HELD_BACK_SECONDS and claim.ticket:
            self._warn_once()
        line.remove(claim)
        self._waiting -= 1
        self._hold(claim, line, now)

    def _hold(self, claim: Claim, line: Line, now: float) -> None:
        self._holders.add(claim)
        self._count(claim, line, +1)
        line.turn, claim.since, claim.task.has_had_a_turn = next(self._turns), now, True
        self._list(line)
        self._start(cast(C, claim))

    def _count(self, claim: Claim, line: Line, change: int) -> None:
        self._callers_holding -= bool(line.held)
        line.held += change
        self._callers_holding += bool(line.held)
        claim.task.held += change
        self._held[claim.standing] += change

    def _in_order(self, per_task: int = CONCURRENCY_PER_TASK) -> Iterator[Claim]:
        """The claims that could go next."""
        lines = [line for line in self._engaged if line.waiting]
        lines += [next(iter(each)) for each in self._empty_handed if each]
        for line in sorted(lines, key=lambda line: (line.held, line.turn)):
            yield from line.firsts()
            yield from line.seconds(per_task)
            self._list(line)

    def _leaves_room(self, claim: Claim, now: float) -> bool:
        return self._leaves_room_for_callers(claim, now) and (
            self._leaves_room_for_hosts(claim) or self._is_overdue(claim, now)
        )

    def _leaves_room_for_callers(self, claim: Claim, now: float) -> bool:
        held = self._lines[claim.caller].held
        if not held or self._size - len(self._holders) > self._reserve:
            return True
        if claim.is_last_attempt and held == self._size - 1:
            return False
        if self.is_draining or (len(self._lines) == 1 and now >= self._company_until):
            return True
        seconds = self.last_seconds(claim)
        return seconds is not None and seconds < _QUICK_SECONDS

    def _leaves_room_for_hosts(self, claim: Claim) -> bool:
        unreserved = max(1, self._size - self._reserve)
        if claim.standing is Standing.PROMPT or self.is_draining:
            return True
        if not self._lines[claim.caller].held and self._callers_holding < max(2, unreserved):
            return True  # another caller's hosts are no reason to hold this one back
        _, unknown, slow = self._held
        return unknown + slow < unreserved and (
            claim.standing is Standing.UNKNOWN or slow < max(1, unreserved - self._reserve)
        )

    def _is_overdue(self, claim: Claim, now: float) -> bool:
        return (
            claim.standing is Standing.UNKNOWN
            and not claim.task.has_had_a_turn
            and now - claim.since > _OVERDUE_SECONDS
            and not self._empty_handed[Standing.PROMPT]
            and all(first.standing is not Standing.PROMPT for first in self._lines[claim.caller].firsts())
        )

    def _on_check(self) -> None:
        self._check, now = None, asyncio.get_running_loop().time()
        self._grant(now)
        self._take_back(now)

    def _take_back(self, now: float) -> None:
        if self._taken_back or not self._size:
            return
        lengthy = [holder for holder in self._holders if holder.cut_short and now - holder.since >= _TAKE_BACK_SECONDS]
        if not lengthy:
            return
        most = max(self._lines[holder.caller].held for holder in lengthy)
        for waiter in self._in_order(CONCURRENCY_PER_TASK + 1):
            if self._lines[waiter.caller].held + 2 > most:
                return
            if now - waiter.since < _TAKE_BACK_SECONDS:
                continue
            if yielding := [holder for holder in lengthy if self._must_yield(holder, waiter, now)]:
                holder = min(yielding, key=lambda holder: (-self._lines[holder.caller].held, holder.since))
                self._taken_back = holder, waiter
                cast(Callable[[], None], holder.cut_short)()
                return

    def _must_yield(self, holder: Claim, waiter: Claim, now: float) -> bool:
        held = self._lines[waiter.caller].held
        if holder.is_last_attempt or self._lines[holder.caller].held < held + 2:
            return False
        if waiter.task.held == CONCURRENCY_PER_TASK and holder.task is not waiter.task:
            return False
        if not held:
            return self._leaves_room_for_hosts(waiter) or now - holder.since >= SLOW_SECONDS
        # For a caller that has a slot already, the attempt must also be taking much longer than its host's last one.
        usual = self.last_seconds(holder)
        return now - holder.since >= (SLOW_SECONDS if usual is None else 2 * usual)

    def _standing(self, claim: Claim) -> Standing:
        if (seconds := self._seconds.get((claim.caller, claim.host))) is None:
            return Standing.UNKNOWN
        return Standing.SLOW if seconds >= SLOW_SECONDS else Standing.PROMPT

    def _remember(self, claim: Claim, seconds: float, now: float) -> None:
        claim.task.charge(seconds, self._lines[claim.caller].waiting / self._size, now)
        self._seconds[claim.caller, claim.host] = seconds
        self._seconds.move_to_end((claim.caller, claim.host))
        if len(self._seconds) > _HOSTS_REMEMBERED:
            self._seconds.popitem(last=False)

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "deliveries wait for one of the %d slots; if your receivers are healthy, pass a higher "
                "limits=Limits(concurrency=...)",
                self._size,
            )
