"""A real DNS server, on dnspython, whose records a test can change at any moment."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from ipaddress import ip_address

import dns.message
import dns.rcode
import dns.rrset

from tests.lab.network import own


class Nameserver:
    """`records` maps a name to a list of addresses, or to another name for a CNAME."""

    def __init__(self, records=()):
        self.records = dict(records)
        self.queries = []  # (name, type)
        self.delay = 0  # seconds before each reply over UDP

    def answer(self, query):
        """The response to a query. Override it to misbehave; None sends nothing."""
        response = dns.message.make_response(query, recursion_available=True)
        name, kind = query.question[0].name.to_text(omit_final_dot=True).lower(), query.question[0].rdtype.name
        self.queries.append((name, kind))
        while isinstance(found := self.records.get(name), str):
            response.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", "CNAME", f"{found}."))
            name = found
        if found is None:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif addresses := [a for a in found if {4: "A", 6: "AAAA"}[ip_address(a).version] == kind]:
            response.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", kind, *addresses))
        return response

    @asynccontextmanager
    async def serving(self, *addresses, tls=None):
        """Listen on UDP and TCP 53 and, given a server context, on 853."""
        own(*addresses)
        async with AsyncExitStack() as servers:
            for address in addresses:
                endpoint = asyncio.get_running_loop().create_datagram_endpoint(lambda: _Udp(self), (address, 53))
                servers.enter_context(closing((await endpoint)[0]))
            servers.enter_context(closing(await asyncio.start_server(self._stream, addresses, 53)))
            if tls:
                servers.enter_context(closing(await asyncio.start_server(self._stream, addresses, 853, ssl=tls)))
            yield self
        await asyncio.sleep(0)  # lets the UDP sockets close

    async def _stream(self, reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, OSError):
            while True:
                query = dns.message.from_wire(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
                if response := self.answer(query):
                    writer.write(response.to_wire(max_size=65535, prepend_length=True))


class _Udp(asyncio.DatagramProtocol):
    def __init__(self, server):
        self.server = server

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, sender):
        query = dns.message.from_wire(data)
        if response := self.server.answer(query):
            wire = response.to_wire(max_size=max(query.payload, 512), prefer_truncation=True)
            asyncio.get_running_loop().call_later(self.server.delay, self._send, wire, sender)

    def _send(self, wire, receiver):
        if not self.transport.is_closing():
            self.transport.sendto(wire, receiver)
