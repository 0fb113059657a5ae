"""A store for callbacks and their events that outlives its process: SQLite for one, PostgreSQL for replicas."""

from netpolicy.extras import needs_extra

with needs_extra("sql"):
    from executor_client.delivery.queue import FailedDelivery
    from executor_client.sql.errors import StoreMisconfigured
    from executor_client.sql.store import SqlStore

__all__ = ["FailedDelivery", "SqlStore", "StoreMisconfigured"]
