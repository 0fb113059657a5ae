"""The outbox that outlives its process, and that replicas share.

Each callback has a queue. Any replica adds to it, and the one that holds its lease delivers it, so its order holds
across replicas. The replica that adds to a free queue takes the lease in the same write. A lease is given back when the
queue runs empty, when its next attempt is far off, and at shutdown. If its holder dies, it runs out. Every replica
looks once a second for queues that are due.

                    add, or found due                       attempt, and save
        IDLE ─────────────────────────▶ LEASED ◀───────────────────────────────┐
         ▲                              │ │ │ └────────────────────────────────┘
         └────────── empty ─────────────┘ │ └── given back, or ran out ──▶ DUE ── found ──▶ LEASED
                                          └──── a long wait ──▶ PARKED ── time, or a success there ──▶ DUE

A `hold` is a leased queue in memory, a `round` is one write for many queues, and `rounds` runs them.

Invariants: an attempt starts only after a write that counted it, proved the lease and found the callback unchanged.
Its result is written a moment later, so a crash repeats at most one request for each callback, under the same id.
"""

import asyncio
import contextvars
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from executor_client.delivery.events import Event
from executor_client.delivery.outbox import Addition, Failure, Observer, Outbox, Owed, Progress
from executor_client.limits import STORED_BYTES, STORED_EVENTS, Limits
from executor_client.outcome import Outcome
from executor_client.report import log_bug, observing_outbox
from executor_client.sql.database import Database
from executor_client.sql.errors import Outage, Unreadable
from executor_client.sql.outbox import reads
from executor_client.sql.outbox.hold import WINDOW_EVENTS, Hold, Leaving, size_of
from executor_client.sql.outbox.holds import MOST_HOLDS, Holds
from executor_client.sql.outbox.round import UNREADABLE_SECONDS, Writer
from executor_client.sql.outbox.rounds import ROUND_BYTES, TIDY_SECONDS, Rounds
from executor_client.sql.sealing import Keyring
from executor_client.store import Key

log = logging.getLogger("executor_client.sql")

POLL_SECONDS = 1
_IDLE_SECONDS = 0.5  # for which an empty queue is kept, since a task's events tend to come together
_TURN_SECONDS = 10  # for which a queue is kept while its caller's other queues find no room
_DEPTH_SECONDS = 15
_CLOSING_SECONDS = 3


class SqlOutbox(Outbox):
    is_durable = True

    def __init__(self, database: Database, keyring: Keyring, sender: str, observer: Observer, limits: Limits) -> None:
        self._database = database
        self._observer = observer
        self._holds = Holds(observer, limits)
        most_events = limits.queue_events if "queue_events" in limits.model_fields_set else STORED_EVENTS
        most_bytes = limits.queue_bytes if "queue_bytes" in limits.model_fields_set else STORED_BYTES
        self._writer = Writer(secrets.token_hex(8), sender, keyring, most_events, most_bytes, self._holds.has_room_for)
        self._rounds = Rounds(database, self._writer, self._holds)
        self._successes: dict[str, float] = {}
        self._is_taking_over = False
        self._keeper: asyncio.Task[None] | None = None
        self._observed = ExitStack()
        self.depth = 0

    def start(self) -> None:
        self._is_taking_over = True
        self._keeper = asyncio.create_task(self._keep_house(), context=contextvars.Context())
        self._observed.enter_context(observing_outbox(self))

    async def add(self, additions: Sequence[Addition]) -> None:
        if len(additions) == 1:
            return await self._add(additions[0])
        for error in await asyncio.gather(*map(self._add, additions), return_exceptions=True):
            if error:
                raise error
        return None

    async def read(self, key: Key) -> Owed:
        if not (hold := self._holds.by_key.get(key)) or hold.leaving:
            return Owed(None)
        now = asyncio.get_running_loop().time()
        if now > hold.taken_at + _TURN_SECONDS and not self._holds.has_room_for(hold.caller):
            self._give_back(hold, Leaving())
            return Owed(None)
        try:
            await self._fill_window(hold)
        except Unreadable as error:
            log.error("task %.256r: %s; it is kept, and holds up its callback", key.task_id, str(error))
            self._give_back(hold, Leaving(UNREADABLE_SECONDS))
            return Owed(None)
        hold.was_read, hold.read_callback = True, hold.sealed_callback
        return Owed(hold.callback, tuple(hold.window.values()), hold.progress, hold.dropped)

    async def begin(self, key: Key, progress: Progress) -> bool:
        if not (hold := self._in_turn(key)):
            return False
        before, hold.progress, may_start = hold.progress, progress, False
        try:
            await self._rounds.save([hold])
            may_start = self._in_turn(key) is hold and hold.read_callback == hold.sealed_callback
        finally:
            if not may_start:  # so the attempt is not counted
                hold.progress, hold.is_unsaved = before, True
        return may_start

    def settle(
        self, key: Key, progress: Progress, done: Sequence[int], failure: Failure | None = None
    ) -> Sequence[Event]:
        if not (hold := self._in_turn(key)):
            return ()
        hold.progress, hold.used_at, hold.is_unsaved = progress, asyncio.get_running_loop().time(), True
        removed = hold.remove(done)
        if not failure:
            hold.on_delivered(removed)
        elif failure.events:
            hold.failures.append(failure)
        if hold.size > 2 * self._holds.window_bytes:
            hold.unload()
        self._rounds.save_soon(hold)
        if hold.has_more_stored:
            self._observer.on_owed(hold.callback, urgent=False)
        return removed

    def forget(self, key: Key) -> Owed:
        return Owed(None)

    def park(self, key: Key, seconds: float, until_success_at: str = "") -> bool:
        if hold := self._holds.by_key.get(key):
            place = self._writer.keyring.digest("place", until_success_at) if until_success_at else None
            self._give_back(hold, Leaving(seconds, place))
        return True

    def on_success(self, places: Sequence[str], started: float) -> None:
        for place in places:
            self._successes[place] = started

    def is_long(self, key: Key) -> bool:
        if not (hold := self._holds.by_key.get(key)):
            return False
        waiting, writer = hold.last_position - hold.done_through, self._writer
        return 4 * waiting >= 3 * writer.most_events or 4 * waiting * hold.usual_size >= 3 * writer.most_bytes

    async def flush(self) -> bool:
        with suppress(Outage):
            await self._rounds.save([*self._holds.by_id.values()])  # which also finds what others have added to them
            return await self._take_over() or any(
                hold.is_unsaved or hold.leaving for hold in self._holds.by_id.values()
            )
        return False

    def start_draining(self) -> None:
        self._is_taking_over = False

    async def aclose(self) -> None:
        """Give every lease back. Without the database they run out."""
        self._observed.close()
        if self._keeper and self._keeper.cancel():
            await asyncio.wait([self._keeper])
        try:
            with suppress(Outage, TimeoutError):
                async with asyncio.timeout(_CLOSING_SECONDS):
                    while holds := [*self._holds.by_id.values()]:
                        for hold in holds:
                            hold.leaving = (hold.leaving or Leaving())._replace(if_empty=False)
                        await self._rounds.save(holds)
        finally:
            await self._rounds.aclose()

    async def _add(self, addition: Addition) -> None:
        dropped = addition.dropped
        for events in _in_rounds(addition.events):
            if events or dropped:
                await self._rounds.add(addition._replace(events=events, dropped=dropped))
            dropped = 0

    def _in_turn(self, key: Key) -> Hold | None:
        hold = self._holds.by_key.get(key)
        return hold if hold and hold.was_read and not hold.leaving else None

    def _give_back(self, hold: Hold, leaving: Leaving) -> None:
        hold.leaving = hold.leaving or leaving
        self._rounds.save_soon(hold)

    async def _fill_window(self, hold: Hold) -> None:
        """Once it is mostly used up, so that one read serves many turns, and until it has all of the open delivery."""
        room = self._holds.window_bytes
        is_low = len(hold.window) < WINDOW_EVENTS // 8 and hold.size < room // 4
        needed = max(hold.progress.in_use, default=0)
        while hold.has_more_stored and (is_low or not hold.window or hold.loaded_through < needed):
            events, last_read = await reads.next_events(self._database, self._writer, hold, room - hold.size)
            superseded = hold.extend(events, last_read, asyncio.get_running_loop().time())
            for event in superseded:
                self._observer.on_lost(Outcome.SUPERSEDED, hold.callback.key, event)
            is_low = False

    async def _keep_house(self) -> None:
        loop, counted_at = asyncio.get_running_loop(), float("-inf")
        while True:
            try:
                self._tidy(loop.time())
                await self._take_over()
                if loop.time() > counted_at + _DEPTH_SECONDS:
                    self.depth, counted_at = await reads.depth(self._database, self._writer), loop.time()
            except Outage:
                pass  # it is logged, and the next round catches up
            except Exception as error:
                log_bug("looking after the outbox", error)
            await asyncio.sleep(POLL_SECONDS)

    def _tidy(self, now: float) -> None:
        for hold in self._holds.by_id.values():
            if hold.is_empty and now > hold.used_at + _IDLE_SECONDS:
                self._give_back(hold, Leaving(if_empty=True))
            elif now > hold.tidied_at + TIDY_SECONDS:
                self._rounds.save_soon(hold)
        self._rounds.retry()

    async def _take_over(self) -> bool:
        """Whether any queue was due."""
        successes, self._successes = self._successes, {}
        if successes:
            age = asyncio.get_running_loop().time() - min(successes.values())
            places = [self._writer.keyring.digest("place", place) for place in successes]
            await reads.bring_forward(self._database, places, age)
        found = False
        while self._is_taking_over and len(self._holds.by_id) < MOST_HOLDS:
            if due := await reads.due_queues(self._database, self._writer, self._holds.full_callers()):
                await self._rounds.offer(due)
                found = True
            if len(due) < reads.OFFERS:
                break
        return found


def _in_rounds(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    """So that each write ends by its deadline, however much an outage has left."""
    first = size = 0
    for index, event in enumerate(events):
        size += size_of(event)
        if index > first and (size > ROUND_BYTES or index - first == WINDOW_EVENTS):
            yield events[first:index]
            first, size = index, size_of(event)
    yield events[first:]
