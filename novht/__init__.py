"""NoVHT: one node's persistent key-value store, on LevelDB or SQLite."""

from novht.batch import Batch
from novht.errors import StoreError, StoreFull
from novht.store import Store

__all__ = ["Batch", "Store", "StoreError", "StoreFull"]
