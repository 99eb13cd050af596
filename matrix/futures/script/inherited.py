"""What workers have of the submitting program, which may have changed since they were given it."""

from typing import Any

NOT_SENT = object()
"""Stands for a value that workers make for themselves, as the program's could not be sent."""


class Inherited:
    """An identity is computed from this, so that it has the values that its call will see."""

    def __init__(self) -> None:
        self.version = object()
        """Another one after every change."""
        self.environment: dict[bytes, bytes] | None = None
        self.edited: dict[str, bytes] = {}
        """The sources that workers run, of the modules that the program has in another version."""
        self.assigned: dict[str, dict[tuple[str, ...], object]] = {}
        """By module and path: copies of the values that travel with the sources."""
        self.script: dict[str, object] = {}
        """Copies of the script's globals that those use. A call may bring newer ones."""
        self._attributes: dict[int, tuple[object, dict[str, Any]]] = {}

    def begin(self, environment: dict[bytes, bytes]) -> None:
        self.environment, self.assigned, self.script, self._attributes = environment, {}, {}, {}
        self.version = object()

    def keep(self, owner: object, attributes: dict[str, Any]) -> None:
        """`owner` is a class, or the dictionary of a module."""
        self._attributes[id(owner)] = owner, attributes
        self.version = object()

    def attributes_of(self, owner: object) -> dict[str, Any] | None:
        return self._attributes.get(id(owner), (None, None))[1]
