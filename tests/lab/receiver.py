"""A real HTTPS server, on h11, that records what it is sent."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from itertools import count

import h11

from tests.lab.authority import server_context
from tests.lab.network import own


@dataclass
class Request:
    connection: int
    server: str  # the address that was dialled
    client: str
    sni: str | None
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


async def no_content(request, writer):
    writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")


class Receiver:
    """Holds a certificate for `names`. `reply(request, writer)` writes raw bytes, so that it can misbehave.

    `before_body(writer)`, if it is set, runs between a request's head and its body.
    """

    def __init__(self, *names, reply=no_content):
        self.reply = reply
        self.before_body = None
        self.requests = []
        self._connections = count(1)
        self._open = set()
        self._context = server_context(*names)
        self._context.sni_callback = lambda tls, name, _: setattr(tls, "sni", name)

    @asynccontextmanager
    async def serving(self, *addresses, port=443):
        own(*addresses)
        with closing(await asyncio.start_server(self._accept, addresses, port, ssl=self._context)) as server:
            self.listeners = server.sockets
            try:
                yield self
            finally:
                for task in self._open:
                    task.cancel()

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._serve(reader, writer))
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def _serve(self, reader, writer):
        info = writer.get_extra_info
        origin = next(self._connections), info("sockname")[0], info("peername")[0], info("ssl_object").sni
        with closing(writer), suppress(OSError, h11.RemoteProtocolError):
            while parts := await self._read(reader, writer):
                self.requests.append(request := Request(*origin, *parts))
                await self.reply(request, writer)

    async def _read(self, reader, writer):
        http, body = h11.Connection(h11.SERVER), bytearray()
        while True:
            match event := http.next_event():
                case h11.NEED_DATA:
                    http.receive_data(await reader.read(65536))
                case h11.Request():
                    head = event
                    if self.before_body:
                        await self.before_body(writer)
                case h11.Data():
                    body += event.data
                case h11.EndOfMessage():
                    values = {name: [v for n, v in head.headers if n == name] for name, _ in head.headers}
                    headers = {name.decode(): b", ".join(each).decode("latin-1") for name, each in values.items()}
                    return head.method.decode(), head.target.decode(), headers, bytes(body)
                case _:
                    return None
