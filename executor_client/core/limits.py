"""Every bound on a callback.

Invariant: each default is also the most that an operator may set, except for `concurrency` and `outage_seconds`.
"""

from typing import Any

from pydantic import Field

from netpolicy.core.document import Section

KIB = 1024
MIB = 1024 * KIB

CONCURRENCY_PER_TASK = 4
MAX_ID_LENGTH = 256
MAX_HEADER_LENGTH = 16 * KIB
MAX_RESPONSE_BYTES = 32 * KIB  # all that is accepted from a receiver for one request, 1xx replies included
MAX_FINAL_BYTES = 256 * MIB  # ends and interruptions may overrun `queue_bytes` up to here
IDLE_TASKS = 32_768  # tasks whose last state an adapter remembers
LOOKUPS, LOOKUPS_PER_CALLER = 64, 16  # at once, for registrations; each holds a few sockets
DRAIN_SECONDS = 20.0
STORED_EVENTS = 100_000  # for one callback, in a database, unless `queue_events` is lowered
STORED_BYTES = 256 * MIB  # the same


def _at_most(default: float) -> Any:
    return Field(default=default, gt=0, le=default)


class Limits(Section):
    """What an operator may change."""

    concurrency: int = Field(default=4, gt=0)
    """Deliveries at once. One task never has more than four."""
    callbacks_per_task: int = _at_most(16)
    attempts: int = _at_most(3)
    connect_seconds: float = _at_most(5)
    """For TCP, the egress path and TLS, over all of a host's addresses."""
    request_seconds: float = _at_most(15)
    """For a whole attempt, from the lookup to the response's last header."""
    backoff_seconds: float = _at_most(1.5)
    """The longest wait before the second attempt at progress. The third waits up to three times as long."""
    retry_after_seconds: float = _at_most(10)
    """The longest wait that a receiver may ask for."""
    outage_seconds: float = Field(default=600, gt=0, le=24 * 3600)
    """The wait before the last attempt at an end, and so the receiver's outage that the end outlives."""
    payload_bytes: int = _at_most(10 * MIB)
    queue_events: int = _at_most(1024)
    """Events waiting for one callback."""
    queue_bytes: int = _at_most(64 * MIB)
    """Events waiting for all callbacks."""


DEFAULTS = Limits()
