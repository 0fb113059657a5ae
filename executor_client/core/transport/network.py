"""The way out: direct, through the gateway, or through a CONNECT proxy.

Invariants: on every path the next hop is told an address, never a name, so nobody resolves the host again. TLS runs
from here to the receiver and is verified against the host. The environment's proxy variables are never read.
"""

import ssl
from collections.abc import Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Protocol

import h11

from executor_client.core.outcome import AttemptFailed, Outcome
from executor_client.core.transport.http import BadResponse, HttpConnection
from executor_client.core.transport.lookup import Resolver
from executor_client.core.transport.race import first_to_open
from executor_client.core.transport.stream import ByteStream, Stream
from executor_client.core.transport.trust import tls_context
from netpolicy.core import ports
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address

_ADDRESSES_PER_FAMILY = 8
_GATEWAY_REFUSALS = ("TLSV1_UNRECOGNIZED_NAME", "SSLV3_ALERT_HANDSHAKE_FAILURE")  # with SNI, and without
_PROXY_REFUSALS = (403, 407)
_ORDINARY_SOURCE_PORT = 1


class Network(Protocol):
    """All the I/O of an attempt, and none of its judgement. Both methods raise AttemptFailed."""

    async def lookup(self, host: str) -> Sequence[Address]: ...

    async def connect(self, host: str, addresses: Sequence[Address]) -> tuple[Address, ByteStream]:
        """A verified connection to `host`, at one of these addresses."""


class Internet:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._resolver = Resolver(policy)
        self._tls = tls_context()

    async def lookup(self, host: str) -> Sequence[Address]:
        return await self._resolver.lookup(host)

    async def connect(self, host: str, addresses: Sequence[Address]) -> tuple[Address, Stream]:
        families = ([a for a in addresses if a.version == version][:_ADDRESSES_PER_FAMILY] for version in (4, 6))
        alternating = [address for address in chain(*zip_longest(*families)) if address is not None]
        return await first_to_open(alternating, partial(self._dial, host))

    async def _dial(self, host: str, address: Address) -> Stream:
        try:
            return await self._handshake(host, address, _ORDINARY_SOURCE_PORT)
        except ssl.SSLError as error:
            may_be_denied = self._policy.gateway and error.reason in _GATEWAY_REFUSALS
        denied = may_be_denied and await self._gateway_denies(host, address)
        raise AttemptFailed(Outcome.EGRESS_DENIED if denied else Outcome.TLS_FAILED)

    async def _gateway_denies(self, host: str, address: Address) -> bool:
        """A receiver can send the same alerts as the gateway. A probe is judged alike, and reaches no receiver."""
        try:
            (await self._handshake(host, address, ports.PROBE_SOURCES[0])).close()
        except ssl.SSLError as error:
            return error.reason in _GATEWAY_REFUSALS
        return False

    async def _handshake(self, host: str, address: Address, source_port: int) -> Stream:
        """Raises SSLError if TLS fails, and AttemptFailed if the way there does."""
        stream = await self._next_hop(address)
        try:
            if self._policy.gateway:
                await stream.write(_proxy_header(address, source_port))
            elif self._policy.proxy:
                await _tunnel(stream, address)
            return await stream.secured(self._tls, host)
        except BaseException as error:
            stream.close()
            if isinstance(error, OSError | BadResponse) and not isinstance(error, ssl.SSLError):
                raise AttemptFailed(Outcome.CONNECT_FAILED) from None
            raise

    async def _next_hop(self, address: Address) -> Stream:
        if self._policy.gateway:
            return (await first_to_open(self._policy.gateway, partial(_tcp, port=ports.GATEWAY_PINNED)))[1]
        if proxy := self._policy.proxy:
            return await _tcp(proxy.address, proxy.port)
        return await _tcp(address, ports.HTTPS)


async def _tcp(address: Address, port: int) -> Stream:
    try:
        return await Stream.connect(address, port)
    except OSError:
        raise AttemptFailed(Outcome.CONNECT_FAILED) from None


def _proxy_header(address: Address, source_port: int) -> bytes:
    """PROXY protocol, version 1. The gateway reads its destination, and by its source port knows a probe."""
    anyone = "::" if address.version == 6 else "0.0.0.0"
    return f"PROXY TCP{address.version} {anyone} {address} {source_port} {ports.HTTPS}\r\n".encode()


async def _tunnel(stream: Stream, address: Address) -> None:
    target = f"[{address}]:{ports.HTTPS}" if address.version == 6 else f"{address}:{ports.HTTPS}"
    request = h11.Request(method="CONNECT", target=target, headers=[("Host", target)])
    status = (await HttpConnection(stream).exchange(request)).status
    if not 200 <= status < 300:
        raise AttemptFailed(Outcome.EGRESS_DENIED if status in _PROXY_REFUSALS else Outcome.CONNECT_FAILED)
