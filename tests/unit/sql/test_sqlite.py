import asyncio

import pytest

from executor_client.sql import SqlStore
from executor_client.store import StoreUnavailable
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.sql.sql_contract import OLD, SECRETS, SqlContract, on_connection, statements_of

EXPLAIN = "EXPLAIN QUERY PLAN "


class TestSqlite(SqlContract):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/callbacks.db"


@pytest.mark.parametrize("scheme", ["sqlite", "sqlite+aiosqlite"])
async def test_a_relative_path_gives_a_file_without_secrets(tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    async with SqlStore(f"{scheme}:///callbacks.db", keys=OLD) as store:
        await store.put(callback(**SECRETS), LIMIT)
    stored = (tmp_path / "callbacks.db").read_bytes()
    assert b"callback_guard_callbacks" in stored
    assert b"SECRET" not in stored


async def test_a_missing_folder_is_named_as_the_cause(tmp_path):
    with pytest.raises(StoreUnavailable, match="cannot open the callback store: unable to open database file"):
        await SqlStore(f"sqlite:///{tmp_path}/missing/callbacks.db", keys=OLD).__aenter__()


async def test_a_file_of_another_kind_is_left_as_it_is(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("some notes\n" * 100)
    with pytest.raises(StoreUnavailable, match="file is not a database"):
        await SqlStore(f"sqlite:///{notes}", keys=OLD).__aenter__()
    assert notes.read_text() == "some notes\n" * 100


async def test_no_call_walks_the_rows_of_other_tasks(tmp_path):
    async with SqlStore(url := f"sqlite:///{tmp_path}/callbacks.db", keys=OLD) as store:
        sent = statements_of(store)
        await store.put(callback(), LIMIT)
        for call in (store.list, store.finish):
            await asyncio.gather(*map(call, "abcdefghijklmnop"))
        for call in (store.get, store.delete):
            await asyncio.gather(*(call(callback(task).key) for task in "abcdefghijklmnop"))

    def plans(connection):
        return [row.detail for sql, values in sent for row in connection.exec_driver_sql(EXPLAIN + sql, values)]

    steps = [step for step in await on_connection(url, plans) if "callback_guard_callbacks" in step]
    assert len(steps) >= 8
    assert [step for step in steps if not step.endswith(("(id=?)", "(task=?)"))] == []
