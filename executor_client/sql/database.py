"""Runs work on a connection.

Calls take turns for the connections. A long queue is no outage, so a caller waits for as long as the database keeps
answering those ahead of it, and gives up once it has answered nobody for a deadline. Work that has got a connection
has a whole deadline of its own, whether or not its caller is still there: otherwise the queue that an outage leaves
behind would give nobody the time to connect.

Invariants: all work ends by its deadline, even if the server hangs. Every failure comes out as an Outage, with its
cause in words and no exception chain. A failure changes nothing for the next call, which tries the database again.
"""

import asyncio
import contextvars
import logging
import os
import socket
import sqlite3
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

import asyncpg  # type: ignore[import-untyped]
from sqlalchemy import BigInteger, CursorResult, Executable, cast, extract, func, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection

from executor_client.sql.engine import CONNECTIONS, create_engine, postgresql_dsn
from executor_client.sql.errors import Outage
from executor_client.sql.express import Express
from netpolicy.core.errors import GuardError

log = logging.getLogger("executor_client.sql")

T = TypeVar("T")
Work = Callable[[AsyncConnection], Awaitable[T]]

DEADLINE = 5.0
NOW = extract("epoch", func.now())


class Database:
    def __init__(self, url: str) -> None:
        self._engine = create_engine(url)
        self._express = Express(dsn) if (dsn := postgresql_dsn(url)) else None
        self.is_postgresql = bool(dsn)
        self._calls: set[asyncio.Task[Any]] = set()
        self._logged: set[str] = set()
        self._last_answer = 0.0
        self._make_queues()

    async def execute(self, statement: Executable, **values: object) -> CursorResult[Any]:
        return await self._call(lambda connection: connection.execute(statement, values), nullcontext())

    async def express(self, sql: str, values: Sequence[object]) -> Sequence[Any] | None:
        """A statement in PostgreSQL's own SQL. None means that the work must be done another way."""
        if not self._express or self._logged:
            return None
        try:
            async with asyncio.timeout(DEADLINE):
                rows = await self._express.fetch(sql, values)
        except TimeoutError:
            self._note(silence := _silence(DEADLINE))
        else:
            if rows is not None:
                self._note(rows)
            return rows
        raise silence

    async def transaction(self, work: Work[T]) -> T:
        """For work that locks its own rows. It does not queue behind `exclusively`."""

        async def begun(connection: AsyncConnection) -> T:
            await _lock(connection, None)
            return await work(connection)

        return await self._call(begun, nullcontext())

    async def exclusively(self, digest: bytes, work: Work[T], *, patience: int = 1) -> T:
        """In one transaction, while no process runs other work under this digest. `patience` counts deadlines."""

        async def locked(connection: AsyncConnection) -> T:
            await _lock(connection, digest)
            return await work(connection)

        return await self._call(locked, self._transactions, patience)

    async def wait_for(self, future: asyncio.Future[T | GuardError], patience: int = 1) -> T:
        """Its result, raised if it is an error. The future is left alone if the caller stops waiting."""
        called, seconds = time.monotonic(), patience * DEADLINE
        while not future.done():
            if (left := max(called, self._last_answer) + seconds - time.monotonic()) <= 0:
                self._note(silence := _silence(seconds))
                raise silence
            await asyncio.wait([future], timeout=left)
        if isinstance(result := future.result(), GuardError):
            raise result
        return result

    async def close(self) -> None:
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._express:
            self._express.close()
        await _within(DEADLINE, self._engine.dispose())
        self._make_queues()  # it may be opened again, on another event loop

    def _make_queues(self) -> None:
        connections = CONNECTIONS if self.is_postgresql else 1
        self._connections = asyncio.Semaphore(connections)
        # Transactions queue here first, so that a burst of them does not stand in the way of single statements.
        self._transactions = asyncio.Semaphore(max(1, connections - 1))

    async def _call(self, work: Work[T], queue: AbstractAsyncContextManager[None], patience: int = 1) -> T:
        """Work that has started is left to end by itself, so that its connection stays usable."""
        started = False

        async def in_turn() -> T | GuardError:
            nonlocal started
            async with queue, self._connections:
                started = True
                self._note(result := await _within(patience * DEADLINE, self._reconnecting(work)))
                return result

        # In a context of its own, since a new connection would keep the caller's, and all that it holds, alive.
        call = asyncio.create_task(in_turn(), context=contextvars.Context())
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            return await self.wait_for(call, patience)
        finally:
            if not started:
                call.cancel()

    async def _reconnecting(self, work: Work[T]) -> T:
        """A pooled connection may have died. All work is safe to repeat, which is cheaper than a ping before each."""
        try:
            return await self._committed(work)
        except DBAPIError as error:
            if not error.connection_invalidated:
                raise
        return await self._committed(work)  # SQLAlchemy has dropped the pool's other connections too

    async def _committed(self, work: Work[T]) -> T:
        async with self._engine.connect() as connection:
            result = await work(connection)
            await connection.commit()
            return result

    def _note(self, result: object) -> None:
        """Each cause is logged once an outage, however many calls fail."""
        if not isinstance(result, Outage):
            self._last_answer = time.monotonic()
            if self._logged:
                log.info("the callback store answers again")
            self._logged.clear()
        elif result.cause not in self._logged:
            self._logged.add(result.cause)
            log.error("the callback store is unavailable: %s", result.cause)


async def _lock(connection: AsyncConnection, digest: bytes | None) -> None:
    if connection.dialect.name == "sqlite":
        await connection.exec_driver_sql("BEGIN IMMEDIATE")
        return
    # Whatever the server's default, later statements must see what the lock's last holder wrote.
    await connection.execution_options(isolation_level="READ COMMITTED")
    # A replica that freezes or is cut off must not keep the lock.
    lease = func.set_config("idle_in_transaction_session_timeout", f"{DEADLINE}s", True)
    locks = [func.pg_advisory_xact_lock(cast(int.from_bytes(digest[:8], signed=True), BigInteger))] if digest else []
    await connection.execute(select(lease, *locks))


async def _within(seconds: float, work: Awaitable[T]) -> T | GuardError:
    """The result or the error. It is returned, not raised, so that the driver's exception is not chained to it."""
    task = asyncio.ensure_future(work)
    on_time, _ = await asyncio.wait([task], timeout=seconds)
    while task.cancel():  # once is not enough: the drivers then wait for the server again, to part politely
        await asyncio.wait([task], timeout=0.05)
    error = TimeoutError() if task.cancelled() else task.exception()
    if error is None:
        return task.result()
    if isinstance(error, GuardError):
        return error
    return Outage(_cause(error)) if on_time else _silence(seconds)


def _silence(seconds: float) -> Outage:
    return Outage(f"the database did not answer within {seconds:g} s")


def _cause(error: BaseException) -> str:
    """The database's own words, since it never sees a secret. Of any other error, which may quote the URL, its kind."""
    match error:
        case DBAPIError(orig=BaseException() as original):
            return _cause(original.__cause__ or original)
        case asyncpg.PostgresError() | sqlite3.Error() | asyncpg.ClientConfigurationError():
            return str(error).partition("\n")[0]
        case ssl.SSLError() | socket.gaierror():
            return str(error.strerror)
        case OSError(errno=int(number)):
            return os.strerror(number)
    return type(error).__name__
