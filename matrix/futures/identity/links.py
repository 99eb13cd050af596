"""Links to the definitions in the user's program. Each definition is encoded on its own.

A definition's `provider` is the module that workers import it from. It is None if the definition is
shipped to them with the call.
"""

from dataclasses import dataclass
from types import CodeType
from typing import Any

Scope = dict[str, Any]


@dataclass(slots=True)
class BodyLink:
    """A function's code with the globals that it uses, which all its closures have in common."""

    code: CodeType
    scope: Scope
    provider: str | None

    def key(self) -> object:
        return id(self.code), id(self.scope), self.provider


@dataclass(slots=True)
class GlobalLink:
    name: str
    scope: Scope
    provider: str | None
    user: str
    """What uses it, for a message."""

    def key(self) -> object:
        return self.name, id(self.scope), self.provider


@dataclass(slots=True)
class ClassLink:
    kind: type
    provider: str | None

    def key(self) -> object:
        return id(self.kind), self.provider


@dataclass(slots=True)
class ScopeLink:
    """All the globals of a module."""

    scope: Scope
    provider: str | None

    def key(self) -> object:
        return id(self.scope), self.provider


@dataclass(slots=True)
class SourceLink:
    """A module as it is on disk, with the modules that it imports."""

    module: str
    provider = None

    def key(self) -> object:
        return self.module


AnyLink = BodyLink | GlobalLink | ClassLink | ScopeLink | SourceLink
