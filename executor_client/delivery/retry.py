"""What an answer means, and whether and when to try again.

Invariant: only what is listed here is retried. No denial is.
"""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import StrEnum

from executor_client.delivery.outbox import Delivery
from executor_client.limits import Limits
from executor_client.outcome import Outcome

TRANSIENT = frozenset(
    {
        Outcome.DNS_FAILED,
        Outcome.CONNECT_FAILED,
        Outcome.TLS_FAILED,
        Outcome.TIMEOUT,
        Outcome.BAD_RESPONSE,
        Outcome.RECEIVER_UNAVAILABLE,
    }
)


UNREACHABLE = frozenset({Outcome.DNS_FAILED, Outcome.CONNECT_FAILED, Outcome.TLS_FAILED})
"""These are about a whole host. The others may be about one of its URLs."""


def outcome_of(status: int) -> Outcome:
    if 200 <= status < 300:
        return Outcome.DELIVERED
    if 300 <= status < 400:
        return Outcome.REDIRECT
    if status >= 500 or status in (408, 425, 429):
        return Outcome.RECEIVER_UNAVAILABLE
    return Outcome.RECEIVER_REFUSED


def pause(limits: Limits, attempts: int, retry_after: bytes | None = None) -> float:
    """Seconds to wait after this many failed attempts."""
    backoff = limits.backoff_seconds * 3.0 ** (attempts - 1) * random.uniform(0.5, 1)
    return max(backoff, min(_seconds(retry_after or b""), limits.retry_after_seconds))


def spread_pause(limits: Limits, delivery: Delivery, category: StrEnum, retry_after: bytes | None = None) -> float:
    """As `pause`, for an event that outlives its process, and so can outwait a receiver's outage.

    A receiver that answered gets its second attempt soon, since most such failures are single ones. A host that cannot
    be reached is rarely back within a second. A limit that the operator set is never passed.
    """
    chosen, short = limits.model_fields_set, pause(limits, delivery.attempts, retry_after)
    if not delivery.has_failed or ("backoff_seconds" in chosen and "outage_seconds" not in chosen):
        return short
    if delivery.attempts + 1 >= limits.attempts:
        share = 1.0
    else:
        share = 0.1 if category in UNREACHABLE and "backoff_seconds" not in chosen else 0
    longest_asked = limits.retry_after_seconds if "retry_after_seconds" in chosen else limits.outage_seconds
    asked = min(_seconds(retry_after or b""), longest_asked)
    return max(short, asked, share * limits.outage_seconds * random.uniform(1, 1.05))


def _seconds(retry_after: bytes) -> float:
    if retry_after.isdigit():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after.decode()).timestamp() - time.time()
    return 0
