"""Idle connections.

Invariant: a connection is handed out only for the host that its certificate was verified against, and only if its
address is among those that the caller has just looked up and judged.
"""

import asyncio
import contextvars
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from executor_client.core.transport.http import HttpConnection
from netpolicy.core.ranges import Address

IDLE_SECONDS = 4  # under the 5 s after which many servers hang up
MAX_AGE_SECONDS = 15  # well under the time that a gateway which is being replaced gives its connections
_SPARE = 64  # idle connections that are kept beyond one for each slot


@dataclass(slots=True, repr=False, eq=False)
class Connection:
    host: str
    address: Address
    http: HttpConnection
    opened: float = field(default_factory=time.monotonic)
    last_used: float = field(default_factory=time.monotonic)

    def has_expired(self) -> bool:
        return time.monotonic() >= min(self.last_used + IDLE_SECONDS, self.opened + MAX_AGE_SECONDS)


class Pool:
    def __init__(self, slots: int) -> None:
        self._size = slots + _SPARE
        self._idle: list[Connection] = []
        self._sweeper: asyncio.Task[None] | None = None

    async def take(self, host: str, addresses: Sequence[Address]) -> Connection | None:
        while connection := next((c for c in reversed(self._idle) if c.host == host and c.address in addresses), None):
            self._idle.remove(connection)
            if not connection.has_expired() and await connection.http.prepare_for_reuse():
                return connection
            connection.http.close()
        return None

    def give_back(self, connection: Connection) -> None:
        connection.last_used = time.monotonic()
        if not connection.http.may_be_reused():
            connection.http.close()
            return
        self._idle.append(connection)
        if len(self._idle) > self._size:
            self._idle.pop(0).http.close()
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep(), context=contextvars.Context())

    async def aclose(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        while self._idle:
            self._idle.pop().http.close()

    async def _sweep(self) -> None:
        while self._idle:
            await asyncio.sleep(IDLE_SECONDS)
            for connection in [connection for connection in self._idle if connection.has_expired()]:
                self._idle.remove(connection)
                connection.http.close()
