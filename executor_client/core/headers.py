"""The headers that carry a callback's secrets, and those that an application adds.

Invariant: a value is printable ASCII, so it cannot end its line. That is checked at registration and at each attempt.
"""

import re
from collections.abc import Mapping

from executor_client.core.callbacks import Callback
from executor_client.core.limits import MAX_HEADER_LENGTH
from executor_client.core.outcome import Outcome
from netpolicy.core.verdict import CallbackRejected

Headers = list[tuple[bytes, bytes]]

DELIVERY_ID = b"X-A2A-Delivery-Id"
SEQUENCE = b"X-A2A-Sequence"
SIGNATURE = b"X-A2A-Callback-JWT"
VERSION = b"A2A-Version"

_VALUE = re.compile(r"(?! )[ -~]*(?<! )")
_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
# They say where a request goes, where it ends, which delivery it is, or who sent it.
_RESERVED = frozenset(
    {"host", "content-length", "transfer-encoding", "connection", "keep-alive", "upgrade", "expect", "te", "trailer"}
    | {name.decode().lower() for name in (DELIVERY_ID, SEQUENCE, SIGNATURE)}
)


def callback_headers(callback: Callback) -> Headers:
    """The headers that the caller asked for, or CallbackRejected."""
    for name, value in (("token", callback.token), ("scheme", callback.scheme), ("credentials", callback.credentials)):
        if len(value) > MAX_HEADER_LENGTH:
            raise CallbackRejected(Outcome.INVALID_HEADER, f"the {name} must not exceed {MAX_HEADER_LENGTH} characters")
        if value and not _VALUE.fullmatch(value):
            reason = f"the {name} must be printable ASCII, with no line break and no space at either end"
            raise CallbackRejected(Outcome.INVALID_HEADER, reason)
    if callback.credentials and not callback.scheme:
        raise CallbackRejected(Outcome.INVALID_HEADER, "credentials need a scheme, such as Bearer")

    headers: Headers = []
    if callback.version and _VALUE.fullmatch(callback.version):
        headers.append((VERSION, callback.version.encode()))
    if callback.token:
        headers.append((b"X-A2A-Notification-Token", callback.token.encode()))
    if callback.credentials:
        headers.append((b"Authorization", f"{callback.scheme} {callback.credentials}".encode()))
    return headers


def added_headers(wanted: Mapping[str, str]) -> Headers:
    """Those that may be sent, one for each name, or CallbackRejected. A reserved name is left out."""
    headers = {}
    for name, value in wanted.items():
        if not (isinstance(name, str) and isinstance(value, str) and _NAME.fullmatch(name)):
            raise CallbackRejected(Outcome.INVALID_HEADER, "a header needs a plain name, and text as its value")
        if not _VALUE.fullmatch(value):
            reason = "a header's value must be printable ASCII, with no line break and no space at either end"
            raise CallbackRejected(Outcome.INVALID_HEADER, reason)
        if name.lower().replace("_", "-") not in _RESERVED:  # CGI and WSGI servers read the two alike
            headers[name.lower()] = (name.encode(), value.encode())
    return list(headers.values())
