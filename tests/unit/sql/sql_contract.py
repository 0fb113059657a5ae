"""What SqlStore must do on either database. Subclass SqlContract and supply a `url` fixture: an empty database."""

import asyncio
import base64
import json
import logging
import signal
import sys
import traceback
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from sqlalchemy import Double, LargeBinary, NullPool, Text, column, insert, select, table, text, update
from sqlalchemy.ext.asyncio import create_async_engine

from executor_client.core.callbacks import Callback, Key, StoreUnavailable
from executor_client.sql import SqlStore, StoreMisconfigured, schema
from executor_client.sql.sealing import Keyring, row_ids, task_digest
from tests.unit.client.store_contract import LIMIT, StoreContract, callback, finish

callbacks = table(
    "callback_guard_registrations",
    *(column(name, LargeBinary) for name in ("id", "task", "ciphertext")),
    *(column(name, Double) for name in ("registered_at", "finished_at")),
    column("key_id", Text),
)
OLD, NEW = (base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2))
SECRETS = {"url": "https://hooks.SECRET.example/SECRET", "token": "SECRET", "scheme": "SECRET", "credentials": "SECRET"}
FORMAT_1 = Path(__file__).with_name("format1")

REGISTER_THEN_DIE = """
import asyncio, os, signal, sys
from executor_client.sql import SqlStore
from executor_client.core.callbacks import Callback, Key

async def main():
    async with SqlStore(sys.argv[1], keys=sys.argv[2]) as store:
        assert await store.put(Callback(Key("task", "config", "alice"), "https://hooks.example.com/a2a"), 16)
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main())
"""


async def on_connection(url, function):
    """Behind the store's back."""
    unnamed = {"statement_cache_size": 0, "prepared_statement_cache_size": 0, "prepared_statement_name_func": str}
    scheme, _, rest = url.partition(":")
    driver, arguments = ("aiosqlite", {}) if scheme == "sqlite" else ("asyncpg", unnamed)
    engine = create_async_engine(f"{scheme}+{driver}:{rest}", connect_args=arguments, poolclass=NullPool)
    try:
        async with engine.begin() as connection:
            return await connection.run_sync(function)
    finally:
        await engine.dispose()


async def sql(url, statement):
    def run(connection):
        result = connection.execute(text(statement) if isinstance(statement, str) else statement)
        return result.all() if result.returns_rows else None

    return await on_connection(url, run)


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not await condition():  # noqa: ASYNC110 - it waits for other processes
            await asyncio.sleep(0.05)


def log_everything(caplog):
    for name in ("", "aiosqlite", "alembic", "asyncpg", "sqlalchemy"):
        caplog.set_level(logging.DEBUG, name)


def whole(error):
    """An exception with everything that is chained to it, shown or suppressed."""
    chained = filter(None, (error.__cause__, error.__context__))
    return "".join([*traceback.format_exception_only(error), repr(vars(error)), *map(whole, chained)])


async def fill(url, stored, registered_at=0):
    """As if each had been registered, in far less time."""
    keyring = Keyring(OLD)
    rows = [
        keyring.seal(each, row_ids(each.key, "")[0])._asdict() | {"registered_at": registered_at} for each in stored
    ]
    await on_connection(url, lambda connection: connection.execute(insert(callbacks), rows))


async def load_format_1(url):
    statements = (FORMAT_1 / f"{url.partition(':')[0]}.sql").read_text().split(";\n")[:-1]
    await on_connection(url, lambda connection: [connection.exec_driver_sql(each) for each in statements])


def transactions_of(store):
    """A list that grows by the size of each batch that the store commits."""
    sizes, make_all = [], store._change._make_all

    async def counting(batch, connection):
        sizes.append(len(batch))
        return await make_all(batch, connection)

    store._change._make_all = counting
    return sizes


def row_of(each):
    return callbacks.c.id == row_ids(each.key, "")[0]


class SqlContract(StoreContract):
    @pytest.fixture
    async def store(self, url):
        async with SqlStore(url, keys=[OLD]) as store:
            yield store

    @pytest.fixture
    async def other(self, url):
        """Another replica, with connections of its own."""
        async with SqlStore(url, keys=[OLD]) as store:
            yield store

    async def test_ids_of_any_text_stay_apart(self, store):
        texts = ["a\0b", "a\0c", "a", "\ud800", "\ud83d\ude00", "😀", "é", "e\u0301", "x" * 100_000, '","']
        odd = [callback(each, each, each, each, token=each) for each in texts]
        for each in odd:
            assert await store.put(each, 1)
        assert [await store.list(each) for each in texts] == [[each] for each in odd]
        assert [await store.get(each.key) for each in odd] == odd

    async def test_the_cap_holds_when_replicas_race(self, store, other):
        for task in "abc":
            racing = [(each, callback(task, f"{n}.{m}")) for n in range(LIMIT) for m, each in enumerate((store, other))]
            assert sum(await asyncio.gather(*(replica.put(each, LIMIT) for replica, each in racing))) == LIMIT
            assert len(await other.list(task)) == LIMIT

    async def test_what_one_replica_writes_holds_on_another_at_once(self, store, other):
        for each in (callback(token="first"), callback(token="second")):
            await store.put(each, LIMIT)
            assert await other.get(each.key) == each
        await store.delete(callback().key)
        assert await other.get(callback().key) is None

    async def test_an_acknowledged_registration_survives_kill_9(self, url):
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", REGISTER_THEN_DIE, url, OLD)
        assert await process.wait() == -signal.SIGKILL
        async with SqlStore(url, keys=[OLD]) as store:
            assert await store.list("task") == [callback()]

    async def test_a_cancelled_call_holds_up_no_other(self, store):
        for turns in range(20):
            call = asyncio.create_task(store.put(callback(), LIMIT))
            for _ in range(turns):
                await asyncio.sleep(0)
            call.cancel()
        assert await store.put(callback(config_id="next"), LIMIT)

    # Batches

    async def test_calls_at_once_share_a_transaction_and_each_gets_its_own_rows(self, url, store):
        stored = [callback(str(task), config) for task in range(0, 100, 2) for config in "ab"]
        await fill(url, stored)
        sent, tasks = transactions_of(store), [*map(str, range(100)), "0"]
        listed = await asyncio.gather(*map(store.list, tasks))
        assert [*map(set, listed)] == [{each for each in stored if each.key.task_id == task} for task in tasks]
        await asyncio.gather(*(store.delete(callback(task, "b").key) for task in tasks[:50]))
        await asyncio.gather(*map(partial(finish, store), tasks[50:100]))
        expected = [*(each if each.key.config_id == "a" else None for each in stored[:50])]
        expected += [replace(each, finished=True) for each in stored[50:]]
        assert await asyncio.gather(*(store.get(each.key) for each in stored)) == expected
        assert sent == [50, 50]

    async def test_a_call_that_is_given_up_harms_none_of_its_batch(self, store):
        await store.put(callback(), LIMIT)
        for turns in range(1, 8):
            given_up, kept = (asyncio.create_task(store.put(callback(), LIMIT)) for _ in range(2))
            for _ in range(turns):
                await asyncio.sleep(0)
            given_up.cancel()
            assert await kept

    # Pruning

    async def test_finished_callbacks_leave_room_and_can_be_registered_again(self, store):
        await store.put(callback(), 1)
        await finish(store, "task")
        assert await store.put(second := callback(config_id="second"), 1)
        assert await store.put(callback(), 1) is False
        assert set(await store.list("task")) == {callback(finished=True), second}
        assert await store.put(callback(), 2)
        assert await store.get(callback().key) == callback()

    async def test_finished_callbacks_are_pruned_after_their_time_and_no_others(self, url, store):
        for task in ("long ago", "just now", "running"):
            await store.put(callback(task), LIMIT)
        await finish(store, "long ago")
        await sql(url, update(callbacks).values(finished_at=callbacks.c.finished_at - 3601, registered_at=0))
        await finish(store, "just now")

        async def pruned():
            return not await store.list("long ago")

        async with SqlStore(url, keys=[OLD]):
            await until(pruned)
        assert await store.list("just now") == [callback("just now", finished=True)]
        assert await store.list("running") == [callback("running")]

    async def test_pruning_goes_on_while_the_store_is_open(self, url):
        async def empty():
            return not await sql(url, select(callbacks))

        async with SqlStore(url, keys=[OLD], keep_finished=timedelta(seconds=1)) as store:
            await store.put(callback(), LIMIT)
            await finish(store, "task")
            await until(empty)

    async def test_callbacks_expire_by_their_last_registration(self, url, store, caplog):
        await fill(url, [callback(task) for task in (*"abcde", "renewed", "ended")])
        await store.put(callback("renewed"), LIMIT)
        await finish(store, "ended")

        async def expired():
            return "5 callbacks expired before their tasks ended" in caplog.text

        async with SqlStore(url, keys=[OLD], expire_after=timedelta(days=30)):
            await until(expired)
        left = [each for task in (*"abcde", "renewed", "ended") for each in await store.list(task)]
        assert left == [callback("renewed"), callback("ended", finished=True)]

    # Encryption

    async def test_neither_the_database_nor_a_log_nor_an_error_holds_a_secret(self, url, caplog):
        log_everything(caplog)
        secret = callback(**SECRETS)
        async with SqlStore(url, keys=[OLD]) as store:
            await store.put(secret, LIMIT)
            assert await store.get(secret.key) == secret
            rows = await sql(url, select(callbacks))
            await sql(url, "CREATE UNIQUE INDEX trap ON callback_guard_registrations (key_id)")
            with pytest.raises(StoreUnavailable) as failure:
                await store.put(callback("another", **SECRETS), LIMIT)
        assert "unique constraint" in caplog.text.lower()
        seen = f"{[tuple(row) for row in rows]} {caplog.text} {whole(failure.value)} {store!r}"
        assert not [each for each in ("SECRET", "passw0rd", OLD) if each in seen]

    @pytest.mark.parametrize("attack", ["copied", "moved", "flipped", "emptied"])
    async def test_a_ciphertext_opens_only_unchanged_and_in_its_own_row(self, url, store, attack):
        victim, mallory, bystander = callback(**SECRETS), callback("mine", owner="mallory"), callback("mine")
        for each in (victim, mallory, bystander):
            await store.put(each, LIMIT)
        [(stolen,)] = await sql(url, select(callbacks.c.ciphertext).where(row_of(victim)))
        target, change = {
            "copied": (mallory, {"ciphertext": stolen}),
            "moved": (victim, {"task": task_digest("mine")}),
            "flipped": (victim, {"ciphertext": stolen[:-1] + bytes([stolen[-1] ^ 1])}),
            "emptied": (victim, {"ciphertext": b""}),
        }[attack]
        await sql(url, update(callbacks).where(row_of(target)).values(change))
        with pytest.raises(StoreUnavailable, match="altered, or copied from another row"):
            await store.get(target.key)
        assert set(await store.list("mine")) == {mallory, bystander} - {target}

    async def test_a_key_is_rotated_and_retired(self, url, store, monkeypatch):
        monkeypatch.setattr("executor_client.sql.upkeep.BATCH", 2)
        stored = {callback(config_id=str(n), **SECRETS) for n in range(5)}
        for each in stored:
            await store.put(each, LIMIT)
        await finish(store, "task")
        async with SqlStore(url, keys=f"{NEW}, {OLD}\n") as rotating:
            await rotating.put(fresh := callback(), LIMIT)
            expected = {fresh, *(replace(each, finished=True) for each in stored)}
            assert set(await rotating.list("task")) == expected
            assert [await rotating.reencrypt(), await rotating.reencrypt()] == [5, 0]
        async with SqlStore(url, keys=[NEW]) as rotated:
            assert set(await rotated.list("task")) == expected

    async def test_reencrypting_undoes_no_update_and_no_delete(self, url, store, monkeypatch):
        for name in ("updated", "deleted"):
            await store.put(callback(config_id=name), LIMIT)
        async with SqlStore(url, keys=[NEW, OLD]) as rotating, SqlStore(url, keys=[NEW, OLD]) as replica:
            fetch = rotating._database.fetch

            async def after_a_client_was_quicker(statement, *values, **options):
                if statement.startswith("UPDATE"):
                    await replica.put(callback(config_id="updated", token="new"), LIMIT)
                    await replica.delete(callback(config_id="deleted").key)
                return await fetch(statement, *values, **options)

            monkeypatch.setattr(rotating._database, "fetch", after_a_client_was_quicker)
            assert await rotating.reencrypt() == 0
            assert await replica.list("task") == [callback(config_id="updated", token="new")]

    async def test_a_row_under_an_unknown_key_is_reported_and_kept_and_harms_no_other(self, url, store, caplog):
        await store.put(old := callback(config_id="old"), LIMIT)
        async with SqlStore(url, keys=[NEW]) as forgetful:
            assert "1 stored callbacks need the encryption key" in caplog.text
            await forgetful.put(new := callback(config_id="new"), LIMIT)
            assert await forgetful.list("task") == [new]
            assert "task 'task': a stored callback needs the encryption key" in caplog.text
            with pytest.raises(StoreUnavailable, match="not among `keys`"):
                await forgetful.get(old.key)
            with pytest.raises(StoreMisconfigured, match="1 callbacks were not re-encrypted"):
                await forgetful.reencrypt()
            assert await forgetful.put(callback(config_id="third"), 2) is False
        async with SqlStore(url, keys=[NEW, OLD]) as mended:
            assert set(await mended.list("task")) == {old, new}

    # The schema

    async def test_replicas_that_start_at_once_migrate_once(self, url):
        async def start(n):
            async with SqlStore(url, keys=[OLD]) as store:
                return await store.put(callback(config_id=str(n)), LIMIT)

        assert await asyncio.gather(*map(start, range(3))) == [True] * 3
        assert len(await sql(url, f"SELECT * FROM {schema.VERSION_TABLE}")) == 1

    async def test_the_applications_own_alembic_is_left_alone(self, url):
        await sql(url, "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)")
        await sql(url, "INSERT INTO alembic_version VALUES ('theirs')")
        async with SqlStore(url, keys=[OLD]) as store:
            assert await store.put(callback(), LIMIT)
        assert await sql(url, "SELECT * FROM alembic_version") == [("theirs",)]

    async def test_a_newer_schema_is_refused_and_left_as_it_is(self, url, store):
        await store.put(callback(), LIMIT)
        await sql(url, f"UPDATE {schema.VERSION_TABLE} SET version_num = '999'")
        with pytest.raises(StoreMisconfigured, match=r"version '999', newer than.*upgrade a2a-callback-guard"):
            await SqlStore(url, keys=[OLD]).__aenter__()
        assert await sql(url, f"SELECT * FROM {schema.VERSION_TABLE}") == [("999",)]
        assert await store.list("task") == [callback()]

    async def test_a_migration_runs_whole_or_not_at_all(self, url):
        await load_format_1(url)
        await sql(url, "CREATE TABLE callback_guard_failures (theirs INT)")  # which is the last to be created
        with pytest.raises(StoreUnavailable, match="already exists"):
            await SqlStore(url, keys=[OLD]).__aenter__()
        assert await sql(url, f"SELECT * FROM {schema.VERSION_TABLE}") == [("1",)]
        assert await sql(url, "SELECT * FROM callback_guard_callbacks")
        await sql(url, "DROP TABLE callback_guard_failures")
        async with SqlStore(url, keys=[OLD]):
            assert await sql(url, f"SELECT * FROM {schema.VERSION_TABLE}") == [(schema.VERSION,)]

    async def test_what_the_first_release_stored_opens_whole(self, url):
        """Never regenerate these files. A new format gets a folder of its own."""
        await load_format_1(url)
        stored = json.loads((FORMAT_1 / "contents.json").read_text())
        expected = [Callback(**fields | {"key": Key(*fields["key"])}) for fields in stored["callbacks"]]
        async with SqlStore(url, keys=stored["keys"], keep_finished=timedelta(days=36500)) as store:
            assert [await store.get(each.key) for each in expected] == expected
            assert set(await store.list("task")) == {each for each in expected if each.key.task_id == "task"}
            running = next(each for each in expected if not each.finished)
            assert await store.put(updated := replace(running, token="updated"), LIMIT)
            assert [each for each in await store.list(running.key.task_id) if each.key == running.key] == [updated]
