"""The tables, and the way to them from any earlier version. Times are Unix times by the database's clock.

Invariants: a change is made under a lock and in one transaction, so it happens once, and whole or not at all. A schema
that this version does not know is left untouched.
"""

from functools import partial

from executor_client.sql import first_release
from executor_client.sql.database import DEADLINE, Database
from executor_client.sql.drivers import Connection
from executor_client.sql.errors import StoreMisconfigured
from executor_client.sql.sealing import task_digest
from executor_client.sql.statements import EVENTS, FAILURES, IS_UNUSED, PAYLOADS, REGISTRATIONS
from executor_client.sql.url import SqliteUrl

VERSION_TABLE, VERSION = "callback_guard_version", "2"

_MIGRATION_SECONDS = 600
_NOT_THERE = "there is no callback store at this URL; check it against the agent's"

_INDEXED = {
    REGISTRATIONS: ("task", "finished_at", "due_at", "waits_for"),
    EVENTS: ("payload", "task_payload"),
    FAILURES: ("payload", "task_payload", "failed_at", "delivery_id"),
}
_SPARSE = ("finished_at", "due_at", "waits_for", "task_payload")

_EVENT = """
    kind TEXT NOT NULL,
    is_final BOOLEAN NOT NULL,
    size BIGINT NOT NULL,                         -- with its task
    payload BYTEA NOT NULL,
    task_payload BYTEA,
    task_size BIGINT NOT NULL DEFAULT 0"""

_TABLES = (
    f"""CREATE TABLE {REGISTRATIONS} (
    id BYTEA PRIMARY KEY,
    task BYTEA NOT NULL,
    key_id TEXT NOT NULL,
    ciphertext BYTEA NOT NULL,
    registered_at DOUBLE PRECISION NOT NULL,
    finished_at DOUBLE PRECISION,
    sender TEXT NOT NULL DEFAULT '',              -- the processes that may deliver its queue
    caller TEXT NOT NULL DEFAULT '',              -- a digest of its owner and instance
    queue TEXT NOT NULL DEFAULT '{{}}',           -- JSON: counters and delivery ids
    waiting BIGINT NOT NULL DEFAULT 0,
    size BIGINT NOT NULL DEFAULT 0,
    due_at DOUBLE PRECISION,                      -- the end of a lease or of a wait, and null if no event waits
    waits_for TEXT,                               -- a digest of the host or URL at which a success ends the wait
    changed_at DOUBLE PRECISION NOT NULL DEFAULT 0)""",
    f"""CREATE TABLE {PAYLOADS} (
    id BYTEA PRIMARY KEY,
    key_id TEXT NOT NULL,
    ciphertext BYTEA NOT NULL,
    stored_at DOUBLE PRECISION NOT NULL)""",
    f"""CREATE TABLE {EVENTS} (
    queue BYTEA NOT NULL,
    position BIGINT NOT NULL,
    added_at DOUBLE PRECISION NOT NULL DEFAULT 0,
    recoverable BOOLEAN NOT NULL,
    has_content BOOLEAN NOT NULL,{_EVENT},
    PRIMARY KEY (queue, position))""",
    f"""CREATE TABLE {FAILURES} (
    queue BYTEA NOT NULL,
    delivery_id TEXT NOT NULL,
    position BIGINT NOT NULL,                     -- as first queued
    sequence BIGINT,                              -- null if the payload has it
    failed_at DOUBLE PRECISION NOT NULL,
    category TEXT NOT NULL,
    status INTEGER,
    attempts INTEGER NOT NULL,{_EVENT},
    PRIMARY KEY (queue, delivery_id))""",
    *(
        f"CREATE INDEX {table}_{column} ON {table} ({column})" + f" WHERE {column} IS NOT NULL" * (column in _SPARSE)
        for table, columns in _INDEXED.items()
        for column in columns
    ),
)

_RELEASE = f"DELETE FROM {PAYLOADS} WHERE (id = OLD.payload OR id = OLD.task_payload) AND {IS_UNUSED};"
_AFTER_DELETE = {
    REGISTRATIONS: f"DELETE FROM {EVENTS} WHERE queue = OLD.id; DELETE FROM {FAILURES} WHERE queue = OLD.id;",
    EVENTS: _RELEASE,
    FAILURES: _RELEASE,
}


async def open_tables(database: Database, *, may_create: bool) -> None:
    if isinstance(url := database.url, SqliteUrl) and not (url.path.parent if may_create else url.path).exists():
        raise StoreMisconfigured(
            "cannot open the callback store: its folder does not exist" if may_create else _NOT_THERE
        )
    await database.read_clock()  # which finds a server that hangs within seconds
    await database.run(partial(_migrate, may_create), seconds=_MIGRATION_SECONDS)


async def _migrate(may_create: bool, connection: Connection) -> None:
    await connection.begin([task_digest(VERSION_TABLE)], 6 * DEADLINE)
    found = None
    if await connection.has_table(VERSION_TABLE):
        [(found,)] = await connection.fetch(f"SELECT version_num FROM {VERSION_TABLE}")
    creating = [*_TABLES, *(each for trigger in _AFTER_DELETE.items() for each in connection.after_delete(*trigger))]
    if found is None and may_create:
        for statement in (*creating, f"CREATE TABLE {VERSION_TABLE} (version_num VARCHAR(32) PRIMARY KEY)"):
            await connection.fetch(statement)
        await connection.fetch(f"INSERT INTO {VERSION_TABLE} VALUES ($1)", VERSION)
    elif found is None:
        raise StoreMisconfigured(_NOT_THERE)
    elif found == first_release.VERSION:
        await first_release.take_over(connection, creating)
        await connection.fetch(f"UPDATE {VERSION_TABLE} SET version_num = $1", VERSION)
    elif found != VERSION:
        raise StoreMisconfigured(
            f"the callback store's schema is version {found!r}, newer than this release's {VERSION!r};"
            " upgrade a2a-callback-guard"
        )
    await connection.commit()
