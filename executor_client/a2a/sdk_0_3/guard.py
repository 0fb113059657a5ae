"""The client, as the parts that the request handler of a2a-sdk 0.3 takes."""

from contextlib import AbstractContextManager

from a2a.server.agent_execution import RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.tasks import InMemoryTaskStore, TaskStore

from executor_client.a2a.guard import Guard, HandlerOptions
from executor_client.a2a.sdk_0_3.callers import NoteMessages
from executor_client.a2a.sdk_0_3.configs import Authorize, Configs
from executor_client.a2a.sdk_0_3.sender import Sender, WholeTasks
from executor_client.a2a.sdk_0_3.tasks import OwnedTasks, OwnerResolver
from executor_client.core.limits import DRAIN_SECONDS, Limits
from executor_client.core.report import Hook
from executor_client.core.signer import Signer
from executor_client.core.transport.network import Network
from executor_client.delivery.store import Store
from executor_client.engine import Engine
from netpolicy.core.policy import Policy


class PushGuard(Guard):
    """Guards the push notifications of the SDK's request handler.

        async with PushGuard(task_store) as guard:
            handler = DefaultRequestHandler(executor, task_store, **guard.handler_options)

    The arguments are those under a2a-sdk 1.x, except for `plugins`, which this SDK does not have.
    """

    def __init__(
        self,
        task_store: TaskStore,
        *,
        authorize: Authorize | None = None,
        owner_resolver: OwnerResolver = lambda context: context.user.user_name,
        request_context_builder: RequestContextBuilder | None = None,
        policy: Policy | None = None,
        limits: Limits | None = None,
        store: Store | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        limits = Limits() if limits is None else limits
        self._owner_resolver, self._sender = owner_resolver, Sender()
        self._tasks = OwnedTasks.of(task_store, owner_resolver)
        configs = Configs(self._sender, self._tasks, authorize)
        access, composer = configs.has_right, WholeTasks(limits.payload_bytes)
        engine = Engine("PushGuard", access, composer, policy, limits, store, on_report, drain_seconds, network, signer)
        may_miss_callbacks = store is None and not isinstance(task_store, InMemoryTaskStore)
        super().__init__(task_store, engine, self._sender, may_miss_callbacks=may_miss_callbacks)
        self.handler_options = HandlerOptions(
            push_config_store=configs,
            push_sender=self._sender,
            request_context_builder=NoteMessages(request_context_builder or SimpleRequestContextBuilder()),
        )

    def _watching_saves(self) -> AbstractContextManager[None]:
        return self._tasks.watched(self._owner_resolver, self._sender.on_saved)
