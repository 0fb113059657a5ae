"""The client, as the parts that an a2a-sdk request handler takes."""

from contextlib import ExitStack
from typing import Self

from a2a.plugins import PluginManager, get_global
from a2a.server.agent_execution import RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.cluster import LegacyTaskStoreAdapter, VersionedTaskStore
from a2a.server.owner_resolver import OwnerResolver, resolve_user_scope
from a2a.server.tasks import InMemoryTaskStore, TaskStore

from executor_client.a2a.access import Access, Authorize, MarkCreation
from executor_client.a2a.composer import A2AComposer
from executor_client.a2a.configs import Configs
from executor_client.a2a.plugins import PushHooks
from executor_client.a2a.redaction import redacting
from executor_client.a2a.saves import watching
from executor_client.a2a.sender import Sender
from executor_client.a2a.snapshots import Snapshots
from executor_client.a2a.wiring import HandlerOptions, warn_of_callbacks_in_memory
from executor_client.delivery.outbox import DurableStore
from executor_client.engine import Engine
from executor_client.limits import DRAIN_SECONDS, Limits
from executor_client.report import Hook
from executor_client.signer import Signer
from executor_client.store import CallbackStore
from executor_client.transport.network import Network
from netpolicy.core.policy import Policy


class PushGuard:
    """Guards the push notifications of either of the SDK's request handlers.

        async with PushGuard(task_store) as guard:
            handler = DefaultRequestHandler(executor, task_store, card, **guard.handler_options)

    `owner_resolver`, `request_context_builder` and `plugins` are the SDK's. The arguments after them are
    CallbackClient's.
    """

    def __init__(
        self,
        task_store: TaskStore | VersionedTaskStore,
        *,
        authorize: Authorize | None = None,
        owner_resolver: OwnerResolver = resolve_user_scope,
        request_context_builder: RequestContextBuilder | None = None,
        plugins: PluginManager | None = None,
        policy: Policy | None = None,
        limits: Limits | None = None,
        store: CallbackStore | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        tasks = task_store if isinstance(task_store, VersionedTaskStore) else LegacyTaskStoreAdapter(task_store)
        limits = Limits() if limits is None else limits
        plugins = get_global() if plugins is None else plugins
        self._task_store = task_store
        underlying = tasks.store if isinstance(tasks, LegacyTaskStoreAdapter) else tasks
        self._may_miss_callbacks = store is None and not isinstance(underlying, InMemoryTaskStore)
        # Guards that share a task store send to the same callbacks if they have one store, or each a shared one.
        self._sender = Sender(owner_resolver, plugins, "shared" if store and store.shared else id(store or self))
        hooks = PushHooks(plugins, limits.request_seconds)
        composer = A2AComposer(
            self._sender, Snapshots(tasks), hooks, limits.payload_bytes, isinstance(store, DurableStore)
        )
        self._engine = Engine(
            Access(tasks, authorize), composer, policy, limits, store, on_report, drain_seconds, network, signer
        )
        self._sender.dispatcher = self._engine.dispatcher
        self._configs = Configs(self._engine.registry, tasks, self._sender, owner_resolver)
        self._installed = ExitStack()
        self.handler_options = HandlerOptions(
            push_config_store=self._configs,
            push_sender=self._sender,
            request_context_builder=MarkCreation(request_context_builder or SimpleRequestContextBuilder()),
        )

    async def __aenter__(self) -> Self:
        await self._engine.open("PushGuard")
        self._installed.enter_context(redacting())
        self._sender.tracker = self._installed.enter_context(watching(self._task_store, self._sender))
        self._configs.is_open = True
        if self._may_miss_callbacks:
            warn_of_callbacks_in_memory(self._task_store)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def flush(self) -> None:
        """Wait until no event is queued, but for those that `SqlStore` keeps for later or for another replica."""
        self._sender.tracker.announce_all()
        await self._engine.dispatcher.flush()

    async def aclose(self) -> int:
        """Deliver for up to `drain_seconds`, then report each event that is lost, and return their number."""
        self._configs.is_open = False
        with self._installed:
            return await self._engine.aclose(lambda: self._sender.tracker.on_closing(self._sender))
