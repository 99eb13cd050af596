"""NoVHT: one node's persistent key-value store, on LevelDB."""

from novht.store import Batch, Store, StoreError

__all__ = ["Batch", "Store", "StoreError"]
