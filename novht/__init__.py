"""NoVHT: one node's persistent key-value store, on LevelDB or SQLite."""

from importlib import import_module
from typing import TYPE_CHECKING

# A user of `novht.files` or `novht.errors` need not load the store.
if TYPE_CHECKING:
    from novht.batch import Batch
    from novht.errors import StoreError, StoreFull
    from novht.store import Store

__all__ = ["Batch", "Store", "StoreError", "StoreFull"]

_MODULES = {"Batch": "batch", "Store": "store", "StoreError": "errors", "StoreFull": "errors"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'novht' has no attribute {name!r}")
        return getattr(import_module(f"novht.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
