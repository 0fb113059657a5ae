"""Turns the events that a callback is owed into its next request.

This one sends each body as it was published, which is all that can be done with opaque bytes. The a2a-sdk adapter has
one that understands events, and so can catch up.
"""

from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from executor_client.delivery.events import Event
from executor_client.delivery.outbox import Contents, Receiver
from executor_client.headers import Headers
from executor_client.outcome import Outcome
from executor_client.store import Callback
from executor_client.transport.pinned import Reply

Post = Callable[[Headers, bytes], Awaitable[Reply]]


class Parcel(NamedTuple):
    contents: Contents
    body: bytes | None
    """None if its events end here without a request."""
    receiver: Receiver
    """As it is until the request is known to have arrived."""
    left_out: Outcome | None = None
    """Why something that the receiver should get is not in the body."""
    notes: Any = None
    """The composer's own."""


class Verdict(NamedTuple):
    receiver: Receiver
    send_differently: bool = False
    """The events are still owed: what was refused is the way that they were put together."""


class Composer:
    encoding = "opaque"
    """Names how its events' bodies are written. It is stored with them, and never changes."""

    def wants_latest_only(self, callback: Callback) -> bool:
        """Whether each request tells the receiver everything, so that an event supersedes the one before."""
        return False

    async def pack(self, callback: Callback, events: Sequence[Event]) -> Sequence[Event]:
        """For a durable outbox: the events with all that another process would need to compose their requests."""
        return events

    async def compose(
        self, callback: Callback, events: Sequence[Event], receiver: Receiver, *, catching_up: bool
    ) -> Parcel:
        """Given only the events of a parcel that it made before, it makes that parcel again."""
        return Parcel(Contents((events[0].id,)), None if events[0].is_placeholder else events[0].body, receiver)

    async def send(self, callback: Callback, parcel: Parcel, headers: Headers, post: Post) -> Reply:
        """One attempt. It calls `post` at most once, and raises what that raises."""
        return await post(headers, parcel.body or b"")

    def conclude(self, parcel: Parcel, category: StrEnum, status: int | None) -> Verdict:
        """What follows from a delivery's end."""
        return Verdict(parcel.receiver)

    def on_idle(self, task_id: str) -> None:
        """Nothing of this task waits any more."""
