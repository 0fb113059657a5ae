"""The two ways between the host and the command: a published port, and an exception for the host's localhost."""

import asyncio
import errno
import re
import socket
import struct
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from ipaddress import ip_address
from typing import NamedTuple, Self

from netpolicy.core.errors import GuardError
from netpolicy.core.ranges import Address
from netpolicy.host.machine import FAMILIES
from netpolicy.render.text import socket_text

Dial = Callable[[Address], Awaitable[socket.socket]]
"""Given a client's address, a connection for it."""

_PUBLISHED = re.compile(r"(?:(?:\[(?P<v6>.+)\]|(?P<v4>[^:]+\.[^:]+)):)?(?:(?P<outer>\d{1,5}):)?(?P<inner>\d{1,5})")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_CHUNK = 2**16
_SECONDS_FOR_A_PREDECESSOR = 2  # whose supervisor outlives its command by a moment


class Published(NamedTuple):
    address: Address
    port: int
    inner_port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        with suppress(ValueError):
            if found := _PUBLISHED.fullmatch(text):
                numbers = int(found["outer"] or found["inner"]), int(found["inner"])
                if all(0 < number < 2**16 for number in numbers):
                    return cls(ip_address(found["v6"] or found["v4"] or "127.0.0.1"), *numbers)
        raise GuardError(f"--publish: {text!r:.60} is not [ADDRESS:][HOST_PORT:]PORT, such as 8080 or [::]:80:8080")

    def listen(self) -> socket.socket:
        deadline = time.monotonic() + _SECONDS_FOR_A_PREDECESSOR
        while True:
            try:
                return listen(self.address, self.port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                    cause = str(error.strerror).partition(" (")[0]
                    raise GuardError(f"--publish: {socket_text(self.address, self.port)}: {cause}") from None
            time.sleep(0.05)


def listen(address: Address, port: int) -> socket.socket:
    family, both = FAMILIES[address.version], address.version == 6 and address.is_unspecified
    listener = socket.create_server((str(address), port), family=family, backlog=4096, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


async def connect(unconnected: socket.socket, address: Address, port: int) -> socket.socket:
    unconnected.setblocking(False)
    try:
        await asyncio.get_running_loop().sock_connect(unconnected, (str(address), port))
    except OSError:
        unconnected.close()
        raise
    return unconnected


async def relay(listener: socket.socket, dial: Dial, under_way: set[asyncio.Task[None]]) -> None:
    """Until it is cancelled. The connections that it has accepted go on, as tasks in `under_way`."""
    with closing(listener):
        while True:
            try:
                client, (host, *_) = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # such as no file descriptor being left
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(_join(client, dial(ip_address(host.removeprefix("::ffff:")))))
            under_way.add(task)
            task.add_done_callback(under_way.discard)


async def _join(client: socket.socket, dialling: Awaitable[socket.socket]) -> None:
    """A failure on one side is a reset on the other, so that nobody takes half a stream for the whole."""
    ends = [client]
    try:
        ends.append(await dialling)
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(*ends))
            directions.create_task(_copy(*reversed(ends)))
    except* OSError:
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    finally:
        for end in ends:
            end.close()


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sink.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    while chunk := await loop.sock_recv(source, _CHUNK):
        await loop.sock_sendall(sink, chunk)
        await asyncio.sleep(0)  # neither call yields while its socket is ready
    sink.shutdown(socket.SHUT_WR)
