"""A receiver's copy of an agent's JWKS.

It is fetched when it is old or a token names a key that it lacks. If that fails, the copy serves for up to an hour.
A key that is not found may be one that only some of the agent's replicas publish yet, so the agent is told to retry.
PyJWT's own client would block the event loop, and has no answer to an outage.

Invariants: one fetch at a time, with a pause between two, whatever tokens arrive. Only the configured URL is fetched.
A request whose key is at hand never waits for another's fetch.
"""

import asyncio
import json
import logging
import math
from contextlib import AsyncExitStack, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import httpx
import jwt

from executor_client.signing.errors import Rejected, SigningMisconfigured
from executor_client.signing.jwks_app import CACHE_SECONDS
from executor_client.signing.keys import PublicKey, algorithm_of

_PAUSE_SECONDS = 5  # no more than the agent lets a Retry-After ask for
_FETCH_SECONDS = 5
_STALE_SECONDS = 3600
_MAX_BYTES = 256 * 1024

log = logging.getLogger("executor_client")


class PublishedKey(NamedTuple):
    key: PublicKey
    algorithm: str


class _BadAnswer(Exception):
    """Its message is safe to log."""


class PublishedKeys:
    def __init__(self, url: str, http: httpx.AsyncClient | None) -> None:
        if not _is_protected(url):
            raise SigningMisconfigured("the JWKS URL must start with https:// or http://localhost, and be one line")
        self._url, self._http = url, http
        self._keys: dict[str, PublishedKey] = {}
        self._fetched_at = self._tried_at = -math.inf
        self._is_failing = False
        self._fetching = asyncio.Lock()

    async def get(self, key_id: str) -> PublishedKey:
        clock = asyncio.get_running_loop().time

        def held(seconds: float) -> PublishedKey | None:
            return self._keys.get(key_id) if clock() - self._fetched_at < seconds else None

        if key := held(_STALE_SECONDS if self._fetching.locked() else CACHE_SECONDS):
            return key
        async with self._fetching:
            if clock() - self._tried_at >= _PAUSE_SECONDS:
                try:
                    await self._refresh()
                finally:
                    self._tried_at = clock()
        if key := held(_STALE_SECONDS):
            return key
        reason = "the agent's JWKS cannot be fetched" if self._is_failing else "the token's key is not in the JWKS"
        raise Rejected(reason, HTTPStatus.SERVICE_UNAVAILABLE, _PAUSE_SECONDS)

    async def _refresh(self) -> None:
        try:
            self._keys = _usable_keys(await self._download())
        except (httpx.HTTPError, TimeoutError, _BadAnswer) as error:
            cause = str(error) if isinstance(error, _BadAnswer) else type(error).__name__
            log.warning("the agent's JWKS cannot be fetched: %s", cause)
            self._is_failing = True
        else:
            self._is_failing, self._fetched_at = False, asyncio.get_running_loop().time()

    async def _download(self) -> bytes:
        async with asyncio.timeout(_FETCH_SECONDS), AsyncExitStack() as stack:
            http = self._http or await stack.enter_async_context(httpx.AsyncClient())
            reply = await stack.enter_async_context(http.stream("GET", self._url, follow_redirects=False))
            if reply.status_code != HTTPStatus.OK:
                raise _BadAnswer(f"its server answered {reply.status_code}")
            body = b""
            async for chunk in reply.aiter_bytes():
                if len(body := body + chunk) > _MAX_BYTES:
                    raise _BadAnswer(f"it exceeds {_MAX_BYTES} bytes")
            return body


def _is_protected(text: str) -> bool:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, TypeError):
        return False
    is_local = url.host in ("localhost", "127.0.0.1", "::1")
    return bool(url.host) and (url.scheme == "https" or (url.scheme == "http" and is_local))


def _usable_keys(document: bytes) -> dict[str, PublishedKey]:
    """A key that is secret, weak, malformed or for another use is left out, and spoils no other."""
    entries: Any = None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        entries = json.loads(document)["keys"]
    if not isinstance(entries, list):
        raise _BadAnswer('it is not JSON with a list of "keys"')
    keys = {}
    for entry in entries:
        with suppress(jwt.PyJWTError, ValueError, LookupError, TypeError, NotImplementedError):
            if isinstance(entry, dict) and entry.get("use", "sig") == "sig":
                key = jwt.PyJWK(entry).key
                keys[entry["kid"]] = PublishedKey(key, algorithm_of(key))
    return keys
