"""What a code object does and what it uses, apart from where in which file it was written."""

import dis
import hashlib
import marshal
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from matrix.futures.namespace import FIND_CLASSES

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_IMPORTERS = {"import_module", "__import__"}
_ENVIRONMENT = {"environ", "getenv"}
_UNSHARED = 2
"""The last version of marshal whose output does not depend on interning or reference counts."""


class Import(NamedTuple):
    module: str
    """With a leading dot for each level of a relative import."""
    names: tuple[str, ...] = ()


class CodeSummary(NamedTuple):
    """Of a code object, and of the functions, classes and comprehensions written inside it."""

    digest: bytes
    loads: tuple[tuple[str, ...], ...]
    """Each global that it loads, followed by the attributes that it takes from it at once."""
    imports: tuple[Import, ...]
    computes_imports: bool
    """Whether it imports a module whose name is known only when it runs."""
    reads_environment: bool
    finds_classes: bool
    words: frozenset[str]
    """The string constants that could name a variable."""


def hashed(data: bytes | bytearray | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def plain(value: object) -> bytes:
    """Canonical bytes of numbers, strings, and lists or tuples of them. They delimit themselves."""
    return marshal.dumps(value, _UNSHARED)  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> CodeSummary:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [summarize(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    loads = [*_loads(steps), *(load for each in inner for load in each.loads)]
    imports = [*_imports(steps), *(found for each in inner for found in each.imports)]
    return CodeSummary(
        _digest(code, steps),
        tuple(dict.fromkeys(loads)),
        tuple(dict.fromkeys(filter(None, imports))),
        None in imports or any(each.computes_imports for each in inner),
        not _ENVIRONMENT.isdisjoint(code.co_names) or any(each.reads_environment for each in inner),
        not FIND_CLASSES.isdisjoint(code.co_names) or any(each.finds_classes for each in inner),
        frozenset(_words(code.co_consts)).union(*(each.words for each in inner)),
    )


def _words(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and constant.isidentifier():
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _words(constant)


def _digest(code: CodeType, steps: list[dis.Instruction]) -> bytes:
    operations = [(step.opname, _operand(code, step)) for step in steps]
    for at, step in enumerate(steps):
        if step.opname == "STORE_NAME" and step.argval == "__firstlineno__":
            operations[at - 1] = ("LOAD_CONST", None)  # Since 3.13, a class body notes its line.
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    first = code.co_consts[0] if code.co_consts else None
    docstring = first if isinstance(first, str) else None
    return hashed(plain((signature, names, docstring, operations, code.co_exceptiontable)))


def _operand(code: CodeType, step: dis.Instruction) -> object:
    if step.opcode in dis.hasconst:
        return _constant(code.co_consts[step.arg or 0])
    return step.arg


def _constant(value: object) -> bytes:
    if isinstance(value, CodeType):
        return b"code" + summarize(value).digest
    if isinstance(value, tuple):
        return plain(tuple(map(_constant, value)))
    if isinstance(value, frozenset):
        return plain(sorted(map(_constant, value)))
    if isinstance(value, slice):
        return b"slice" + _constant((value.start, value.stop, value.step))
    return plain(value)


def _loads(steps: list[dis.Instruction]) -> Iterator[tuple[str, ...]]:
    for at, step in enumerate(steps):
        if step.opname in _GLOBAL_LOADS:
            following = (steps[later] for later in range(at + 1, len(steps)))
            attributes = takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, following)
            yield step.argval, *(each.argval for each in attributes)


def _imports(steps: list[dis.Instruction]) -> Iterator[Import | None]:
    """None stands for an import of a computed name."""
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, names = steps[at - 2].argval, steps[at - 1].argval
            yield Import("." * level + step.argval, names or ())
        elif step.opname in _GLOBAL_LOADS | _ATTRIBUTE_LOADS and step.argval in _IMPORTERS:
            yield _literal_import(steps[at + 1 : at + 4])
        elif [each.argval for each in steps[at : at + 2]] == ["sys", "modules"]:
            yield from (Import(name) for name in _subscript(steps[at + 2 : at + 4]))


def _subscript(steps: list[dis.Instruction]) -> Iterator[str]:
    if [step.opname for step in steps] == ["LOAD_CONST", "BINARY_SUBSCR"]:
        yield str(steps[0].argval)


def _literal_import(steps: list[dis.Instruction]) -> Import | None:
    match [step for step in steps if step.opname != "PUSH_NULL"]:
        case [name, call, *_] if name.opname == "LOAD_CONST" and call.opname in ("PRECALL", "CALL"):
            return Import(str(name.argval))
    return None
