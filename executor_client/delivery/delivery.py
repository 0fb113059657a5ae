"""One delivery: a request with an id and a sequence number, and what becomes of it.

    State        Event                                                    Next
    NEW, RETRY   `begun`, which counts an attempt                         STARTED
    STARTED      the lease runs out, and it is `begun` again              INTERRUPTED
    STARTED      `put_back`, since its contents cannot be decrypted       RETRY
    STARTED      the receiver takes it                                    DELIVERED
    STARTED      there is nothing to send, a plugin skips it, or the      WITHDRAWN
                 receiver wants the same said in another way
    STARTED      a transient failure, with attempts left                  RETRY
    STARTED      any other failure                                        FAILED
    INTERRUPTED  no request is made; it counts as a transient failure     RETRY, or FAILED

`decisions.decide` takes the steps that follow an attempt.

A database keeps these as JSON: add fields at the end, with defaults, and rename no state.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple


class DeliveryState(StrEnum):
    NEW = auto()
    STARTED = auto()
    INTERRUPTED = auto()
    RETRY = auto()
    DELIVERED = auto()
    WITHDRAWN = auto()
    FAILED = auto()


class Receiver(NamedTuple):
    """What is known of the other end."""

    gap: int = 0
    """It lacks content up to this position that no waiting event holds. A task from there on makes up for it."""
    pieces_of: int = 0
    """The position of the event that it is being sent in pieces."""
    pieces_sent: int = 0
    takes_snapshots: bool = True
    body_bytes: int | None = None
    """A size that it may accept, if it has refused a larger one."""

    def lacking(self, position: int) -> "Receiver":
        return self._replace(gap=max(self.gap, position))


class Contents(NamedTuple):
    """What a request says. Two requests with the same contents are attempts at one delivery."""

    positions: tuple[int, ...]
    is_snapshot: bool = False
    piece: int | None = None
    """Where it starts, if it is one of an event's pieces."""


class Delivery(NamedTuple):
    """All that a request is composed from, so that any process composes the same one."""

    id: str
    sequence: int
    positions: Sequence[int]
    receiver: Receiver
    catching_up: bool
    attempts: int = 0
    state: DeliveryState = DeliveryState.NEW
    contents: Contents | None = None
    """Known once an attempt has been settled."""
    is_restated: bool = False
    """As are all the events of those contents."""

    def begun(self, *, is_counted: bool) -> "Delivery":
        if self.state in (DeliveryState.STARTED, DeliveryState.INTERRUPTED):
            return self._replace(state=DeliveryState.INTERRUPTED)
        return self._replace(state=DeliveryState.STARTED, attempts=self.attempts + is_counted)

    def put_back(self, *, was_counted: bool) -> "Delivery":
        if self.state is DeliveryState.INTERRUPTED:
            return self
        return self._replace(state=DeliveryState.RETRY, attempts=self.attempts - was_counted)
