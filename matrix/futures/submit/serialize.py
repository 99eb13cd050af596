"""Turns functions and arguments into values, as they are at the moment of the call."""

import operator
import pickle
import sys
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from matrix.futures.blobs import BlobHandle, Segments, Uploads
from matrix.futures.wire import ATOMS, FROZEN, PROTOCOL, input_at

FUNCTION_BYTES = 4 * 1024
ARGUMENT_BYTES = 64 * 1024
"""Up to these sizes they are repeated in each task that has them."""
_POPULAR_USES, _POPULAR_BYTES = 1000, 128
"""A function that is used so often is worth a blob from this size on."""
_REMEMBERED = 256
_REMEMBERED_BYTES = 256 * 1024


class Function(NamedTuple):
    name: bytes
    flags: bytes
    value: bytes
    claims: list[BlobHandle]


@dataclass(slots=True)
class _Memory:
    ingredients: list[object]
    packed: Function
    uses: int = 0

    def is_made_of(self, now: list[object]) -> bool:
        return len(now) == len(self.ingredients) and all(map(operator.is_, now, self.ingredients))


class _ArgumentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Segments, futures: dict[Future[Any], int]) -> None:
        super().__init__(file, PROTOCOL)
        self._futures = futures

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, Future):
            return input_at, (self._futures.setdefault(obj, len(self._futures)),)
        return super().reducer_override(obj)


class Packer:
    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._remembered: dict[int, _Memory] = {}
        """By the identity of a function, which is among its own ingredients and so kept alive."""

    def function(self, function: object, uses: int = 1) -> Function:
        """Pickled anew unless it is made of the very same immutable things as last time."""
        ingredients: list[object] = []
        if not _gather(function, ingredients):
            is_popular = uses >= _POPULAR_USES
            return self._pack(function, b"", _POPULAR_BYTES if is_popular else FUNCTION_BYTES)
        known = self._remembered.get(id(function))
        if known is None or not known.is_made_of(ingredients):
            known = _Memory(ingredients, self._pack(function, FROZEN, FUNCTION_BYTES))
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            if sum(claim.stored.size for claim in known.packed.claims) <= _REMEMBERED_BYTES:
                self._remembered[id(function)] = known
        known.uses += uses
        if known.uses - uses < _POPULAR_USES <= known.uses:
            known.packed = self._pack(function, FROZEN, _POPULAR_BYTES)
        return known.packed

    def _pack(self, function: object, flags: bytes, inline_bytes: int) -> Function:
        claims: list[BlobHandle] = []
        value = self.value(function, claims, inline_bytes)
        return Function(name_of(function), flags, value, claims)

    def arguments(
        self,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        futures: dict[Future[Any], int],
        claims: list[BlobHandle],
    ) -> bytes:
        """Adds the futures among them to `futures`, each with its position."""
        if not kwargs and _NUMBERS.issuperset(map(type, args)):
            value = pickle.dumps((args, kwargs), PROTOCOL)
            if len(value) <= ARGUMENT_BYTES:
                return value
        _ArgumentPickler(segments := Segments(), futures).dump((args, kwargs))
        return self._uploads.to_value(segments, ARGUMENT_BYTES, claims)

    def value(
        self, thing: object, claims: list[BlobHandle], inline_bytes: int = ARGUMENT_BYTES
    ) -> bytes:
        cloudpickle.dump(thing, segments := Segments(), PROTOCOL)
        return self._uploads.to_value(segments, inline_bytes, claims)


_NUMBERS = ATOMS - {str, bytes}


def name_of(function: object) -> bytes:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return str(name)[:100].encode(errors="replace")


def _gather(thing: object, found: list[object]) -> bool:
    """List everything that its pickle depends on. False if any of that could change in place."""
    kind = type(thing)
    is_repeat = kind is FunctionType and thing in found
    found.append(thing)
    if is_repeat or kind in ATOMS:
        return True
    if isinstance(thing, FunctionType):
        return _goes_by_name(thing) or _gather_function(thing, found)
    if kind is tuple:
        assert isinstance(thing, tuple)
        return all(_gather(item, found) for item in thing)
    if isinstance(thing, BuiltinFunctionType):
        return isinstance(thing.__self__, ModuleType)
    return (kind is type or kind is ModuleType) and _goes_by_name(thing)


def _gather_function(function: FunctionType, found: list[object]) -> bool:
    if function.__dict__:
        return False
    found.append(function.__code__)
    scope = function.__globals__
    used = [scope.get(name, _ABSENT) for name in _names_in(function.__code__)]
    if function.__defaults__ or function.__kwdefaults__:
        used += function.__defaults__, *(function.__kwdefaults__ or {}).values()
    try:
        used += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that is not assigned yet.
        return False
    return all(_gather(thing, found) for thing in used)


_ABSENT = "no such global"


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(set(code.co_names).union(*inner))


def _goes_by_name(thing: Any) -> bool:
    """Whether a worker imports it, so that its pickle says nothing of what it holds."""
    if cloudpickle.list_registry_pickle_by_value():
        return False
    if isinstance(thing, ModuleType):
        return thing.__name__ != "__main__" and sys.modules.get(thing.__name__) is thing
    module = thing.__module__
    return (
        module != "__main__" and getattr(sys.modules.get(module), thing.__qualname__, None) is thing
    )
