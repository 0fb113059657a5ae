"""Runs work on a connection.

Invariants: all work ends by its deadline, even if the server hangs. Every failure comes out as an Outage, with its
cause in words and no exception chain. A connection that has failed is never used again, so the next call finds
whichever server the URL leads to by then.
"""

import asyncio
import contextvars
import logging
import os
import socket
import sqlite3
import ssl
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import asyncpg  # type: ignore[import-untyped]

from executor_client.core.deadline import Deadline
from executor_client.core.limits import KIB
from executor_client.sql.drivers import Connection, connect
from executor_client.sql.errors import Outage
from executor_client.sql.sealing import Keyring
from executor_client.sql.url import parse
from netpolicy.core.errors import GuardError

log = logging.getLogger("executor_client.sql")

T = TypeVar("T")
Work = Callable[[Connection], Awaitable[T]]

DEADLINE = 5.0
CONNECTIONS = 4
_SLOWEST_LINK = 256 * KIB  # a second: the deadline grows by this with the bytes to move
_LIST_LENGTH = 500  # under the 999 values that an older SQLite takes
_CLOCK_SECONDS = 0.05  # a smaller difference from the database's clock is the time that asking took
_URL_MISTAKES = (
    asyncpg.ClientConfigurationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.UndefinedObjectError,
    asyncpg.InvalidParameterValueError,
    FileNotFoundError,
    ssl.SSLCertVerificationError,
    ValueError,
)


def seconds_for(size: int) -> float:
    """The deadline for work that moves this many bytes."""
    return DEADLINE + size // _SLOWEST_LINK


class Database:
    def __init__(self, url: str, keys: str | Sequence[str]) -> None:
        self.keyring = Keyring(keys)
        self.url = parse(url)
        self.offset = 0.0
        """From the event loop's clock, which means nothing in another process, to Unix time by the database's."""
        self.down_since: float | None = None
        self._logged: set[str] = set()
        self._idle: list[Connection] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._last_failure: Outage | None = None
        self._connections = asyncio.Semaphore(CONNECTIONS)

    def now(self) -> float:
        """Unix time by the database's clock."""
        return asyncio.get_running_loop().time() + self.offset

    async def read_clock(self) -> None:
        clock = asyncio.get_running_loop().time
        asked, theirs = clock(), await self.run(lambda connection: connection.clock())
        if not asked - _CLOCK_SECONDS < theirs - self.offset < clock() + _CLOCK_SECONDS:
            self.offset = theirs - clock()

    async def fetch(self, statement: str, *values: object, size: int = 0) -> Sequence[Any]:
        return await self.run(lambda connection: connection.fetch(statement, *values), seconds_for(size))

    async def fetch_each(self, statement: str, values: Sequence[object], size: int = 0) -> list[Any]:
        """For a statement that takes one list, of any length."""
        lists = (values[first : first + _LIST_LENGTH] for first in range(0, len(values), _LIST_LENGTH))
        return [row for each in lists for row in await self.fetch(statement, each, size=size)]

    async def run(self, work: Work[T], seconds: float = 0) -> T:
        """The work is safe to repeat. One that waits its turn fails with those ahead."""
        seconds, earlier = seconds or DEADLINE, self._last_failure
        async with self._connections:
            if self._last_failure and self._last_failure is not earlier:
                raise Outage(self._last_failure.cause)
            try:
                async with Deadline(seconds):
                    result = await self._reconnecting(work)
            except GuardError:
                raise
            except Exception as error:
                self._last_failure = outage = _as_outage(error, seconds)
            else:
                if self.down_since is not None:
                    log.info("the callback store answers again")
                    self.down_since, self._logged = None, set()
                return result
        self._note(outage)
        raise outage

    async def close(self) -> None:
        self._discard()
        await asyncio.gather(*self._closing, return_exceptions=True)
        self._connections = asyncio.Semaphore(CONNECTIONS)  # it may be opened on another loop

    async def _reconnecting(self, work: Work[T]) -> T:
        """An idle connection may have died. Repeating the work is cheaper than a ping before each."""
        if self._idle:
            try:
                return await self._on(self._idle.pop(), work)
            except GuardError:
                raise
            except Exception:
                self._discard()
        # In a context of its own, since a connection would keep the caller's, and all that it holds, alive.
        return await self._on(await asyncio.create_task(connect(self.url), context=contextvars.Context()), work)

    async def _on(self, connection: Connection, work: Work[T]) -> T:
        try:
            result = await work(connection)
        except BaseException:
            self._discard(connection)
            raise
        self._idle.append(connection)
        return result

    def _discard(self, broken: Connection | None = None) -> None:
        """This one, or else all that are idle."""
        going, self._idle = ([broken], self._idle) if broken else (self._idle, [])
        for connection in going:
            self._closing.add(closing := asyncio.create_task(connection.close()))
            closing.add_done_callback(self._closing.discard)

    def _note(self, outage: Outage) -> None:
        """Each cause is logged once an outage, however many calls fail."""
        if self.down_since is None:
            self.down_since = asyncio.get_running_loop().time()
        if outage.cause not in self._logged:
            self._logged.add(outage.cause)
            log.error("the callback store is unavailable: %s", outage.cause)


def _as_outage(error: BaseException, seconds: float) -> Outage:
    """In the database's words, since it never sees a secret. Of another error, which may quote the URL, its kind."""
    cause = type(error).__name__
    match error:
        case sqlite3.Error(sqlite_errorcode=sqlite3.SQLITE_FULL):
            cause = f"{error}; free some space on its disk, and the store goes on by itself"
        case asyncpg.PostgresError() | sqlite3.Error() | asyncpg.ClientConfigurationError():
            cause = str(error).partition("\n")[0]
        case TimeoutError():
            cause = f"the database did not answer within {seconds:g} s"
        case ssl.SSLCertVerificationError():
            cause = f"{error.strerror}; name the server's CA in sslrootcert, which channel_binding=require needs too"
        case ssl.SSLError() | socket.gaierror():
            cause = str(error.strerror)
        case OSError(errno=int(number)):
            cause = os.strerror(number)
    return Outage(cause, is_mistake=isinstance(error, _URL_MISTAKES))
