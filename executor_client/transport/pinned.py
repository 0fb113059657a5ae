"""One attempt.

Invariants: it starts with a lookup, every address of which is judged, and talks to none but those addresses. It
sends one request, so it follows no redirect. It never waits for a body, and ends by its deadline.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import httpcore

from executor_client.current_policy import CurrentPolicy
from executor_client.headers import Headers
from executor_client.limits import Limits
from executor_client.outcome import AttemptFailed, Outcome
from executor_client.transport.network import Network
from executor_client.transport.pool import IDLE_SECONDS, Connection, Pool
from executor_client.transport.quiet import unlogged
from netpolicy.core import ports
from netpolicy.core.ranges import Address
from netpolicy.core.verdict import CallbackUrl, check_answer

_FIXED_HEADERS = ((b"Content-Type", b"application/json"), (b"User-Agent", b"a2a-callback-guard"))


class Reply(NamedTuple):
    """All that is kept of a response."""

    status: int
    retry_after: bytes | None


class PinnedTransport:
    """Its methods raise CallbackRejected for what the policy denies, and AttemptFailed for what goes wrong."""

    def __init__(self, policy: CurrentPolicy, limits: Limits, network: Network) -> None:
        self._policy = policy
        self._limits = limits
        self._network = network
        self._pool = Pool()

    async def resolve(self, url: CallbackUrl) -> Sequence[Address]:
        """The addresses that may be dialled now."""
        found = [url.address] if url.address else await self._network.lookup(url.host)
        return check_answer(url, found, self._policy())

    async def post(self, url: CallbackUrl, headers: Headers, body: bytes) -> Reply:
        request = httpcore.Request(
            b"POST",
            httpcore.URL(scheme=b"https", host=url.host, port=ports.HTTPS, target=url.target),
            headers=[(b"Host", url.authority), *_FIXED_HEADERS, (b"Content-Length", b"%d" % len(body)), *headers],
            content=body,
        )
        try:
            with unlogged():
                async with asyncio.timeout(self._limits.request_seconds):
                    addresses = await self.resolve(url)
                    connection = self._pool.take(url.host, addresses) or await self._open(url, addresses, request)
                    try:
                        return await _exchange(connection.http, request)
                    finally:
                        await self._pool.give_back(connection)
        except TimeoutError:
            outcome = Outcome.TIMEOUT
        except (httpcore.RemoteProtocolError, httpcore.NetworkError):
            outcome = Outcome.BAD_RESPONSE
        raise AttemptFailed(outcome)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _open(self, url: CallbackUrl, addresses: Sequence[Address], request: httpcore.Request) -> Connection:
        async with asyncio.timeout(self._limits.connect_seconds):
            address, stream = await self._network.connect(url.host, addresses)
        return Connection(url.host, address, httpcore.AsyncHTTP11Connection(request.url.origin, stream, IDLE_SECONDS))


async def _exchange(http: httpcore.AsyncHTTP11Connection, request: httpcore.Request) -> Reply:
    response = await http.handle_async_request(request)
    # A body that came along with the headers is skipped, to keep the connection. Any other ends the connection.
    request.extensions = {"timeout": {"read": 0}}
    with suppress(httpcore.ReadTimeout, httpcore.RemoteProtocolError):
        async for _ in response.aiter_stream():
            pass
    await response.aclose()
    return Reply(response.status, next((v for name, v in response.headers if name.lower() == b"retry-after"), None))
