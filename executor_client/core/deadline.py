"""A time limit that does not blame the other side for the time in which our own event loop was blocked."""

import asyncio

_LATE_SECONDS = 0.25  # a timer that fires later than this was held up
_GRACE_SECONDS = 1


def grace(due: float) -> float:
    """The seconds to go on waiting, for a timer that has just fired. An answer may have come while the loop stood."""
    return _GRACE_SECONDS if asyncio.get_running_loop().time() - due > _LATE_SECONDS else 0


class Deadline:
    """As `asyncio.timeout`, but it grants `grace`, once."""

    __slots__ = ("_seconds", "_timeout", "_timer")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        loop = asyncio.get_running_loop()
        due = loop.time() + self._seconds
        self._timer = loop.call_at(due, lambda: self._timeout.reschedule(loop.time() + grace(due)))

    async def __aexit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(kind, error, None)
