"""The default store, for one process."""

from executor_client.core.callbacks import Callback as Callback
from executor_client.core.callbacks import Key as Key
from executor_client.core.callbacks import StoreUnavailable as StoreUnavailable
from executor_client.delivery.memory import MemoryStore as MemoryStore
