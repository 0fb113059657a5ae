"""The first of several connections to open, as in RFC 8305, so that a dead address costs only a moment."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from executor_client.core.outcome import AttemptFailed, Outcome
from executor_client.core.transport.stream import Stream
from netpolicy.core.ranges import Address

_HEAD_START = 0.3  # seconds


async def first_to_open(
    addresses: Sequence[Address], dial: Callable[[Address], Coroutine[Any, Any, Stream]]
) -> tuple[Address, Stream]:
    """`dial` raises AttemptFailed. A denial ends the race, and any other failure starts the next address."""
    waiting = list(reversed(addresses))
    running: dict[asyncio.Task[Stream], Address] = {}
    outcome = Outcome.CONNECT_FAILED
    try:
        while waiting or running:
            if waiting:
                address = waiting.pop()
                running[asyncio.create_task(dial(address))] = address
            done, _ = await asyncio.wait(running, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                address = running.pop(task)
                try:
                    return address, task.result()
                except AttemptFailed as failure:
                    if failure.outcome is Outcome.EGRESS_DENIED:
                        raise
                    if failure.outcome is Outcome.TLS_FAILED:  # says more than another address's silence
                        outcome = failure.outcome
        raise AttemptFailed(outcome)
    finally:
        for task in running:
            task.cancel()
            task.add_done_callback(_close_loser)


def _close_loser(task: asyncio.Task[Stream]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().close()
