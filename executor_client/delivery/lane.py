"""One callback's deliveries in this process, from its first waiting event to its last."""

import asyncio
from dataclasses import dataclass

from executor_client.delivery.line import Claim
from executor_client.store import Key


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Lane(Claim):
    key: Key
    url: str
    """The callback's when it was last read."""
    has_more: bool = True
    pause: asyncio.TimerHandle | None = None
    request_seconds: float | None = None
    """Of this turn's request."""
    request_started: float | None = None
    """Of the request that is under way."""
    moved_at: float
    """When the receiver last took something, or the lane began."""
    is_failing: bool = False
    """The last attempt failed."""
    is_stuck: bool = False
    """Since the receiver last took something, an attempt has timed out, an event was lost, or the store was down."""
    has_ended: bool = False
    """A final event is out."""
