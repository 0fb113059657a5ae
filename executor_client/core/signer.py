"""What delivery asks of a signer. `executor_client.signing` has the real one, behind its extra."""

from typing import NamedTuple, Protocol

from executor_client.core.callbacks import Callback
from executor_client.core.headers import Headers


class Attempt(NamedTuple):
    """A request as it is about to leave, after any plugin has had its say."""

    callback: Callback
    delivery_id: str
    sequence: int
    headers: Headers
    body: bytes


class Signer(Protocol):
    def sign(self, attempt: Attempt) -> Headers:
        """All the headers to send: the attempt's own, and those that prove who sent it."""
