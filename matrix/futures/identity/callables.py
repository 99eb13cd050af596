"""Encodes functions, classes and modules: a library's by name and version, the user's as links."""

import functools
import pickle
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, cast

from matrix.futures.identity.bytecode import plain, summarize
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.links import BodyLink, ClassLink, ScopeLink, SourceLink
from matrix.futures.identity.modules import (
    is_found_by_name,
    is_imported_by_workers,
    library_version,
    look_up,
    module_name,
)
from matrix.futures.identity.unstable import Unstable

_WRITTEN_IN_C = 1 << 8
"""Py_TPFLAGS_IMMUTABLETYPE, which no class statement sets."""
_COPIED = {*functools.WRAPPER_ASSIGNMENTS, "__wrapped__", "cache_parameters"}
_DISPATCHER = cast(FunctionType, functools.singledispatch(len)).__code__


def named(encoder: Encoder, module: object, name: str) -> bytes:
    """Something whose insides cannot or need not be seen. The user's own has its file's hash."""
    module = module_name(module)
    version = library_version(module)
    source = encoder.link(SourceLink(module)) if version is None else b""
    return encoder.tagged(b"named", plain((module, name, version)), source)


def provider_of(encoder: Encoder, thing: Any) -> str | None:
    """Its own module if workers find it there by name, and else that of whatever holds it."""
    module = module_name(thing.__module__)
    if is_imported_by_workers(module) and is_found_by_name(thing):
        return module
    return encoder.provider


def function(encoder: Encoder, fn: FunctionType) -> bytes:
    if is_library_code(fn) and library_version(str(fn.__module__)) and is_found_by_name(fn):
        return named(encoder, fn.__module__, fn.__qualname__)
    if fn.__code__ is _DISPATCHER:  # Its closure has a cache.
        return encoder.mapping(b"dispatcher", encoder.guards.copy(vars(fn)["registry"]))
    outside, encoder.provider = encoder.provider, provider_of(encoder, fn)
    parts = [definition(encoder, fn)]
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            parts.append(_cell(encoder, cell))
        except Unstable as error:
            raise error.at(f"the variable {name!r} of {fn.__qualname__}") from None
    encoder.provider = outside
    return encoder.tagged(b"function", *parts)


def is_library_code(fn: FunctionType) -> bool:
    """A wrapper takes the `__module__` of what it wraps, but keeps its own globals."""
    return library_version(module_name(fn.__globals__.get("__name__"))) is not None


def library_code(encoder: Encoder, fn: FunctionType) -> bytes:
    """By its name and its bytecode, which the library may have compiled from the user's text."""
    name = named(encoder, fn.__globals__["__name__"], fn.__code__.co_qualname)
    return name + summarize(fn.__code__).digest


def definition(encoder: Encoder, fn: FunctionType) -> bytes:
    """All of a function but its closure."""
    read = encoder.guards.attribute
    code = read(fn, "__code__")
    if is_library_code(fn):
        body = library_code(encoder, fn)
    else:
        body = encoder.link(
            BodyLink(code, fn.__globals__, encoder.provider), summarize(code).digest
        )
    labels = plain((module_name(fn.__module__), fn.__name__, str(fn.__doc__)))
    try:
        return encoder.tagged(
            b"definition",
            body,
            labels,
            encoder.encode(read(fn, "__defaults__")),
            _entries(encoder, read(fn, "__kwdefaults__")),
            _entries(encoder, read(fn, "__dict__")),
            encoder.settled([*fn.__annotations__.items()]) if fn.__annotations__ else b"",
        )
    except Unstable as error:
        raise error.at(f"a default or attribute of {fn.__qualname__}") from None


def _entries(encoder: Encoder, entries: dict[str, object] | None) -> bytes:
    found = {} if entries is None else encoder.guards.copy(entries)
    return encoder.mapping(b"", found) if found else b"-"


def _cell(encoder: Encoder, cell: CellType) -> bytes:
    try:
        value = encoder.guards.attribute(cell, "cell_contents")
    except ValueError:
        encoder.guards.are_complete = False
        return encoder.tagged(b"unassigned")
    return encoder.encode(value)


def partial(encoder: Encoder, fn: functools.partial[object]) -> bytes:
    keywords = tuple(sorted(encoder.guards.copy(fn.keywords).items()))
    attributes = _entries(encoder, vars(fn))
    return encoder.tagged(b"partial", encoder.encode((fn.func, fn.args, keywords)), attributes)


def cached(encoder: Encoder, fn: Any) -> bytes:
    """A function under functools.cache, without what is in the cache."""
    attributes = [item for item in encoder.guards.copy(vars(fn)).items() if item[0] not in _COPIED]
    outside = encoder.provider
    if hasattr(fn, "__qualname__"):
        encoder.provider = provider_of(encoder, fn)
    encoded = encoder.sequence(b"cached", [fn.__wrapped__, *attributes])
    encoder.provider = outside
    return encoded


def method(encoder: Encoder, fn: MethodType) -> bytes:
    return encoder.sequence(b"method", [fn.__func__, fn.__self__])


def builtin(encoder: Encoder, fn: Any) -> bytes:
    owner = fn.__self__
    if owner is None or isinstance(owner, ModuleType) or fn.__module__:
        return named(encoder, fn.__module__ or "builtins", fn.__qualname__)
    return encoder.sequence(b"method", [fn.__name__, owner])


def class_(encoder: Encoder, kind: type) -> bytes:
    module = module_name(kind.__module__)
    if kind.__flags__ & _WRITTEN_IN_C or (library_version(module) and is_found_by_name(kind)):
        return named(encoder, module, kind.__qualname__)
    return encoder.link(ClassLink(kind, provider_of(encoder, kind)), (module, kind.__name__))


def module(encoder: Encoder, thing: ModuleType) -> bytes:
    name = module_name(thing.__name__)
    if library_version(name):
        return named(encoder, name, "")
    return encoder.link(ScopeLink(vars(thing), provider_in(encoder, thing)), name)


def provider_in(encoder: Encoder, module: ModuleType) -> str | None:
    """The provider of what is reached as an attribute of this module."""
    return module.__name__ if is_imported_by_workers(module.__name__) else encoder.provider


def singleton(encoder: Encoder, thing: Any, name: str) -> bytes:
    """An object that pickle would send as its name alone, such as a ufunc."""
    if thing is Ellipsis or thing is NotImplemented:
        return named(encoder, "builtins", name)
    module = module_name(pickle.whichmodule(thing, name))  # type: ignore[attr-defined]
    is_found = look_up(module, name) is thing
    if is_found and library_version(module):
        return named(encoder, module, name)
    attributes = encoder.guards.copy(getattr(thing, "__dict__", {}))
    is_opaque = callable(thing) and "__wrapped__" not in attributes
    if is_opaque and not is_found:
        return encoder.unstable(thing)
    source = named(encoder, module, name) if is_opaque else b""
    state = encoder.sequence(b"", [module, name, type(thing), *attributes.items()])
    return encoder.tagged(b"singleton", state, source)
