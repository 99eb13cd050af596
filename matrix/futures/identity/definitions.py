"""Encodes what a link stands for: a function's body, a global, a class, a module or its source."""

import enum
import os
from types import GetSetDescriptorType, MemberDescriptorType, ModuleType

from matrix.futures import namespace
from matrix.futures.identity.bytecode import CodeSummary, plain, summarize
from matrix.futures.identity.callables import provider_in
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.guards import ABSENT
from matrix.futures.identity.imports import code_and_imports, source
from matrix.futures.identity.links import (
    AnyLink,
    BodyLink,
    ClassLink,
    GlobalLink,
    Scope,
    ScopeLink,
    SourceLink,
)
from matrix.futures.identity.modules import MAIN, library_version, module_name
from matrix.futures.identity.unstable import Unstable
from matrix.futures.script.inherited import NOT_SENT

_SEE_ALL_GLOBALS = {"globals", "eval", "exec"}
_DERIVED = {
    *("__dict__", "__weakref__", "__module__", "__firstlineno__", "__static_attributes__"),
    *("__slotnames__", "__abstractmethods__", "_abc_impl"),
    *("_member_map_", "_member_names_", "_value2member_map_", "_inverted_", "_sort_order_"),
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
            return source(encoder, link.module) + _assigned(encoder, link.module)


def _assigned(encoder: Encoder, module: str) -> bytes:
    """What workers are given on top of the module's source."""
    assigned = encoder.inherited.assigned.get(module, {}) if encoder.inherited else {}
    encoder.provider = module
    return encoder.mapping(b"assigned", dict(sorted(assigned.items()))) if assigned else b""


def _body(encoder: Encoder, body: BodyLink) -> bytes:
    summary = summarize(body.code)
    loads = [_load(encoder, body, *load) for load in summary.loads]
    if _sees_all_globals(summary, body):
        loads.append(encoder.link(ScopeLink(body.scope, body.provider)))
    if summary.finds_classes:
        loads += _classes_in(encoder, body.scope, body.provider)
        loads += _classes_in(encoder, namespace.script_globals(), None)
    code = code_and_imports(encoder, summary, body.code.co_qualname, body.scope.get("__package__"))
    return encoder.tagged(b"body", code, *loads)


def _classes_in(encoder: Encoder, scope: Scope, provider: str | None) -> list[bytes]:
    entries = encoder.guards.copy(scope).items()
    names = sorted(name for name, value in entries if issubclass(type(value), type))
    return [encoder.link(GlobalLink(name, scope, provider, "its module")) for name in names]


def _sees_all_globals(summary: CodeSummary, body: BodyLink) -> bool:
    loads = set(summary.loads)
    if ("__name__",) in loads and any(load[:2] == ("sys", "modules") for load in loads):
        return True
    return any((name,) in loads and name not in body.scope for name in _SEE_ALL_GLOBALS)


def _load(encoder: Encoder, body: BodyLink, name: str, *attributes: str) -> bytes:
    """Follows `package.module.f` as far as it leads through the user's modules."""
    scope, provider = body.scope, body.provider
    for attribute in attributes:
        if not _is_users_module(scope.get(name)):
            break
        module = encoder.guards.entry(scope, name)
        if attribute not in vars(module):
            encoder.guards.entry(vars(module), attribute)
            break
        scope, provider, name = vars(module), provider_in(encoder, module), attribute
    return encoder.link(GlobalLink(name, scope, provider, body.code.co_qualname))


def _is_users_module(value: object) -> bool:
    return isinstance(value, ModuleType) and not library_version(module_name(value.__name__))


def _global(encoder: Encoder, link: GlobalLink) -> bytes:
    worker = namespace.of_worker
    if worker and link.scope is worker.names and link.name in worker.pinned:
        return encoder.tagged(b"set by the initializer")  # As it will be in any other worker.
    value = encoder.guards.entry(encoder.in_workers(link.scope) or link.scope, link.name)
    if value is ABSENT and isinstance(link.scope.get(link.name), ModuleType):
        value = encoder.guards.entry(link.scope, link.name)  # A submodule, imported since.
    if value is NOT_SENT:
        return encoder.link(SourceLink(module_name(link.scope["__name__"])))
    if value is ABSENT:
        return encoder.tagged(b"builtin or undefined")
    if type(value) is str and value.isidentifier():
        encoder.variables.add(value)
    encoder.reads_environment |= value is os.getenv
    if link.name == "__name__":
        value = module_name(value)
    if link.provider and encoder.inherited and link.scope is namespace.script_globals():
        value = value, encoder.inherited.script.get(link.name)  # A worker may have either.
    try:
        return encoder.encode(value)
    except Unstable as error:
        raise error.at(f"the global {link.name!r} of {link.user}") from None


def _scope(encoder: Encoder, link: ScopeLink) -> bytes:
    module = module_name(link.scope.get("__name__"))
    scope = encoder.in_workers(link.scope) or link.scope
    names = sorted(name for name in encoder.guards.items(scope) if _is_defined(name))
    values = [encoder.link(GlobalLink(name, link.scope, link.provider, module)) for name in names]
    # What is not loaded yet, or is compiled, is not among the globals.
    source = b"" if module == MAIN else encoder.link(SourceLink(module))
    return encoder.tagged(b"scope", plain(names), *values, source)


def _is_defined(name: str) -> bool:
    """As opposed to being set by the interpreter, like `__file__`."""
    return name in ("__getattr__", "__version__") or not name.startswith("__")


def _class(encoder: Encoder, kind: type) -> bytes:
    bases = encoder.guards.attribute(kind, "__bases__")
    parts = [encoder.encode((module_name(kind.__module__), kind.__name__, type(kind), bases))]
    attributes = _written_attributes(
        encoder.guards.copy(vars(kind)) | (encoder.in_workers(kind) or {})
    )
    if issubclass(kind, enum.Enum):
        parts += [_member(encoder, *entry) for entry in kind.__members__.items()]
        attributes = {name: attributes[name] for name in attributes.keys() - kind.__members__}
    for name, value in sorted(attributes.items()):
        try:
            parts.append(_class_attribute(encoder, name, value))
        except Unstable as error:
            raise error.at(f"the attribute {name!r} of the class {kind.__name__}") from None
    return encoder.tagged(b"class", *parts)


def _written_attributes(attributes: dict[str, object]) -> dict[str, object]:
    """Without those that Python or a library derives, and that may differ from run to run."""
    derived = set(_DERIVED)
    if not attributes.get("__annotations__"):  # Reading a class's annotations creates them.
        derived.add("__annotations__")
    if "__dataclass_fields__" in attributes:  # It shows the defaults, with their addresses.
        derived.add("__doc__")
    if "generated by attrs" in str(attributes.get("__hash__").__doc__):  # It has a string's hash.
        derived.add("__hash__")
    return {
        name: value
        for name, value in attributes.items()
        if name not in derived
        and not isinstance(value, GetSetDescriptorType | MemberDescriptorType)
    }


def _member(encoder: Encoder, name: str, member: enum.Enum) -> bytes:
    state = [item for item in encoder.guards.copy(vars(member)).items() if item[0] not in _DERIVED]
    return encoder.sequence(b"member", [name, *sorted(state)])


def _class_attribute(encoder: Encoder, name: str, value: object) -> bytes:
    is_metadata = name.startswith("_") and name.endswith("_") and not callable(value)
    return plain(name) + (encoder.settled([value]) if is_metadata else encoder.encode(value))
