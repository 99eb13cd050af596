"""Sees through partials, methods and decorators to the code that a callable runs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from matrix.futures.identity.bytecode import plain
from matrix.futures.identity.callables import definition, is_library_code, library_code, provider_of
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.modules import module_name


def _wrapped(fn: object) -> object | None:
    if isinstance(fn, partial):
        return fn.func
    if isinstance(fn, MethodType):
        return fn.__func__
    return None if isinstance(fn, type) else getattr(fn, "__dict__", {}).get("__wrapped__")


def _name(fn: Any) -> str:
    """A callable object has the name of its class."""
    if not isinstance(getattr(fn, "__qualname__", None), str):
        fn = type(fn)
    module = getattr(fn, "__module__", None) or type(getattr(fn, "__self__", fn)).__module__
    return f"{module_name(module)}.{fn.__qualname__}"


def qualified_name(fn: object) -> bytes:
    seen = set()
    while id(fn) not in seen and (inner := _wrapped(fn)) is not None:
        seen.add(id(fn))
        fn = inner
    return _name(fn).encode(errors="replace")


def code_of(encoder: Encoder, fn: object) -> Iterator[bytes]:
    """The encodings of its functions and classes, without the data that is bound to them."""
    queue, seen = [(fn, encoder.provider)], set()
    for layer, encoder.provider in queue:
        if id(layer) not in seen:
            seen.add(id(layer))
            if isinstance(layer, FunctionType):
                encoder.provider = provider_of(encoder, layer)
            yield _layer(encoder, layer)
            queue += [(inner, encoder.provider) for inner in _inner_layers(layer)]


def _layer(encoder: Encoder, layer: object) -> bytes:
    if isinstance(layer, partial | MethodType):
        return b""
    if isinstance(layer, FunctionType):
        return (library_code if is_library_code(layer) else definition)(encoder, layer)
    if isinstance(layer, type):
        return encoder.encode(layer)
    return encoder.encode(type(layer)) + plain(_name(layer))


def _inner_layers(layer: object) -> Iterator[object]:
    if (inner := _wrapped(layer)) is not None:
        yield inner
    if isinstance(layer, MethodType):
        owner = layer.__self__
        yield owner if isinstance(owner, type) else type(owner)
    elif isinstance(layer, FunctionType) and not is_library_code(layer):
        for cell in layer.__closure__ or ():
            with suppress(ValueError):  # A variable that is not assigned yet.
                if callable(cell.cell_contents):
                    yield cell.cell_contents
