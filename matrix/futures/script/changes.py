"""Which globals of its modules the program has changed since it imported them.

A worker imports each module for itself. A global counts as changed only if the source spells out
another value, or gives it none, or if the program has code that writes to it.
"""

from abc import ABCMeta
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from matrix.futures.namespace import DEFINITIONS
from matrix.futures.script.literals import is_same, literals_of
from matrix.futures.script.parsing import ANY_GLOBAL, TOP_LEVEL, Chain, names_mentioned
from matrix.futures.script.writes import Place, Text, Writes, package_of
from matrix.futures.wire import ATOMS

ABSENT = object()
_BINDS_BY_STRINGS = {"globals", "vars", "locals", "exec", "setattr"}
_CONTAINERS = dict, list, set, tuple
_REGISTRY_DEPTH = 4


class Changes:
    def __init__(self, texts: dict[str, Text], new: list[str], earlier: list[Place]) -> None:
        """In the `new` modules. `earlier` are those that were found in the others."""
        self._texts, self._new = texts, new
        self._writes = writes = Writes(texts)
        self._at_import = {name: writes.by_import_of(name) for name in new}
        self._written = {one: how for each in self._at_import.values() for one, how in each.items()}
        self._written |= writes.by_script()
        self.literals: dict[Place, object] = {}
        """The value that a worker's import is known to give."""
        self.found: dict[Place, bool] = {}
        """Each with whether it has been assigned to, as opposed to changed in place."""
        computed: dict[str, set[Chain]] = defaultdict(set)
        for package in set(map(package_of, new)):
            for module, path in writes.within(package):
                if package_of(module) == package:
                    computed[module].add(path)
        for module in new:
            if not texts[module].is_edited:
                self._compare(module, computed[module])
                self.found |= dict.fromkeys(self._unbound(module, computed[module]), True)
        for place, is_assigned in sorted(self._written.items()):
            if place.module in new and place not in self.literals:
                value = value_at(texts, place)
                if value is not ABSENT and not _is_own(value, place):
                    self.found[place] = is_assigned
        if earlier or self.found:
            self._add_derived([*earlier, *self.found])

    def writers_of(self, place: Place) -> list[str]:
        """The modules whose import writes to it."""
        return [name for name, places in self._at_import.items() if place in places]

    def untouched(self) -> dict[int, tuple[str, str]]:
        """The objects that a worker has under the same names, by their addresses."""
        return {
            address: (place.module, place.path[0])
            for address, place in self._writes.holders.items()
            if place not in self.found and place.path in self._texts[place.module].parsed.bindings
        }

    def _compare(self, module: str, computed: set[Chain]) -> None:
        parsed, scope, _ = self._texts[module]
        is_loose = Place(module, ANY_GLOBAL) in self._written
        for path, literal in literals_of(parsed, scope, computed, is_loose=is_loose).items():
            if (value := value_at(self._texts, place := Place(module, path))) is ABSENT:
                continue
            if not is_same(literal, value):
                if place not in self._written and _is_registry(path, literal, value):
                    continue
                self.found[place] = self._written.get(place, False)
            self.literals[place] = literal

    def _unbound(self, module: str, computed: set[Chain]) -> Iterator[Place]:
        parsed, scope, _ = self._texts[module]
        called = {call.name for call in parsed.bodies[TOP_LEVEL].calls}
        if ANY_GLOBAL in computed or called & _BINDS_BY_STRINGS or "*" in parsed.imports:
            return
        bound = parsed.bindings.keys() | computed
        for name, value in list(scope.items()):
            if (name,) not in bound and is_watched(name, value):
                # A reload leaves behind what the new source no longer defines.
                kind: Any = value if issubclass(type(value), DEFINITIONS) else type(value)
                outermost = getattr(kind, "__qualname__", "").partition(".")[0]
                if kind.__module__ != module or (outermost,) in bound:
                    yield Place(module, (name,))

    def _add_derived(self, sources: list[Place]) -> None:
        """What a module has taken from another depends on whether it was imported before the
        change. In a worker it never is."""
        users, derived = self._users(), set[Place]()
        for source in sources:  # It grows.
            for place in users[source.path[-1]]:
                if place.module == source.module:
                    is_taken = source in derived
                else:
                    is_taken = _may_import(self._texts[place.module], source.module)
                if not is_taken or place in self.found:
                    continue
                value, given = value_at(self._texts, place), value_at(self._texts, source)
                if not (value is ABSENT or value is given or _is_own(value, place)):
                    self.found[place] = True
                    derived.add(place)
                    sources.append(place)

    def _users(self) -> dict[str, list[Place]]:
        """By each name that is mentioned where they are bound."""
        users = defaultdict(list)
        for module in self._new:
            parsed, scope, _ = self._texts[module]
            starred = list(scope) if "*" in parsed.imports else []
            mentions: dict[Chain, set[str]] = {(name,): {name} for name in starred}
            mentions |= {path: names_mentioned(given) for path, given in parsed.bindings.items()}
            for path, names in mentions.items():
                for name in names:
                    users[name].append(Place(module, path))
        return users


def value_at(texts: dict[str, Text], place: Place) -> Any:
    *outer, last = place.path
    if not outer:
        return texts[place.module].scope.get(last, ABSENT)
    owner = value_at(texts, Place(place.module, tuple(outer)))
    if type(owner) is FunctionType:
        return getattr(owner, last, ABSENT)
    if type(owner) not in (type, ABCMeta):
        return ABSENT  # Such as an enum, which makes something else of its literals.
    value = vars(owner).get(last, ABSENT)
    is_descriptor = hasattr(type(value), "__get__") and type(value) is not FunctionType
    return ABSENT if is_descriptor else value


def is_watched(name: str, value: object) -> bool:
    """The interpreter sets some names, a package gains its submodules, and pytest adds `@py_`."""
    return name.isidentifier() and name[:2] != "__" and not issubclass(type(value), ModuleType)


def _is_own(value: Any, place: Place) -> bool:
    """Whether it is the definition that the source puts there."""
    if not issubclass(type(value), DEFINITIONS):
        return False
    return f"{value.__module__}.{getattr(value, '__qualname__', '')}" == str(place)


def _is_registry(path: Chain, literal: object, value: object) -> bool:
    """Hooks and decorators fill such a thing at import, in ways that the text does not show."""
    if type(literal) in ATOMS:
        return False
    is_in_class = len(path) > 1 and type(literal) in (dict, list, set) and not literal
    return is_in_class or (_has_code(value) and not _has_code(literal))


def _has_code(value: Any, depth: int = _REGISTRY_DEPTH) -> bool:
    if issubclass(type(value), DEFINITIONS):
        return True
    if not isinstance(value, _CONTAINERS):
        value = getattr(value, "__dict__", {})
    items = [*value, *value.values()] if isinstance(value, dict) else list(value)
    return depth > 0 and any(_has_code(item, depth - 1) for item in items)


def _may_import(text: Text, module: str) -> bool:
    return any(
        module.rpartition(".")[2] in origin.split(".")
        or (origin.startswith(".") and module == text.scope.get("__package__"))
        or origin == package_of(module)
        for origins in text.parsed.imports.values()
        for origin in origins
    )
