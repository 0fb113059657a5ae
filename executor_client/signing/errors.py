"""What can go wrong with signatures. No message quotes a key, a token or a URL."""

from http import HTTPStatus

from netpolicy.core.errors import GuardError


class SigningMisconfigured(GuardError):
    """A key or a setting cannot be used."""


class Rejected(GuardError):
    """A request must not be handled. Answer with `status` and `headers`, which tell the agent whether to try again."""

    def __init__(self, reason: str, status: int = HTTPStatus.UNAUTHORIZED, retry_after: int | None = None) -> None:
        super().__init__(reason)
        self.status = int(status)
        self.headers = {"Retry-After": str(retry_after)} if retry_after else {}
