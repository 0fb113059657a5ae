"""The adapter for a2a-sdk 0.3. It is type-checked and tested in an environment that has that SDK."""

from executor_client.a2a.sdk_0_3.guard import PushGuard

__all__ = ["PushGuard"]
