"""The default store, for one process."""

from executor_client.delivery.memory import MemoryStore as MemoryStore
