"""What the executor imports. For an a2a-sdk agent, see `executor_client.a2a`."""

from executor_client.client import CallbackClient
from executor_client.http_client import GuardedHttpClient
from executor_client.limits import Limits
from executor_client.outcome import Outcome
from executor_client.registry import Caller
from executor_client.report import Report
from executor_client.store import StoreUnavailable
from netpolicy.core.verdict import CallbackRejected, check_url

__all__ = [
    "CallbackClient",
    "CallbackRejected",
    "Caller",
    "GuardedHttpClient",
    "Limits",
    "Outcome",
    "Report",
    "StoreUnavailable",
    "check_url",
]
