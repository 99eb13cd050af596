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
from matrix.futures.script.writes import GlobalPath, Text, Writes, package_of
from matrix.futures.wire import ATOMS

ABSENT = object()
_BINDS_BY_STRINGS = {"globals", "vars", "locals", "exec", "setattr"}
_CONTAINERS = dict, list, set, tuple
_REGISTRY_DEPTH = 4


class ChangedGlobals:
    def __init__(self, texts: dict[str, Text], new: list[str], earlier: list[GlobalPath]) -> None:
        """Looks in the `new` modules. `earlier` are the changes that were found in the others."""
        self._texts, self._new = texts, new
        self._writes = writes = Writes(texts)
        self._at_import = {name: writes.by_import_of(name) for name in new}
        self._written = {one: how for each in self._at_import.values() for one, how in each.items()}
        self._written |= writes.by_script()
        self.literals: dict[GlobalPath, object] = {}
        """The value that a worker's import is known to give."""
        self.found: dict[GlobalPath, bool] = {}
        """The changed globals. True if one was assigned to, and False if changed in place."""
        computed: dict[str, set[Chain]] = defaultdict(set)
        for package in set(map(package_of, new)):
            for module, path in writes.within(package):
                if package_of(module) == package:
                    computed[module].add(path)
        for module in new:
            if not texts[module].is_edited:
                self._compare(module, computed[module])
                self.found |= dict.fromkeys(self._unbound(module, computed[module]), True)
        for target, is_assigned in sorted(self._written.items()):
            if target.module in new and target not in self.literals:
                value = value_at(texts, target)
                if value is not ABSENT and not _is_own(value, target):
                    self.found[target] = is_assigned
        if earlier or self.found:
            self._add_derived([*earlier, *self.found])

    def writers_of(self, target: GlobalPath) -> list[str]:
        """The modules whose import writes to it."""
        return [name for name, targets in self._at_import.items() if target in targets]

    def untouched(self) -> dict[int, tuple[str, str]]:
        """The objects that a worker has under the same names, by their addresses."""
        return {
            address: (target.module, target.path[0])
            for address, target in self._writes.made_at.items()
            if target not in self.found
            and target.path in self._texts[target.module].parsed.bindings
        }

    def _compare(self, module: str, computed: set[Chain]) -> None:
        parsed, scope, _ = self._texts[module]
        is_loose = GlobalPath(module, ANY_GLOBAL) in self._written
        for path, literal in literals_of(parsed, scope, computed, is_loose=is_loose).items():
            if (value := value_at(self._texts, target := GlobalPath(module, path))) is ABSENT:
                continue
            if not is_same(literal, value):
                if target not in self._written and _is_registry(path, literal, value):
                    continue
                self.found[target] = self._written.get(target, False)
            self.literals[target] = literal

    def _unbound(self, module: str, computed: set[Chain]) -> Iterator[GlobalPath]:
        """The globals that its source never binds, and that something else must have set."""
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
                    yield GlobalPath(module, (name,))

    def _add_derived(self, sources: list[GlobalPath]) -> None:
        """Adds the globals that were computed from changed ones, as by `from config import LR`.

        Ours may have been computed before the change, and a worker's would be computed after it.
        """
        users, derived = self._users(), set[GlobalPath]()
        for source in sources:  # It grows.
            for target in users[source.path[-1]]:
                if target.module == source.module:
                    is_taken = source in derived
                else:
                    is_taken = _may_import(self._texts[target.module], source.module)
                if not is_taken or target in self.found:
                    continue
                value, given = value_at(self._texts, target), value_at(self._texts, source)
                if not (value is ABSENT or value is given or _is_own(value, target)):
                    self.found[target] = True
                    derived.add(target)
                    sources.append(target)

    def _users(self) -> dict[str, list[GlobalPath]]:
        """For each name, the globals whose definitions mention it."""
        users = defaultdict(list)
        for module in self._new:
            parsed, scope, _ = self._texts[module]
            starred = list(scope) if "*" in parsed.imports else []
            mentions: dict[Chain, set[str]] = {(name,): {name} for name in starred}
            mentions |= {path: names_mentioned(given) for path, given in parsed.bindings.items()}
            for path, names in mentions.items():
                for name in names:
                    users[name].append(GlobalPath(module, path))
        return users


def value_at(texts: dict[str, Text], target: GlobalPath) -> Any:
    *outer, last = target.path
    if not outer:
        return texts[target.module].scope.get(last, ABSENT)
    owner = value_at(texts, GlobalPath(target.module, tuple(outer)))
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


def _is_own(value: Any, target: GlobalPath) -> bool:
    """Whether it is the definition that the source puts there."""
    if not issubclass(type(value), DEFINITIONS):
        return False
    return f"{value.__module__}.{getattr(value, '__qualname__', '')}" == str(target)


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
