"""The outbox's tables as they are today. Times are Unix times by the database's clock."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# One row for each callback, under that callback's id. `transaction.Queue` explains the columns.
queues = Table(
    "callback_guard_queues",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("sender", Text, nullable=False),
    Column("caller", Text, nullable=False),
    Column("last_position", BigInteger, nullable=False),
    Column("done_through", BigInteger, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("dropped", BigInteger, nullable=False),
    Column("added_by", Text, nullable=False),
    Column("last_added", BigInteger, nullable=False),
    Column("progress", Text, nullable=False),
    Column("holder", Text, nullable=False),
    Column("fence", BigInteger, nullable=False),
    Column("due_at", Double, index=True),
    Column("parked_at", Double),
    Column("waits_for", Text, index=True),
)

events = Table(
    "callback_guard_events",
    metadata,
    Column("queue", LargeBinary, primary_key=True),
    Column("position", BigInteger, primary_key=True, autoincrement=False),
    Column("kind", Text, nullable=False),
    Column("is_final", Boolean, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("key_id", Text, nullable=False),
    Column("ciphertext", LargeBinary, nullable=False),
)

# Deliveries that were given up. The ciphertext holds their events. `position` (as first queued), `kind` and
# `is_final` are those of the last.
failures = Table(
    "callback_guard_failures",
    metadata,
    Column("queue", LargeBinary, primary_key=True),
    Column("delivery_id", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("failed_at", Double, nullable=False, index=True),
    Column("category", Text, nullable=False),
    Column("status", Integer),
    Column("attempts", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    Column("is_final", Boolean, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("key_id", Text, nullable=False),
    Column("ciphertext", LargeBinary, nullable=False),
)
