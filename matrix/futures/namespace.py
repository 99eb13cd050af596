"""The script's `__main__` in a worker: one namespace, for every call that the worker makes.

A call brings the globals that it uses, each with a version. A global is loaded only if its version
is not the one that was loaded last, so whatever the worker has since done to it stays.
"""

import builtins
import contextlib
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache, reduce
from types import FunctionType
from typing import Any, NamedTuple

from msgspec import msgpack

from matrix.futures.wire import Globals, Scoped, reference_in

Load = Callable[[bytes], Any]
CachedFunction: Any = type(lru_cache(len))
DEFINITIONS = (FunctionType, type, CachedFunction)
OUR_PACKAGES = {"matrix", "novht", "zht"}
FIND_CLASSES = {"__subclasses__", "get_type_hints"}
"""Code with one of these names may use classes that it does not mention."""
_ABSENT = object()


class _Binding(NamedTuple):
    group: Globals
    version: bytes
    definition: object
    """What was loaded, if it is a function or a class."""


class Namespace:
    def __init__(self, names: dict[str, Any], load: Load) -> None:
        self.names = names
        names["__builtins__"] = builtins
        self.pinned: set[str] = set()
        """What the initializer has assigned or changed. No call replaces it."""
        self.claims: list[Sequence[Globals]] | None = None
        """While a call's inputs are loaded: the globals that the call has brought itself."""
        self._load = load
        self._bindings: dict[str, _Binding] = {}
        self._replaced: dict[str, tuple[_Binding, object]] = {}
        """The previous version of each name, as calls with old and new ones may take turns."""
        self._latest: Sequence[Globals] | None = None
        self.covered: dict[str, object] = {}
        """What lies under the overlays of the call in progress."""
        self._fallbacks: dict[str, bytes] = {}
        self._lock = threading.RLock()

    def bind(self, groups: Sequence[Globals], load: Load | None = None) -> None:
        if groups is not self._latest:
            with self._lock:
                for group in groups:
                    if not self._has(group):
                        self._install(group, load or self._load)
                self._latest = groups

    def load(self, scoped: Scoped, load: Load | None = None) -> Any:
        self.bind(scoped.groups, load)
        if not scoped.overlay:
            with self._loading(()):
                return (load or self._load)(scoped.value)
        with self._loading(scoped.overlay):
            *objects, thing = (load or self._load)(scoped.value)
        for name, one in zip(scoped.overlay, objects, strict=True):
            if name not in self.pinned and name in self.names:
                self.covered.setdefault(name, self.names[name])
                self.names[name] = one
        return thing

    def uncover(self) -> None:
        self.names.update(self.covered)
        self.covered.clear()

    def offer(self, groups: Iterable[Globals]) -> None:
        """Take the globals that came with a result, as far as they can be loaded.

        A call's input must find them as its producer had them, unless the call has its own.
        At any other time a call may be using them, so only those that are missing are taken.
        """
        with self._lock:
            claims = self.claims
            claimed = {name for each in claims or () for group in each for name in group.names}
            kept = self.names if claims is None else claimed
            for group in groups:
                if not (all(name in kept for name in group.names) or self._has(group)):
                    with contextlib.suppress(Exception):  # Its file may be gone, or a module.
                        self._install(group, self._load, [n for n in group.names if n in kept])

    def fallback(self, name: str) -> bytes | None:
        """What a process without this definition needs. None unless it is the submitter's."""
        with self._lock:
            binding = self._bindings.get(name)
            if binding is None or binding.definition is not self.names.get(name, _ABSENT):
                return None
            if name not in self._fallbacks:
                groups = needed_for(name, {n: one.group for n, one in self._bindings.items()})
                self._fallbacks[name] = msgpack.encode(groups)
            return self._fallbacks[name]

    def received(self, name: str) -> Globals | None:
        binding = self._bindings.get(name)
        return binding and binding.group

    def _has(self, group: Globals) -> bool:
        """Names that share objects must also have been loaded together."""
        together = None
        for name, version in zip(group.names, group.versions, strict=True):
            if name not in self.pinned:
                binding = self._bindings.get(name)
                if binding is None or binding.version != version:
                    return False
                if (together := together or binding.group) is not binding.group:
                    return False
        return True

    def _install(self, group: Globals, load: Load, kept: Sequence[str] = ()) -> None:
        objects = self._revived(group)
        if objects is None:
            with self._loading(group.names):
                objects = load(group.value)
        self._latest = None
        self._fallbacks.clear()
        for name, version, thing in zip(group.names, group.versions, objects, strict=True):
            if name in self.pinned or name in kept:
                continue
            self.covered.pop(name, None)
            if (old := self._bindings.get(name)) and name in self.names:
                self._retire(name, old)
            self.names[name] = thing
            definition = thing if isinstance(thing, DEFINITIONS) else None
            self._bindings[name] = _Binding(group, version, definition)

    def _retire(self, name: str, binding: _Binding) -> None:
        """A class is updated in place, and a large value's file is deleted when it is replaced."""
        group = binding.group
        if (
            len(group.names) > 1
            or reference_in(group.value)
            or isinstance(binding.definition, type)
        ):
            self._replaced.pop(name, None)
        else:
            self._replaced[name] = binding, self.names[name]

    def _revived(self, group: Globals) -> tuple[object] | None:
        binding, thing = self._replaced.get(group.names[0], (None, None))
        return (thing,) if binding and binding.group.versions == group.versions else None

    @contextlib.contextmanager
    def _loading(self, names: Iterable[str]) -> Iterator[None]:
        """A function that is unpickled sets those of `names` that it uses. That is undone."""
        before = {name: self.names.get(name, _ABSENT) for name in names}
        token = _target.set(self)
        try:
            yield
        finally:
            _target.reset(token)
            for name, thing in before.items():
                if thing is _ABSENT:
                    self.names.pop(name, None)
                else:
                    self.names[name] = thing


def needed_for(name: str, groups: dict[str, Globals]) -> list[Globals]:
    """The name's group, after all that it uses."""
    found: list[Globals] = []
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name not in seen and (group := groups.get(name)):
            seen.update(group.names)
            for used in group.uses:
                visit(used)
            found.append(group)

    visit(name)
    return found


of_worker: Namespace | None = None
_spare = Namespace({"__name__": "__main__"}, pickle.loads)
"""In any other process: the definitions that its own `__main__` lacks."""
_target = ContextVar[Namespace]("namespace")
_decode_groups = lru_cache(maxsize=64)(msgpack.Decoder(tuple[Globals, ...]).decode)


def script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def find(names: dict[str, Any], qualname: str) -> Any:
    """The function or class with this qualified name, or None."""
    first, *others = qualname.split(".")
    thing = reduce(lambda outer, name: getattr(outer, name, None), others, names.get(first))
    return thing if isinstance(thing, DEFINITIONS) else None


def load_scoped(scoped: Scoped, load: Load) -> Any:
    return (of_worker or _spare_for(scoped.groups)).load(scoped, load)


def _spare_for(groups: Iterable[Globals]) -> Namespace:
    own = script_globals()
    for group in groups:
        for name in group.names:
            if getattr(thing := find(own, name), "__qualname__", None) == name:
                _spare.names[name] = thing
                _spare.pinned.add(name)
    return _spare


# Stored pickles name the functions below.


def shared_globals() -> dict[str, Any]:
    return _target.get().names


def sent(qualname: str) -> Any:
    """A function or class of the script, in a `Scoped` value."""
    first, *others = qualname.split(".")
    return reduce(getattr, others, _target.get().names[first])


def returned(qualname: str, fallback: bytes) -> Any:
    """A function or class of the script, in a result."""
    if of_worker is None and (thing := find(script_globals(), qualname)) is not None:
        return thing
    groups = _decode_groups(fallback)
    target = of_worker or _spare_for(groups)
    target.offer(groups)
    if (thing := find(target.names, qualname)) is None:
        raise AttributeError(f"__main__ has no {qualname}, and its stored copy cannot be loaded")
    return thing
