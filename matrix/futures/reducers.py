"""How to pickle what cloudpickle would copy wrongly, or could not pickle at all."""

import marshal
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from types import CodeType
from typing import Any

from matrix.futures import namespace
from matrix.futures.namespace import CachedFunction

Reducer = Callable[[Any], Any]

_HIDDEN_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}
"""By module: the generator whose methods are that module's functions."""
_INHERITED = {
    "multiprocessing.connection",
    "multiprocessing.heap",
    "multiprocessing.queues",
    "multiprocessing.sharedctypes",
    "multiprocessing.synchronize",
}
"""The modules whose objects reach another process only if that is a child of their maker."""
_TYPING_FIELDS = {
    "NewType": ("__name__", "__supertype__"),
    "ParamSpec": ("__name__",),
    "ParamSpecArgs": ("__origin__",),
    "ParamSpecKwargs": ("__origin__",),
    "TypeAliasType": ("__name__", "__value__"),
    "TypeVarTuple": ("__name__",),
}
"""By class: what makes such an object anew. It would be pickled by a name that workers lack."""
FRESH_IN_A_WORKER: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
"""As globals or in classes, which a forked worker would inherit."""


@lru_cache(maxsize=1024)
def reducer_for(type_: type) -> Reducer | None:
    """A reducer may still return NotImplemented."""
    if type_ is CodeType:
        return _reduce_code
    if type_ is CachedFunction:
        return _reduce_cached
    if type_.__module__ == "typing" and type_.__name__ in _TYPING_FIELDS:
        return _reduce_typing
    if type_ in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return lambda weak: (type_, (dict(weak),))
    if type_.__module__ in _HIDDEN_GENERATORS:
        return _reduce_generator
    modules = {base.__module__: base for base in type_.__mro__}
    if modules.keys() & _INHERITED:
        return _refuse_inherited
    if getattr(modules.get("multiprocessing.managers"), "__name__", None) == "BaseProxy":
        return reduce_proxy
    return None


def is_hidden_generator(thing: object) -> bool:
    module = type(thing).__module__
    name = _HIDDEN_GENERATORS.get(module)
    return name is not None and getattr(sys.modules[module], name, None) is thing


def is_generator(thing: object) -> bool:
    """Whether it is a random generator with a state of its own."""
    names = {(base.__module__.partition(".")[0], base.__name__) for base in type(thing).__mro__}
    found = names & {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState")}
    return (
        bool(found) and ("random", "SystemRandom") not in names and not is_hidden_generator(thing)
    )


def _reduce_generator(thing: object) -> Any:
    if is_hidden_generator(thing):
        return hidden_generator, (type(thing).__module__,)
    return (type(thing), ()) if type(thing).__name__ == "SystemRandom" else NotImplemented


def _reduce_code(code: CodeType) -> Any:
    """cloudpickle would drop the file's name. In version 2, equal code has equal bytes."""
    try:
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # A library has put some object among its constants.
        return NotImplemented


def _is_importable(thing: Any, qualname: str) -> bool:
    module = sys.modules.get(thing.__module__) if thing.__module__ != "__main__" else None
    found: object = module
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found is thing


def _reduce_cached(cached: Any) -> Any:
    if _is_importable(cached, getattr(cached, "__qualname__", "")):
        return NotImplemented
    state = {key: one for key, one in vars(cached).items() if key != "cache_parameters"}
    return with_cache, (cached.__wrapped__, cached.cache_parameters()), state


def _reduce_typing(thing: Any) -> Any:
    fields = _TYPING_FIELDS[type(thing).__name__]
    if "__name__" in fields and _is_importable(thing, thing.__name__):
        return NotImplemented
    return typing_object, (type(thing), *(getattr(thing, field) for field in fields))


def _refuse_inherited(thing: object) -> Any:
    name = "RawValue or RawArray" if "heap" in type(thing).__module__ else type(thing).__name__
    raise RuntimeError(
        f"a multiprocessing {name} can be shared only through inheritance, and workers are not "
        "children of your program. Use those of a multiprocessing.Manager(): its Queue, Lock, "
        "Event, Value and so on."
    )


def reduce_proxy(proxy: Any) -> Any:
    from multiprocessing import current_process

    rebuild, (*arguments, keywords) = proxy.__reduce__()
    key = bytes(proxy._authkey)
    is_default = key == current_process().authkey
    return manager_proxy, (rebuild, arguments, keywords | {"authkey": key}, is_default)


_own_classes = weakref.WeakSet[type]()
"""Those that this process has defined and sent, or that its initializer has changed."""
_copied_classes = weakref.WeakSet[type]()
_classes_by_id = weakref.WeakValueDictionary[str, type]()


def keep_class(cls: type) -> None:
    _own_classes.add(cls)


def guard_class(cls: type, reduced: Any, *, may_update: bool) -> Any:
    """cloudpickle would set a class's attributes anew whenever a copy of it arrives."""
    if cls not in _copied_classes:
        _own_classes.add(cls)
    make, arguments, state, _, _, set_state = reduced
    state[0].pop("__slotnames__", None)  # Pickling an instance adds it, and changes nothing.
    _classes_by_id[class_id := arguments[-2]] = cls
    return (
        empty_class,
        (class_id, make, arguments),
        (set_state, state, may_update),
        None,
        None,
        fill_class,
    )


# Stored pickles name the functions below.


def empty_class(class_id: str, make: Callable[..., type], arguments: tuple[object, ...]) -> type:
    """cloudpickle makes another to throw away, which `__init_subclass__` would register."""
    if (cls := _classes_by_id.get(class_id)) is None:
        cls = _classes_by_id[class_id] = make(*arguments)
    return cls


def fill_class(cls: type, how: tuple[Callable[[type, object], object], object, bool]) -> None:
    set_state, state, may_update = how
    if cls not in _own_classes and (may_update or cls not in _copied_classes):
        set_state(cls, state)
        _copied_classes.add(cls)


def module_global(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def hidden_generator(module: str) -> object:
    return getattr(import_module(module), _HIDDEN_GENERATORS[module])


def typing_object(type_: type, *fields: object) -> object:
    """Made in a frame of `__main__`, from which it takes its `__module__`."""
    return eval("make(*fields)", {"__name__": "__main__", "make": type_, "fields": fields})


def with_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return lru_cache(**parameters)(function)


def manager_proxy(
    rebuild: Callable[..., object], arguments: list[Any], keywords: dict[str, Any], is_default: bool
) -> object:
    from multiprocessing import current_process

    if is_default and namespace.of_worker:
        # As in a forked worker. The proxies that a manager's containers hold come with no key.
        current_process().authkey = keywords["authkey"]
    try:
        return rebuild(*arguments, keywords)
    except (FileNotFoundError, ConnectionRefusedError) as error:
        raise ConnectionError(
            f"{os.uname().nodename} cannot reach the multiprocessing manager at "
            f"{arguments[1].address!r}. It has been shut down, or it is on another host and needs "
            "a network address: SyncManager(address=(HOST, 0))."
        ) from error
