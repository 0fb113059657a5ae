"""The adapters for a2a-sdk agents. `PushGuard` is the one for the SDK that is installed."""

from typing import TYPE_CHECKING

from executor_client.a2a.versions import is_sdk_0_3
from netpolicy.extras import needs_extra

with needs_extra("a2a"):
    if TYPE_CHECKING or not is_sdk_0_3():
        from executor_client.a2a.sdk_1.guard import PushGuard
    else:
        from executor_client.a2a.sdk_0_3 import PushGuard

__all__ = ["PushGuard"]
