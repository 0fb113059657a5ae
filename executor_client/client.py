"""The client for an executor that does not use a2a-sdk."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Self

from executor_client.core.limits import DRAIN_SECONDS, Limits
from executor_client.core.registry import Authorizer
from executor_client.core.report import Hook
from executor_client.core.signer import Signer
from executor_client.core.transport.network import Network
from executor_client.delivery.composer import Composer
from executor_client.delivery.events import NO_PUBLICATION, Event, Kind, Publication, new_event_id, silent_end
from executor_client.delivery.status import CallbackStatus
from executor_client.delivery.store import Store
from executor_client.engine import Engine
from netpolicy.core.policy import Policy


class CallbackClient:
    """Registers and delivers callbacks. Make one for the process, and use it on one event loop, in `async with`."""

    def __init__(
        self,
        authorize: Authorizer,
        *,
        policy: Policy | None = None,
        limits: Limits | None = None,
        store: Store | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        """`network` takes a `testing.FakeInternet`. The policy is applied on top of it as on the real one."""
        limits = Limits() if limits is None else limits
        self._engine = Engine(
            "CallbackClient", authorize, Composer(), policy, limits, store, on_report, drain_seconds, network, signer
        )
        self.registry = self._engine.registry

    async def __aenter__(self) -> Self:
        await self._engine.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def publish(
        self, task_id: str, body: bytes | Callable[[str], bytes], *, final: bool = False, size: int = 0
    ) -> None:
        """Queue a JSON body for each of the task's callbacks. After a `final` one, they get nothing more.

        A function is asked for the body of each `version` that is registered. `size` is the memory that it holds.
        This never waits, so a full queue drops its oldest event. `send` waits instead.
        """
        size, now = _size_of(body, size), self._engine.now()
        ready, how = (body, NO_PUBLICATION) if isinstance(body, bytes) else (b"", Publication(render=cache(body)))
        self._engine.publish(task_id, Event(new_event_id(), Kind.OPAQUE, ready, size, now, final, publication=how))

    async def send(
        self, task_id: str, body: bytes | Callable[[str], bytes], *, final: bool = False, size: int = 0
    ) -> None:
        """Like `publish`, but first wait for room in the queues, for as long as the task's receivers make progress.

        With `SqlStore`, it returns once the event is in the database.
        """
        self._engine.now()
        await self._engine.wait_for_room(task_id, _size_of(body, size))
        self.publish(task_id, body, final=final, size=size)
        await self._engine.store.stored(task_id)

    def end(self, task_id: str) -> None:
        """Remove the callbacks of a task that ends without a final event, once its other events are out."""
        self._engine.publish(task_id, silent_end(self._engine.now()))

    async def erase(self, task_id: str) -> None:
        """Remove the task's callbacks at once, with their waiting events and their failures."""
        await self._engine.store.erase(task_id)

    async def status(self, task_id: str) -> Sequence[CallbackStatus]:
        """For each of the task's callbacks: what waits, what failed, and when the next attempt is."""
        return await self._engine.store.status(task_id)

    async def flush(self) -> int:
        """Wait until no event is due within seconds. Return how many wait for later, or for another replica."""
        return await self._engine.flush()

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
