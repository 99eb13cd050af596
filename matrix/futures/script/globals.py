"""Finds the script's globals that a function or an argument uses, and gives each a version."""

import contextlib
import sys
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from matrix.client.log import log
from matrix.futures import namespace
from matrix.futures.namespace import DEFINITIONS, script_globals
from matrix.futures.pickles import Pickled
from matrix.futures.reducers import is_generator
from matrix.futures.script.call_pickler import CallPickler, Futures, names_in
from matrix.futures.script.grouping import (
    Grouping,
    PackedGlobal,
    digest_of,
    group,
    overlay_of,
    reachable,
)
from matrix.futures.submit.uploads import Uploads
from matrix.futures.sweeper import Handle
from matrix.futures.wire import ATOMS, Globals, reference_in

GLOBAL_BYTES = 64 * 1024
"""A larger global is stored by itself, and is sent only if some function mentions it."""
_PLAIN: tuple[Any, ...] = (*DEFINITIONS, ModuleType, *ATOMS, tuple, list, dict, set, frozenset)
_MAX_GROUPINGS = 256


class GlobalsPacker:
    def __init__(self, uploads: Uploads, has_files: bool) -> None:
        self._uploads = uploads
        self._has_files = has_files
        self.shares_initializer = namespace.of_worker is not None
        """Whether the receivers have this worker's initializer, and so need nothing that it set."""
        self._groupings: dict[tuple[object, ...], Grouping] = {}
        self._held: dict[tuple[str, ...], list[Handle]] = {}
        """The latest value of each group. Workers keep it mapped, and know it by its file."""
        self._constants: dict[str, tuple[tuple[object, ...], PackedGlobal]] = {}
        """Modules and plain functions, each with its `_ingredients`."""
        self._proxies: dict[object, object] = {}
        self._generators: set[str] = set()

    def dump(
        self, thing: object, own: tuple[str, ...] = (), futures: Futures | None = None
    ) -> CallPickler:
        pickler = CallPickler(Pickled(self._has_files), own, futures)
        pickler.dump(thing)
        for proxy in pickler.proxies:  # A manager drops an object with its last proxy.
            self._proxies.setdefault((proxy._token.address, proxy._token.id), proxy)
        return pickler

    def used_by(
        self, root: CallPickler, handles: list[Handle]
    ) -> tuple[tuple[Globals, ...], tuple[str, ...]]:
        """The groups and the overlay of a `Scoped` value."""
        found = self._gather([*root.needs, *root.uses], handles)
        if root.looks_up_names or any(
            g.pickler and g.pickler.looks_up_names for g in found.values()
        ):
            self._add_plain(found)
        grouping = self._grouping(found)
        return self._groups(grouping, found, handles), overlay_of(root, grouping, found)

    def names_used_by(self, thing: object) -> list[str]:
        root = self.dump(thing)
        return list(self._gather([*root.needs, *root.uses], []))

    def plain(self, handles: list[Handle]) -> tuple[Globals, ...]:
        """All the script's definitions and small constants, as far as they can be pickled."""
        found: dict[str, PackedGlobal] = {}
        self._add_plain(found)
        return self._groups(self._grouping(found), found, handles)

    def _gather(self, names: list[str], handles: list[Handle]) -> dict[str, PackedGlobal]:
        found: dict[str, PackedGlobal] = {}
        scope, main = script_globals(), namespace.of_worker
        left_out = main.pinned if main and self.shares_initializer else ()
        for name in names:  # It grows.
            if name not in found and name not in left_out and name in scope:
                found[name] = self._pack(name, scope[name], handles)
                names += found[name].uses
        return found

    def _pack(self, name: str, thing: object, handles: list[Handle]) -> PackedGlobal:
        if (now := _ingredients(name, thing)) is None:
            return self._pack_anew(name, thing, handles)
        before, packed = self._constants.get(name, ((), None))
        if packed is None or before != now:
            packed = self._pack_anew(name, thing, handles)
            if not reference_in(packed.value) and not packed.needs:
                self._constants[name] = now, packed
        return packed

    def _pack_anew(self, name: str, thing: object, handles: list[Handle]) -> PackedGlobal:
        try:
            pickler = self.dump((thing,), (name,))
        except Exception as error:
            # An earlier call may have put a connection there, which each worker makes for itself.
            sent = namespace.of_worker and namespace.of_worker.received(name)
            if sent and sent.names == (name,) and not reference_in(sent.value):
                return PackedGlobal(None, None, sent.value, [], list(sent.uses))
            error.add_note(f"It is in the global {name!r}, which the call uses.")
            raise
        value = self._store((name,), pickler, handles)
        return PackedGlobal(thing, pickler, value, pickler.needs, [*pickler.needs, *pickler.uses])

    def _store(self, names: tuple[str, ...], pickler: CallPickler, handles: list[Handle]) -> bytes:
        own: list[Handle] = []
        value = self._uploads.to_value(pickler.pickled, GLOBAL_BYTES, own)
        handles += own
        self._held[names] = own
        return value

    def _add_plain(self, found: dict[str, PackedGlobal]) -> None:
        scope = dict(script_globals())
        # IPython keeps its history in the last two, and in names that begin with an underscore.
        names = [name for name in scope if name[:1] != "_" and name not in ("In", "Out")]
        added: dict[str, PackedGlobal] = {}
        for name in names:  # It grows.
            thing = scope.get(name)
            if name in scope and name not in found and name not in added:
                if isinstance(thing, _PLAIN):
                    pickler = CallPickler(Pickled(has_files=False, limit=GLOBAL_BYTES), (name,))
                    with contextlib.suppress(Exception):
                        pickler.dump((thing,))
                        value, uses = b"".join(pickler.pickled.stream), pickler.needs + pickler.uses
                        added[name] = PackedGlobal(thing, pickler, value, pickler.needs, uses)
                        names += uses
                if name not in added:
                    del scope[name]
        needs = {name: one.needs for name, one in added.items()}
        there = found.keys() | added.keys()
        found |= {name: one for name, one in added.items() if reachable(name, needs) <= there}

    def _grouping(self, found: dict[str, PackedGlobal]) -> Grouping:
        digests = {name: digest_of([one.value]) for name, one in found.items()}
        key = (*digests.items(), *(id(one.thing) for one in found.values()))
        if (grouping := self._groupings.get(key)) is None:
            if len(self._groupings) >= _MAX_GROUPINGS:
                self._groupings.clear()
            grouping = self._groupings[key] = group(found, digests)
            self._warn_of_generators(found)
        return grouping

    def _groups(
        self, grouping: Grouping, found: dict[str, PackedGlobal], handles: list[Handle]
    ) -> tuple[Globals, ...]:
        groups = []
        for names, versions, uses in grouping.groups:
            value = found[names[0]].value
            if len(names) > 1:
                together = self.dump(tuple(found[name].thing for name in names), names)
                value = self._store(names, together, handles)
            groups.append(Globals(names, versions, value, uses))
        return tuple(groups)

    def _warn_of_generators(self, found: dict[str, PackedGlobal]) -> None:
        for name, one in found.items():
            if name not in self._generators and is_generator(one.thing):
                self._generators.add(name)
                log.warning(
                    "matrix: every worker starts with a copy of the random generator %r, so calls "
                    "in different workers draw the same numbers. Pass each call a seed, or make "
                    "the generator in an initializer.",
                    name,
                )


def _ingredients(name: str, thing: object) -> tuple[object, ...] | None:
    """All that the pickle of a module or a plain function depends on. None for anything else."""
    if type(thing) is ModuleType:
        is_by_name = sys.modules.get(thing.__name__) is thing
        return (thing,) if is_by_name and not cloudpickle.list_registry_pickle_by_value() else None
    if type(thing) is not FunctionType or thing.__qualname__ != name:
        return None
    scope = thing.__globals__
    defaults = (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
    if scope is not script_globals() or thing.__closure__ or vars(thing):
        return None
    if not ATOMS.issuperset(map(type, defaults)):
        return None
    # It names the globals that exist, and the loaded submodules of those that are packages.
    used = [(key, scope[key]) for key in names_in(thing.__code__) if key in scope]
    modules = [(key, one if type(one) is ModuleType else None) for key, one in used]
    return thing, thing.__code__, defaults, [*map(id, defaults)], modules, len(sys.modules)
