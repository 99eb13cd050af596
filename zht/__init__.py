"""ZHT: a replicated zero-hop hash table."""

from importlib import import_module
from typing import TYPE_CHECKING

# A client of one module, such as `zht.view`, need not load the server and its store.
if TYPE_CHECKING:
    from zht.client.blocking import Client
    from zht.errors import Refused, Unreachable
    from zht.keys import Key
    from zht.membership.placement import first_view
    from zht.server import Server
    from zht.view import Member, View

__all__ = ["Client", "Key", "Member", "Refused", "Server", "Unreachable", "View", "first_view"]

_MODULES = {
    "Client": "client.blocking",
    "Key": "keys",
    "Member": "view",
    "Refused": "errors",
    "Server": "server",
    "Unreachable": "errors",
    "View": "view",
    "first_view": "membership.placement",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'zht' has no attribute {name!r}")
        return getattr(import_module(f"zht.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
