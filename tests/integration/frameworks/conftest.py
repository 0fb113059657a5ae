from tests.integration.client.conftest import lab

__all__ = ["lab"]
