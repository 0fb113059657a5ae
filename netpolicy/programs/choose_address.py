"""Runs beside HAProxy, and tells it which of a name's addresses to dial. HAProxy's own lookup yields just one.

It looks up both families and leaves out what the policy would deny. If several addresses remain, it opens a TCP
connection to one after another, as in RFC 8305, and names the first that answers. It sends nothing over them.

Invariant: this program only proposes. HAProxy judges the address that it is given, and dials no other.

The gateway's image has only dnspython, so this file imports nothing of ours. It ends when its input does.
"""

import asyncio
import json
import resource
import socket
import sys
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any

import dns.asyncresolver
import dns.exception

Address = IPv4Address | IPv6Address

_LOOKUP_SECONDS = 4
_HEAD_START = 0.25  # seconds before the next address is tried
_SHUNNED_SECONDS = 30  # for which an address that was overtaken is tried last
_TURN_SECONDS = 0.25  # the least time for which a new name takes one of its pod's turns
_SOCKET_NAME_BYTES = 108  # HAProxy pads an abstract socket's name


class Ranges:
    """Networks that do not overlap."""

    def __init__(self, cidrs: Iterable[str]) -> None:
        networks = map(ip_network, cidrs)
        self._spans = sorted(((n.version, int(n[0])), (n.version, int(n[-1]))) for n in networks)

    def __contains__(self, address: Address) -> bool:
        point = address.version, int(address)
        after = bisect_right(self._spans, point, key=lambda span: span[0])
        return after > 0 and point <= self._spans[after - 1][1]


class Chooser:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        lines = (line for name in settings["forbidden"] for line in Path(name).read_text().splitlines())
        self._forbidden = Ranges(line.split()[0] for line in lines if not line.startswith("#"))
        self._partners = {host: Ranges(cidrs) for host, cidrs in settings["partners"].items()}
        self._resolver = dns.asyncresolver.Resolver(configure=not settings["resolver"])
        if settings["resolver"]:
            self._resolver.nameservers = settings["resolver"]
        self._resolver.timeout = 1
        self._resolver.use_edns(0, payload=1232)  # the resolver logs no name that is asked with EDNS
        self._under_way: dict[tuple[str, ...], asyncio.Task[Address | None]] = {}
        self._turns: dict[str, asyncio.Semaphore] = {}
        self._waiting: Counter[str] = Counter()
        self._shunned: dict[Address, float] = {}

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A question is one line: the pod, the name, the partner whose ranges apply, and `dial` or `judge`.

        The partner is `*` where any public address will do, and `-` where only those that are open to any name do.
        The answer is a line with an address, or an empty one.
        """
        with closing(writer), suppress(OSError, ValueError):
            pod, name, partner, purpose = (await reader.readline()).decode().split()
            try:
                async with asyncio.timeout(self._settings["seconds"]):
                    address = await self._in_turn(pod, (name, partner, purpose))
            except TimeoutError:
                address = None
            writer.write(f"{address or ''}\n".encode())

    async def _in_turn(self, pod: str, question: tuple[str, str, str]) -> Address | None:
        """The resolver sees all pods' names come from the gateway, so here each pod gets only a share of its limit."""
        if question not in self._under_way:
            if self._waiting[pod] >= self._settings["waiting_per_pod"]:
                return None
            turns = self._turns.setdefault(pod, asyncio.Semaphore(self._settings["turns_per_pod"]))
            self._waiting[pod] += 1
            try:
                await turns.acquire()
            except asyncio.CancelledError:
                self._leave(pod)
                raise
            if question in self._under_way:
                self._end_turn(pod)
            else:
                self._under_way[question] = asyncio.create_task(self._take_turn(pod, question))
        return await asyncio.shield(self._under_way[question])

    async def _take_turn(self, pod: str, question: tuple[str, str, str]) -> Address | None:
        loop = asyncio.get_running_loop()
        earliest_end = loop.time() + _TURN_SECONDS
        try:
            async with asyncio.timeout(self._settings["seconds"]):
                return await self._choose(*question)
        except TimeoutError:
            return None
        finally:
            del self._under_way[question]
            loop.call_at(earliest_end, self._end_turn, pod)

    def _end_turn(self, pod: str) -> None:
        self._turns[pod].release()
        self._leave(pod)

    def _leave(self, pod: str) -> None:
        self._waiting[pod] -= 1
        if not self._waiting[pod]:
            del self._waiting[pod], self._turns[pod]

    async def _choose(self, name: str, partner: str, purpose: str) -> Address | None:
        """If the policy allows none of the addresses, gives one of them, so that HAProxy denies it and says why."""
        lookups = [asyncio.create_task(self._lookup(name, kind)) for kind in self._settings["record_types"]]
        knocks: dict[asyncio.Task[bool], Address] = {}
        try:
            await asyncio.wait(lookups, timeout=_HEAD_START)
            while True:
                found = [address for lookup in lookups if lookup.done() for address in lookup.result()]
                allowed = [address for address in found if self._allows(address, partner)]
                complete = all(lookup.done() for lookup in lookups)
                if complete and (len(allowed) < 2 or purpose != "dial"):
                    return next(iter(allowed or found), None)
                for knock, address in knocks.items():
                    if knock.done() and knock.result():
                        self._note_winner(address, knocks.values())
                        return address
                tried = set(knocks.values())
                untried = [address for address in allowed if address not in tried] if purpose == "dial" else []
                # Ever more at once, so that even a long list is soon through.
                for address in self._in_order(untried, len(knocks))[: max(1, len(knocks) // 2)]:
                    knocks[asyncio.create_task(self._knock(address))] = address
                pending: list[asyncio.Task[Any]] = [task for task in (*lookups, *knocks) if not task.done()]
                if not pending:
                    return None
                await asyncio.wait(pending, timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (*lookups, *knocks):
                task.cancel()

    def _allows(self, address: Address, partner: str) -> bool:
        if address in self._forbidden:
            return False
        return partner == "*" or any(address in self._partners.get(host, ()) for host in (partner, "-"))

    def _in_order(self, addresses: list[Address], tried: int) -> list[Address]:
        """The families take turns, the preferred one first. Addresses that were lately overtaken come last."""
        now, places = time.monotonic(), Counter[int]()
        ranks = {}
        for address in addresses:
            places[address.version] += 1
            out_of_turn = (address.version == addresses[0].version) == bool(tried % 2)
            ranks[address] = self._shunned.get(address, 0) > now, places[address.version], out_of_turn
        return sorted(addresses, key=ranks.__getitem__)

    def _note_winner(self, winner: Address, in_order_tried: Iterable[Address]) -> None:
        now = time.monotonic()
        self._shunned = {
            address: until for address, until in self._shunned.items() if until > now and address != winner
        }
        for address in in_order_tried:
            if address == winner:
                break
            self._shunned[address] = now + _SHUNNED_SECONDS

    async def _lookup(self, name: str, kind: str) -> list[Address]:
        try:
            answer = await self._resolver.resolve(name, kind, search=False, lifetime=_LOOKUP_SECONDS)
        except (dns.exception.DNSException, OSError, EOFError):
            return []
        return [ip_address(record.address) for record in answer]

    async def _knock(self, address: Address) -> bool:
        try:
            with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)  # the least: nothing is ever read
                connection.setblocking(False)
                await asyncio.get_running_loop().sock_connect(connection, (str(address), self._settings["port"]))
        except OSError:
            return False
        return True


async def _serve(settings: dict[str, Any]) -> None:
    name = f"\0{settings['socket']}".ljust(_SOCKET_NAME_BYTES, "\0")
    server = await asyncio.start_unix_server(Chooser(settings).answer, name, backlog=4096)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_serve(json.loads(Path(sys.argv[1]).read_text())))
