"""One attempt.

Invariants: it judges the URL's text by today's policy. It starts with a lookup, every address of which is judged, and
talks to none but those addresses. It follows no redirect, never waits for a body, and ends by its deadline. It sends
its request once, and once more only if a connection that had been idle is closed without a byte in reply.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import h11

from executor_client.core.callbacks import Key
from executor_client.core.deadline import Deadline
from executor_client.core.headers import Headers
from executor_client.core.limits import Limits
from executor_client.core.outcome import AttemptFailed, Outcome
from executor_client.core.report import Report, Reporter
from executor_client.core.transport.http import BadResponse, HttpConnection, NoResponse
from executor_client.core.transport.http import Reply as Reply
from executor_client.core.transport.network import Network
from executor_client.core.transport.pool import Connection, Pool
from netpolicy.core.category import Category
from netpolicy.core.policy import Policy
from netpolicy.core.ranges import Address
from netpolicy.core.verdict import CallbackUrl, check_answer, check_url, fails_the_trial

_NO_KEY = Key("", "")
_DEFAULT_HEADERS = ((b"Content-Type", b"application/json"), (b"User-Agent", b"a2a-callback-guard"))


class PinnedTransport:
    """Its methods raise CallbackRejected for what the policy denies, and AttemptFailed for what goes wrong."""

    def __init__(self, policy: Callable[[], Policy], limits: Limits, network: Network, report: Reporter) -> None:
        self._policy = policy
        self._limits = limits
        self._network = network
        self._report = report
        self._pool = Pool(limits.concurrency)

    async def resolve(self, url: CallbackUrl, key: Key) -> Sequence[Address]:
        """The addresses that may be dialled now. `key` is for the report of a partner list on trial."""
        found = [url.address] if url.address else await self._network.lookup(url.host)
        allowed = check_answer(url, found, self._policy())
        if fails_the_trial(url, allowed, self._policy()):
            self._report(Report("trial", Category.NOT_PARTNER, key.task_id, key.config_id))
        return allowed

    async def post(self, text: str, headers: Headers, body: bytes, key: Key = _NO_KEY) -> Reply:
        url = check_url(text, self._policy())
        given = {name.lower() for name, _ in headers}
        defaults = [header for header in _DEFAULT_HEADERS if header[0].lower() not in given]
        framing = (b"Host", url.authority.encode()), (b"Content-Length", b"%d" % len(body))
        request = h11.Request(method=b"POST", target=url.target, headers=[*framing, *defaults, *headers])
        try:
            async with Deadline(self._limits.request_seconds):
                addresses = await self.resolve(url, key)
                if idle := await self._pool.take(url.host, addresses):
                    with suppress(NoResponse):  # the receiver's close crossed our request
                        return await self._exchange(idle, request, body)
                return await self._exchange(await self._open(url, addresses), request, body)
        except TimeoutError:
            outcome = Outcome.TIMEOUT
        except BadResponse:
            outcome = Outcome.BAD_RESPONSE
        raise AttemptFailed(outcome)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _open(self, url: CallbackUrl, addresses: Sequence[Address]) -> Connection:
        async with Deadline(self._limits.connect_seconds):
            address, stream = await self._network.connect(url.host, addresses)
        return Connection(url.host, address, HttpConnection(stream))

    async def _exchange(self, connection: Connection, request: h11.Request, body: bytes) -> Reply:
        try:
            reply = await connection.http.exchange(request, body)
        except BaseException:
            connection.http.close()
            raise
        self._pool.give_back(connection)
        return reply
