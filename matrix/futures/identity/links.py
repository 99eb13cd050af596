"""The pieces of the user's program that a value can refer to. Each is encoded on its own.

`home` is the module that workers import the piece from, or None if it is shipped to them.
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
    home: str | None

    def key(self) -> object:
        return id(self.code), id(self.scope), self.home


@dataclass(slots=True)
class GlobalLink:
    name: str
    scope: Scope
    home: str | None
    user: str
    """What uses it, for a message."""

    def key(self) -> object:
        return self.name, id(self.scope), self.home


@dataclass(slots=True)
class ClassLink:
    kind: type
    home: str | None

    def key(self) -> object:
        return id(self.kind), self.home


@dataclass(slots=True)
class ScopeLink:
    """All the globals of a module."""

    scope: Scope
    home: str | None

    def key(self) -> object:
        return id(self.scope), self.home


@dataclass(slots=True)
class SourceLink:
    """A module as it is on disk, with the modules that it imports."""

    module: str
    home = None

    def key(self) -> object:
        return self.module


AnyLink = BodyLink | GlobalLink | ClassLink | ScopeLink | SourceLink
