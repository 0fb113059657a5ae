"""One question to one name server: a host's A and AAAA records.

Like glibc, we ask without EDNS, which any server understands and which is quicker to parse. An answer that does not
fit is asked for again with EDNS, and then over TCP.

Invariants: the name is absolute, so no search domain applies. Each socket and each id is new, so a forger has both to
guess. No answer is kept: what is remembered is how given bytes parse.
"""

import asyncio
import secrets
import socket
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

import dns.asyncquery
import dns.exception
import dns.inet
import dns.message
import dns.rdataclass
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from netpolicy.core import ports
from netpolicy.core.ranges import Address

_KINDS: dict[RdataType, type[Address]] = {RdataType.A: IPv4Address, RdataType.AAAA: IPv6Address}
_REDRAWS = 7
_EDNS_BYTES = 1232
_UDP_BYTES = 4096  # some servers send more than they may
_ID_BYTES = 2  # a message starts with its id


class Answer(NamedTuple):
    rcode: Rcode
    addresses: tuple[Address, ...]


async def ask(server: str, host: str) -> list[Answer]:
    """Both answers, however long they take, or none if the server cannot be reached or makes no sense."""
    with suppress(OSError, EOFError, dns.exception.DNSException):
        # A crashed replica refuses its share of a Service's queries at once. Each new socket draws a replica again.
        for _ in range(1 + _REDRAWS):
            with suppress(ConnectionRefusedError):
                return (
                    await _over_udp(server, host, edns=False)
                    or await _over_udp(server, host, edns=True)
                    or await _over_tcp(server, host)
                )
    return []


async def _over_udp(server: str, host: str, *, edns: bool) -> list[Answer]:
    """No answers if one of them was too long."""
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ":" in server else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as udp, suppress(dns.message.Truncated):
        udp.setblocking(False)
        udp.connect(dns.inet.low_level_address_tuple((server, ports.DNS), family))
        pending: dict[bytes, RdataType] = {}
        for kind in _KINDS:
            while (query_id := secrets.token_bytes(_ID_BYTES)) in pending:
                pass
            pending[query_id] = kind
            udp.send(query_id + _query(host, kind, edns)[1])
        answers = []
        while pending:
            reply = await loop.sock_recv(udp, _UDP_BYTES)
            if asked := pending.pop(reply[:_ID_BYTES], None):
                answers.append(_parse(host, asked, reply[_ID_BYTES:]))
        return answers
    return []


async def _over_tcp(server: str, host: str) -> list[Answer]:
    queries = [dns.message.make_query(f"{host}.", kind, use_edns=False) for kind in _KINDS]
    return [_answer(await dns.asyncquery.tcp(query, server, port=ports.DNS)) for query in queries]


@lru_cache(maxsize=512)
def _query(host: str, kind: RdataType, edns: bool) -> tuple[dns.message.Message, bytes]:
    """The query with id 0, and its bytes after the id."""
    query = dns.message.make_query(f"{host}.", kind, use_edns=False, id=0)
    query.use_edns(edns, payload=_EDNS_BYTES)
    return query, query.to_wire()[_ID_BYTES:]


@lru_cache(maxsize=512)
def _parse(host: str, kind: RdataType, after_id: bytes) -> Answer:
    response = dns.message.from_wire(bytes(_ID_BYTES) + after_id, raise_on_truncation=True, one_rr_per_rrset=True)
    if not _query(host, kind, False)[0].is_response(response):
        raise dns.exception.FormError
    return _answer(response)


def _answer(response: dns.message.Message) -> Answer:
    """Every address in the answer section counts, whichever name of a CNAME chain it is under."""
    sets = (rrset for rrset in response.answer if rrset.rdtype in _KINDS and rrset.rdclass == dns.rdataclass.IN)
    return Answer(response.rcode(), tuple(_KINDS[rrset.rdtype](record.address) for rrset in sets for record in rrset))
