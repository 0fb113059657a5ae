"""A name server and a receiver that cost as little as they can, in a process of their own."""

import asyncio
import gzip
import json
import multiprocessing
import random
import re
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from itertools import count

import dns.message

from benchmarks.record import Record
from tests.lab.authority import server_context
from tests.lab.nameserver import Nameserver
from tests.lab.network import own

DNS, RECEIVER4, RECEIVER6 = "45.33.20.53", "45.33.20.1", "2a01:4f8:20::1"
DOMAIN = "bench.example"
VARYING = "varying"  # no two DNS replies about a host whose name holds this are the same
EVENT, EVENT_SECONDS = b"data: " + b"x" * 200 + b"\n\n", 5  # of a stream

_NO_CONTENT = b"HTTP/1.1 204 No Content\r\n\r\n"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_records = defaultdict(Record)


class _Names(asyncio.DatagramProtocol):
    """Every name has one address of each family."""

    def connection_made(self, transport):
        self.transport, self.ttls = transport, count(1)

    def datagram_received(self, data, sender):
        before_ttl, ttl, after_ttl = _reply(data[2:])
        ttl = next(self.ttls).to_bytes(4) if VARYING.encode() in data.lower() else ttl
        self.transport.sendto(data[:2] + before_ttl + ttl + after_ttl, sender)


@cache
def _reply(query_after_id):
    query = dns.message.from_wire(bytes(2) + query_after_id)
    name = query.question[0].name.to_text(omit_final_dot=True).lower()
    response = Nameserver({name: [RECEIVER4, RECEIVER6]}).answer(query)
    wire, address = response.to_wire(), response.answer[0][0].to_wire()
    ttl = wire.rindex(address) - 6
    return wire[2:ttl], wire[ttl : ttl + 4], wire[ttl + 4 :]


@cache
def _bomb():
    return gzip.compress(bytes(2**20)) * 1024  # 1 GiB, unpacked


class _Receiver(asyncio.Protocol):
    """The request's path names the reply."""

    def connection_made(self, transport):
        self.transport, self.buffer, self.paused, self.mebibytes_owed = transport, b"", False, 0

    def data_received(self, data):
        self.buffer += data
        head, complete, body = self.buffer.partition(b"\r\n\r\n")
        if complete and len(body) >= int(_LENGTH.search(head)[1]):
            self.buffer = b""
            self.reply(head.split(b" ", 2)[1].decode(), body)

    def record(self, path, body):
        _records[path].apply(body)
        self.transport.write(_NO_CONTENT)

    def stream(self):
        if not self.transport.is_closing():
            self.transport.write(EVENT)
            asyncio.get_running_loop().call_later(EVENT_SECONDS, self.stream)

    def reply(self, path, body):
        write, ok = self.transport.write, b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n%b\r\n"
        match path:
            case "/204":
                write(_NO_CONTENT)
            case "/200":
                write(ok % (11, b"Content-Type: application/json\r\n") + b'{"ok":true}')
            case "/slow":
                asyncio.get_running_loop().call_later(1, write, _NO_CONTENT)
            case "/bomb":
                write(ok % (len(_bomb()), b"Content-Encoding: gzip\r\n") + _bomb())
            case "/huge":
                write(ok % (2**30, b""))
                self.mebibytes_owed = 1024
                self.resume_writing()
            case "/stream":
                write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
                self.stream()
            case "/hang":
                pass
            case "/records":
                records = json.dumps([vars(_records.pop(each, Record())) for each in json.loads(body)]).encode()
                write(ok % (len(records), b"") + records)
            case _:  # /record/FROM-TO/NAME, in milliseconds
                seconds = random.uniform(*map(int, path.split("/")[2].split("-"))) / 1000
                asyncio.get_running_loop().call_later(seconds, self.record, path, body)

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False
        while self.mebibytes_owed and not self.paused and not self.transport.is_closing():
            self.mebibytes_owed -= 1
            self.transport.write(bytes(2**20))


async def _serve(ready):
    loop = asyncio.get_running_loop()
    await loop.create_datagram_endpoint(_Names, (DNS, 53))
    tls = server_context(f"*.{DOMAIN}")
    server = await loop.create_server(_Receiver, [RECEIVER4, RECEIVER6], 443, ssl=tls, backlog=1024)
    ready.set()
    await server.serve_forever()


@contextmanager
def running_servers():
    own(DNS, RECEIVER4, RECEIVER6)
    ready = multiprocessing.Event()
    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(_serve(ready)))
    process.start()
    try:
        assert ready.wait(60), "the benchmark's servers did not start"
        yield
    finally:
        process.kill()
        process.join()
