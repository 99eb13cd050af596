"""What a source file binds, writes to and calls, as far as its text tells."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

Chain = tuple[str, ...]
"""A name and the attributes that are taken from it, such as `config.PARAMS`."""

TOP_LEVEL = ""
ANY_GLOBAL = ("__dict__",)
_SPECIAL = {"__new__", "__init__", "__post_init__", "__init_subclass__", "__set_name__"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
_Definition = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


class CallSite(NamedTuple):
    name: str
    receiver: Chain
    arguments: list[Chain]


@dataclass(slots=True)
class Body:
    """What the top level does to globals, or what all the functions of one name do."""

    assigned: set[Chain] = field(default_factory=set)
    changed: set[Chain] = field(default_factory=set)
    """In place."""
    calls: list[CallSite] = field(default_factory=list)
    changes_self: bool = False
    changes_arguments: bool = False


class _LocalNames:
    """Tells one function's local names from globals."""

    def __init__(self, function: _Definition, nodes: list[ast.AST]) -> None:
        self.declared = {name for one in nodes if isinstance(one, ast.Global) for name in one.names}
        self._parameters: set[str] = set()
        self._locals: dict[str, Chain] = {}
        """Each with the chain that it is another name for, if any."""
        if not isinstance(function, ast.Module):
            self._parameters = {a.arg for a in ast.walk(function.args) if isinstance(a, ast.arg)}
            stored = {one.id for one in nodes if isinstance(one, ast.Name) and _is_written(one)}
            self._locals = dict.fromkeys((self._parameters | stored) - self.declared, ())
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if name in self._locals:
                    self._locals[name] = self.outside(_chain(value)[0]) or self._locals[name]

    def outside(self, chain: Chain) -> Chain:
        """The same chain from a global, or an empty one."""
        if not chain or (start := self._locals.get(chain[0])) is None:
            return chain
        return start and (*start, *chain[1:])

    def note_change(self, chain: Chain, body: Body) -> None:
        if chain and chain[0] in self._parameters:
            body.changes_self |= chain[0] == "self"
            body.changes_arguments |= chain[0] != "self"


class ParsedSource:
    def __init__(self, text: bytes | str) -> None:
        self.bindings: dict[Chain, list[ast.expr | None]] = defaultdict(list)
        """What each global, class attribute and `__defaults__` is given. None is no expression."""
        self.imports: dict[str, list[str]] = defaultdict(list)
        """What each imported name stands for, with leading dots if it is relative."""
        self.bodies: dict[str, Body] = defaultdict(Body)
        try:
            tree = ast.parse(text)
            self._bind(tree.body, ())
            self._add_body(tree)
        except (SyntaxError, ValueError, RecursionError):
            self.bindings.clear()

    def _bind(self, nodes: list[ast.stmt], outer: Chain) -> None:
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if value is not None:
                        self.bindings[*outer, name].append(value)
                case ast.ClassDef(name):
                    self.bindings[*outer, name].append(None)
                    self._bind(node.body, (*outer, name))
                case ast.FunctionDef(name, args) | ast.AsyncFunctionDef(name, args):
                    self.bindings[*outer, name].append(None)
                    if args.defaults:
                        self.bindings[*outer, name, "__defaults__"] += [None, *args.defaults]
                    if any(args.kw_defaults):
                        self.bindings[*outer, name, "__kwdefaults__"] += [None, *args.kw_defaults]
                case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()])):
                    self._bind(node.orelse, outer)
                case _:
                    inner = list(_walk(node))
                    used = [one for one in inner if isinstance(one, ast.Name | ast.Attribute)]
                    for name, origin in filter(None, map(_bound_by, inner)):
                        self.bindings[*outer, name] += [None, ast.Name(origin), *used]

    def _add_body(self, function: _Definition, name: str = TOP_LEVEL) -> None:
        nodes = [one for line in function.body for one in _walk(line)]
        body = self.bodies[name]
        special: dict[ast.AST, str] = {}
        names = _LocalNames(function, nodes)
        body.assigned |= {(one,) for one in names.declared}
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and _is_written(node):
                chain, is_whole = _chain(node)
                names.note_change(chain, body)
                if chain := names.outside(chain):
                    (body.assigned if is_whole else body.changed).add(chain)
            elif isinstance(node, ast.Call):
                given = [*node.args, *(one.value for one in node.keywords)]
                called, receiver, arguments = _call(node.func, given)
                if called == "setattr" and arguments:
                    names.note_change(arguments[0], body)
                outside = [*map(names.outside, arguments)]
                body.calls.append(CallSite(called, names.outside(receiver), outside))
            elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                body.calls += [_call(decorator, []) for decorator in node.decorator_list]
                if isinstance(node, ast.ClassDef):
                    bases = [_call(one, []) for one in _bases_of(node)]
                    body.calls += bases
                    self.bodies[node.name].calls += bases
                    special |= {one: node.name for one in node.body if _is_special(one)}
                else:
                    self._add_body(node, special.get(node, node.name))
                    self.bodies[special.get(node, node.name)].changes_self &= node not in special
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node)

    def _add_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            origin = alias.name if alias.asname else alias.name.partition(".")[0]
            name = alias.asname or origin
            if isinstance(node, ast.ImportFrom):
                origin = "." * node.level + ".".join(filter(None, [node.module, origin]))
            self.imports[name].append(origin)


parse_source = lru_cache(maxsize=4096)(ParsedSource)


def names_mentioned(expressions: list[ast.expr | None]) -> set[str]:
    nodes = [node for one in expressions if one for node in ast.walk(one)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """All that runs when this does, which the bodies of functions do not."""
    nodes = [node]
    for one in nodes:  # It grows.
        yield one
        if isinstance(one, _FUNCTIONS):
            nodes += one.decorator_list
        elif not isinstance(one, ast.Lambda):
            nodes += ast.iter_child_nodes(one)


def _bases_of(node: ast.ClassDef) -> list[ast.expr]:
    return [*node.bases, *(one.value for one in node.keywords)]


def _is_special(node: ast.stmt) -> bool:
    """Whether it is a method that runs when its class is called, or is derived from."""
    return isinstance(node, _FUNCTIONS) and node.name in _SPECIAL


def _is_written(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)


def _bound_by(node: ast.AST) -> tuple[str, str] | None:
    """The name that it binds, and the name that the value had."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()):
            return name, ""
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return name, ""
        case ast.alias(name, alias):
            return alias or name.partition(".")[0], name
    return None


def _chain(node: ast.expr) -> tuple[Chain, bool]:
    """The chain that an expression begins with, and whether that is all of it."""
    match node:
        case ast.Name(name):
            return (name,), True
        case ast.Attribute(value, name):
            chain, is_whole = _chain(value)
            return ((*chain, name), True) if is_whole else (chain, False)
        case ast.Subscript(value) | ast.Call(ast.Name("vars"), [value]):
            return _chain(value)[0], False
        case ast.Call(ast.Name("globals")):
            return ANY_GLOBAL, False
    return (), False


def _call(function: ast.expr, arguments: list[ast.expr]) -> CallSite:
    chains = [_chain(argument)[0] for argument in arguments]
    if isinstance(function, ast.Call):  # As a decorator with arguments is.
        return _call(function.func, [])
    if isinstance(function, ast.Attribute):
        return CallSite(function.attr, _chain(function.value)[0], chains)
    return CallSite(getattr(function, "id", "?"), (), chains)
