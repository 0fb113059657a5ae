"""A DNS and a receiver in memory, for an application's own tests and for trying an agent on a laptop.

Every request that the policy allows goes to one function, `respond`, whatever its URL. If that function raises, the
client sees what a real receiver would show it: one that is down, one that is slow, or a 500.

Invariant: only the I/O is replaced, and no socket is opened. The policy judges these answers as it does real ones.
"""

import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from ipaddress import ip_address

import h11
import httpx

from executor_client.core.outcome import AttemptFailed, Outcome
from executor_client.core.transport.stream import ByteStream
from netpolicy.core.names import canonical_name
from netpolicy.core.ranges import Address

Respond = Callable[[httpx.Request], Awaitable[httpx.Response] | httpx.Response]

logger = logging.getLogger(__name__)

_OUTAGES = (
    ((httpx.ConnectError, ConnectionRefusedError), Outcome.CONNECT_FAILED),
    ((httpx.TimeoutException, TimeoutError), Outcome.TIMEOUT),
    ((httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError), Outcome.BAD_RESPONSE),
)


async def _no_content(request: httpx.Request) -> httpx.Response:
    return httpx.Response(204)


class FakeInternet:
    """Pass it as `network=`. Its attributes may be changed at any time."""

    def __init__(self, dns: Mapping[str, Sequence[str]], respond: Respond = _no_content) -> None:
        if any(isinstance(addresses, str) for addresses in dns.values()):
            raise TypeError('give each host a list of addresses, as in {"hooks.example.com": ["93.184.216.34"]}')
        self.dns = {canonical_name(host) or host: addresses for host, addresses in dns.items()}
        """Each host's addresses. Any other name does not exist."""
        self.respond = respond
        self.requests: list[httpx.Request] = []
        """All that arrived. `request.extensions["address"]` is the address that was dialled."""
        self.errors: list[Exception] = []
        """All that `respond` raised."""

    async def lookup(self, host: str) -> Sequence[Address]:
        if not self.dns.get(host):
            raise AttemptFailed(Outcome.DNS_FAILED)
        return [ip_address(address) for address in self.dns[host]]

    async def connect(self, host: str, addresses: Sequence[Address]) -> tuple[Address, ByteStream]:
        return addresses[0], _Receiver(self, str(addresses[0]))


class _Receiver:
    def __init__(self, internet: FakeInternet, address: str) -> None:
        self._internet = internet
        self._address = address
        self._http = h11.Connection(h11.SERVER)

    async def write(self, buffer: bytes) -> None:
        if buffer:
            self._http.receive_data(buffer)

    async def read(self) -> bytes:
        head = self._http.next_event()
        if not isinstance(head, h11.Request):
            return b""
        body = b"".join(e.data for e in iter(self._http.next_event, h11.EndOfMessage()) if isinstance(e, h11.Data))
        url = (b"https://" + dict(head.headers)[b"host"] + head.target).decode()
        extensions = {"address": self._address}
        request = httpx.Request(
            head.method.decode(), url, headers=list(head.headers), content=body, extensions=extensions
        )
        self._internet.requests.append(request)
        response = await self._answer(request)
        return self._http.send(h11.Response(status_code=response.status_code, headers=response.headers.raw))

    def close(self) -> None:
        return None

    def is_idle(self) -> bool:
        return False  # as if it had hung up: each connection carries one request

    async def _answer(self, request: httpx.Request) -> httpx.Response:
        try:
            answer: object = self._internet.respond(request)
            if isinstance(answer, Awaitable):
                answer = await answer
        except Exception as error:
            self._internet.errors.append(error)
            if outcome := next((outcome for kinds, outcome in _OUTAGES if isinstance(error, kinds)), None):
                raise AttemptFailed(outcome) from None
            stack = "".join(traceback.format_tb(error.__traceback__)).rstrip()  # its text could hold a URL or a token
            logger.error("respond raised %s, which counts as a 500:\n%s", type(error).__name__, stack)
            return httpx.Response(500)
        if isinstance(answer, httpx.Response):
            return answer
        logger.error("respond must return an httpx.Response, not %s, which counts as a 500", type(answer).__name__)
        return httpx.Response(500)
