"""The way to today's tables from any earlier version. The latest migration describes them.

Invariants: the version is kept in a table of our own, and none of Alembic's global state is used, so an application's
own migrations are undisturbed. A schema that this version does not know is left untouched.
"""

from pathlib import Path

from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from executor_client.core.deadline import Deadline
from executor_client.sql.database import DEADLINE, Database, as_outage
from executor_client.sql.drivers import beginning, create_engine
from executor_client.sql.errors import StoreMisconfigured
from executor_client.sql.sealing import task_digest
from executor_client.sql.url import SqliteUrl

VERSION_TABLE = "callback_guard_version"

_MIGRATION_SECONDS = 600
_NOT_THERE = "there is no callback store at this URL; check it against the agent's"


async def open_tables(database: Database, *, may_create: bool) -> None:
    if isinstance(url := database.url, SqliteUrl) and not (url.path.parent if may_create else url.path).exists():
        raise StoreMisconfigured(
            "cannot open the callback store: its folder does not exist" if may_create else _NOT_THERE
        )
    await database.read_clock()  # which finds a server that hangs within seconds
    try:
        async with Deadline(_MIGRATION_SECONDS), create_engine(url).connect() as connection:
            await connection.run_sync(_migrate, may_create)
        return
    except StoreMisconfigured:
        raise
    except Exception as error:
        outage = as_outage(error, _MIGRATION_SECONDS)
    raise outage


def _migrate(connection: Connection, may_create: bool) -> None:
    """Under a lock and in a transaction, so this happens once, and whole or not at all."""
    here = Path(__file__).parent
    scripts = ScriptDirectory(here, version_locations=[here / "migrations"])
    for statement in beginning(connection.dialect.name, [task_digest(VERSION_TABLE)], 6 * DEADLINE):
        connection.exec_driver_sql(statement)
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    found, latest = context.get_current_revision(), scripts.get_current_head()
    if found is None and not may_create:
        raise StoreMisconfigured(_NOT_THERE)
    if found not in {None, *(script.revision for script in scripts.walk_revisions())}:
        raise StoreMisconfigured(
            f"the callback store's schema is version {found!r}, newer than this release's {latest!r};"
            " upgrade a2a-callback-guard"
        )
    if found != latest:
        for script in reversed([*scripts.iterate_revisions(latest, found)]):
            script.module.upgrade(Operations(context))
        context.stamp(scripts, "head")
    connection.exec_driver_sql("COMMIT")
