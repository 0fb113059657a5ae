"""Whether and when to try again: one schedule, for every store.

Invariants: only what is listed here is retried. No denial is. The schedule depends on the limits' values alone.
"""

import random
import time
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from executor_client.core.limits import DEFAULTS, Limits
from executor_client.core.outcome import Outcome

UNREACHABLE = frozenset({Outcome.DNS_FAILED, Outcome.CONNECT_FAILED, Outcome.TLS_FAILED})
"""These are about a whole host. The other transient ones may be about one of its URLs."""

TRANSIENT = UNREACHABLE | {Outcome.TIMEOUT, Outcome.BAD_RESPONSE, Outcome.RECEIVER_UNAVAILABLE, Outcome.INTERRUPTED}

_DEPLOY_SECONDS = 40  # outlasts a receiver's deploy of 30 s, and stays within a minute


class Wait(NamedTuple):
    """Seconds, drawn evenly."""

    least: float
    most: float


def quick(limits: Limits) -> list[Wait]:
    """The wait after each failed attempt, for progress that a later event can make up for."""
    first = limits.backoff_seconds
    return [Wait(first / 2, first), Wait(1.5 * first, 3 * first)]


def patient(limits: Limits) -> list[Wait]:
    """For all else. Whoever lowers `backoff_seconds` wants quick attempts, but for an `outage_seconds` of their own."""
    outage = Wait(limits.outage_seconds, 1.05 * limits.outage_seconds)
    deploy = min(_DEPLOY_SECONDS, limits.outage_seconds)
    first = Wait(0.9 * deploy, deploy)
    if limits.backoff_seconds < DEFAULTS.backoff_seconds:
        if limits.outage_seconds == DEFAULTS.outage_seconds:
            return quick(limits)
        first = quick(limits)[0]
    return [first, outage] if limits.attempts > 2 else [outage]


def pause(limits: Limits, attempts: int, *, is_patient: bool, took: float, retry_after: bytes | None) -> float:
    """Seconds to wait after this many failed attempts. A patient wait counts from the start of the last one."""
    waits = [random.uniform(*quick(limits)[attempts - 1]), min(_seconds(retry_after), limits.retry_after_seconds)]
    if is_patient:
        waits.append(random.uniform(*patient(limits)[attempts - 1]) - took)
    return max(waits)


def _seconds(retry_after: bytes | None) -> float:
    if not retry_after:
        return 0
    if retry_after.isdigit():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(retry_after.decode())
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()  # asctime's form names no zone
    return 0
