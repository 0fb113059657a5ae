"""A semaphore of which nobody gets more than a share."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary


class Shares:
    """First come, first served, within each holder's share."""

    def __init__(self, in_all: int, each: int) -> None:
        self._all = asyncio.Semaphore(in_all)
        self._each = each
        self._holders: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def holding(self, holder: Hashable, wait_seconds: float | None) -> AsyncIterator[None]:
        """Raises TimeoutError if the wait is longer."""
        async with AsyncExitStack() as held:
            async with asyncio.timeout(wait_seconds):
                await held.enter_async_context(self._holders.setdefault(holder, asyncio.Semaphore(self._each)))
                await held.enter_async_context(self._all)
            yield
