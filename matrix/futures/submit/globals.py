"""Finds the script's globals that a function or an argument uses, and gives each a version."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from matrix.client.notices import log
from matrix.futures import namespace
from matrix.futures.namespace import DEFINITIONS, script_globals
from matrix.futures.pickles import Pickled
from matrix.futures.reducers import is_generator
from matrix.futures.submit.call_pickler import CallPickler, Futures
from matrix.futures.submit.uploads import Uploads
from matrix.futures.sweeper import Handle
from matrix.futures.wire import ATOMS, Globals, reference_in

GLOBAL_BYTES = 64 * 1024
"""A larger global is stored by itself, and is sent only if some function mentions it."""
_PLAIN: tuple[Any, ...] = (*DEFINITIONS, ModuleType, *ATOMS, tuple, list, dict, set, frozenset)
_MAX_PLANS = 256


@dataclass(slots=True)
class _Global:
    thing: object
    pickler: CallPickler | None
    """None if the value is one that this worker was sent."""
    value: bytes
    needs: list[str]
    uses: list[str]
    """These include what it needs."""


class _Plan(NamedTuple):
    groups: list[tuple[tuple[str, ...], tuple[bytes, ...], tuple[str, ...]]]
    """The names, versions and uses of each `Globals`."""
    with_identities: list[str]
    """The globals that hold objects which are equal only to themselves."""


class _Small(Pickled):
    def _count(self, size: int) -> None:
        super()._count(size)
        if self.size > GLOBAL_BYTES:
            raise ValueError("too large to be sent unasked")


class GlobalsPacker:
    def __init__(self, uploads: Uploads, has_files: bool) -> None:
        self._uploads = uploads
        self._has_files = has_files
        self.shares_initializer = namespace.of_worker is not None
        """Whether the receivers have this worker's initializer, and so need nothing that it set."""
        self._plans: dict[tuple[object, ...], _Plan] = {}
        self._held: dict[tuple[str, ...], list[Handle]] = {}
        """The latest value of each group. Workers keep it mapped, and know it by its file."""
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
        plan = self._plan(found)
        return self._groups(plan, found, handles), _overlay(root, plan, found)

    def plain(self, handles: list[Handle]) -> tuple[Globals, ...]:
        """All the script's definitions and small constants, as far as they can be pickled."""
        found: dict[str, _Global] = {}
        self._add_plain(found)
        return self._groups(self._plan(found), found, handles)

    def _gather(self, names: list[str], handles: list[Handle]) -> dict[str, _Global]:
        found: dict[str, _Global] = {}
        scope, main = script_globals(), namespace.of_worker
        left_out = main.pinned if main and self.shares_initializer else ()
        for name in names:  # It grows.
            if name not in found and name not in left_out and name in scope:
                found[name] = self._pack(name, scope[name], handles)
                names += found[name].uses
        return found

    def _pack(self, name: str, thing: object, handles: list[Handle]) -> _Global:
        try:
            pickler = self.dump((thing,), (name,))
        except Exception as error:
            # An earlier call may have put a connection there, which each worker makes for itself.
            group = namespace.of_worker and namespace.of_worker.received(name)
            if group and group.names == (name,) and not reference_in(group.value):
                return _Global(None, None, group.value, [], list(group.uses))
            error.add_note(f"It is in the global {name!r}, which the call uses.")
            raise
        value = self._store((name,), pickler, handles)
        return _Global(thing, pickler, value, pickler.needs, [*pickler.needs, *pickler.uses])

    def _store(self, names: tuple[str, ...], pickler: CallPickler, handles: list[Handle]) -> bytes:
        own: list[Handle] = []
        value = self._uploads.to_value(pickler.pickled, GLOBAL_BYTES, own)
        handles += own
        self._held[names] = own
        return value

    def _add_plain(self, found: dict[str, _Global]) -> None:
        scope = dict(script_globals())
        # IPython keeps its history in the last two, and in names that begin with an underscore.
        names = [name for name in scope if name[:1] != "_" and name not in ("In", "Out")]
        added: dict[str, _Global] = {}
        for name in names:  # It grows.
            thing = scope.get(name)
            if name in scope and name not in found and name not in added:
                if isinstance(thing, _PLAIN):
                    pickler = CallPickler(_Small(has_files=False), (name,))
                    with contextlib.suppress(Exception):
                        pickler.dump((thing,))
                        value, uses = b"".join(pickler.pickled.stream), pickler.needs + pickler.uses
                        added[name] = _Global(thing, pickler, value, pickler.needs, uses)
                        names += uses
                if name not in added:
                    del scope[name]
        needs = {name: one.needs for name, one in added.items()}
        there = found.keys() | added.keys()
        found |= {name: one for name, one in added.items() if _reach(name, needs) <= there}

    def _plan(self, found: dict[str, _Global]) -> _Plan:
        digests = {name: _digest([one.value]) for name, one in found.items()}
        key = (*digests.items(), *(id(one.thing) for one in found.values()))
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _plan(found, digests)
            self._warn_of_generators(found)
        return plan

    def _groups(
        self, plan: _Plan, found: dict[str, _Global], handles: list[Handle]
    ) -> tuple[Globals, ...]:
        groups = []
        for names, versions, uses in plan.groups:
            value = found[names[0]].value
            if len(names) > 1:
                together = self.dump(tuple(found[name].thing for name in names), names)
                value = self._store(names, together, handles)
            groups.append(Globals(names, versions, value, uses))
        return tuple(groups)

    def _warn_of_generators(self, found: dict[str, _Global]) -> None:
        for name, one in found.items():
            if name not in self._generators and is_generator(one.thing):
                self._generators.add(name)
                log.warning(
                    "matrix: every worker starts with a copy of the random generator %r, so calls "
                    "in different workers draw the same numbers. Pass each call a seed, or make "
                    "the generator in an initializer.",
                    name,
                )


def _plan(found: dict[str, _Global], digests: dict[str, bytes]) -> _Plan:
    """Globals that share an object, or that lead to each other, are pickled together."""
    needs = {name: [n for n in one.needs if n in found] for name, one in found.items()}
    uses = {name: [n for n in one.uses if n in found] for name, one in found.items()}
    picklers = {name: one.pickler for name, one in found.items() if one.pickler}
    edges = {name: list(used) for name, used in uses.items()}
    owners: dict[int, str] = {}
    for name, pickler in picklers.items():
        for other in {owners.setdefault(key, name) for key in pickler.shareable()} - {name}:
            edges[name].append(other)
            edges[other].append(name)

    def version(name: str) -> bytes:
        # What a cache holds was computed from everything that its function uses.
        has_cache = name in picklers and picklers[name].has_cache
        return _digest(digests[one] for one in sorted(_reach(name, uses if has_cache else needs)))

    reach = {name: _reach(name, edges) for name in found}
    cycles = {tuple(sorted(n for n in reach[name] if name in reach[n])) for name in found}
    groups = [
        (names, tuple(map(version, names)), tuple(sorted({n for m in names for n in uses[m]})))
        for names in sorted(cycles, key=lambda names: (len(reach[names[0]]), names))
    ]
    data = (name for name in picklers if not isinstance(found[name].thing, DEFINITIONS))
    return _Plan(groups, [name for name in data if picklers[name].shareable(only_by_identity=True)])


def _overlay(root: CallPickler, plan: _Plan, found: dict[str, _Global]) -> tuple[str, ...]:
    """The globals in which a closure or an argument expects to find its own objects."""
    if not plan.with_identities or not (ours := root.shareable(only_by_identity=True)):
        return ()
    shared = {
        name
        for name in plan.with_identities
        if (pickler := found[name].pickler) and not ours.isdisjoint(pickler.memo.copy())
    }
    names = (name for names, _, _ in plan.groups if not shared.isdisjoint(names) for name in names)
    return tuple(name for name in names if not isinstance(found[name].thing, type))


def _reach(start: str, edges: Mapping[str, Iterable[str]]) -> set[str]:
    reached, unseen = {start}, [start]
    while unseen:
        new = set(edges.get(unseen.pop(), ())) - reached
        reached |= new
        unseen += new
    return reached


def _digest(parts: Iterable[Any]) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=8).digest()
