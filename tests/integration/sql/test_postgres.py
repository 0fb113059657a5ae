"""The store on a real PostgreSQL: its contract, the URLs that people write, and outages."""

import asyncio
import re
import subprocess
import sys
from functools import partial
from urllib.parse import quote

import pytest

from executor_client.core.callbacks import StoreUnavailable
from executor_client.sql import SqlStore, StoreMisconfigured, database, drivers, statements, upkeep
from executor_client.sql.sealing import task_digest
from tests.lab import authority
from tests.lab.postgres import PASSWORD
from tests.unit.client.store_contract import LIMIT, callback
from tests.unit.client.world import World
from tests.unit.sql.sql_contract import OLD, SECRETS, SqlContract, log_everything, whole

FORKING = """
import asyncio, os, sys, httpx
from executor_client import CallbackClient, Caller
from executor_client.sql import SqlStore
from executor_client.testing import FakeInternet

async def anyone(caller, task_id):
    return True

def respond(request):
    os.write(1, request.content + b"\\n")
    return httpx.Response(204)

network = FakeInternet({"hooks.example.com": ["93.184.216.34"]}, respond)
client = CallbackClient(anyone, store=SqlStore(sys.argv[1], keys=sys.argv[2]), network=network)

async def work(worker):
    async with client:
        await client.registry.put(Caller("alice"), "task", "config", "https://hooks.example.com/")
        for number in range(30):
            await client.send("task", b"%d.%02d" % (worker, number))
        while await client.flush():
            await asyncio.sleep(0.05)

child = os.fork()
asyncio.run(work(bool(child)))
if child:
    os.wait()
"""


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
        ("postgresql", "ssl=true&keepalives=1&keepalives_idle=30&gssencmode=disable&channel_binding=prefer", "t"),
        ("postgresql", "sslmode=require&channel_binding=require", "t"),
        ("postgresql", "sslrootcert=system", "t"),
    ],
)
async def test_a_url_as_people_write_it(postgres, url, monkeypatch, scheme, options, encrypted):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.certificate()))
    async with SqlStore(f"{url.replace('postgresql', scheme)}?{options}&application_name=ours", keys=OLD) as store:
        assert await store.put(callback(), LIMIT)
        ours = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name = 'ours'"
        assert postgres.psql(ours) == encrypted


async def test_channel_binding_under_a_root_of_ones_own_checks_the_chain_and_not_the_name(postgres, url, monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    unlisted = url.replace(postgres.address, "10.20.6")  # the same address, as no certificate spells it
    with pytest.raises(StoreMisconfigured, match="name the server's CA in sslrootcert"):
        await SqlStore(url, keys=OLD).__aenter__()
    async with SqlStore(f"{unlisted}?sslmode=require&sslrootcert={authority.certificate()}", keys=OLD) as store:
        assert await store.put(callback(), LIMIT)


async def test_no_plan_that_is_made_for_empty_tables_walks_through_them(postgres, url):
    """The tables are mostly empty, and a connection keeps its plans when a backlog comes."""
    whole_tables = {"KEYS_IN_USE", "_FAILURE_BYTES", "_EXPIRED", "_UNUSED_PAYLOADS", "_ALL_FAILURES"}
    texts = {
        name: text
        for module in (statements, upkeep)
        for name, text in vars(module).items()
        if isinstance(text, str) and re.match(r"\s*(SELECT|UPDATE|DELETE) ", text) and "{}" not in text
    }
    async with SqlStore(url, keys=OLD).without_pruning() as store:
        for name in ("SAVE_QUEUE", "DELETE_EVENT", "DELETE_FAILURE"):
            prepared = await store._database._idle[0]._connection.prepare(texts[name])
            texts[name] = drivers._as_one((texts[name], tuple(each.name for each in prepared.get_parameters())))
    psql, walking = partial(postgres.psql, database=url.rpartition("/")[2]), set()
    psql("VACUUM ANALYZE")
    for name, text in texts.items():
        plan = psql(f"SET enable_seqscan = off; EXPLAIN (GENERIC_PLAN, COSTS OFF) {text}")
        scans = re.findall(r"(?:Seq Scan|Scan using (\w+)).*\n?(.*)", plan)
        if any("Index Cond" not in following and not index.endswith("_due_at") for index, following in scans):
            walking.add(name)
    assert walking == whole_tables


async def test_a_host_among_the_options_replaces_the_other(postgres, url):
    async with SqlStore(url.replace(postgres.address, "10.20.0.99") + f"?host={postgres.address}", keys=OLD) as store:
        assert await store.put(callback(), LIMIT)


async def test_sessions_that_were_read_only_for_a_while_are_left_behind(postgres, url):
    name = url.rpartition("/")[2]
    async with SqlStore(url, keys=OLD) as store:
        postgres.psql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        postgres.psql(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'")
        assert await asyncio.gather(*(store.list("task") for _ in range(8))) == [[]] * 8
        with pytest.raises(StoreUnavailable):
            await store.put(callback(), LIMIT)
        await asyncio.gather(*(store.list("task") for _ in range(8)))  # so that every connection is a reader's
        postgres.psql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        assert await store.put(callback(), LIMIT)


async def test_a_large_event_on_a_slow_link_is_stored_and_holds_up_no_other(url, monkeypatch):
    async def slow_link(connection, statement, *values):
        await asyncio.sleep(sum(len(each) for each in values if isinstance(each, bytes)) / 1e6)
        return await fetch(connection, statement, *values)

    fetch = drivers._Postgresql.fetch
    async with World(url) as world:
        await world.register(client := await world.start())
        await world.register(client, "other")
        monkeypatch.setattr(drivers._Postgresql, "fetch", slow_link)
        monkeypatch.setattr(database, "DEADLINE", 1)
        client.publish("task", bytes(1_500_000))
        await asyncio.sleep(0.1)
        await client.send("other", b"small")
        await client.flush()
    assert ([*map(len, world.bodies())], world.outcomes("retry")) == ([5, 1_500_000], [])


async def test_workers_that_were_forked_from_one_import_lose_nothing(url):
    printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", FORKING, url, OLD], text=True)
    assert sorted(printed.split()) == [f"{worker}.{number:02}" for worker in range(2) for number in range(30)]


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
        ("?", "?sslrootcert=system", "certificate verify failed"),
        ("?", "?channel_binding=require", "certificate verify failed"),
        ("?", "?sslmode=verify-full&sslrootcert=/missing.crt", "No such file"),
    ],
)
async def test_a_mistake_in_the_url_is_named_without_the_password(url, caplog, old, new, cause):
    log_everything(caplog)
    may_pass = "password" in cause or "refused" in cause
    error = StoreUnavailable if may_pass else StoreMisconfigured
    with pytest.raises(error, match=f"cannot open the callback store: .*{cause}") as failure:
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

    async with SqlStore(url, keys=OLD) as store:
        await asyncio.gather(*(store.put(secret, LIMIT) for _ in range(database.CONNECTIONS)))
        with getattr(postgres, outage)(), monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 1)
            for _ in ("on the pool's connections", "on new ones"):
                calls = [store.put(secret, LIMIT), store.delete(callback("gone").key), store.erase("gone")]
                calls += [each for _ in range(3) for each in (store.get(secret.key), store.list("task"))]
                failures = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)
                assert {str(each) for each in failures} == {"the callback store is unavailable; try again"}
                assert all(isinstance(each, StoreUnavailable) and not each.__context__ for each in failures)
            assert store._database._connections._value >= database.CONNECTIONS - 3  # which its chores may hold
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
            await asyncio.gather(*(store.put(callback(), LIMIT) for _ in range(database.CONNECTIONS)))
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

        async def stall(transaction):
            runs.append(transaction)
            locked.set()
            await resume.wait()

        with monkeypatch.context() as patch:
            patch.setattr(database, "DEADLINE", 0.5)
            holder = asyncio.create_task(
                stalled._change(task_digest("task"), stall, 10**8)
            )  # which lengthens its deadline
            await locked.wait()
        assert await healthy.put(callback(), LIMIT)
        resume.set()
        await holder
        assert len(runs) == 2  # it could not commit, and started over under a new lock
