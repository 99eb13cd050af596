"""Finds which globals of the user's modules the program's code assigns to, or changes in place."""

import linecache
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib.util import resolve_name
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

from matrix.futures.namespace import DEFINITIONS, script_globals
from matrix.futures.script.parsing import (
    ANY_GLOBAL,
    TOP_LEVEL,
    Body,
    CallSite,
    Chain,
    ParsedSource,
    parse_source,
)
from matrix.futures.wire import ATOMS

_CHANGE_SELF = {
    *("add", "append", "clear", "discard", "extend", "fill", "fit", "insert", "pop", "remove"),
    *("load_state_dict", "merge_from_file", "read", "set_params", "setdefault", "sort", "update"),
}
_CHANGE_ARGUMENTS = {"setattr", "delattr"}


class Text(NamedTuple):
    parsed: ParsedSource
    scope: dict[str, Any]
    is_edited: bool = False
    """Whether the module was loaded from another text, whose literals are not known."""


class GlobalPath(NamedTuple):
    """A global of a module, or an attribute of one of its classes or functions."""

    module: str
    path: Chain

    def __str__(self) -> str:
        return ".".join([self.module, *self.path])


def script_texts() -> list[Text]:
    """The script's file, its `-c` argument, or the cells that IPython has run."""
    scope = script_globals()
    if "_ih" in scope:
        sources = list(scope["_ih"])
    elif sys.argv[:1] == ["-c"]:
        sources = [word for flag, word in pairwise(sys.orig_argv) if flag == "-c"][:1]
    else:
        sources = ["".join(linecache.getlines(str(scope.get("__file__"))))]
    return [Text(parse_source(source), scope) for source in sources]


_Callees = Callable[[Text, CallSite], list[tuple[Text, Body]]]


class Writes:
    """It reads source, so a write that it finds may never have happened.

    Each global that it returns maps to True if it is assigned to, and to False if changed in place.
    """

    def __init__(self, modules: dict[str, Text]) -> None:
        self._modules = modules
        self.made_at: dict[int, GlobalPath] = {}
        """Where each object was made, by its address."""
        for module, (parsed, scope, _) in modules.items():
            for name, thing in list(scope.items()):
                if type(thing) not in ATOMS and name not in parsed.imports:
                    self.made_at.setdefault(id(thing), GlobalPath(module, (name,)))

    def by_script(self) -> dict[GlobalPath, bool]:
        """What its top level writes to, and its running functions, which a library may call."""
        running = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        return self._near(script_texts(), {TOP_LEVEL, *running})

    def by_import_of(self, module: str) -> dict[GlobalPath, bool]:
        """What it writes to in other packages, and the constants that it assigns in its own."""
        text, package = self._modules[module], package_of(module)
        found = self._near([text], {TOP_LEVEL})
        chains = text.parsed.bodies[TOP_LEVEL].assigned
        direct = {target for one in chains for target, _ in self._targets(text, one, True)}
        return {
            target: how
            for target, how in found.items()
            if package_of(target.module) != package
            or (target.module != module and target in direct and self._is_constant(target))
        }

    def within(self, package: str) -> set[GlobalPath]:
        """All that importing its modules may write to. Calls are followed by their names alone."""
        texts = [text for name, text in self._modules.items() if package_of(name) == package]
        bodies = _by_name(texts)
        calls = [call for _, body in bodies[TOP_LEVEL] for call in body.calls]
        passed = {chain[-1] for call in calls for chain in call.arguments if chain}
        first = [one for name in {TOP_LEVEL, *passed} for one in bodies[name]]
        return set(self._follow(first, lambda _, call: bodies[call.name]))

    def _is_constant(self, target: GlobalPath) -> bool:
        return type(self._modules[target.module].scope.get(target.path[0])) in ATOMS

    def _near(self, texts: list[Text], names: set[str]) -> dict[GlobalPath, bool]:
        """What these functions write to, with those of the modules that they call directly."""
        bodies = _by_name(texts)

        def callees(text: Text, call: CallSite) -> list[tuple[Text, Body]]:
            if text.scope is texts[0].scope:
                return self._resolved(text, call) or bodies[call.name]
            return [(text, body)] if (body := text.parsed.bodies.get(call.name)) else []

        return self._follow([one for name in names for one in bodies[name]], callees)

    def _resolved(self, text: Text, call: CallSite) -> list[tuple[Text, Body]]:
        """The function, class or method of a user's module that it calls."""
        for scope, name, rest in _lookups(text, (*call.receiver, call.name)):
            thing: Any = scope.get(name)
            kind = thing if issubclass(type(thing), type) else type(thing)
            for one in kind.__mro__ if rest else [thing]:
                is_definition = issubclass(type(one), DEFINITIONS)
                defining = self._modules.get(one.__module__) if is_definition else None
                if defining and (
                    body := defining.parsed.bodies.get(
                        rest[-1] if rest else getattr(one, "__name__", "?")
                    )
                ):
                    return [(defining, body)]
        return []

    def _follow(self, bodies: list[tuple[Text, Body]], callees: _Callees) -> dict[GlobalPath, bool]:
        found: dict[GlobalPath, bool] = {}
        reached = {id(body) for _, body in bodies}
        for text, body in bodies:  # It grows.
            chains = [(one, True) for one in body.assigned] + [(one, False) for one in body.changed]
            for call in body.calls:
                called = callees(text, call)
                chains += [(one, False) for one in _changed_by(call, [one for _, one in called])]
                bodies += [one for one in called if id(one[1]) not in reached]
                reached.update(id(one) for _, one in called)
            for chain, is_assigned in chains:
                for target, is_whole in self._targets(text, chain, is_assigned):
                    found[target] = found.get(target, False) or (is_assigned and is_whole)
        return found

    def _targets(
        self, text: Text, chain: Chain, is_assigned: bool
    ) -> Iterable[tuple[GlobalPath, bool]]:
        """The globals that a write to the chain changes, each with whether the chain ends there."""
        for scope, name, rest in _lookups(text, chain):
            thing, target = scope.get(name), GlobalPath(str(scope.get("__name__")), (name,))
            if issubclass(type(thing), ModuleType) and not is_assigned:
                target = GlobalPath(object.__getattribute__(thing, "__name__"), ANY_GLOBAL)
            elif rest or not is_assigned:
                target = self.made_at.get(id(thing), target)
                if issubclass(type(thing), type) and rest:
                    target = GlobalPath(target.module, (*target.path, rest.pop(0)))
            if target.module in self._modules:
                yield target, not rest


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _by_name(texts: list[Text]) -> dict[str, list[tuple[Text, Body]]]:
    bodies = defaultdict(list)
    for text in texts:
        for name, body in text.parsed.bodies.items():
            bodies[name].append((text, body))
    return bodies


def _changed_by(call: CallSite, callees: list[Body]) -> Iterator[Chain]:
    name, receiver, arguments = call
    if receiver and (name in _CHANGE_SELF or any(one.changes_self for one in callees)):
        yield receiver
    if name in _CHANGE_ARGUMENTS or any(one.changes_arguments for one in callees):
        yield from filter(None, arguments[:1] if name in _CHANGE_ARGUMENTS else arguments)


def _lookups(text: Text, chain: Chain) -> Iterator[tuple[dict[str, Any], str, list[str]]]:
    """Follows it through modules, to a scope, a name there, and the attributes that remain."""
    for scope, (name, *rest) in _roots(text, chain):
        while rest and issubclass(type(scope.get(name)), ModuleType):
            scope, name = object.__getattribute__(scope[name], "__dict__"), rest.pop(0)
        yield scope, name, rest


def _roots(text: Text, chain: Chain) -> Iterator[tuple[dict[str, Any], Chain]]:
    """A function may import the name for itself."""
    if chain[0] in text.scope or chain[0] not in text.parsed.imports:
        yield text.scope, chain
        return
    for origin in text.parsed.imports[chain[0]]:
        with suppress(ImportError):
            absolute = resolve_name(origin, text.scope.get("__package__"))
            yield sys.modules, (*absolute.split("."), *chain[1:])
