"""Gives a worker the script's `__main__`, modules and arguments. The script itself never runs."""

import os
import sys
import zlib
from collections.abc import Callable
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
from msgspec.structs import replace

from matrix.futures import namespace
from matrix.futures.namespace import Namespace, needed_for
from matrix.futures.picklers import ValuePickler
from matrix.futures.pickles import Source, load, load_or_scope
from matrix.futures.reducers import keep_class
from matrix.futures.wire import Globals, Scoped, WorkerSetup
from matrix.futures.worker.importer import finder

_MOST_COMPARED_BYTES = 1 << 20
_ABSENT = object()


def become_script(setup: WorkerSetup, source: Source) -> Namespace:
    path = list(map(os.fsdecode, setup.path))
    sys.path[:] = path + [entry for entry in sys.path if entry not in path]
    module = ModuleType("__main__")
    main = Namespace(vars(module), partial(load, source=source))
    if (script := setup.script) is not None:
        sys.argv[:] = map(os.fsdecode, script.argv)
        module.__package__ = script.package
        finder.assignments.load = partial(_load_beside_call, main, source)
        finder.install(script.module_names, lambda: load(script.modules or b"", source))
        if script.definitions:
            main.names["__getattr__"] = _look_up_in(main, script.definitions, source)
    # multiprocessing runs `__file__` again in a process that it spawns, unless the name is such.
    module.__spec__ = ModuleSpec(f"{module.__package__ or ''}.__main__".lstrip("."), None)
    sys.modules["__main__"], namespace.of_worker = module, main
    return main


def _load_beside_call(main: Namespace, source: Source, value: bytes) -> object:
    """A call may be importing the module, and have newer globals than the value brings."""
    if not isinstance(scoped := load_or_scope(value, source), Scoped):
        return scoped
    main.offer(scoped.groups)
    return main.load(replace(scoped, groups=()))


def _look_up_in(main: Namespace, definitions: bytes, source: Source) -> Callable[[str], object]:
    """The module's `__getattr__`, as for a class that only a file of pickles names."""

    @cache
    def groups() -> dict[str, Globals]:
        found = load_or_scope(definitions, source).groups
        return {name: group for group in found for name in group.names}

    os.register_at_fork(before=groups)  # A child cannot use this worker's connection.

    def look_up(name: str) -> object:
        if not name.startswith("__"):
            main.offer(needed_for(name, groups()))
        if name not in main.names:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return main.names[name]

    return look_up


class InitializerEffects:
    """Finds the globals that an initializer sets, so that no call's copies replace them."""

    def __init__(self, main: Namespace, initializer: object) -> None:
        self._main = main
        self._before = {name: (one, _state_of(one)) for name, one in _users(main.names).items()}
        self._scope = _own_scope(initializer, main)
        self._own_before = dict(self._scope)
        self._own: dict[str, object] = {}

    def pin(self) -> None:
        main = self._main
        for name, thing in _users(main.names).items():
            was, state = self._before.get(name, (_ABSENT, None))
            if was is _ABSENT and main.received(name):
                continue  # It has only been looked up.
            if was is thing and isinstance(thing, namespace.DEFINITIONS):
                # A new definition must still reach the worker, so these are never pinned.
                if isinstance(thing, type) and state != _state_of(thing):
                    keep_class(thing)
                continue
            is_unknown = state is None and type(thing) in (dict, list, set)
            if was is not thing or is_unknown or state != _state_of(thing):
                main.pinned.add(name)
                main.covered.pop(name, None)
        before, self._before = self._own_before, {}
        self._own = {
            name: thing
            for name, thing in self._scope.items()
            if name not in before or before[name] is not thing or type(thing) in (dict, list, set)
        }

    def apply_to(self, function: object) -> None:
        """A function from `exec`, or of a module that goes by value, has globals of its own."""
        if self._own:
            scope = _own_scope(function, self._main)
            if scope.get("__name__") == self._scope.get("__name__"):
                scope.update(self._own)


def _users(names: dict[str, Any]) -> dict[str, Any]:
    return {name: thing for name, thing in names.items() if not name.startswith("__")}


def _own_scope(function: object, main: Namespace) -> dict[str, Any]:
    """The function's globals, if it was pickled with them. Otherwise an empty dictionary."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if not isinstance(function, FunctionType) or function.__globals__ is main.names:
        return {}
    module = sys.modules.get(function.__module__)
    return {} if module and vars(module) is function.__globals__ else function.__globals__


class _StatePickler(ValuePickler):
    """It goes into one object, and stops at the functions and classes that this refers to."""

    def __init__(self, file: object, thing: object) -> None:
        super().__init__(file)
        self._thing = thing

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, namespace.DEFINITIONS) or obj in (int, dict):
            return cloudpickle.Pickler.reducer_override(self, obj)
        if obj is not self._thing:
            return int, (id(obj),)
        return dict, ({name: one for name, one in vars(obj).items() if name[:2] != "__"},)


class _Digest:
    def __init__(self) -> None:
        self.checksum = self.size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _MOST_COMPARED_BYTES:
            raise ValueError("too large to compare")
        self.checksum = zlib.crc32(data, self.checksum)


def _state_of(thing: object) -> tuple[int, int] | None:
    """None if it is large, or cannot be pickled."""
    digest = _Digest()
    try:
        _StatePickler(digest, thing).dump(thing)
    except Exception:
        return None
    return digest.size, digest.checksum
