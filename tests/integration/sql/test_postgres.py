"""The store on a real PostgreSQL: its contract, the URLs that people write, and outages."""

import asyncio
from urllib.parse import quote

import pytest

from executor_client.sql import SqlStore, database, engine
from executor_client.sql.sealing import task_digest
from executor_client.store import StoreUnavailable
from tests.lab import authority
from tests.lab.postgres import PASSWORD
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.sql.sql_contract import OLD, SECRETS, SqlContract, log_everything, until, whole


class TestPostgres(SqlContract):
    pass


@pytest.mark.parametrize(
    ("scheme", "options", "encrypted"),
    [
        ("postgres", "sslmode=require", "t"),
        ("postgresql", "sslmode=disable&connect_timeout=10", "f"),
        ("postgresql", f"sslmode=verify-full&sslrootcert={authority.certificate()}", "t"),
        ("postgresql+asyncpg", "ssl=require", "t"),
        ("postgresql+psycopg", "sslmode=require", "t"),
    ],
)
async def test_a_url_as_people_write_it(postgres, url, scheme, options, encrypted):
    async with SqlStore(f"{url.replace('postgresql', scheme)}?{options}&application_name=ours", keys=OLD) as store:
        assert await store.put(callback(), LIMIT)
        ours = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'ours'"
        assert postgres.psql(ours) == encrypted


async def test_a_role_with_an_odd_password_and_no_right_to_migrate(postgres, url):
    async with SqlStore(url, keys=OLD):
        password = "p@ss/w?r#d:[1]% é"
    postgres.psql(f"CREATE ROLE limited LOGIN PASSWORD '{password}' IN ROLE pg_read_all_data, pg_write_all_data")
    async with SqlStore(url.replace(f"agent:{PASSWORD}", f"limited:{quote(password, safe='')}"), keys=OLD) as store:
        assert await store.put(callback(), LIMIT)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (PASSWORD, f"{PASSWORD}2", 'password authentication failed for user "agent"'),
        ("/test_", "/typo_", 'database "typo_.*" does not exist'),
        (":5432", ":5433", "Connection refused"),
        ("?", "?sslmode=maybe", "`sslmode` parameter must be one of"),
        ("?", "?sslmod=require", 'unrecognized configuration parameter "sslmod"'),
        ("?", "?sslmode=verify-full&sslrootcert=/etc/ssl/certs/ca-certificates.crt", "certificate verify failed"),
        ("?", "?sslmode=verify-full&sslrootcert=/missing.crt", "No such file"),
    ],
)
async def test_a_mistake_in_the_url_is_named_without_the_password(url, caplog, old, new, cause):
    log_everything(caplog)
    with pytest.raises(StoreUnavailable, match=f"cannot open the callback store: .*{cause}") as failure:
        await SqlStore(f"{url}?".replace(old, new), keys=OLD).__aenter__()
    assert PASSWORD not in whole(failure.value) + caplog.text


async def test_the_cap_holds_whatever_the_servers_default_isolation(url):
    async with SqlStore(url + "?default_transaction_isolation=repeatable%20read", keys=OLD) as store:
        assert sum(await asyncio.gather(*(store.put(callback(config_id=str(n)), 3) for n in range(30)))) == 3


@pytest.mark.parametrize(("outage", "cause"), [("stopped", "Connection refused"), ("frozen", "did not answer within")])
async def test_an_outage_fails_every_call_clearly_and_ends_without_a_restart(
    postgres, url, caplog, monkeypatch, outage, cause
):
    log_everything(caplog)
    secret = callback(**SECRETS)

    async def no_connection_is_held():
        return not store._database._calls and store._database._engine.pool.checkedout() == 0

    async with SqlStore(url, keys=OLD) as store:
        await asyncio.gather(*(store.put(secret, LIMIT) for _ in range(engine.CONNECTIONS)))
        with getattr(postgres, outage)(), monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 1)
            for _ in ("on the pool's connections", "on new ones"):
                calls = [store.put(secret, LIMIT), store.delete(callback("gone").key), store.finish("gone")]
                calls += [each for _ in range(3) for each in (store.get(secret.key), store.list("task"))]
                failures = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)
                assert {str(each) for each in failures} == {"the callback store is unavailable; try again"}
                assert all(isinstance(each, StoreUnavailable) and not each.__context__ for each in failures)
            await until(no_connection_is_held, 30)
        assert await store.list("task") == [secret]
        assert await store.put(callback("next"), LIMIT)
    ours = [record.getMessage() for record in caplog.records if record.name == "executor_client.sql"]
    assert sum(cause in line for line in ours) == 1
    assert ours[-1] == "the callback store answers again"
    seen = caplog.text + "".join(map(whole, failures))
    assert "SECRET" not in seen
    assert PASSWORD not in seen


async def test_a_registration_survives_the_databases_crash_and_the_next_call_works(postgres, url):
    async with SqlStore(url, keys=OLD) as store:
        for next_call in (lambda: store.list("task"), lambda: store.put(callback("next"), LIMIT)):
            await asyncio.gather(*(store.put(callback(), LIMIT) for _ in range(engine.CONNECTIONS)))
            with postgres.stopped(crash=True):
                pass
            assert await next_call()
            assert await store.list("task") == [callback()]


async def test_a_hanging_database_holds_up_neither_the_start_nor_the_end(postgres, url, monkeypatch):
    store = await SqlStore(url, keys=OLD).__aenter__()
    await store.put(callback(), LIMIT)
    monkeypatch.setattr(database, "DEADLINE", 0.2)
    with postgres.frozen():
        async with asyncio.timeout(30):
            await store.__aexit__(None, None, None)
            with pytest.raises(StoreUnavailable, match="did not answer"):
                await SqlStore(url, keys=OLD).__aenter__()


async def test_a_replica_that_stalls_inside_a_registration_loses_its_lock(url, monkeypatch):
    async with SqlStore(url, keys=OLD) as stalled, SqlStore(url, keys=OLD) as healthy:
        locked, resume, runs = asyncio.Event(), asyncio.Event(), []

        async def stall(connection):
            runs.append(connection)
            locked.set()
            await resume.wait()

        with monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 0.5)
            holder = asyncio.create_task(stalled._database.exclusively(task_digest("task"), stall, patience=100))
            await locked.wait()
        assert await healthy.put(callback(), LIMIT)
        resume.set()
        await holder
        assert len(runs) == 2  # it could not commit, and started over under a new lock
