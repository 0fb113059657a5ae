"""What can go wrong with the store."""

from executor_client.core.callbacks import StoreUnavailable
from netpolicy.core.errors import GuardError


class StoreMisconfigured(GuardError):
    """The URL, the keys or the schema cannot be used, and waiting will not help. It quotes no URL and no key."""


class Outage(StoreUnavailable):
    """The message may be sent to a caller. `cause` may name the database or its user, and is for the operator."""

    def __init__(self, cause: str, *, is_mistake: bool = False) -> None:
        super().__init__()
        self.cause = cause
        self.is_mistake = is_mistake
        """Whether the URL is at fault, if this comes as the store is opened."""


class Unreadable(StoreUnavailable):
    """One row cannot be decrypted. It is kept as it is, since the right key may yet be supplied."""


class Altered(Unreadable):
    """Its key is there, so nothing will ever open it."""
