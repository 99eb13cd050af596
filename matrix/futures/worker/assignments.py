"""Gives a module that a worker has imported the values that the program has put in its own."""

import contextlib
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from types import FunctionType
from typing import Any

from matrix.futures import current
from matrix.futures.wire import Assignment


class _Importing(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.postponed: list[Assignment] = []


class Assignments:
    def __init__(self) -> None:
        self.load: Callable[[bytes], Any] = pickle.loads
        self._importing = _Importing()

    @contextlib.contextmanager
    def after_import(self, assignments: Sequence[Assignment]) -> Iterator[None]:
        """A value may need a module that is half imported, and then waits until none is."""
        importing = self._importing
        importing.depth += 1
        try:
            yield
            for assignment in assignments:
                try:
                    self._make(assignment)
                except Exception:
                    importing.postponed.append(assignment)
        finally:
            importing.depth -= 1
        while importing.postponed and not importing.depth:
            assignment = importing.postponed.pop(0)
            try:
                self._make(assignment)
            except Exception as error:
                _give_up(assignment, error)

    def _make(self, assignment: Assignment) -> None:
        if (module := sys.modules.get(assignment.module)) is not None:
            *outer, name = assignment.path
            owner, value = reduce(getattr, outer, module), self.load(assignment.value)
            if not (assignment.is_in_place and _refill(vars(owner).get(name), value)):
                setattr(owner, name, value)


def _give_up(assignment: Assignment, error: Exception) -> None:
    """A durable call has the program's value in its identity, and must not run with another."""
    name = ".".join([assignment.module, *assignment.path])
    if current.spec and current.spec.python and current.spec.python.run:
        sys.modules.pop(assignment.module, None)  # Or the next call would find it imported.
        error.add_note(f"It is in {name}, which the program has set.")
        raise error
    from matrix.client.log import log

    message = "matrix: this worker has %s as its module makes it, as yours cannot be loaded: %r"
    log.warning(message, name, error)


def _refill(old: Any, new: Any) -> bool:
    """Defaults and other globals may hold the old object. False if it cannot take the contents."""
    kind = type(old)
    if old is new or kind is not type(new) or isinstance(old, type | FunctionType):
        return False
    if kind is list:
        old[:] = new
    elif kind in (dict, set) or (kind.__module__ == "collections" and isinstance(old, dict)):
        old.clear()
        old.update(new)
    elif kind.__module__ == "numpy" and hasattr(old, "flags") and old.flags.writeable:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        old[...] = new
    elif kind.__basicsize__ == _Plain.__basicsize__ and hasattr(old, "__dict__"):
        vars(old).clear()
        vars(old).update(vars(new))
    else:
        return False
    return True


class _Plain:
    """Its instances have no state but their `__dict__`."""
