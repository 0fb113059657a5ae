"""HTTP/1.1 on one stream, by h11, which does no I/O and logs nothing.

A request is sent, and its response is read up to the last header. The status decides, even if h11 refuses the headers
after it or they run over the stream's allowance. The body is never waited for: whatever of it has come by the next
request is thrown away, and the connection serves that request only if this ended the response exactly.

Invariants: success is returned only after the whole request has left. No error of h11, which quotes what it was
sent, is chained to ours.
"""

from contextlib import suppress
from typing import NamedTuple

import h11

from executor_client.core.limits import MAX_RESPONSE_BYTES
from executor_client.core.transport.stream import ByteStream

_END = h11.EndOfMessage()
_ANY_REQUEST = h11.Request(method="GET", target="/", headers=[("Host", "any")])


class Reply(NamedTuple):
    """All that is kept of a response."""

    status: int
    retry_after: bytes | None


class BadResponse(Exception):
    """There is no status to go by, or success was claimed for a request that did not get out."""


class NoResponse(BadResponse):
    """The peer hung up without sending a byte."""


class HttpConnection:
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._h11 = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_RESPONSE_BYTES)

    async def exchange(self, request: h11.Request, body: bytes = b"") -> Reply:
        parts: list[bytes] = []
        for event in (request, h11.Data(body), _END):
            parts += self._h11.send_with_data_passthrough(event) or ()
        await self._stream.write(b"".join(parts))
        reply = await self._reply()
        if reply.status >= 300:  # a refusal need not wait for the rest of the request
            return reply
        with suppress(ConnectionError):
            await self._stream.write(b"")  # returns once the request has left
            return reply
        raise BadResponse

    def may_be_reused(self) -> bool:
        """Right after an exchange: whether the connection is worth keeping."""
        return self._stream.is_idle() and self._skip_body()

    async def prepare_for_reuse(self) -> bool:
        """Whether the last response has ended and nothing has followed it. It does not wait."""
        while not self._stream.is_idle():
            if not (data := await self._stream.read()):
                return False
            self._h11.receive_data(data)
        if not self._skip_body() or self._h11.their_state is not h11.DONE:
            return False
        self._h11.start_next_cycle()
        return True

    def close(self) -> None:
        self._stream.close()

    async def _reply(self) -> Reply:
        if not (head := await self._stream.read()):
            raise NoResponse
        self._h11.receive_data(head)
        with suppress(h11.RemoteProtocolError):
            while not isinstance(event := self._h11.next_event(), h11.Response):
                if isinstance(event, h11.InformationalResponse):
                    head = self._h11.trailing_data[0]
                elif event is h11.NEED_DATA:
                    self._h11.receive_data(data := await self._stream.read())
                    head += data
                else:
                    raise BadResponse
            return Reply(event.status_code, next((v for name, v in event.headers if name == b"retry-after"), None))
        return Reply(_status_alone(head), None)

    def _skip_body(self) -> bool:
        """Drop what h11 holds of the body. False if this connection can carry no further request."""
        with suppress(h11.RemoteProtocolError):
            while self._h11.our_state is h11.DONE and self._h11.their_state is h11.SEND_BODY:
                if self._h11.next_event() is h11.NEED_DATA:
                    return True
        return self._h11.our_state is self._h11.their_state is h11.DONE and not self._h11.trailing_data[0]


def _status_alone(head: bytes) -> int:
    """What h11 makes of a response's first line, without its headers."""
    line, line_end, _ = head.partition(b"\n")
    reader = h11.Connection(h11.CLIENT)
    reader.send(_ANY_REQUEST)
    reader.receive_data(line + line_end + b"\r\n")
    with suppress(h11.RemoteProtocolError):
        if isinstance(response := reader.next_event(), h11.Response):
            return response.status_code
    raise BadResponse
