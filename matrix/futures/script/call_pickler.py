"""Pickles a part of a call, and notes which of the script's globals it needs."""

import contextlib
import dis
import logging
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from enum import Enum
from functools import lru_cache
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, cast

from matrix.futures import namespace
from matrix.futures.namespace import DEFINITIONS, FIND_CLASSES, CachedFunction, script_globals
from matrix.futures.picklers import ValuePickler
from matrix.futures.pickles import Pickled
from matrix.futures.reducers import (
    FRESH_IN_A_WORKER,
    is_hidden_generator,
    module_global,
    reduce_proxy,
    reducer_for,
)
from matrix.futures.wire import PROTOCOL, input_at

Futures = dict[Future[Any], int]
"""The futures among a call's arguments, each with its position."""

_BY_NAME = (*DEFINITIONS, ModuleType, Enum, logging.Logger, MappingProxyType)
_BY_STRINGS = {"globals", "eval", "exec"}
_MODULES_OF_CONSTANTS = {"dataclasses", "typing", "abc"}


class _SharedGlobals:
    def __reduce__(self) -> Any:
        return namespace.shared_globals, ()


_SHARED_GLOBALS = _SharedGlobals()


_held = ContextVar[dict[int, tuple[str, str]]]("held")


@contextlib.contextmanager
def referring_to(held: dict[int, tuple[str, str]]) -> Iterator[None]:
    """A sentinel at one of these addresses is pickled as the name of its module's global."""
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)


class CallPickler(ValuePickler):
    updates_classes = True

    def __init__(
        self, file: Pickled, own: Collection[str] = (), futures: Futures | None = None
    ) -> None:
        """`own` are the globals that this pickle is of. It only names the others."""
        super().__init__(file, buffer_callback=file.is_in_band)
        self.pickled = file
        self._own = own
        self._futures = futures
        self.needs: list[str] = []
        """The globals without which it cannot be unpickled."""
        self.uses: list[str] = []
        """Those that its functions mention."""
        self.looks_up_names = False
        """Whether one of these may also find globals by strings."""
        self.has_script_function = False
        self.has_cache = False
        self.proxies: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        type_: Any = type(obj)
        if issubclass(type_, Future):
            if self._futures is None:
                raise TypeError("a future can be passed only among a call's arguments")
            return input_at, (self._futures.setdefault(obj, len(self._futures)),)
        if self._own and type_ in FRESH_IN_A_WORKER:
            return FRESH_IN_A_WORKER[type_], ()
        if type_ is CachedFunction:
            reduced = super().reducer_override(obj)
            self.has_cache |= reduced is not NotImplemented and reduced[0] is not namespace.sent
            return reduced
        if issubclass(type_, DEFINITIONS):
            return super().reducer_override(obj)
        if (reducer := reducer_for(type_)) is reduce_proxy:
            self.proxies.append(obj)
        if reducer is not None:
            return reducer(obj)
        if type_.__eq__ is object.__eq__ and (held := _held.get(None)) and id(obj) in held:
            return module_global, held[id(obj)]
        if type_.__module__ == "__main__" and type(type_.__reduce__) is FunctionType:
            return NotImplemented if type_ in self.dispatch_table else self._reduce_singleton(obj)
        return NotImplemented

    def _reduce_singleton(self, obj: Any) -> Any:
        """An object's `__reduce__` may give the name of the global that it is."""
        if not isinstance(reduced := obj.__reduce_ex__(PROTOCOL), str):
            return reduced
        return self.by_name(reduced) or (object.__new__, (type(obj),), obj.__getstate__())

    def by_name(self, qualname: str) -> Any:
        if (name := qualname.partition(".")[0]) in self._own:
            return None
        self.needs.append(name)
        return namespace.sent, (qualname,)

    def reduce_definition(self, definition: Any) -> Any:
        if type(definition) is not FunctionType or definition.__globals__ is not script_globals():
            return super().reduce_definition(definition)
        self.globals_ref[id(definition.__globals__)] = _SHARED_GLOBALS
        reduced = super().reduce_definition(definition)
        if reduced is not NotImplemented:
            slots = reduced[2][1]
            used = slots["__globals__"]
            self.has_script_function = True
            self.uses += used
            self.looks_up_names |= looks_up_names(definition.__code__)
            # These are set while the function is unpickled, when a class's hook may want them.
            slots["__globals__"] = {name: used[name] for name in used if name in self._own}
        return reduced

    def shareable(self, *, only_by_identity: bool = False) -> set[int]:
        """The ids of the objects that it has pickled, and of which a second copy would not do."""
        return {
            key
            for key, (_, thing) in self.memo.copy().items()
            if _may_be_shared(cast(Any, type(thing)), only_by_identity) and not _is_named(thing)
        }


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(set(code.co_names).union(*inner))


@lru_cache(maxsize=1024)
def looks_up_names(code: CodeType) -> bool:
    """Whether it may find globals that it does not mention."""
    if not FIND_CLASSES.isdisjoint(code.co_names):
        return True
    if any(looks_up_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)):
        return True
    return not _BY_STRINGS.isdisjoint(code.co_names) and any(
        one.opname == "LOAD_GLOBAL" and one.argval in _BY_STRINGS
        for one in dis.get_instructions(code)
    )


@lru_cache(maxsize=1024)
def _may_be_shared(type_: type, only_by_identity: bool) -> bool:
    if issubclass(type_, _BY_NAME) or type_ is _SharedGlobals:
        return False
    if type_.__module__ in _MODULES_OF_CONSTANTS:
        return False
    return type_.__eq__ is object.__eq__ or (type_.__hash__ is None and not only_by_identity)


def _is_named(thing: object) -> bool:
    """Such as a NumPy ufunc, which is the same object however often it is unpickled."""
    return (callable(thing) and hasattr(thing, "__name__")) or is_hidden_generator(thing)
