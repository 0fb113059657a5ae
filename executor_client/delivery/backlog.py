"""The events that wait in memory, and the bounds on them.

Every waiting event is in a Backlog: its task's inbox, or a callback's queue. A task's backlogs charge one Account, and
the Budget sums the accounts by caller. Bytes are either spare or kept. Spare bytes can be let go without losing an end
or an interruption, and are bounded by `queue_bytes`. Both together are bounded by MAX_FINAL_BYTES. Over either bound,
the caller that holds the most pays, from its task that holds the most.

Letting go is not always losing. Recoverable events give way to a placeholder, for which the task is later read from
the task store. Any other event is dropped, oldest first, and reported.

Invariants: a backlog keeps its order. An event that waits in several backlogs counts once. One that is being sent
stays.
"""

import heapq
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from executor_client.delivery.events import CallerId, Event
from executor_client.limits import KIB, MAX_FINAL_BYTES, Limits
from executor_client.store import Key

# Our own bookkeeping, so that empty events are bounded too.
_EVENT_BYTES = 192
_BACKLOG_BYTES = 1280

_SMALL_BYTES = 4 * KIB  # a kept event up to this size never gives way to a placeholder
_CROWDED = 3 / 4  # of a bound: from here on, receivers catch up and publishers wait
_AFTER_SHEDDING = 15 / 16  # of a bound, so that the search for who pays is not repeated for each event


@dataclass(slots=True, eq=False, repr=False)
class _Holdings:
    """One caller's."""

    spare: int = 0
    total: int = 0
    accounts: set["Account"] = field(default_factory=set)


@dataclass(slots=True, eq=False, repr=False)
class Account:
    """One task's."""

    caller: CallerId
    spare: int = 0
    total: int = 0
    backlogs: tuple["Backlog", ...] = ()


class Backlog:
    __slots__ = ("_account", "_budget", "dropped", "events", "in_use", "key")

    def __init__(self, key: Key, account: Account, budget: "Budget") -> None:
        self.key = key
        self.events: dict[int, Event] = {}
        self.in_use: Container[int] = ()
        self.dropped = 0
        self._account = account
        self._budget = budget

    def add(self, event: Event) -> None:
        """The bounds on bytes are left to `Budget.enforce`."""
        if event.id in self.events:
            return
        if not self.events:
            self._account.backlogs += (self,)
            self._budget.charge(self._account, 0, _BACKLOG_BYTES)
        self._count(event, +1)
        self.events[event.id] = event
        if len(self.events) > self._budget.limits.queue_events:
            self._let_oldest_go()

    def remove(self, ids: Iterable[int]) -> list[Event]:
        removed = []
        for event_id in ids:
            if event := self.events.pop(event_id, None):
                self._count(event, -1)
                removed.append(event)
        if removed and not self.events:
            self.events = {}  # an emptied dict keeps its size
            self._account.backlogs = tuple(each for each in self._account.backlogs if each is not self)
            self._budget.charge(self._account, 0, -_BACKLOG_BYTES)
        return removed

    def shed_spare(self) -> bool:
        """Let the least needed thing go. False if nothing spare is left."""
        last = self.events[next(reversed(self.events))]
        if last.task:
            self._replace(last._replace(task=b""))
            return True
        if self._let_oldest_go():
            return True
        if large := next((e for e in self.events.values() if _spare_bytes(e) and e.id not in self.in_use), None):
            self._replace(large.as_placeholder())
        return large is not None

    def shed_anything(self) -> bool:
        if self.shed_spare():
            return True
        if oldest := next((event for event in self.events.values() if event.id not in self.in_use), None):
            self._drop(oldest)
        return oldest is not None

    def _let_oldest_go(self) -> bool:
        progress = (event for event in self.events.values() if not event.is_kept and event.id not in self.in_use)
        earlier = []
        for oldest in progress:
            if not oldest.is_placeholder:
                break
            earlier.append(oldest)
        else:
            return False
        if not oldest.recoverable:
            self._drop(oldest)
            return True
        going = [*earlier, oldest, *(event for event in progress if event.recoverable)]
        self._replace(going.pop().as_placeholder())
        self.remove([event.id for event in going])
        return True

    def _drop(self, event: Event) -> None:
        self.remove([event.id])
        self.dropped += 1
        self._budget.on_drop(self.key, event)

    def _replace(self, event: Event) -> None:
        self._count(self.events[event.id], -1)
        self._count(event, +1)
        self.events[event.id] = event

    def _count(self, event: Event, sign: int) -> None:
        """Called before the event is added, or as it leaves."""
        account = self._account
        is_shared = len(account.backlogs) > 1 and any(
            other is not self and other.events.get(event.id) is event for other in account.backlogs
        )
        total = _EVENT_BYTES if is_shared else _EVENT_BYTES + event.size + len(event.task)
        if event.is_kept:
            spare = 0 if is_shared else _spare_bytes(event)
        else:
            spare = total if event.size or not event.recoverable else 0
        self._budget.events += sign
        self._budget.charge(account, sign * spare, sign * total)


def _spare_bytes(event: Event) -> int:
    if not event.is_kept or (event.recoverable and event.size > _SMALL_BYTES):
        return event.size + len(event.task)
    return len(event.task)


class Budget:
    def __init__(self, limits: Limits, on_drop: Callable[[Key, Event], None]) -> None:
        self.limits = limits
        self.on_drop = on_drop
        self.events = self.spare = self.total = 0
        self._callers: dict[CallerId, _Holdings] = {}

    def charge(self, account: Account, spare: int, total: int) -> None:
        holdings = self._callers.get(account.caller) or self._callers.setdefault(account.caller, _Holdings())
        self.spare += spare
        self.total += total
        holdings.spare += spare
        holdings.total += total
        account.spare += spare
        account.total += total
        if account.total:
            holdings.accounts.add(account)
        else:
            holdings.accounts.discard(account)
            if not holdings.accounts:
                del self._callers[account.caller]

    def transfer(self, account: Account, caller: CallerId) -> None:
        if caller != account.caller:
            spare, total = account.spare, account.total
            self.charge(account, -spare, -total)
            account.caller = caller
            self.charge(account, spare, total)

    def enforce(self) -> None:
        if self.spare > self.limits.queue_bytes:
            self._shed(lambda each: each.spare, self.limits.queue_bytes, Backlog.shed_spare)
        if self.total > MAX_FINAL_BYTES:
            self._shed(lambda each: each.total, MAX_FINAL_BYTES, Backlog.shed_anything)

    def is_long(self, backlog: Backlog, inbox: Backlog) -> bool:
        """With what is still to come to it from the inbox."""
        coming = 0 if backlog is inbox else len(inbox.events)
        return len(backlog.events) + coming >= self.limits.queue_events * _CROWDED

    def is_short(self) -> bool:
        return self.spare >= self.limits.queue_bytes * _CROWDED

    def is_heavy(self, account: Account) -> bool:
        """Whether memory is short, and both the task and its caller hold at least their share of it."""
        if not self.is_short() or not account.spare:
            return False
        crowded = self.limits.queue_bytes * _CROWDED
        holdings = self._callers[account.caller]
        return holdings.spare * len(self._callers) >= crowded and (
            account.spare * len(holdings.accounts) >= holdings.spare
        )

    def held_by(self, caller: CallerId) -> int:
        return self._callers[caller].total if caller in self._callers else 0

    def would_cost(self, caller: CallerId, size: int, *, kept: bool) -> bool:
        """Whether an event of this size would pass a bound, with this caller over its share."""
        if not (holdings := self._callers.get(caller)):
            return False
        size += _EVENT_BYTES + _BACKLOG_BYTES
        bounds = [(self.total, holdings.total, MAX_FINAL_BYTES)]
        if not kept:
            bounds.append((self.spare, holdings.spare, self.limits.queue_bytes))
        return any(
            own and used + size > bound * _AFTER_SHEDDING and (own + size) * len(self._callers) > bound * _CROWDED
            for used, own, bound in bounds
        )

    def _shed(
        self, held: Callable[["Budget | _Holdings | Account"], int], bound: int, shed: Callable[[Backlog], bool]
    ) -> None:
        callers = [(-held(holdings), id(holdings), holdings) for holdings in self._callers.values() if held(holdings)]
        heapq.heapify(callers)
        accounts_of: dict[_Holdings, list[tuple[int, int, Account]]] = {}
        while callers and held(self) > bound * _AFTER_SHEDDING:
            *_, holdings = heapq.heappop(callers)
            if (accounts := accounts_of.get(holdings)) is None:
                accounts = accounts_of[holdings] = sorted((-held(a), id(a), a) for a in holdings.accounts if held(a))
            if not accounts:
                continue
            *_, account = heapq.heappop(accounts)
            longest_first = sorted(account.backlogs, key=lambda backlog: -len(backlog.events))
            if any(map(shed, longest_first)) and held(account):
                heapq.heappush(accounts, (-held(account), id(account), account))
            heapq.heappush(callers, (-held(holdings), id(holdings), holdings))
