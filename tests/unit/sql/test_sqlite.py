import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from executor_client.core.callbacks import StoreUnavailable
from executor_client.sql import SqlStore, StoreMisconfigured, drivers, statements
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.sql.sql_contract import OLD, SECRETS, SqlContract

EXPLAIN = "EXPLAIN QUERY PLAN "
STATEMENTS = [name for name, value in vars(statements).items() if name[0].isupper() and isinstance(value, str)]


def lengths_of_lists(statement):
    return tuple(2 if f"ANY(${number})" in statement else None for number in range(1, 20))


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
    assert b"callback_guard_registrations" in stored
    assert b"SECRET" not in stored


async def test_a_missing_folder_is_named_as_the_cause(tmp_path):
    with pytest.raises(StoreMisconfigured, match="cannot open the callback store: its folder does not exist"):
        await SqlStore(f"sqlite:///{tmp_path}/missing/callbacks.db", keys=OLD).__aenter__()


async def test_a_file_of_another_kind_is_left_as_it_is(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("some notes\n" * 100)
    with pytest.raises(StoreUnavailable, match="file is not a database"):
        await SqlStore(f"sqlite:///{notes}", keys=OLD).__aenter__()
    assert notes.read_text() == "some notes\n" * 100


@pytest.mark.parametrize("name", [name for name in STATEMENTS if "$1" in getattr(statements, name)])
async def test_no_statement_of_a_delivery_walks_the_rows_of_other_tasks(tmp_path, name):
    async with SqlStore(f"sqlite:///{tmp_path}/callbacks.db", keys=OLD).without_pruning():
        statement = drivers._for_sqlite(text := getattr(statements, name), lengths_of_lists(text))
    with closing(sqlite3.connect(tmp_path / "callbacks.db")) as outsider:
        steps = [row[-1] for row in outsider.execute(EXPLAIN + re.sub(r"\?\d+", "1", statement))]
    assert [step for step in steps if re.match(r"SCAN (callback_guard_\w+|[cefp])\b", step)] == []


async def test_an_outside_reader_holds_up_no_registration(tmp_path):
    async with SqlStore(f"sqlite:///{tmp_path}/callbacks.db", keys=OLD) as store:
        with closing(sqlite3.connect(tmp_path / "callbacks.db")) as outsider:
            outsider.execute("BEGIN")
            outsider.execute("SELECT * FROM callback_guard_registrations").fetchall()
            assert await store.put(callback(), LIMIT)


async def test_a_full_disk_says_what_to_do_and_ends_without_a_restart(tmp_path, monkeypatch, caplog):
    async def begin_with_little_room(connection, *arguments):
        await connection.fetch("PRAGMA max_page_count = 1")  # which leaves it the pages that it has
        await begin(connection, *arguments)

    begin, large = drivers._Sqlite.begin, callback(token="x" * 16_000)
    async with SqlStore(f"sqlite:///{tmp_path}/callbacks.db", keys=OLD) as store:
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(drivers._Sqlite, "begin", begin_with_little_room)
            await store.put(large, LIMIT)
        assert "database or disk is full; free some space" in caplog.text
        assert await store.put(large, LIMIT)


def test_the_command_makes_no_file_for_a_mistyped_path(tmp_path):
    env = os.environ | {"CALLBACK_DATABASE_URL": f"sqlite:///{tmp_path}/typo.db", "CALLBACK_KEYS": OLD}
    done = subprocess.run(
        [sys.executable, "-m", "executor_client.sql", "list"], env=env, capture_output=True, text=True
    )
    assert (done.returncode, [*tmp_path.iterdir()]) == (2, [])
    assert "there is no callback store at this URL" in done.stderr
