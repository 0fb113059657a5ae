"""The callbacks' table as it is today, and the way to today's tables from any earlier version.

Invariants: versions are kept in tables of our own, and none of Alembic's global state is used, so an application's
own migrations are undisturbed. A schema that this version does not know is left untouched.
"""

from pathlib import Path

from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import ScriptDirectory
from sqlalchemy import Column, Connection, Double, LargeBinary, MetaData, Table, Text

from executor_client.sql.errors import StoreMisconfigured

VERSION_TABLE = "callback_guard_version"
OUTBOX_VERSION_TABLE = "callback_guard_outbox_version"

callbacks = Table(
    "callback_guard_callbacks",
    MetaData(),
    Column("id", LargeBinary, primary_key=True),
    Column("task", LargeBinary, nullable=False, index=True),
    Column("key_id", Text, nullable=False),
    Column("ciphertext", LargeBinary, nullable=False),
    # Unix time by the database's clock, on which all replicas agree.
    Column("registered_at", Double, nullable=False),
    Column("finished_at", Double, index=True),
)


def migrate(connection: Connection) -> None:
    """The caller holds a lock and a transaction, so this happens once, and whole or not at all."""
    here = Path(__file__).parent
    _migrate(connection, here, VERSION_TABLE)
    _migrate(connection, here / "outbox", OUTBOX_VERSION_TABLE)


def _migrate(connection: Connection, package: Path, version_table: str) -> None:
    scripts = ScriptDirectory(package, version_locations=[package / "migrations"])
    context = MigrationContext.configure(connection, opts={"version_table": version_table})
    found, latest = context.get_current_revision(), scripts.get_current_head()
    if found == latest:
        return
    if found not in {None, *(script.revision for script in scripts.walk_revisions())}:
        raise StoreMisconfigured(
            f"the callback store's schema is version {found!r}, newer than this release's {latest!r};"
            " upgrade a2a-callback-guard"
        )
    for script in reversed([*scripts.iterate_revisions(latest, found)]):
        script.module.upgrade(Operations(context))
    context.stamp(scripts, "head")
