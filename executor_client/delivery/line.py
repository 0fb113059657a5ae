"""One caller's callbacks that wait for a slot, and which of them goes next.

They go in the order in which they began to wait, with three corrections. A task that holds no slot goes before one that
does. A task's place is put back by the time that its attempts take, times the competition for slots, so that one which
hangs cannot crowd out the others, however many hosts it names. And a callback that has an end or an interruption to
announce gets a head start. All of these are finite, so nobody waits for ever.
"""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import count

from executor_client.delivery.events import CallerId

_MAX_SETBACK = 10  # times the length of an attempt
_HEAD_START_SECONDS = 30

_tickets = count(1)


class Standing(IntEnum):
    """How long this caller's last attempt at the host took, whatever came of it."""

    PROMPT = 0
    UNKNOWN = 1
    SLOW = 2


_STANDINGS = tuple(Standing)


@dataclass(slots=True, eq=False)
class TaskUsage:
    held: int = 0
    not_before: float = float("-inf")
    has_had_a_turn: bool = False

    def charge(self, seconds: float, waiting_per_slot: float, now: float) -> None:
        self.not_before = max(self.not_before, now + seconds * min(2 * waiting_per_slot, _MAX_SETBACK))


@dataclass(slots=True, eq=False, repr=False)
class Claim:
    """A callback's wish for a slot, and then its hold on one."""

    caller: CallerId
    host: str
    task: TaskUsage
    urgent: bool = False
    is_last_attempt: bool = False
    is_waiting: bool = False
    since: float = 0
    """When it began to wait, or got its slot."""
    standing: Standing = Standing.UNKNOWN
    ticket: int = 0
    """Of its entry in the line, if it has one. Its other entries are stale."""
    cut_short: Callable[[], None] | None = None
    """Set while a request is under way."""

    def place(self) -> float:
        return max(self.since, self.task.not_before) - (_HEAD_START_SECONDS if self.urgent else 0)


class Line:
    __slots__ = ("_heaps", "_standing_of", "beside_others", "held", "is_empty_handed", "turn", "waiting")

    def __init__(self, standing_of: Callable[[Claim], Standing]) -> None:
        self.held = self.waiting = self.turn = 0
        self.is_empty_handed = False
        """Whether it is listed as waiting without a slot."""
        self.beside_others: dict[TaskUsage, list[Claim]] = {}
        """Claims of tasks that hold a slot."""
        self._heaps: tuple[list[tuple[float, int, Claim]], ...] = ([], [], [])
        self._standing_of = standing_of

    def add(self, claim: Claim) -> None:
        self.waiting += 1
        claim.is_waiting = True
        self.sort_in(claim)

    def sort_in(self, claim: Claim) -> None:
        claim.standing = self._standing_of(claim)
        if claim.task.held:
            claim.ticket = 0
            self.beside_others.setdefault(claim.task, []).append(claim)
        else:
            claim.ticket = next(_tickets)
            heapq.heappush(self._heaps[claim.standing], (claim.place(), claim.ticket, claim))

    def remove(self, claim: Claim) -> None:
        self.waiting -= 1
        claim.is_waiting = False
        if claim.ticket:
            claim.ticket = 0
            return
        self.beside_others[claim.task].remove(claim)
        if not self.beside_others[claim.task]:
            del self.beside_others[claim.task]

    def on_task_idle(self, task: TaskUsage) -> None:
        for claim in self.beside_others.pop(task, ()):
            self.sort_in(claim)

    def firsts(self) -> list[Claim]:
        """The first of each standing, among the claims of tasks that hold no slot, in order."""
        while any(map(self._correct_head, _STANDINGS)):
            pass
        return [claim for *_, claim in sorted(heap[0] for heap in self._heaps if heap)]

    def seconds(self, per_task: int) -> Iterator[Claim]:
        """The claims of tasks that hold a slot, but fewer than `per_task`, in order."""
        for task in sorted((task for task in self.beside_others if task.held < per_task), key=lambda task: task.held):
            for claim in self.beside_others[task]:
                claim.standing = self._standing_of(claim)
            yield from sorted(self.beside_others[task], key=lambda claim: (claim.standing, claim.since))

    def _correct_head(self, standing: Standing) -> bool:
        """A claim's place and standing change while it waits. They are brought up to date when it reaches the head."""
        if not (heap := self._heaps[standing]):
            return False
        place, ticket, claim = heap[0]
        is_stale = ticket != claim.ticket
        if not is_stale and not claim.task.held and place == claim.place() and self._standing_of(claim) is standing:
            return False
        heapq.heappop(heap)
        if not is_stale:
            self.sort_in(claim)
        return True
