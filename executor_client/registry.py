"""What a caller may do with callbacks: create or update, get, list and delete.

Invariants: every method asks the authorizer first, and a refusal is the same whether or not the task exists.
A caller reaches only keys that hold their own name and instance. No method returns a token or credentials.
"""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from executor_client.current_policy import CurrentPolicy
from executor_client.delivery.events import new_event_id
from executor_client.headers import secret_headers
from executor_client.limits import MAX_ID_LENGTH, Limits
from executor_client.outcome import AttemptFailed, Outcome
from executor_client.report import Report, Reporter
from executor_client.store import Callback, CallbackStore, Key, StoreUnavailable
from executor_client.transport.pinned import PinnedTransport
from netpolicy.core.verdict import CallbackRejected, CallbackUrl, check_url

_ID = re.compile(rf"[^\x00\ud800-\udfff]{{0,{MAX_ID_LENGTH}}}")  # what any store can hold
_LOOKUP_FAILURES = {
    Outcome.DNS_FAILED: "the host could not be resolved; check the name, or try again",
    Outcome.EGRESS_DENIED: "this agent's resolver refuses the host",
}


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
    _policy: CurrentPolicy
    _limits: Limits
    _store: CallbackStore
    _transport: PinnedTransport
    _report: Reporter
    _on_registered: Callable[[Key, int | None], None]
    """Gets the key and, for a new callback, an event id from just before it was stored."""

    async def put(
        self,
        caller: Caller,
        task_id: str,
        config_id: str,
        url: str,
        *,
        token: str = "",
        scheme: str = "",
        credentials: str = "",
        version: str = "",
    ) -> Callback:
        """Create a callback, or replace the caller's own with this id."""
        with self._reporting(task_id, config_id):
            key = await self._key(caller, task_id, config_id)
            callback = Callback(key, url, token, scheme, credentials, version)
            checked = check_url(url, self._policy())
            secret_headers(callback)
            await self._check_addresses(checked)
            earlier = await self._earlier(key)
            if earlier:
                _check_secrets_were_resent(earlier, callback)
            after_event = None if earlier else new_event_id()
            if not await self._store.put(callback, limit := self._limits.callbacks_per_task):
                raise CallbackRejected(Outcome.TOO_MANY_CALLBACKS, f"a task has at most {limit} callbacks; delete one")
        self._on_registered(key, after_event)
        self._report(Report("registration", Outcome.REGISTERED, task_id, config_id))
        return _without_secrets(callback)

    async def get(self, caller: Caller, task_id: str, config_id: str) -> Callback | None:
        with self._reporting(task_id, config_id):
            callback = await self._store.get(await self._key(caller, task_id, config_id))
        return _without_secrets(callback) if callback and not callback.finished else None

    async def list(self, caller: Caller, task_id: str) -> list[Callback]:
        """The caller's own, by config id."""
        with self._reporting(task_id, ""):
            mine = await self._key(caller, task_id, "")
            callbacks = sorted(await self._store.list(task_id), key=lambda callback: callback.key)
        return [_without_secrets(c) for c in callbacks if c.key._replace(config_id="") == mine and not c.finished]

    async def delete(self, caller: Caller, task_id: str, config_id: str) -> None:
        """No attempt starts after this. It is no error if there is no such callback."""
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

    async def _earlier(self, key: Key) -> Callback | None:
        """From the list, which leaves out a callback that cannot be decrypted, so that its owner can replace it."""
        return next(
            (each for each in await self._store.list(key.task_id) if each.key == key and not each.finished), None
        )

    async def _check_addresses(self, url: CallbackUrl) -> None:
        try:
            await self._transport.resolve(url)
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
