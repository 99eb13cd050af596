"""The pickler of results, and what the pickler of calls has in common with it."""

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import cloudpickle

from matrix.futures import namespace
from matrix.futures.namespace import DEFINITIONS, find, script_globals
from matrix.futures.reducers import guard_class, reducer_for
from matrix.futures.wire import PROTOCOL


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    updates_classes = False
    """Whether a class that travels whole replaces the attributes of the receiver's copy."""

    def __init__(
        self,
        file: object,
        protocol: int = PROTOCOL,
        buffer_callback: Callable[[PickleBuffer], bool] | None = None,
    ) -> None:
        super().__init__(file, protocol, buffer_callback)

    def reducer_override(self, obj: Any) -> Any:
        type_: Any = type(obj)
        if issubclass(type_, DEFINITIONS):
            if getattr(obj, "__module__", None) == "__main__":
                qualname = getattr(obj, "__qualname__", "")
                if find(script_globals(), qualname) is obj and (named := self.by_name(qualname)):
                    return named
            if type_ is not namespace.CachedFunction:
                return self.reduce_definition(obj)
        reducer = reducer_for(type_)
        return NotImplemented if reducer is None else reducer(obj)

    def by_name(self, qualname: str) -> Any:
        """How to refer to this definition of `__main__`, or None if it is to travel whole."""
        raise NotImplementedError

    def reduce_definition(self, definition: Any) -> Any:
        reduced = super().reducer_override(definition)
        if isinstance(definition, type) and reduced is not NotImplemented and len(reduced) > 2:
            return guard_class(definition, reduced, may_update=self.updates_classes)
        return reduced


class ResultPickler(ValuePickler):
    def by_name(self, qualname: str) -> Any:
        main = namespace.of_worker
        fallback = main and main.fallback(qualname.partition(".")[0])
        return fallback and (namespace.returned, (qualname, fallback))
