"""What a verifier remembers: the tokens that it has seen, and the deliveries that were handled.

A token names an attempt, and a delivery id names its contents. So a token that comes again is a replay, and a delivery
id that comes again with a new token is a retry. When memory is full the token that expires first is forgotten, and from
then on every token as old as it is refused. A flood thus narrows the window, and lets no replay through.

A replay is answered with 425, which the agent retries with a new token. The agent itself sends a request twice if a
connection closes under it, and that must not cost the event.

Invariants: no token is accepted twice. A delivery counts as handled only once its handler has ended without an error,
and has one handler at a time.
"""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from executor_client.signing.errors import Rejected

CAPACITY = 100_000
_BUSY_SECONDS = 10


class History:
    def __init__(self) -> None:
        self._tokens: set[str] = set()
        self._expiries: list[tuple[int, str]] = []  # a heap
        self._forgotten_through = -math.inf
        self._handled: OrderedDict[str, None] = OrderedDict()
        self._under_way: set[str] = set()

    def spend(self, token_id: str, expiry: int) -> None:
        if token_id in self._tokens:
            raise Rejected("the token has been used before", HTTPStatus.TOO_EARLY)
        if expiry <= self._forgotten_through:
            raise Rejected("the token is too old to be told from a replay", HTTPStatus.TOO_EARLY)
        self._tokens.add(token_id)
        heapq.heappush(self._expiries, (expiry, token_id))
        if len(self._tokens) > CAPACITY:
            self._forgotten_through, forgotten = heapq.heappop(self._expiries)
            self._tokens.remove(forgotten)

    @contextmanager
    def handling(self, delivery_id: str) -> Iterator[bool]:
        """Yields whether the delivery has been handled before."""
        if delivery_id in self._under_way:
            raise Rejected("an earlier attempt is still being handled", HTTPStatus.SERVICE_UNAVAILABLE, _BUSY_SECONDS)
        self._under_way.add(delivery_id)
        try:
            yield delivery_id in self._handled
        finally:
            self._under_way.remove(delivery_id)
        self._handled[delivery_id] = None
        if len(self._handled) > CAPACITY:
            self._handled.popitem(last=False)
