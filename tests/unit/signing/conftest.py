from tests.unit.client.conftest import clock as clock
