"""The values that a module's source spells out, which tell whether a global has been changed."""

import argparse
import ast
import builtins
import collections
import contextlib
import dataclasses
import dis
import enum
import os
import pathlib
from collections.abc import Container
from types import ModuleType, SimpleNamespace
from typing import Any

from matrix.futures.script.parsing import Chain, ParsedSource, names_mentioned
from matrix.futures.wire import ATOMS

_CONTAINERS = dict, list, set, tuple, frozenset
_MAKERS = (
    *(*_CONTAINERS, int, float, str, range, pathlib.Path, SimpleNamespace, argparse.Namespace),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
)
_PLAIN = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.UnaryOp, ast.BinOp, ast.Call),
    *(ast.JoinedStr, ast.FormattedValue, ast.keyword, ast.operator, ast.unaryop, ast.Load),
)
_LOOSE = (*_PLAIN, ast.Subscript, ast.Compare, ast.cmpop, ast.BoolOp, ast.boolop, ast.IfExp)
_READERS = (
    *(os.environ, os.getenv, os.getcwd, os.cpu_count, bool, len, min, max),
    *(os.path.join, os.path.dirname, os.path.abspath, os.path.expanduser),
)
_READING_ATTRIBUTES = {"get", "parent", "parents", "resolve", "expanduser", "home", "cwd", "lower"}
_REACHING_OUT = "LOAD_GLOBAL", "IMPORT_NAME", "CALL", "CALL_KW", "CALL_FUNCTION_EX", "LOAD_DEREF"


def literals_of(
    parsed: ParsedSource, scope: dict[str, Any], unknown: set[Chain], *, is_loose: bool
) -> dict[Chain, Any]:
    """Evaluates them anew, except the `unknown`, which the module changes while it is imported.

    If `is_loose`, they include what is read from the environment or worked out from paths.
    """
    found: dict[Chain, Any] = {}
    constants = {"__file__": scope.get("__file__")} if is_loose else {}
    for path, (expression, *others) in parsed.bindings.items():
        if expression and not others and path not in unknown:
            *outer, name = path
            # In a class, a name may be that of another attribute.
            if outer and any(
                (*outer, one) in parsed.bindings for one in names_mentioned([expression])
            ):
                continue
            with contextlib.suppress(Exception):
                if _is_plain(expression, constants, scope, is_loose):
                    code = compile(ast.Expression(expression), "<literal>", "eval")
                    found[path] = value = eval(code, {}, collections.ChainMap(constants, scope))
                    if not outer and (type(value) in ATOMS or isinstance(value, pathlib.PurePath)):
                        constants[name] = value
    return found


def _is_plain(node: ast.AST, constants: Container[str], scope: Any, is_loose: bool) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        thing = _named(node, scope)
        if _is_maker(thing) or (is_loose and any(thing is one for one in _READERS)):
            return True
        if isinstance(node, ast.Name):
            return node.id in constants
        is_reading = is_loose and node.attr in _READING_ATTRIBUTES
        return is_reading and _is_plain(node.value, constants, scope, is_loose)
    return isinstance(node, _LOOSE if is_loose else _PLAIN) and all(
        _is_plain(one, constants, scope, is_loose) for one in ast.iter_child_nodes(node)
    )


def _named(node: ast.expr, scope: dict[str, Any]) -> object:
    if isinstance(node, ast.Name):
        return scope.get(node.id, vars(builtins).get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _named(node.value, scope)
        if isinstance(owner, enum.EnumType):
            return owner.__members__.get(node.attr)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType | type) else None
    return None


def _is_maker(thing: Any) -> bool:
    """Whether it is a constant, or a class whose instances hold only what they are given."""
    if isinstance(thing, enum.Enum) or any(thing is one for one in _MAKERS):
        return True
    if type(thing) is not type or thing is object or not _is_plain_class(thing):
        return False
    if (init := vars(thing).get("__init__")) is None:
        return thing.__bases__ == (object,)
    if dataclasses.is_dataclass(thing) and init.__code__.co_filename.startswith("<"):
        factories = [one.default_factory for one in dataclasses.fields(thing)]
        return all(one is dataclasses.MISSING or _is_maker(one) for one in factories)
    return not any(one.opname in _REACHING_OUT for one in dis.get_instructions(init))


def _is_plain_class(cls: type) -> bool:
    special = {"__new__", "__post_init__", "__del__", "__getattr__"}
    return all(special.isdisjoint(vars(base)) for base in cls.__mro__[:-1])


def is_same(one: Any, other: Any) -> bool:
    """Equal, and of the same types throughout. `one` is made of literals."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return is_same([*one.items()], [*other.items()])
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, SimpleNamespace | argparse.Namespace) or _is_plain_class(type(one)):
        return is_same(object.__getstate__(one), object.__getstate__(other))
    return repr(one) == repr(other) if type(one) is float else bool(one == other)
