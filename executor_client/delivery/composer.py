"""Turns the events that a callback is owed into its next request.

This one sends each body as it was published, which is all that can be done with opaque bytes. The a2a-sdk adapters have
ones that understand events, and so can catch up.

Invariant: `compose` is pure. Given the events of a request that it made before, it makes that request again.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from executor_client.core.attempt import Reply
from executor_client.core.callbacks import Callback
from executor_client.core.headers import Headers
from executor_client.core.outcome import Outcome
from executor_client.delivery.delivery import Contents, Receiver
from executor_client.delivery.events import Event

Post = Callable[[Headers, bytes], Awaitable[Reply]]

OPAQUE, SDK_1, SDK_0_3 = ENCODINGS = "opaque", "a2a-sdk 1", "a2a-sdk 0.3"
"""How events' bodies are written. The names are stored with them, and never change."""


class Request(NamedTuple):
    contents: Contents
    body: bytes | None
    """None if its events end here without being sent."""
    if_delivered: Receiver
    if_lost: Receiver
    if_too_large: Receiver | None = None
    """For a 413, if the same can be said in smaller requests."""
    if_not_understood: Receiver | None = None
    """For a 400 or a 422, if the same can be said in the events as they were published."""
    left_out: Outcome | None = None
    """Why something that the receiver should get is not in the body."""
    has_more_pieces: bool = False
    wants_task: bool = False
    """The whole task would let the receiver catch up in fewer requests."""
    shown: Any = None
    """What the composer shows to plugins."""


def unsent(events: Sequence[Event], receiver: Receiver, left_out: Outcome | None = None) -> Request:
    return Request(Contents(tuple(event.position for event in events)), None, receiver, receiver, left_out=left_out)


class Composer:
    encoding = OPAQUE

    def wants_latest_only(self, callback: Callback) -> bool:
        """Whether each request holds the whole task, so that an event supersedes the progress before it."""
        return False

    def compose(self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool) -> Request:
        first = events[0]
        if first.recoverable:  # it could not be read
            return unsent([first], receiver, Outcome.INTERNAL_ERROR)
        return Request(Contents((first.position,)), first.body, receiver, receiver)

    async def send(self, callback: Callback, request: Request, headers: Headers, post: Post) -> Reply:
        """One attempt. It calls `post` at most once, and raises what that raises."""
        return await post(headers, request.body or b"")
