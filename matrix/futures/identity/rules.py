"""Which encoding each kind of object has."""

import enum
import functools
import logging
import os
import pickle
import types
import typing
import weakref
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any

from matrix.futures.identity import arrays, callables, objects
from matrix.futures.identity.bytecode import plain, summarize
from matrix.futures.identity.encoder import Encoder, Rule
from matrix.futures.identity.unstable import base_names, is_handle


def rule_for(kind: Any) -> Rule:
    return _EXACT.get(id(kind)) or _choose(kind, id(kind))


@functools.lru_cache(maxsize=1024)
def _choose(kind: type, address: int) -> Rule:
    """The address tells apart classes that their metaclass calls equal."""
    if is_handle(kind):
        return Rule(objects.handle)
    for base, rule in _INHERITED:
        if issubclass(kind, base):
            return rule
    for name in base_names(kind):
        if name in _OF_LIBRARIES:
            return _OF_LIBRARIES[name]
    return arrays.rule_for(kind) or Rule(objects.reduced, not objects.is_immutable(kind))


def _list(encoder: Encoder, items: list[object]) -> bytes:
    return encoder.sequence(b"list", encoder.guards.items(items))


def _set(encoder: Encoder, items: set[object]) -> bytes:
    return encoder.unordered(b"set", encoder.guards.items(items))


def _dict(encoder: Encoder, entries: dict[object, object]) -> bytes:
    return encoder.mapping(type(entries).__name__.encode(), encoder.guards.copy(entries))


def _buffer(encoder: Encoder, thing: Any) -> bytes:
    encoder.guards.are_complete = False
    view = memoryview(thing)
    data = view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()
    return encoder.buffer(plain((type(thing).__name__, view.format, view.shape)), data)


def _environment(encoder: Encoder, environ: object) -> bytes:
    encoder.reads_environment = True
    return encoder.tagged(b"environment")


def _by(*names: str) -> Rule:
    """By its class and these attributes. Its others are caches, addresses, times and the like."""

    def encode(encoder: Encoder, thing: object) -> bytes:
        parts = [getattr(thing, name, None) for name in names]
        return encoder.sequence(b"parts", [type(thing), *parts])

    return Rule(encode)


_RULES: dict[type, Rule] = {
    bytes: Rule(lambda encoder, data: encoder.buffer(b"bytes", data)),
    tuple: Rule(lambda encoder, items: encoder.sequence(b"tuple", items)),
    frozenset: Rule(lambda encoder, items: encoder.unordered(b"frozenset", items)),
    list: Rule(_list, is_mutable=True),
    set: Rule(_set, is_mutable=True),
    dict: Rule(_dict, is_mutable=True),
    bytearray: Rule(_buffer, is_mutable=True),
    memoryview: Rule(_buffer),
    pickle.PickleBuffer: Rule(_buffer),
    types.MappingProxyType: Rule(_dict),
    type(os.environ): Rule(_environment),
    slice: _by("start", "stop", "step"),
    property: _by("fget", "fset", "fdel"),
    classmethod: _by("__func__"),
    staticmethod: _by("__func__"),
    functools.cached_property: _by("func"),
    functools.singledispatchmethod: _by("dispatcher", "func"),
    typing.ForwardRef: _by("__forward_arg__"),
    typing.TypeVar: _by("__name__", "__bound__", "__constraints__"),
    functools.partial: Rule(callables.partial),
    type(functools.cache(len)): Rule(callables.cached),
    types.CodeType: Rule(lambda encoder, code: encoder.tagged(b"code", summarize(code).digest)),
    types.FunctionType: Rule(callables.function),
    types.MethodType: Rule(callables.method),
}
_EXACT = {id(kind): rule for kind, rule in _RULES.items()}

_INHERITED: list[tuple[type, Rule]] = [
    (type, Rule(callables.class_)),
    (types.ModuleType, Rule(callables.module)),
    (types.BuiltinFunctionType, Rule(callables.builtin)),
    (Future, Rule(Encoder.future)),
    (enum.Enum, _by("_name_", "_value_")),
    (logging.Logger, _by("name")),
    (PurePath, Rule(lambda encoder, path: encoder.sequence(b"path", [type(path), str(path)]))),
    (frozenset, Rule(objects.set_subclass)),
    (set, Rule(objects.set_subclass, is_mutable=True)),
    (weakref.WeakSet, Rule(objects.set_subclass, is_mutable=True)),
]

_OF_LIBRARIES = {
    "numba.core.dispatcher.Dispatcher": _by("py_func", "targetoptions", "locals"),
    "pydantic._internal._decorators.Decorator": _by("cls_var_name", "func", "info"),
    "sklearn.callback._callback_context.CallbackContext": _by("_callbacks"),
    "sklearn.utils.parallel._FuncWrapper": Rule(objects.sklearn_delayed),
}
