"""The client, as the parts that the request handler of a2a-sdk 0.3 takes."""

from contextlib import ExitStack
from functools import partial
from typing import Self

from a2a.server.agent_execution import RequestContextBuilder, SimpleRequestContextBuilder
from a2a.server.tasks import InMemoryTaskStore, TaskStore

from executor_client.a2a.redaction import redacting
from executor_client.a2a.sdk_0_3.access import Authorize, has_right
from executor_client.a2a.sdk_0_3.callers import NoteMessages
from executor_client.a2a.sdk_0_3.composer import WholeTasks
from executor_client.a2a.sdk_0_3.configs import Configs
from executor_client.a2a.sdk_0_3.sender import Sender
from executor_client.a2a.sdk_0_3.tasks import OwnedTasks, OwnerResolver
from executor_client.a2a.wiring import HandlerOptions, warn_of_callbacks_in_memory
from executor_client.engine import Engine
from executor_client.limits import DRAIN_SECONDS, Limits
from executor_client.report import Hook
from executor_client.signer import Signer
from executor_client.store import CallbackStore
from executor_client.transport.network import Network
from netpolicy.core.policy import Policy


class PushGuard:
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
        store: CallbackStore | None = None,
        on_report: Hook | None = None,
        drain_seconds: float = DRAIN_SECONDS,
        network: Network | None = None,
        signer: Signer | None = None,
    ) -> None:
        limits = Limits() if limits is None else limits
        self._task_store, self._owner_resolver = task_store, owner_resolver
        self._may_miss_callbacks = store is None and not isinstance(task_store, InMemoryTaskStore)
        self._tasks = OwnedTasks.of(task_store, owner_resolver)
        access, composer = partial(has_right, self._tasks, authorize), WholeTasks(limits.payload_bytes)
        self._engine = Engine(access, composer, policy, limits, store, on_report, drain_seconds, network, signer)
        self._sender = Sender(self._engine.dispatcher)
        self._configs = Configs(self._engine.registry, self._tasks, self._sender)
        self._installed = ExitStack()
        self.handler_options = HandlerOptions(
            push_config_store=self._configs,
            push_sender=self._sender,
            request_context_builder=NoteMessages(request_context_builder or SimpleRequestContextBuilder()),
        )

    async def __aenter__(self) -> Self:
        with ExitStack() as installing:
            installing.enter_context(self._tasks.watched(self._owner_resolver, self._sender.send_notification))
            installing.enter_context(redacting())
            await self._engine.open("PushGuard")
            self._installed = installing.pop_all()
        self._configs.is_open = True
        if self._may_miss_callbacks:
            warn_of_callbacks_in_memory(self._task_store)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def flush(self) -> None:
        """Wait until no event is queued, but for those that `SqlStore` keeps for later or for another replica."""
        self._sender.publish_gathered()
        await self._engine.dispatcher.flush()

    async def aclose(self) -> int:
        """Deliver for up to `drain_seconds`, then report each event that is lost, and return their number."""
        self._configs.is_open = False
        with self._installed:
            return await self._engine.aclose(self._sender.on_closing)
