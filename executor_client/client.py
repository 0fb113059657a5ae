"""The client for an executor that does not use a2a-sdk."""

import asyncio
from collections.abc import Callable
from typing import Self

from executor_client.delivery.composer import Composer
from executor_client.delivery.events import Event, Kind, new_event_id
from executor_client.engine import Engine
from executor_client.limits import DRAIN_SECONDS, Limits
from executor_client.registry import Authorizer
from executor_client.report import Hook
from executor_client.signer import Signer
from executor_client.store import CallbackStore
from executor_client.transport.network import Network
from netpolicy.core.policy import Policy


class CallbackClient:
    """Registers and delivers callbacks. Make one for the process, and use it on one event loop, in `async with`."""

    def __init__(
        self,
        authorize: Authorizer,
        *,
        policy: Policy | None = None,
        limits: Limits | None = None,
        store: CallbackStore | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        """`network` takes a `testing.FakeInternet`. The policy is applied on top of it as on the real one."""
        limits = Limits() if limits is None else limits
        self._engine = Engine(authorize, Composer(), policy, limits, store, on_report, drain_seconds, network, signer)
        self._dispatcher = self._engine.dispatcher
        self.registry = self._engine.registry

    async def __aenter__(self) -> Self:
        await self._engine.open("CallbackClient")
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def publish(
        self, task_id: str, body: bytes | Callable[[str], bytes], *, final: bool = False, size: int = 0
    ) -> None:
        """Queue a JSON body for each of the task's callbacks. After a `final` one is out, they are removed.

        A function is asked for the body of each `version` that is registered. `size` is the memory that it holds.
        This never waits, so a full queue drops its oldest event. `send` waits instead.
        """
        size, now = _size_of(body, size), asyncio.get_running_loop().time()
        ready, render = (body, None) if isinstance(body, bytes) else (b"", body)
        self._dispatcher.publish(task_id, Event(new_event_id(), Kind.OPAQUE, ready, size, now, final), render=render)

    async def send(
        self, task_id: str, body: bytes | Callable[[str], bytes], *, final: bool = False, size: int = 0
    ) -> None:
        """Like `publish`, but first wait for room in the queues, for as long as the task's receivers make progress.

        With `SqlStore`, it returns once the event is in the database.
        """
        await self._dispatcher.wait_for_room(task_id, _size_of(body, size), final=final)
        self.publish(task_id, body, final=final, size=size)
        await asyncio.sleep(0)  # lets deliveries run beside a publisher that never yields
        await self._dispatcher.wait_until_stored(task_id)

    def end(self, task_id: str) -> None:
        """Remove the callbacks of a task that ends without a final event, once its other events are out."""
        self._dispatcher.end(task_id)

    async def flush(self) -> None:
        """Wait until no event is queued, but for those that `SqlStore` keeps for later or for another replica."""
        await self._dispatcher.flush()

    async def aclose(self) -> int:
        """Deliver for up to `drain_seconds`, then report each event that is lost, and return their number."""
        return await self._engine.aclose()


def _size_of(body: object, size: int) -> int:
    if isinstance(body, bytes):
        return len(body)
    if not callable(body):
        raise TypeError(f"the body must be bytes, not {type(body).__name__}")
    if size < 0:
        raise ValueError(f"size must not be negative, and is {size}")
    return size
