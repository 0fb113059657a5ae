"""The parts, put together, under both `CallbackClient` and `PushGuard`."""

from collections.abc import Callable
from contextlib import AsyncExitStack

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery.composer import Composer
from executor_client.delivery.dispatcher import Dispatcher
from executor_client.delivery.outbox import DurableStore
from executor_client.limits import Limits
from executor_client.registry import Authorizer, Registry
from executor_client.report import Hook, Reporter, logger, observing
from executor_client.signer import Signer
from executor_client.store import CallbackStore, MemoryStore
from executor_client.transport.network import Internet, Network
from executor_client.transport.pinned import PinnedTransport
from netpolicy.core.policy import Policy


class Engine:
    def __init__(
        self,
        authorize: Authorizer,
        composer: Composer,
        policy: Policy | None,
        limits: Limits,
        store: CallbackStore | None,
        on_report: Hook | None,
        drain_seconds: float,
        network: Network | None,
        signer: Signer | None,
    ) -> None:
        self._policy = current = CurrentPolicy(policy)
        report = Reporter(on_report)
        self._store = store = MemoryStore() if store is None else store
        if "outage_seconds" in limits.model_fields_set and not isinstance(store, DurableStore):
            logger.warning("outage_seconds has no effect while events are kept in memory; pass store=SqlStore(...)")
        self._transport = PinnedTransport(current, limits, Internet(current()) if network is None else network)
        self._drain_seconds = drain_seconds
        self._resources = AsyncExitStack()
        self._was_used = False
        self.dispatcher = Dispatcher(current, limits, store, composer, self._transport, signer, report)
        self.registry = Registry(
            authorize, current, limits, store, self._transport, report, self.dispatcher.on_registered
        )

    async def open(self, name: str) -> None:
        if self._was_used:
            raise RuntimeError(f"this {name} has been entered or closed before; make a new one for each `async with`")
        await self._resources.enter_async_context(self._store)
        self._was_used = True
        self._resources.push_async_callback(self._transport.aclose)
        await self._resources.enter_async_context(self._policy.following())
        self._resources.enter_context(observing(self.dispatcher.budget))
        self.dispatcher.start()

    async def aclose(self, publish_the_rest: Callable[[], None] = lambda: None) -> int:
        """`publish_the_rest` is called before the drain, and again whenever it is about to end."""
        self._was_used = True
        async with self._resources:
            publish_the_rest()
            return await self.dispatcher.aclose(self._drain_seconds, publish_the_rest)
