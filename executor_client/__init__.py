"""What the executor imports. For an a2a-sdk agent, see `executor_client.a2a`."""

from executor_client.client import CallbackClient
from executor_client.core.callbacks import StoreUnavailable
from executor_client.core.limits import Limits
from executor_client.core.outcome import Outcome
from executor_client.core.registry import Caller
from executor_client.core.report import Report
from executor_client.delivery.status import CallbackStatus
from executor_client.http_client import GuardedHttpClient
from netpolicy.core.verdict import CallbackRejected, check_url

__all__ = [
    "CallbackClient",
    "CallbackRejected",
    "CallbackStatus",
    "Caller",
    "GuardedHttpClient",
    "Limits",
    "Outcome",
    "Report",
    "StoreUnavailable",
    "check_url",
]
