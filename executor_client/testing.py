"""A DNS and a receiver in memory, for an application's own tests.

Invariant: only the I/O is replaced, and no socket is opened. The policy judges these answers as it does real ones.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from ipaddress import ip_address

import h11
import httpx

from executor_client.outcome import AttemptFailed, Outcome
from executor_client.transport.stream import ByteStream
from netpolicy.core.ranges import Address

Respond = Callable[[httpx.Request], Awaitable[httpx.Response]]


async def _no_content(request: httpx.Request) -> httpx.Response:
    return httpx.Response(204)


class FakeInternet:
    """Pass it as `network=`. Its attributes may be changed at any time."""

    def __init__(self, dns: Mapping[str, Sequence[str]], respond: Respond = _no_content) -> None:
        self.dns = dict(dns)
        """Each host's addresses. Any other name does not exist."""
        self.respond = respond
        self.requests: list[httpx.Request] = []
        """All that arrived. `request.extensions["address"]` is the address that was dialled."""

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

    async def read(self, max_bytes: int) -> bytes:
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
        response = await self._internet.respond(request)
        return self._http.send(h11.Response(status_code=response.status_code, headers=response.headers.raw))

    async def aclose(self) -> None:
        return None

    def get_extra_info(self, info: str) -> bool:
        return info == "is_readable"  # as if it had hung up: each connection carries one request
