"""Encodes an object by what pickle would send of it, leaving out what differs from run to run."""

import sys
import weakref
from operator import attrgetter, itemgetter
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import cloudpickle

from matrix.futures.identity import callables
from matrix.futures.identity.encoder import Encoder, Rule
from matrix.futures.identity.modules import PYTHON, library_version, module_name
from matrix.futures.identity.unstable import Unstable
from matrix.futures.reducers import is_hidden_generator

_PROTOCOL = 5
"""The first in which an object can hand over its buffers without copying them."""
_PICKLING = "__reduce_ex__", "__reduce__", "__getstate__"
_FIELD = type(vars(Rule)["encode"])
"""The class of a namedtuple's fields."""
_ACCESSORS = _FIELD, MethodDescriptorType, WrapperDescriptorType, attrgetter, itemgetter
_ATOMS = tuple, str, bytes, int, float


def is_immutable(kind: Any) -> bool:
    """A library's class counts if it hashes by value. The user's must also refuse assignment."""
    if issubclass(kind, _ACCESSORS):
        return True
    if kind.__hash__ in (None, object.__hash__):
        return False
    if issubclass(kind, _ATOMS) or isinstance(kind.__setattr__, FunctionType):
        return True
    return library_version(module_name(kind.__module__)) is not None


def reduced(encoder: Encoder, thing: Any) -> bytes:
    if is_hidden_generator(thing):  # As of `random.gauss`. Each worker has its own.
        return encoder.sequence(b"hidden generator", [type(thing)])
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
    _guard(encoder, thing, has_only_attributes=not (reduce or items or entries))
    try:
        return encoder.tagged(b"object", encoder.sequence(b"", parts), _state(encoder, state))
    except Unstable as error:
        raise error.inside(thing) from None


def _guard(encoder: Encoder, thing: object, *, has_only_attributes: bool) -> None:
    kind = type(thing)
    is_pickled_plainly = all(getattr(kind, name) is getattr(object, name) for name in _PICKLING)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_only_attributes and is_pickled_plainly and not has_slots:
        if hasattr(thing, "__dict__"):
            encoder.guards.copy(encoder.guards.attribute(thing, "__dict__"))
    elif not (is_immutable(kind) and library_version(module_name(kind.__module__)) == PYTHON):
        encoder.guards.are_complete = False


def _state(encoder: Encoder, state: object) -> bytes:
    """An object's attributes are not numbered apart from it: it may be immutable."""
    if type(state) is tuple:
        return encoder.tagged(b"states", *[_state(encoder, part) for part in state])
    return encoder.mapping(b"attributes", state) if type(state) is dict else encoder.encode(state)


def set_subclass(encoder: Encoder, thing: Any) -> bytes:
    """Pickle would reduce it to a list in the order of its hashes, which differs between runs."""
    encoder.guards.are_complete = False
    state = None if isinstance(thing, weakref.WeakSet) else thing.__getstate__()
    items = encoder.unordered(b"", list(thing))
    return encoder.tagged(b"set", encoder.encode(type(thing)), items, _state(encoder, state))


def handle(encoder: Encoder, thing: object) -> bytes:
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        if thing is getattr(sys, name):
            return encoder.tagged(name.strip("_").encode())
    return encoder.unstable(thing)


def sklearn_delayed(encoder: Encoder, delayed: Any) -> bytes:
    """Any import may add a warning filter, and filters change no result unless one raises."""
    encoder.guards.are_complete = False
    filters = getattr(delayed, "warning_filters", [])
    raises = any(action == "error" for action, *_ in filters)
    parts = [delayed.function, getattr(delayed, "config", None), tuple(filters) if raises else ()]
    return encoder.sequence(b"delayed", parts)
