"""How each kind of object is encoded. One with no rule of its own goes by how it is pickled."""

import enum
import functools
import logging
import pickle
import sys
import types
import weakref
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any

import cloudpickle

from matrix.futures.identity import arrays, callables
from matrix.futures.identity.bytecode import plain, summarize
from matrix.futures.identity.encoder import Encode, Encoder, Rule
from matrix.futures.identity.modules import library_version, module_name
from matrix.futures.identity.unstable import Unstable, is_handle

_PROTOCOL = 5
"""The first in which an object can hand over its buffers without copying them."""


def rule_for(kind: Any) -> Rule:
    return _EXACT.get(id(kind)) or _choose(kind, id(kind))


@functools.lru_cache(maxsize=1024)
def _choose(kind: type, address: int) -> Rule:
    """The address tells apart classes that their metaclass calls equal."""
    if is_handle(kind):
        return _handle, True
    for base, rule in _INHERITED:
        if issubclass(kind, base):
            return rule
    if _is_immutable(kind):
        return arrays.encoding_of(kind) or _reduced, False
    return _unguarded(arrays.encoding_of(kind) or _reduced), True


def _is_immutable(kind: Any) -> bool:
    """A class that hashes by value should be, but the user's must also refuse assignment."""
    if arrays.is_immutable(kind):
        return True
    if kind.__hash__ in (None, object.__hash__):
        return False
    is_frozen = isinstance(kind.__setattr__, types.FunctionType) or not kind.__dictoffset__
    return is_frozen or library_version(module_name(kind.__module__)) is not None


def _unguarded(encode: Encode) -> Encode:
    def unguarded(encoder: Encoder, thing: object) -> bytes:
        encoder.guards.are_complete = False
        return encode(encoder, thing)

    return unguarded


def _reduced(encoder: Encoder, thing: Any) -> bytes:
    reduce = cloudpickle.Pickler.dispatch_table.get(type(thing))
    try:
        recipe = reduce(thing) if reduce else thing.__reduce_ex__(_PROTOCOL)
        if not isinstance(recipe, str):
            make, args, state, items, entries, set_state = (*recipe, None, None, None, None)[:6]
            parts = [make, args, set_state, tuple(items or ()), tuple(entries or ())]
    except RecursionError:
        raise
    except Exception:  # The object's own code refuses, in whatever way it likes.
        return encoder.unstable(thing)
    if isinstance(recipe, str):
        return callables.singleton(encoder, thing, recipe)
    try:
        return encoder.tagged(
            b"object", encoder.sequence(b"", parts), _state(encoder, thing, state)
        )
    except Unstable as error:
        raise error.inside(thing) from None


def _state(encoder: Encoder, thing: object, state: object) -> bytes:
    if type(state) is not dict:
        return encoder.encode(state)
    if type(attributes := getattr(thing, "__dict__", None)) is dict:
        encoder.guards.copy(attributes)
    return encoder.mapping(b"attributes", state)


def _handle(encoder: Encoder, thing: object) -> bytes:
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if thing is getattr(sys, name):
            return encoder.tagged(name.strip("_").encode())
    return encoder.unstable(thing)


def _set(encoder: Encoder, thing: Any) -> bytes:
    """Of a subclass, which would reduce to a list in the order of the hashes."""
    state = None if isinstance(thing, weakref.WeakSet) else thing.__getstate__()
    items = encoder.unordered(b"", list(thing))
    return encoder.tagged(b"set", encoder.encode(type(thing)), items, _state(encoder, thing, state))


def _buffer(encoder: Encoder, thing: Any) -> bytes:
    view = memoryview(thing)
    data = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    return encoder.buffer(plain((type(thing).__name__, view.format, view.shape)), data)


def _member(encoder: Encoder, member: enum.Enum) -> bytes:
    return encoder.sequence(b"member", [type(member), member._name_, member._value_])


def _attributes(*names: str) -> Rule:
    def encode(encoder: Encoder, thing: object) -> bytes:
        return encoder.sequence(b"parts", [type(thing), *(getattr(thing, name) for name in names)])

    return encode, False


_RULES: dict[type, Rule] = {
    bytes: (lambda encoder, data: encoder.buffer(b"bytes", data), False),
    tuple: (lambda encoder, items: encoder.sequence(b"tuple", items), False),
    frozenset: (lambda encoder, items: encoder.unordered(b"frozenset", items), False),
    list: (lambda encoder, items: encoder.sequence(b"list", encoder.guards.items(items)), True),
    set: (lambda encoder, items: encoder.unordered(b"set", encoder.guards.items(items)), True),
    dict: (lambda encoder, items: encoder.mapping(b"dict", encoder.guards.copy(items)), True),
    bytearray: (_unguarded(_buffer), True),
    memoryview: (_unguarded(_buffer), False),
    pickle.PickleBuffer: (_unguarded(_buffer), False),
    slice: _attributes("start", "stop", "step"),
    property: _attributes("fget", "fset", "fdel"),
    classmethod: _attributes("__func__"),
    staticmethod: _attributes("__func__"),
    functools.cached_property: _attributes("func"),
    functools.singledispatchmethod: _attributes("dispatcher", "func"),
    functools.partial: (callables.partial, False),
    type(functools.cache(len)): (callables.cached, False),
    types.CodeType: (lambda encoder, code: encoder.tagged(b"code", summarize(code).digest), False),
    types.FunctionType: (callables.function, False),
    types.MethodType: (callables.method, False),
    types.BuiltinFunctionType: (callables.builtin, False),
}
_EXACT = {id(kind): rule for kind, rule in _RULES.items()}

_INHERITED: list[tuple[type | tuple[type, ...], Rule]] = [
    (type, (callables.class_, False)),
    (types.ModuleType, (callables.module, False)),
    (types.BuiltinFunctionType, (callables.builtin, False)),
    (Future, (Encoder.future, False)),
    (enum.Enum, (_member, False)),
    (logging.Logger, (lambda encoder, log: encoder.sequence(b"logger", [log.name]), False)),
    (PurePath, (lambda encoder, path: encoder.sequence(b"path", [type(path), str(path)]), False)),
    (frozenset, (_set, False)),
    ((set, weakref.WeakSet), (_unguarded(_set), True)),
]
