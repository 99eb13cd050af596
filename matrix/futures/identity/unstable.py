"""What has no value that outlasts its process."""

import io
import threading

_OF_THIS_PROCESS = {
    "multiprocessing.connection._ConnectionBase",
    "multiprocessing.managers.BaseProxy",
    "multiprocessing.shared_memory.ShareableList",
    "multiprocessing.shared_memory.SharedMemory",
    "multiprocessing.synchronize.SemLock",
}
"""These can be pickled, but as the address of something that changes."""

STATELESS = {object, type(threading.Lock()), type(threading.RLock()), threading.local}
"""No result depends on how a module made one of these."""


class Unstable(Exception):
    """Something has no identity that another run could recognise. The text names it."""

    def __init__(self, what: str, cause: str = "") -> None:
        super().__init__(what)
        self.cause = cause or what
        """The innermost thing at fault."""

    @classmethod
    def of(cls, thing: object) -> "Unstable":
        kind = type(thing)
        if kind is object:
            return cls("a bare object()")
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        return cls(f"{'an' if name[0] in 'aeiou' else 'a'} {name}")

    def inside(self, thing: object) -> "Unstable":
        holder = f"an object of class {type(thing).__name__}"
        return Unstable(f"{holder}, in which there is {self.cause}", self.cause)

    def at(self, place: str) -> "Unstable":
        return Unstable(f"{place} ({self})", self.cause)


def is_handle(kind: type) -> bool:
    """Whether its instances stand for something outside them, even if they can be pickled."""
    names = (f"{base.__module__}.{base.__name__}" for base in kind.__mro__)
    return kind in (object, io.TextIOWrapper) or not _OF_THIS_PROCESS.isdisjoint(names)
