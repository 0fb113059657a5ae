"""The client, as the parts that an a2a-sdk request handler takes."""

from contextlib import AbstractContextManager

from a2a.plugins import PluginManager, get_global
from a2a.server.agent_execution import RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.cluster import LegacyTaskStoreAdapter, VersionedTaskStore
from a2a.server.owner_resolver import OwnerResolver, resolve_user_scope
from a2a.server.tasks import InMemoryTaskStore, TaskStore

from executor_client.a2a.guard import Guard, HandlerOptions
from executor_client.a2a.sdk_1.composer import A2AComposer
from executor_client.a2a.sdk_1.configs import Authorize, Configs, MarkCreation
from executor_client.a2a.sdk_1.plugins import PushHooks
from executor_client.a2a.sdk_1.sender import Sender
from executor_client.a2a.wrapping import wrapping
from executor_client.core.limits import DRAIN_SECONDS, Limits
from executor_client.core.report import Hook
from executor_client.core.signer import Signer
from executor_client.core.transport.network import Network
from executor_client.delivery.store import Store
from executor_client.engine import Engine
from netpolicy.core.policy import Policy


class PushGuard(Guard):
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
        store: Store | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        tasks = task_store if isinstance(task_store, VersionedTaskStore) else LegacyTaskStoreAdapter(task_store)
        limits = Limits() if limits is None else limits
        plugins = get_global() if plugins is None else plugins
        underlying = tasks.store if isinstance(tasks, LegacyTaskStoreAdapter) else tasks
        self._sender = sender = Sender(tasks, plugins)
        configs = Configs(sender, tasks, owner_resolver, authorize)
        access = configs.has_right
        composer = A2AComposer(sender, PushHooks(plugins, limits.request_seconds), limits.payload_bytes)
        engine = Engine("PushGuard", access, composer, policy, limits, store, on_report, drain_seconds, network, signer)
        may_miss_callbacks = store is None and not isinstance(underlying, InMemoryTaskStore)
        super().__init__(task_store, engine, sender, may_miss_callbacks=may_miss_callbacks)
        self.handler_options = HandlerOptions(
            push_config_store=configs,
            push_sender=sender,
            request_context_builder=MarkCreation(request_context_builder or SimpleRequestContextBuilder()),
        )

    def _watching_saves(self) -> AbstractContextManager[None]:
        return wrapping(self._task_store, "save", self._sender.save)
