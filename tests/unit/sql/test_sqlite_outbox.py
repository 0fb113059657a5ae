import pytest

from tests.unit.sql.outbox_contract import OutboxContract


class TestSqliteOutbox(OutboxContract):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/callbacks.db"
