"""Turns many calls of one kind into few statements.

A call that finds nothing under way goes at once. Those that come while a statement runs share the next one, so
batches grow with the load, and a quiet store adds no delay.

Invariants: a statement starts after every call that it serves was made, so no caller gets an older state than a
statement of its own would have. A call that has been given up is left out of the statements to come.
"""

import asyncio
import contextvars
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Executable, LargeBinary, Row, bindparam

from executor_client.sql.database import Database
from executor_client.sql.errors import Outage
from netpolicy.core.errors import GuardError

BATCH = 500  # under the 999 values that an older SQLite takes
DIGESTS = bindparam("digests", expanding=True, type_=LargeBinary)

_Result = asyncio.Future[Sequence[Row[Any]] | GuardError]


class Batches:
    """The statement takes DIGESTS. If it returns rows, the column `digest` says which call each is for.

    `express` is the same in PostgreSQL's own SQL, for a statement that runs often.
    """

    def __init__(self, database: Database, statement: Executable, express: str = "") -> None:
        self._express = express
        self._database = database
        self._statement = statement
        self._waiting: deque[tuple[bytes, _Result]] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def __call__(self, digest: bytes) -> Sequence[Row[Any]]:
        result: _Result = asyncio.get_running_loop().create_future()
        self._waiting.append((digest, result))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._run(), context=contextvars.Context())
        try:
            return await self._database.wait_for(result)
        finally:
            result.cancel()

    async def aclose(self) -> None:
        """Calls that are still waiting fail at their deadline."""
        if self._runner and self._runner.cancel():
            await asyncio.wait([self._runner])

    async def _run(self) -> None:
        while calls := await self._next_batch():
            rows, outage = defaultdict(list), None
            try:
                for row in await self._rows([*{digest for digest, _ in calls}]):
                    rows[row.digest].append(row)
            except Outage as error:
                outage = error
            for digest, result in calls:
                if not result.done():
                    result.set_result(Outage(outage.cause) if outage else rows[digest])

    async def _rows(self, digests: list[bytes]) -> Sequence[Row[Any]]:
        if self._express and (rows := await self._database.express(self._express, [digests])) is not None:
            return rows
        found = await self._database.execute(self._statement, digests=digests)
        return found.all() if found.returns_rows else ()

    async def _next_batch(self) -> list[tuple[bytes, _Result]]:
        seen = 0
        while seen < len(self._waiting) < BATCH:  # callers that one commit has woken come a loop's turn apart
            seen = len(self._waiting)
            await asyncio.sleep(0)
        calls: list[tuple[bytes, _Result]] = []
        while self._waiting and len(calls) < BATCH:
            digest, result = self._waiting.popleft()
            if not result.done():
                calls.append((digest, result))
        return calls
