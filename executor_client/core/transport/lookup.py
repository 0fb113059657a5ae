"""A host's addresses, asked of the name servers every time.

The servers take turns. The next is asked when one fails or has been silent for a second, and all that were asked are
listened to until the deadline. The one that answers is asked first from then on, so a dead server costs a second once.
Now and then it is raced against the first of the list, which gets its place back by being quicker.
The guard's own resolver is asked until the deadline even if it refuses the packets: a CNI takes a moment to let a new
pod through to it.

Invariant: A and AAAA are both answered or the lookup fails, since the missing half could be the private one.
"""

import asyncio
from collections.abc import Sequence

from dns.rcode import Rcode

from executor_client.core.deadline import grace
from executor_client.core.outcome import AttemptFailed, NoAnswer, Outcome
from executor_client.core.transport.question import Answer, ask
from executor_client.core.transport.resolv_conf import system_servers
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address

DEADLINE = 5.0
_TURNS = 4  # or one for each server, if there are more
_RACE_EVERY_SECONDS = 30
_PAUSE_WHEN_REFUSED = 0.25


class Resolver:
    def __init__(self, policy: Policy) -> None:
        self._controlled = tuple(map(str, policy.resolver))
        self._last_to_answer = ""
        self._next_race = 0.0

    async def lookup(self, host: str) -> Sequence[Address]:
        """At least one address, not yet judged, or AttemptFailed."""
        host = host.upper() if self._controlled else host  # the guard's resolver logs no name that is in capitals
        servers = self._controlled or system_servers()
        first = servers.index(self._last_to_answer) if self._last_to_answer in servers else 0
        waiting = [servers[(first + turn) % len(servers)] for turn in range(max(_TURNS, len(servers)))]
        head_start = DEADLINE / (len(waiting) + 1)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + DEADLINE
        running: dict[asyncio.Task[list[Answer]], str] = {}
        if first and loop.time() >= self._next_race:
            self._next_race = loop.time() + _RACE_EVERY_SECONDS
            running[loop.create_task(ask(servers[0], host))] = servers[0]
        try:
            while (waiting or running) and (left := deadline - loop.time()) > 0:
                if waiting:
                    server = waiting.pop(0)
                    running[loop.create_task(ask(server, host))] = server
                done, _ = await asyncio.wait(running, timeout=min(head_start, left), return_when="FIRST_COMPLETED")
                if seconds := grace(deadline):
                    deadline = loop.time() + seconds
                for task in done:
                    server = running.pop(task)
                    if addresses := self._addresses(server, task.result()):
                        return addresses
                    if self._controlled and not (task.result() or waiting or running):
                        await asyncio.sleep(_PAUSE_WHEN_REFUSED)
                        waiting = list(servers)
            raise NoAnswer
        finally:
            for task in running:
                task.cancel()

    def _addresses(self, server: str, answers: list[Answer]) -> list[Address]:
        """None if this server has failed, and AttemptFailed if it has said that there are none."""
        rcodes = {answer.rcode for answer in answers}
        if self._controlled and Rcode.REFUSED in rcodes:
            raise AttemptFailed(Outcome.EGRESS_DENIED)
        if not rcodes or not rcodes <= {Rcode.NOERROR, Rcode.NXDOMAIN}:
            return []
        if server != self._last_to_answer:
            self._last_to_answer = server
            self._next_race = asyncio.get_running_loop().time() + _RACE_EVERY_SECONDS
        if addresses := [address for answer in answers for address in answer.addresses]:
            return addresses
        raise AttemptFailed(Outcome.DNS_FAILED)
