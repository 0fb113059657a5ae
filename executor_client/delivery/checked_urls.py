"""The verdict on a URL's text, which depends on nothing but that text and the policy.

Invariant: a verdict is remembered only for as long as its policy is in force. Addresses are judged at each attempt.
"""

from contextlib import suppress

from executor_client.current_policy import CurrentPolicy
from netpolicy.core.verdict import CallbackRejected, CallbackUrl, check_url

_REMEMBERED = 512


class CheckedUrls:
    def __init__(self, policy: CurrentPolicy) -> None:
        self._policy = policy
        self._judged_by = policy()
        self._allowed: dict[str, CallbackUrl] = {}

    def checked(self, url: str) -> CallbackUrl:
        """As `check_url`, under today's policy."""
        policy = self._policy()
        if policy is not self._judged_by or len(self._allowed) > _REMEMBERED:
            self._judged_by, self._allowed = policy, {}
        return self._allowed.get(url) or self._allowed.setdefault(url, check_url(url, policy))

    def host(self, url: str) -> str:
        with suppress(CallbackRejected):  # the attempt will refuse it
            return self.checked(url).host
        return ""
