"""What became of a registration or a delivery, where `netpolicy.Category` does not already say why it was denied."""

from enum import StrEnum


class Outcome(StrEnum):
    """The values appear in logs and metrics, and never change."""

    REGISTERED = "registered"
    DELIVERED = "delivered"

    # The registration
    NOT_AUTHORIZED = "not_authorized"
    TOO_MANY_CALLBACKS = "too_many_callbacks"
    INVALID_ID = "invalid_id"
    INVALID_HEADER = "invalid_header"

    # The way to the receiver
    DNS_FAILED = "dns_failed"
    EGRESS_DENIED = "egress_denied"
    CONNECT_FAILED = "connect_failed"
    TLS_FAILED = "tls_failed"
    TIMEOUT = "timeout"
    BAD_RESPONSE = "bad_response"

    # The receiver's answer
    REDIRECT = "redirect"
    RECEIVER_REFUSED = "receiver_refused"
    RECEIVER_UNAVAILABLE = "receiver_unavailable"

    # The executor
    DELETED = "deleted"
    SKIPPED = "skipped"
    PLUGIN_FAILED = "plugin_failed"
    PAYLOAD_TOO_LARGE = "payload_too_large"
    OVERFLOW = "overflow"
    SHUTDOWN = "shutdown"
    INTERRUPTED = "interrupted"
    SUPERSEDED = "superseded"
    STORE_UNAVAILABLE = "store_unavailable"
    INTERNAL_ERROR = "internal_error"


def outcome_of(status: int) -> Outcome:
    if 200 <= status < 300:
        return Outcome.DELIVERED
    if 300 <= status < 400:
        return Outcome.REDIRECT
    if status >= 500 or status in (408, 425, 429):
        return Outcome.RECEIVER_UNAVAILABLE
    return Outcome.RECEIVER_REFUSED


class AttemptFailed(Exception):
    """Stands in for a transport's own error, which could hold a URL, a hostname or a header."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome


class NoAnswer(AttemptFailed):
    """No name server has said whether the host exists."""

    def __init__(self) -> None:
        super().__init__(Outcome.DNS_FAILED)
