"""Tells whether anybody else can reach an object, by counting the references to it."""

import operator
import sys
import weakref
from collections.abc import Callable, Sequence


def _references(things: Sequence[object], at: int) -> tuple[int, ...]:
    """Strong and weak. No bytecode runs between the two counts, so no other thread does."""
    counters = sys.getrefcount, weakref.getweakrefcount
    return tuple(map(operator.call, counters, [things[at]] * 2))


_IN_A_LIST = _references([object()], 0)[0]
"""What this interpreter counts for an object that only a list refers to."""
_has_gil: Callable[[], bool] = getattr(sys, "_is_gil_enabled", lambda: True)


def has_only(known: int, things: Sequence[object], at: int) -> bool:
    """Whether `things[at]` has just so many references besides that list's. In doubt, False."""
    return _has_gil() and _references(things, at) == (_IN_A_LIST + known, 0)
