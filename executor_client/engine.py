"""The parts, put together, under both `CallbackClient` and `PushGuard`."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from executor_client.core.attempt import PinnedTransport
from executor_client.core.limits import Limits
from executor_client.core.outcome import Outcome
from executor_client.core.registry import Authorizer, Registry
from executor_client.core.report import Hook, Report, Reporter, observed
from executor_client.core.signer import Signer
from executor_client.core.transport.network import Internet, Network
from executor_client.current_policy import CurrentPolicy
from executor_client.delivery.composer import Composer
from executor_client.delivery.events import Event
from executor_client.delivery.memory import MemoryStore
from executor_client.delivery.store import Client, Store
from executor_client.delivery.worker import Worker
from netpolicy.core.policy import Policy

_FIRST_LOOK_SECONDS, _LOOK_SECONDS = 0.001, 0.1  # between a publisher's looks at a full queue


class Engine:
    def __init__(
        self,
        name: str,
        authorize: Authorizer,
        composer: Composer,
        policy: Policy | None,
        limits: Limits,
        store: Store | None,
        on_report: Hook | None,
        drain_seconds: float,
        network: Network | None,
        signer: Signer | None,
    ) -> None:
        self._name = name
        self._policy = current = CurrentPolicy(policy)
        self.report = Reporter(on_report)
        self.store = MemoryStore() if store is None else store
        self._client = Client(limits, composer, self.report, getattr(signer, "issuer", ""))
        self._transport = PinnedTransport(current, limits, network or Internet(current()), self.report)
        self._worker = Worker(self.store, self._client, self._transport, signer)
        self.registry = Registry(authorize, current, limits, self.store, self._transport, self.report)
        self._drain_seconds = drain_seconds
        self._resources = AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing: asyncio.Task[int] | None = None
        self._is_closed = False

    async def open(self) -> None:
        if self._loop or self._is_closed:
            raise RuntimeError(
                f"this {self._name} has been entered or closed before; make a new one for each `async with`"
            )
        async with AsyncExitStack() as opening:
            self.store.serve(self._client)
            opening.callback(self.store.dismiss)
            await opening.enter_async_context(self.store)
            opening.push_async_callback(self._transport.aclose)
            await opening.enter_async_context(self._policy.following())
            observed.add(self.store)
            opening.callback(observed.discard, self.store)
            self._resources = opening.pop_all()
        self._loop = asyncio.get_running_loop()
        self._worker.start()

    def misuse(self) -> str | None:
        """The rule that a call from here would break."""
        if not self._loop:
            return f"{self._name} is not running; use it in `async with`"
        with suppress(RuntimeError):
            if asyncio.get_running_loop() is self._loop:
                return None
        return (
            f"use {self._name} only on the event loop that entered it; from another thread or loop, hand the call "
            "over with loop.call_soon_threadsafe or asyncio.run_coroutine_threadsafe"
        )

    @property
    def is_closing(self) -> bool:
        return self._closing is not None

    def now(self) -> float:
        """By the event loop's clock. Raises RuntimeError for a `misuse`."""
        if rule := self.misuse():
            raise RuntimeError(rule)
        return asyncio.get_running_loop().time()

    def publish(self, task_id: str, event: Event) -> None:
        if not self._is_closed:
            self.store.append(task_id, event)
        elif not event.publication.is_silent:
            self.report(Report("delivery", Outcome.SHUTDOWN, task_id, "", kind=event.kind, last=event.final))

    async def wait_for_room(self, task_id: str, size: int) -> None:
        seconds = _FIRST_LOOK_SECONDS
        while not self._is_closed and not await self.store.has_room(task_id, size):
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _LOOK_SECONDS)

    async def flush(self) -> int:
        self.now()
        return 0 if self._is_closed else await self._worker.flush()

    async def aclose(self, publish_the_rest: Callable[[], None] = lambda: None) -> int:
        """`publish_the_rest` is called before the drain, and again when it is about to end.

        If this is cancelled, it reports what is lost at once. A cancel scope would cancel any further wait too, so the
        resources are closed in a task of their own.
        """
        if not self._loop or self._closing:
            self._is_closed |= not self._loop
            return 0
        publish_the_rest()
        self._closing = asyncio.create_task(self._close(publish_the_rest))
        try:
            return await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            self._stop(publish_the_rest)
            self._abandon()
            raise

    async def _close(self, publish_the_rest: Callable[[], None]) -> int:
        async with self._resources:
            try:
                self._worker.start_draining()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._drain_seconds):
                        await self._worker.flush()
                        publish_the_rest()
                        await self._worker.flush()
                self._stop(publish_the_rest)
                await self._worker.stopped()
                await self.store.hand_over()
            finally:
                self._worker.stop()
                left = self._abandon()
        return left

    def _stop(self, publish_the_rest: Callable[[], None]) -> None:
        publish_the_rest()
        self._worker.stop()

    def _abandon(self) -> int:
        self._is_closed = True
        return self.store.abandon()
