"""Turns functions and arguments into values, as they are at the moment of the call."""

import operator
import pickle
import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from msgspec import msgpack

from matrix.futures.namespace import script_globals
from matrix.futures.pickles import Pickled
from matrix.futures.reducers import is_hidden_generator
from matrix.futures.script.call_pickler import Futures, looks_up_names, names_in
from matrix.futures.script.globals import GlobalsPacker
from matrix.futures.submit.uploads import Uploads
from matrix.futures.sweeper import Handle
from matrix.futures.wire import ATOMS, FROZEN, PROTOCOL, Imports, Scoped
from matrix.futures.worker.importer import finder

FUNCTION_BYTES = 4 * 1024
ARGUMENT_BYTES = 64 * 1024
"""Up to these sizes, a function and its arguments are repeated in each task that has them."""
_POPULAR_USES, _POPULAR_BYTES = 1000, 128
"""A function that is used this often is stored as a blob if it is larger than this."""
_IMPORTS_BYTES, _DEFINITIONS_BYTES = 2 * 1024, 16 * 1024
_MAX_CACHED = 256
_MAX_CACHED_BYTES = 256 * 1024


class PackedFunction(NamedTuple):
    name: bytes
    flags: bytes
    value: bytes
    handles: list[Handle]


@dataclass(slots=True)
class _CachedFunction:
    ingredients: list[object]
    """Every object that the function's pickle depends on."""
    goes_by_name: bool
    packed: PackedFunction
    uses: int = 0

    def is_made_of(self, now: list[object]) -> bool:
        return len(now) == len(self.ingredients) and all(map(operator.is_, now, self.ingredients))


class Packer:
    def __init__(self, uploads: Uploads, *, has_files: bool = False) -> None:
        self._has_files = has_files
        self._uploads = uploads
        self._cache: dict[int, _CachedFunction] = {}
        """By the identity of a function, which is among its own ingredients and so kept alive."""
        self.globals = GlobalsPacker(uploads, has_files)
        self._imports: tuple[bytes, list[Handle]] | None = None
        self._forwarded: Imports | None = None

    def set_imports(self, imports: Imports | None) -> None:
        """From now on these travel with each function."""
        handles: list[Handle] = []
        self._imports = imports and (self.value(imports, handles, _IMPORTS_BYTES), handles)
        self._cache.clear()

    def definitions(self, handles: list[Handle]) -> bytes | None:
        """As `ScriptSetup` has them."""
        groups = self.globals.plain(handles)
        return self._wrap(Scoped(b"", groups), handles, _DEFINITIONS_BYTES) if groups else None

    def function(self, function: object, uses: int = 1) -> PackedFunction:
        """Pickles the function anew, unless it has the same immutable ingredients as last time."""
        known = self._cache.get(id(function))
        if not (known and known.goes_by_name and _goes_by_name(function)):
            ingredients: list[object] = []
            if not _gather(function, ingredients):
                is_popular = uses >= _POPULAR_USES
                return self._pack(function, b"", _POPULAR_BYTES if is_popular else FUNCTION_BYTES)
            if known is None or not known.is_made_of(ingredients):
                known = self._remember(function, ingredients)
        known.uses += uses
        if known.uses - uses < _POPULAR_USES <= known.uses:
            known.packed = self._pack(function, FROZEN, _POPULAR_BYTES)
        return known.packed

    def _remember(self, function: object, ingredients: list[object]) -> _CachedFunction:
        goes_by_name = type(function) is FunctionType and len(ingredients) == 1
        packed = self._pack(function, FROZEN, FUNCTION_BYTES)
        known = _CachedFunction(ingredients, goes_by_name, packed)
        if len(self._cache) >= _MAX_CACHED:
            self._cache.clear()
        if sum(handle.stored.size for handle in packed.handles) <= _MAX_CACHED_BYTES:
            self._cache[id(function)] = known
        return known

    def _pack(self, function: object, flags: bytes, inline_bytes: int) -> PackedFunction:
        if finder.later is not self._forwarded and self.globals.shares_initializer:
            self.set_imports(finder.later)
            self._forwarded = finder.later
        imports, held = self._imports or (None, [])
        handles = list(held)
        value = self._value(function, handles, inline_bytes, None, imports)
        return PackedFunction(name_of(function), flags, value, handles)

    def arguments(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        futures: Futures,
        handles: list[Handle],
    ) -> bytes:
        """Returns their value. Adds each future among them to `futures`, with its position."""
        if not kwargs and _NUMBERS.issuperset(map(type, args)):
            value = pickle.dumps((args, kwargs), PROTOCOL)
            if len(value) <= ARGUMENT_BYTES:
                return value
        return self._value((args, kwargs), handles, ARGUMENT_BYTES, futures)

    def inputs(self, values: list[bytes], handles: list[Handle]) -> bytes:
        """The value of the list of a call's futures' values."""
        value = pickle.dumps(values, PROTOCOL)
        return value if len(value) <= ARGUMENT_BYTES else self.value(values, handles)

    def value(
        self, thing: object, handles: list[Handle], inline_bytes: int = ARGUMENT_BYTES
    ) -> bytes:
        return self._value(thing, handles, inline_bytes)

    def _value(
        self,
        thing: object,
        handles: list[Handle],
        inline_bytes: int,
        futures: Futures | None = None,
        imports: bytes | None = None,
    ) -> bytes:
        root = self.globals.dump(thing, (), futures)
        if not (root.needs or root.has_script_function or imports):
            return self._uploads.to_value(root.pickled, inline_bytes, handles)
        groups, overlay = self.globals.used_by(root, handles)
        if overlay:
            scope = script_globals()
            root = self.globals.dump((*(scope[name] for name in overlay), thing), overlay, futures)
        value = self._uploads.to_value(root.pickled, inline_bytes, handles)
        return self._wrap(Scoped(value, groups, overlay, imports), handles, inline_bytes)

    def _wrap(self, scoped: Scoped, handles: list[Handle], inline_bytes: int) -> bytes:
        (whole := Pickled(self._has_files)).write(msgpack.encode(scoped))
        return self._uploads.to_value(whole, inline_bytes, handles)


_NUMBERS = ATOMS - {str, bytes}


def name_of(function: object) -> bytes:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return str(name)[:100].encode(errors="replace")


def _gather(thing: object, found: list[object]) -> bool:
    """Add to `found` all that its pickle depends on. False if any of that is mutable."""
    type_ = type(thing)
    is_repeat = type_ is FunctionType and thing in found
    found.append(thing)
    if is_repeat or type_ in ATOMS:
        return True
    if isinstance(thing, FunctionType):
        return _goes_by_name(thing) or _gather_function(thing, found)
    if type_ is tuple:
        assert isinstance(thing, tuple)
        return all(_gather(item, found) for item in thing)
    if isinstance(thing, BuiltinFunctionType | MethodType):
        is_function = type_ is not MethodType and isinstance(thing.__self__, ModuleType)
        return is_function or is_hidden_generator(thing.__self__)
    return (type_ is type or type_ is ModuleType) and _goes_by_name(thing)


def _gather_function(function: FunctionType, found: list[object]) -> bool:
    if function.__dict__:
        return False
    found.append(function.__code__)
    scope = function.__globals__
    if (names := _globals_of(function.__code__)) is None:
        return False
    used = [scope.get(name, _ABSENT) for name in names]
    if function.__defaults__ or function.__kwdefaults__:
        used += function.__defaults__, *(function.__kwdefaults__ or {}).values()
    try:
        used += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that is not assigned yet.
        return False
    return all(_gather(thing, found) for thing in used)


_ABSENT = "no such global"


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """None if it may use any."""
    return None if looks_up_names(code) else names_in(code)


def _goes_by_name(thing: Any) -> bool:
    """Whether it is pickled by name for the worker to import, whatever it contains."""
    if cloudpickle.list_registry_pickle_by_value():
        return False
    if type(thing) is ModuleType:
        return thing.__name__ != "__main__" and sys.modules.get(thing.__name__) is thing
    module = thing.__module__
    return (
        module != "__main__" and getattr(sys.modules.get(module), thing.__qualname__, None) is thing
    )
