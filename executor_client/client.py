"""The parts, put together."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Self

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery.dispatcher import Dispatcher
from executor_client.limits import DRAIN_SECONDS, Limits
from executor_client.registry import Authorizer, Registry
from executor_client.report import Hook, Reporter
from executor_client.store import CallbackStore, MemoryStore
from executor_client.transport.network import Internet, Network
from executor_client.transport.pinned import PinnedTransport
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
    ) -> None:
        """`network` takes a `testing.FakeInternet`. The policy is applied on top of it as on the real one."""
        self._policy = current = CurrentPolicy(policy)
        limits = Limits() if limits is None else limits
        report = Reporter(on_report)
        self._store = MemoryStore() if store is None else store
        self._transport = PinnedTransport(current, limits, Internet(current()) if network is None else network)
        self._dispatcher = Dispatcher(current, limits, self._store, self._transport, report)
        self._drain_seconds = drain_seconds
        self._resources = AsyncExitStack()
        self.registry = Registry(authorize, current, limits, self._store, self._transport, report)

    async def __aenter__(self) -> Self:
        await self._resources.enter_async_context(self._store)
        self._resources.push_async_callback(self._transport.aclose)
        await self._resources.enter_async_context(self._policy.following())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def publish(
        self, task_id: str, body: bytes | Callable[[str], bytes], *, final: bool = False, size: int = 0
    ) -> None:
        """Queue a JSON body for each of the task's callbacks. After a `final` one is out, they are removed.

        A function is asked for the body of each `version` that is registered. `size` is the memory that it holds.
        """
        if isinstance(body, bytes):
            self._dispatcher.publish(task_id, lambda _: body, len(body), final=final)
        elif callable(body):
            self._dispatcher.publish(task_id, body, size, final=final)
        else:
            raise TypeError(f"the body must be bytes, not {type(body).__name__}")

    def end(self, task_id: str) -> None:
        """Remove the callbacks of a task that ends without a final event, once its other events are out."""
        self._dispatcher.end(task_id)

    async def flush(self) -> None:
        """Wait until no event is queued."""
        await self._dispatcher.flush()

    async def aclose(self) -> int:
        """Deliver for up to `drain_seconds`, then report each event that is left, and return their number."""
        async with self._resources:
            return await self._dispatcher.aclose(self._drain_seconds)
