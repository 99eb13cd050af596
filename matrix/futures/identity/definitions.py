"""Encodes what a link stands for: a function's body, a global, a class, a module or its source."""

import enum
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType

from matrix.futures.identity.bytecode import CodeSummary, hashed, plain, summarize
from matrix.futures.identity.callables import home_in, named
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.guards import ABSENT
from matrix.futures.identity.links import (
    AnyLink,
    BodyLink,
    ClassLink,
    GlobalLink,
    ScopeLink,
    SourceLink,
)
from matrix.futures.identity.modules import MAIN, library_version, locate, module_name
from matrix.futures.identity.unstable import Unstable

_SEE_ALL_GLOBALS = {"globals", "eval", "exec"}
_DERIVED = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__"),
    *("__slotnames__", "__abstractmethods__", "_abc_impl"),
    *("_member_map_", "_member_names_", "_value2member_map_"),
    *("_hashable_values_", "_unhashable_values_", "_unhashable_values_map_"),
    *("__pydantic_core_schema__", "__pydantic_serializer__", "__pydantic_validator__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__signature__"),
}
"""Attributes of a class that follow from its others, and hold caches, addresses or line numbers."""


def encode_link(encoder: Encoder, link: AnyLink) -> bytes:
    match link:
        case BodyLink():
            return _body(encoder, link)
        case GlobalLink():
            return _global(encoder, link)
        case ClassLink():
            return _class(encoder, link.kind)
        case ScopeLink():
            return _scope(encoder, link)
        case SourceLink():
            return _source(encoder, link.module)


def _body(encoder: Encoder, body: BodyLink) -> bytes:
    summary = summarize(body.code)
    if summary.computes_imports:
        raise Unstable(f"the module that {body.code.co_qualname} imports by a computed name")
    loads = [_load(encoder, body, *load) for load in summary.loads]
    imports = _imports(encoder, summary, body.scope.get("__package__"))
    return encoder.tagged(b"body", summary.digest, *loads, *imports)


def _load(encoder: Encoder, body: BodyLink, name: str, *attributes: str) -> bytes:
    """Follows `package.module.f` as far as it leads through the user's modules."""
    scope, home = body.scope, body.home
    value = encoder.guards.entry(scope, name)
    if value is ABSENT and name not in _SEE_ALL_GLOBALS:
        return encoder.tagged(b"builtin")
    if value is ABSENT or (name, *attributes) == ("sys", "modules"):
        return encoder.link(ScopeLink(scope, home))
    for attribute in attributes:
        if not isinstance(value, ModuleType) or library_version(module_name(value.__name__)):
            break
        inner = encoder.guards.entry(vars(value), attribute)
        if inner is ABSENT:
            break
        scope, home, name, value = vars(value), home_in(encoder, value), attribute, inner
    return encoder.link(GlobalLink(name, scope, home, body.code.co_qualname))


def _global(encoder: Encoder, link: GlobalLink) -> bytes:
    value = encoder.guards.entry(link.scope, link.name)
    try:
        return encoder.encode(module_name(value) if link.name == "__name__" else value)
    except Unstable as error:
        raise error.at(f"the global {link.name!r} of {link.user}") from None


def _scope(encoder: Encoder, link: ScopeLink) -> bytes:
    module = module_name(link.scope.get("__name__"))
    names = sorted(name for name in encoder.guards.items(link.scope) if _is_defined(name))
    values = [encoder.link(GlobalLink(name, link.scope, link.home, module)) for name in names]
    # What is not loaded yet, or is compiled, is not among the globals.
    source = b"" if module == MAIN else encoder.link(SourceLink(module))
    return encoder.tagged(b"scope", plain(names), *values, source)


def _is_defined(name: str) -> bool:
    """As opposed to being set by the interpreter, like `__file__`."""
    return name in ("__getattr__", "__version__") or not name.startswith("__")


def _class(encoder: Encoder, kind: type) -> bytes:
    bases = encoder.guards.attribute(kind, "__bases__")
    parts = [encoder.encode((module_name(kind.__module__), kind.__name__, type(kind), bases))]
    attributes = encoder.guards.copy(vars(kind))
    if issubclass(kind, enum.Enum):
        members = kind.__members__
        parts.append(encoder.mapping(b"", {name: each._value_ for name, each in members.items()}))
        attributes = {name: each for name, each in attributes.items() if name not in members}
    for name, value in sorted(attributes.items()):
        try:
            parts.append(_class_attribute(encoder, name, value))
        except Unstable as error:
            raise error.at(f"the attribute {name!r} of the class {kind.__name__}") from None
    return encoder.tagged(b"class", *parts)


def _class_attribute(encoder: Encoder, name: str, value: object) -> bytes:
    if name in _DERIVED or isinstance(value, GetSetDescriptorType | MemberDescriptorType):
        return b""
    if name == "__annotations__" and not value:  # Reading a class's annotations creates them.
        return b""
    is_metadata = name.startswith("_") and name.endswith("_") and not callable(value)
    return plain(name) + (encoder.settled([value]) if is_metadata else encoder.encode(value))


def _source(encoder: Encoder, module: str) -> bytes:
    """Not guarded: once a worker has imported the file, a change to it has no effect there."""
    spec = None if module == MAIN else locate(module)
    if spec is None or not spec.has_location or spec.origin is None:
        return encoder.tagged(b"no source")
    try:
        content = getattr(spec.loader, "get_data", _read)(spec.origin)
    except OSError as error:
        raise Unstable(f"the module {module}, which cannot be read: {error}") from None
    try:
        summary = summarize(compile(content, module, "exec", dont_inherit=True))
    except (SyntaxError, ValueError):  # Such as an extension module.
        return encoder.tagged(b"file", hashed(content))
    if summary.computes_imports:
        raise Unstable(f"the module that {module} imports by a computed name")
    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
    return encoder.tagged(b"source", summary.digest, *_imports(encoder, summary, package))


def _read(path: str) -> bytes:
    return Path(path).read_bytes()


def _imports(encoder: Encoder, summary: CodeSummary, package: str | None) -> list[bytes]:
    return [named(encoder, module, "") for module in _imported_modules(summary, package)]


def _imported_modules(summary: CodeSummary, package: str | None) -> Iterator[str]:
    for relative, names in summary.imports:
        try:
            module = resolve_name(relative, package)
        except ImportError:
            continue
        parts = module.split(".")
        yield from (".".join(parts[: length + 1]) for length in range(len(parts)))
        if not library_version(module):
            yield from (f"{module}.{name}" for name in names if locate(f"{module}.{name}"))
