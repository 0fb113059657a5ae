from tests.unit.client.conftest import clock  # noqa: F401
