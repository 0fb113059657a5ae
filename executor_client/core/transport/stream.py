"""An asyncio connection, as a stream of bytes.

Invariants: it dials an address, never a name. It accepts MAX_RESPONSE_BYTES for each request and then reads no more,
so no reply costs more memory or parsing than that. Nothing that came before a TLS handshake is read after it.
"""

import asyncio
import socket
import ssl
import sys
from typing import Protocol, cast

from executor_client.core.limits import KIB, MAX_RESPONSE_BYTES
from netpolicy.core.ranges import Address

_SLICE_BYTES = 128 * KIB  # a large request is encrypted a slice at a time, as the receiver takes it
_POLL_SECONDS = 0.01  # asyncio does not say when the buffers underneath TLS have emptied

if sys.platform == "linux":
    from fcntl import ioctl
    from termios import TIOCOUTQ

    def _kernel_is_sending(tcp: asyncio.Transport) -> bool:
        """It takes megabytes that the peer may never accept."""
        return any(ioctl(tcp.get_extra_info("socket").fileno(), TIOCOUTQ, bytes(4)))

else:

    def _kernel_is_sending(tcp: asyncio.Transport) -> bool:
        return False


class ByteStream(Protocol):
    """What an HTTP connection runs on. The caller holds the deadline."""

    async def write(self, buffer: bytes) -> None:
        """Start sending this, once all that was written before has left. ConnectionError if that never will."""

    async def read(self) -> bytes:
        """Empty if no more will come."""

    def close(self) -> None: ...

    def is_idle(self) -> bool:
        """Whether all that was written has left, and `read` would wait."""


class Stream(asyncio.Protocol):
    _transport: asyncio.Transport
    _tcp: asyncio.Transport  # the same, unless this stream is inside TLS

    def __init__(self) -> None:
        self._outgoing = memoryview(b"")
        self._all_sent = True
        self._congested = False
        self._incoming = b""
        self._allowance = 0
        self._overrun = False
        self._closed = False
        self._arrived = asyncio.Event()

    @classmethod
    async def connect(cls, address: Address, port: int) -> "Stream":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(cls, str(address), port, flags=socket.AI_NUMERICHOST))[1]

    async def secured(self, context: ssl.SSLContext, host: str) -> "Stream":
        """A new stream inside this one, to a peer whose certificate holds `host`."""
        if self._tcp.is_closing():
            raise ConnectionResetError
        inner = Stream()
        inner.connection_made(self._tcp)  # data may come with the handshake's last message
        tls = await asyncio.get_running_loop().start_tls(self._tcp, inner, context, server_hostname=host)
        if tls is None:
            raise ConnectionResetError
        inner._transport = tls
        return inner

    def close(self) -> None:
        """At once: an orderly TLS shutdown would wait for the receiver."""
        self.connection_lost(None)
        self._transport.abort()

    async def write(self, buffer: bytes) -> None:
        while not self._has_sent_all():
            if self._closed:
                raise ConnectionResetError
            await asyncio.sleep(_POLL_SECONDS)
        if buffer:
            self._outgoing, self._all_sent, self._allowance = memoryview(buffer), False, MAX_RESPONSE_BYTES
            self._send()

    async def read(self) -> bytes:
        while not self._is_readable():
            self._arrived.clear()
            await self._arrived.wait()
        data, self._incoming = self._incoming, b""
        return data

    def is_idle(self) -> bool:
        return not self._is_readable() and self._has_sent_all()

    def _is_readable(self) -> bool:
        return bool(self._incoming) or self._overrun or self._closed

    def _is_open(self) -> bool:
        return not (self._closed or self._tcp.is_closing())

    def _send(self) -> None:
        while self._outgoing and not self._congested and self._is_open():
            piece, self._outgoing = self._outgoing[:_SLICE_BYTES], self._outgoing[_SLICE_BYTES:] or memoryview(b"")
            self._transport.write(piece)

    def _has_sent_all(self) -> bool:
        """Only an open connection can tell, since a broken one empties its buffers too. So the answer is kept."""
        if not (self._all_sent or self._outgoing) and self._is_open():
            buffered = self._transport.get_write_buffer_size() + self._tcp.get_write_buffer_size()
            self._all_sent = not (buffered or _kernel_is_sending(self._tcp))
        return self._all_sent

    # What asyncio calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = self._tcp = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False
        asyncio.get_running_loop().call_soon(self._send)

    def data_received(self, data: bytes) -> None:
        self._incoming += data[: self._allowance]
        self._overrun |= len(data) > self._allowance
        self._allowance = max(0, self._allowance - len(data))
        self._arrived.set()
        all_sent = self._has_sent_all()
        if self._overrun and all_sent:
            self.close()
        elif self._overrun:
            self._transport.pause_reading()  # the rest of the request may still be wanted

    def eof_received(self) -> None:
        self._has_sent_all()
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        self._outgoing = memoryview(b"")
        self._arrived.set()
