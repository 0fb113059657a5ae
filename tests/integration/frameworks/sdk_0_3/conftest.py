"""These cases need a2a-sdk 0.3, so the main run does not collect them. ../test_sdk_versions.py runs them."""

from tests.integration.client.conftest import lab

__all__ = ["lab"]
