"""One kind of connection to either database. Statements are written for PostgreSQL, and adapted here for SQLite.

A round trip costs more than a statement, so all that a commit writes goes to the database at once.

Invariant: behind a pooler such as PgBouncer no statement is named, since the next call may get another session.
"""

import asyncio
import re
import sqlite3
import ssl
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qs, urlsplit

import asyncpg  # type: ignore[import-untyped]

from executor_client.sql.url import PostgresqlUrl, SqliteUrl

T = TypeVar("T")
Values = Sequence[object]
Writes = Sequence[tuple[str, Sequence[Values]]]

_BUSY_SECONDS = 4  # for which SQLite waits for another process's lock
_CLOSING = threading.Lock()  # the last connection to close empties the WAL into the file, so they take turns


class Connection(Protocol):
    """Each statement commits by itself, unless it follows `begin`."""

    blob: str
    """The type to cast bytes to."""

    async def fetch(self, statement: str, *values: object) -> Sequence[Any]:
        """Rows, whose columns are found by name or by place. A list is the value for `= ANY($n)`."""

    async def commit(self, writes: Writes = ()) -> None:
        """First each statement, once for each of its rows. No two of these may touch the same row of a table."""

    async def begin(self, locks: Collection[bytes], seconds: float) -> None:
        """No other transaction then runs under one of these digests. One that stalls for `seconds` is ended."""

    async def has_table(self, name: str) -> bool: ...

    def after_delete(self, table: str, statements: str) -> Sequence[str]:
        """What creates a trigger, which runs these for each row that is deleted."""

    async def clock(self) -> float:
        """Unix time, on which all replicas agree."""

    async def close(self) -> None:
        """Without waiting for a server."""


async def connect(url: SqliteUrl | PostgresqlUrl) -> Connection:
    return await (_Sqlite.open(url) if isinstance(url, SqliteUrl) else _Postgresql.open(url))


def _arguments(url: PostgresqlUrl) -> dict[str, Any]:
    if not url.uses_system_roots:
        return {"dsn": url.dsn}
    context, options = ssl.create_default_context(), parse_qs(urlsplit(url.dsn).query)
    if certificate := options.get("sslcert"):
        context.load_cert_chain(certificate[0], options.get("sslkey", certificate)[0])
    return {"dsn": url.dsn, "ssl": context}


class _Postgresql:
    blob = "BYTEA"

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._types: dict[str, tuple[str, ...]] = {}

    @classmethod
    async def open(cls, url: PostgresqlUrl) -> "_Postgresql":
        connection = await asyncpg.connect(**_arguments(url))
        try:
            # A pooler makes up the process id that it announces. A plan that is kept must also suit large tables.
            ours = f"pg_backend_pid() = {connection.get_server_pid()}"
            status = await connection.execute(f"SELECT set_config('enable_seqscan', 'off', false) WHERE {ours}")
            if status == "SELECT 1":
                await connection.execute("SET jit = off; SET plan_cache_mode = force_generic_plan")
                return cls(connection)
        except BaseException:
            connection.terminate()
            raise
        connection.terminate()
        return cls(await asyncpg.connect(**_arguments(url), statement_cache_size=0))

    async def fetch(self, statement: str, *values: object) -> Sequence[Any]:
        rows: Sequence[Any] = await self._connection.fetch(statement, *values)
        return rows

    async def commit(self, writes: Writes = ()) -> None:
        for statement in (statement for statement, _ in writes if statement not in self._types):
            prepared = await self._connection.prepare(statement, name="")
            self._types[statement] = tuple(each.name for each in prepared.get_parameters())
        if writes:
            columns = (column for _, rows in writes for column in zip(*rows, strict=True))
            await self.fetch(_as_one(*((statement, self._types[statement]) for statement, _ in writes)), *columns)
        await self._connection.execute("COMMIT")

    async def begin(self, locks: Collection[bytes], seconds: float) -> None:
        # Sorted, so that two transactions cannot deadlock. Later statements must see what a lock's last holder wrote.
        numbers = sorted({int.from_bytes(digest[:8], signed=True) for digest in locks})
        stall = f"set_config('idle_in_transaction_session_timeout', '{seconds:g}s', true)"
        taken = (f"pg_advisory_xact_lock({number})" for number in numbers)
        await self._connection.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {', '.join([stall, *taken])}")

    async def has_table(self, name: str) -> bool:
        return bool(await self.fetch("SELECT 1 FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid)", name))

    def after_delete(self, table: str, statements: str) -> Sequence[str]:
        body = re.sub(r"OLD\.(\w+)", r"ANY(ARRAY(SELECT \1 FROM gone))", statements)  # for all the rows at once
        function = f"{table}_deleted() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {body} RETURN NULL; END$$"
        trigger = f"AFTER DELETE ON {table} REFERENCING OLD TABLE AS gone EXECUTE FUNCTION {table}_deleted()"
        return f"CREATE OR REPLACE FUNCTION {function}", f"CREATE TRIGGER {table}_deleted {trigger}"

    async def clock(self) -> float:
        return float(await self._connection.fetchval("SELECT extract(epoch FROM clock_timestamp())"))

    async def close(self) -> None:
        self._connection.terminate()


@lru_cache(maxsize=128)
def _as_one(*statements: tuple[str, tuple[str, ...]]) -> str:
    """Statements for one row each, with the types of their values, as one that takes an array for each value."""
    parts, numbers = [], count(1)
    for statement, types in statements:
        arrays = ", ".join(f"${next(numbers)}::{name}[]" for name in types)
        rows = f"unnest({arrays}) AS given({', '.join(f'v{number + 1}' for number in range(len(types)))})"
        part = re.sub(r"VALUES \((.*?)\)", rf"SELECT \1 FROM {rows}", statement.replace("$", "v"))
        if "WHERE" in part:
            change, condition = part.split("WHERE")
            condition = re.sub(r"= (v\d+)", r"= ANY(ARRAY[\1])", condition)  # `statements` says why
            part = f"{change} {'USING' if change.startswith('DELETE') else 'FROM'} {rows} WHERE {condition}"
        parts.append(part)
    return f"WITH {', '.join(f'part{number} AS ({part})' for number, part in enumerate(parts))} SELECT"


class _Sqlite:
    """In a thread of its own."""

    blob = "BLOB"
    _connection: sqlite3.Connection

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "callback store")

    @classmethod
    async def open(cls, url: SqliteUrl) -> "_Sqlite":
        def open_file() -> None:
            self._connection = sqlite3.connect(url.path, timeout=_BUSY_SECONDS, isolation_level=None)
            self._connection.row_factory = sqlite3.Row
            self._connection.execute("PRAGMA synchronous = FULL")
            with suppress(sqlite3.OperationalError):  # another process is setting it, or the next connection will
                self._connection.execute("PRAGMA journal_mode = WAL")  # so that no reader holds up a write

        self = cls()
        try:
            await self._in_thread(open_file)
        except BaseException:
            await self.close()
            raise
        return self

    async def fetch(self, statement: str, *values: object) -> Sequence[Any]:
        adapted = _for_sqlite(statement, tuple(len(value) if isinstance(value, list) else None for value in values))
        flat = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return await self._in_thread(lambda: self._connection.execute(adapted, flat).fetchall())

    async def commit(self, writes: Writes = ()) -> None:
        def commit() -> None:
            for statement, rows in writes:
                self._connection.executemany(_for_sqlite(statement, (None,) * len(rows[0])), rows)
            self._connection.commit()

        await self._in_thread(commit)

    async def begin(self, locks: Collection[bytes], seconds: float) -> None:
        await self.fetch("BEGIN IMMEDIATE")

    async def has_table(self, name: str) -> bool:
        return bool(await self.fetch("SELECT 1 FROM sqlite_master WHERE name = $1", name))

    def after_delete(self, table: str, statements: str) -> Sequence[str]:
        return [f"CREATE TRIGGER {table}_deleted AFTER DELETE ON {table} BEGIN {statements} END"]

    async def clock(self) -> float:
        return time.time()

    async def close(self) -> None:
        def close() -> None:
            with _CLOSING, suppress(AttributeError):  # if it never opened
                self._connection.close()

        await self._in_thread(close)
        self._thread.shutdown(wait=False)

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)


@lru_cache(maxsize=512)
def _for_sqlite(statement: str, lengths: tuple[int | None, ...]) -> str:
    """SQLite has no arrays, so each item of a list is a value of its own. It has no row locks either."""

    def marks(found: re.Match[str]) -> str:
        index = int(found[1] or found[2]) - 1
        first = 1 + sum(1 if length is None else length for length in lengths[:index])
        length = lengths[index]
        return f"?{first}" if length is None else f"IN ({', '.join(f'?{first + n}' for n in range(length))})"

    statement = statement.replace(" FOR UPDATE SKIP LOCKED", "")
    statement = re.sub(r"= ANY\(ARRAY[(\[](.*?)[)\]]\)", r"IN (\1)", statement, flags=re.DOTALL)
    return re.sub(r"= ANY\(\$(\d+)\)|\$(\d+)", marks, statement)
