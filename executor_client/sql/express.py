"""A PostgreSQL connection without SQLAlchemy, for the statements that run for every event.

It is three times as quick, since it skips the pool and keeps its statements prepared. It is only ever a shortcut: if it
fails, the caller does the same work the usual way, which reconnects or names the outage.

Invariant: behind a pooler such as PgBouncer no statement is named, since the next call may get another session.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import Any

import asyncpg  # type: ignore[import-untyped]


class _Row(asyncpg.Record):  # type: ignore[misc]
    """Its columns are attributes, as in SQLAlchemy's rows."""

    def __getattr__(self, name: str) -> Any:
        return self[name]


class Express:
    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._connection: Any = None
        self._is_pooled = False
        self._prepared: dict[str, Any] = {}
        self._turn = asyncio.Lock()

    async def fetch(self, sql: str, values: Sequence[object]) -> Sequence[Any] | None:
        """None if it failed, which does not mean that it had no effect."""
        async with self._turn:
            try:
                return await self._fetch(sql, values)
            except BaseException as error:
                self._hang_up()
                if isinstance(error, Exception):
                    return None
                raise

    def close(self) -> None:
        self._hang_up()
        self._turn = asyncio.Lock()  # it may be used again, on another event loop

    async def _fetch(self, sql: str, values: Sequence[object]) -> Sequence[Any]:
        if not self._connection:
            await self._connect()
        if self._is_pooled:
            return list(await self._connection.fetch(sql, *values))
        return list(await (self._prepared.get(sql) or await self._prepare(sql)).fetch(*values))

    async def _connect(self) -> None:
        self._connection = await asyncpg.connect(self._dsn, statement_cache_size=0, record_class=_Row)
        real = await self._connection.fetchval("SELECT pg_backend_pid()")
        self._is_pooled = real != self._connection.get_server_pid()  # a pooler makes up the one that it announces

    async def _prepare(self, sql: str) -> Any:
        self._prepared[sql] = await self._connection.prepare(sql, name=hashlib.sha256(sql.encode()).hexdigest()[:32])
        return self._prepared[sql]

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.terminate()
        self._connection, self._prepared = None, {}
