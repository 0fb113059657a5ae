"""What a caller may do with callbacks: create or update, get, list and delete.

Invariants: every method asks the authorizer first, and a refusal is the same whether or not the task exists.
A caller reaches only keys that hold their own name and instance. No method returns a token or credentials.
"""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

from executor_client.core.attempt import PinnedTransport
from executor_client.core.callbacks import Callback, CallbackStore, IdTaken, Key, StoreUnavailable
from executor_client.core.headers import callback_headers
from executor_client.core.limits import LOOKUPS, LOOKUPS_PER_CALLER, MAX_ID_LENGTH, Limits
from executor_client.core.outcome import AttemptFailed, NoAnswer, Outcome
from executor_client.core.report import Report, Reporter
from executor_client.core.shares import Shares
from netpolicy.core.policy import Policy
from netpolicy.core.verdict import CallbackRejected, CallbackUrl, check_url

_ID = re.compile(rf"[^\x00\ud800-\udfff]{{0,{MAX_ID_LENGTH}}}")  # what any store can hold
_LOOKUP_FAILURES = {
    Outcome.DNS_FAILED: "the host could not be resolved; check the name, or try again",
    Outcome.EGRESS_DENIED: "this agent's resolver refuses the host",
}


class TryAgain(CallbackRejected):
    """The callback could not be judged, which need not be the caller's fault."""


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    """Who it is, as the application authenticated them. They own the callbacks that they register."""
    instance: str = ""
    """The agent instance, or tenant, that they address."""
    context: Any = field(default=None, repr=False)
    """Anything else that the authorizer needs."""


Authorizer = Callable[[Caller, str], Awaitable[bool]]
"""Whether the caller has a right to their instance and to this task id. Only True allows."""


@dataclass(repr=False)
class Registry:
    """Its methods raise CallbackRejected or StoreUnavailable, whose messages are safe to send to the caller."""

    _authorize: Authorizer
    _policy: Callable[[], Policy]
    _limits: Limits
    _store: CallbackStore
    _transport: PinnedTransport
    _report: Reporter
    _lookups: Shares = field(default_factory=lambda: Shares(LOOKUPS, LOOKUPS_PER_CALLER))

    async def put(
        self,
        caller: Caller,
        task_id: str,
        config_id: str | None,
        url: str,
        *,
        token: str = "",
        scheme: str = "",
        credentials: str = "",
        version: str = "",
    ) -> Callback:
        """Create a callback, or replace the caller's own with this id.

        Without an id it replaces only one with the same URL. A new one gets the task's id, or a random one after that.
        """
        with self._reporting(task_id, task_id if config_id is None else config_id):
            key = await self._key(caller, task_id, task_id if config_id is None else config_id)
            callback = Callback(key, url, token, scheme, credentials, version)
            checked = check_url(url, self._policy())
            callback_headers(callback)
            await self._check_addresses(key, checked)
            # The list leaves out a callback that cannot be decrypted, so that its owner can replace it.
            for earlier in await self._own(key):
                if earlier.url == url if config_id is None else earlier.key == key:
                    _check_secrets_were_resent(earlier, callback)
                    callback = replace(callback, key=earlier.key)
                    break
            try:
                await self._store_within_limit(callback, may_move=config_id is not None)
            except IdTaken:
                callback = replace(callback, key=key._replace(config_id=str(uuid4())))
                await self._store_within_limit(callback, may_move=True)
        self._report(Report("registration", Outcome.REGISTERED, task_id, callback.key.config_id))
        return _without_secrets(callback)

    async def get(self, caller: Caller, task_id: str, config_id: str) -> Callback | None:
        with self._reporting(task_id, config_id):
            callback = await self._store.get(await self._key(caller, task_id, config_id))
        return _without_secrets(callback) if callback and not callback.finished else None

    async def list(self, caller: Caller, task_id: str) -> list[Callback]:
        """The caller's own, by config id."""
        with self._reporting(task_id, ""):
            return [*map(_without_secrets, await self._own(await self._key(caller, task_id, "")))]

    async def delete(self, caller: Caller, task_id: str, config_id: str) -> None:
        """No attempt starts after this, and its events and failures are gone. It is no error if it is not there."""
        with self._reporting(task_id, config_id):
            await self._store.delete(await self._key(caller, task_id, config_id))

    async def _key(self, caller: Caller, task_id: str, config_id: str) -> Key:
        """The only way to a key."""
        key = Key(task_id, config_id, caller.name, caller.instance)
        if not all(map(_ID.fullmatch, key)):
            raise CallbackRejected(Outcome.INVALID_ID, f"an id must be text of at most {MAX_ID_LENGTH} characters")
        if await self._authorize(caller, task_id) is not True:
            raise CallbackRejected(Outcome.NOT_AUTHORIZED, "the task or tenant does not exist, or is not yours")
        return key

    async def _own(self, key: Key) -> Sequence[Callback]:
        callbacks = sorted(await self._store.list(key.task_id), key=lambda callback: callback.key)
        return [each for each in callbacks if each.key.caller == key.caller and not each.finished]

    async def _store_within_limit(self, callback: Callback, *, may_move: bool) -> None:
        if not await self._store.put(callback, limit := self._limits.callbacks_per_task, may_move=may_move):
            raise CallbackRejected(Outcome.TOO_MANY_CALLBACKS, f"a task has at most {limit} callbacks; delete one")

    async def _check_addresses(self, key: Key, url: CallbackUrl) -> None:
        try:
            async with self._lookups.holding(key.caller, self._limits.request_seconds):
                await self._transport.resolve(url, key)
        except (NoAnswer, TimeoutError):
            raise TryAgain(Outcome.DNS_FAILED, "the lookup of the host got no answer; try again") from None
        except AttemptFailed as failure:
            raise CallbackRejected(failure.outcome, _LOOKUP_FAILURES[failure.outcome]) from None

    @contextmanager
    def _reporting(self, task_id: str, config_id: str) -> Iterator[None]:
        try:
            yield
        except CallbackRejected as refusal:
            self._report(Report("registration", refusal.category, task_id, config_id))
            raise
        except StoreUnavailable:
            self._report(Report("registration", Outcome.STORE_UNAVAILABLE, task_id, config_id))
            raise


def _check_secrets_were_resent(earlier: Callback, update: Callback) -> None:
    """Reads leave secrets out, so writing back what was read would silently remove them."""
    loses_credentials = earlier.credentials and not update.credentials and (update.scheme or not update.token)
    loses_token = earlier.token and not update.token and (earlier.credentials or not update.credentials)
    if loses_credentials or loses_token:
        raise CallbackRejected(
            Outcome.INVALID_HEADER,
            "this callback has a token or credentials, which reads leave out; send them again with the update, "
            "or delete the callback first to do without them",
        )


def _without_secrets(callback: Callback) -> Callback:
    return replace(callback, token="", credentials="")
