"""Runs rounds one after another, each with all that has come up since the last began.

Invariants: only this file's runner takes a queue or gives one back. A round starts after every call that it serves was
made. What a failed round should have saved is saved by a later one.
"""

import asyncio
import contextvars
from collections import deque
from collections.abc import Iterable
from itertools import count, islice

from executor_client.delivery.outbox import Addition
from executor_client.limits import MIB
from executor_client.report import log_bug
from executor_client.sql.batches import BATCH
from executor_client.sql.database import Database
from executor_client.sql.errors import Outage
from executor_client.sql.outbox import shortcut
from executor_client.sql.outbox.hold import Hold, size_of
from executor_client.sql.outbox.holds import Holds
from executor_client.sql.outbox.round import Round, Save, Writer
from executor_client.sql.sealing import row_id

ROUND_BYTES = 4 * MIB
TIDY_SECONDS = 5  # a hold that has gone this long without a whole round gets one, which also renews its lease
_ROWS = BATCH // 2  # of each kind
_LINGER_SECONDS = 0.01

Written = asyncio.Future[Outage | None]


class Rounds:
    def __init__(self, database: Database, writer: Writer, holds: Holds) -> None:
        self._database = database
        self._writer = writer
        self._holds = holds
        self._fences = count(1)
        self._awaited: dict[Hold, list[Written]] = {}
        self._unsaved: dict[Hold, None] = {}
        self._additions: deque[tuple[Addition, Written]] = deque()
        self._offers: deque[tuple[list[bytes], Written]] = deque()
        self._runner: asyncio.Task[None] | None = None
        self._lingering: asyncio.TimerHandle | None = None

    def save_soon(self, hold: Hold) -> None:
        """Nobody waits for this save, so it waits a moment for a round that somebody does."""
        self._unsaved[hold] = None
        if not self._lingering:
            loop = asyncio.get_running_loop()
            self._lingering = loop.call_later(_LINGER_SECONDS, self._stop_lingering, context=contextvars.Context())

    async def save(self, holds: Iterable[Hold]) -> None:
        results = []
        for hold in holds:
            self._awaited.setdefault(hold, []).append(result := self._new_result())
            results.append(result)
        for result in results:
            await _written(result)

    async def add(self, addition: Addition) -> None:
        self._additions.append((addition, result := self._new_result()))
        await _written(result)

    async def offer(self, queue_ids: Iterable[bytes]) -> None:
        self._offers.append(([*queue_ids], result := self._new_result()))
        await _written(result)

    def retry(self) -> None:
        if self._unsaved:
            self._run()

    async def aclose(self) -> None:
        if self._lingering:
            self._lingering.cancel()
        if self._runner and self._runner.cancel():
            await asyncio.wait([self._runner])

    def _stop_lingering(self) -> None:
        self._lingering = None
        self.retry()

    def _new_result(self) -> Written:
        self._run()
        return asyncio.get_running_loop().create_future()

    def _run(self) -> None:
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run_all(), context=contextvars.Context())

    async def _run_all(self) -> None:
        while self._awaited or self._additions or self._offers or (self._unsaved and not self._lingering):
            round_, results = self._next_round()
            outage = None
            try:
                await self._write(round_)
            except Outage as error:
                outage = error
            except Exception as error:
                log_bug("writing to the outbox", error)
                outage = Outage(type(error).__name__)
            if outage:  # those in line would only wait for the same answer
                for save in round_.saves.values():
                    save.hold.is_unsaved, self._unsaved[save.hold] = True, None
                results += [result for waiting in self._awaited.values() for result in waiting]
                results += [result for _, result in (*self._additions, *self._offers)]
                self._awaited, self._additions, self._offers = {}, deque(), deque()
            for result in results:
                if not result.done():
                    result.set_result(outage)
            if outage:
                return

    def _next_round(self) -> tuple[Round, list[Written]]:
        holds = [*islice(self._awaited, _ROWS)]
        results = [result for hold in holds for result in self._awaited.pop(hold)]
        holds += islice(self._unsaved, _ROWS - len(holds))
        additions: dict[bytes, Addition] = {}
        room = ROUND_BYTES
        while self._additions and room > 0 and len(additions) < _ROWS:
            addition, result = self._additions[0]
            if (queue_id := row_id(addition.callback.key)) in additions:
                break
            self._additions.popleft()
            additions[queue_id], room = addition, room - sum(map(size_of, addition.events))
            results.append(result)
        offers: list[bytes] = []
        if self._offers:
            offers, result = self._offers.popleft()
            results.append(result)

        held, now, saves = self._holds.by_id, asyncio.get_running_loop().time(), {}
        for hold in (*holds, *(held[each] for each in (*additions, *offers) if each in held)):
            self._unsaved.pop(hold, None)
            if held.get(hold.id) is hold:
                is_tidy = not hold.leaving and now < hold.tidied_at + TIDY_SECONDS
                saves[hold.id] = Save(hold, hold.bookmark(), hold.done_through, [*hold.failures], hold.leaving, is_tidy)
        return Round(self._writer, next(self._fences), saves, additions, offers), results

    async def _write(self, round_: Round) -> None:
        if not (round_.saves or round_.additions or round_.offers):
            return
        result = None
        if self._database.is_postgresql and shortcut.applies_to(round_):
            attempt = shortcut.Shortcut(round_)
            result = attempt.result(await self._database.express(shortcut.STATEMENT, attempt.values))
        self._holds.apply(result or await self._database.transaction(round_.run), round_.saves, round_.additions)
        now = asyncio.get_running_loop().time()
        for save in round_.saves.values():
            save.hold.is_unsaved = save.hold in self._unsaved
            if not save.is_tidy:
                save.hold.tidied_at = now


async def _written(result: Written) -> None:
    if outage := await result:
        raise Outage(outage.cause)
