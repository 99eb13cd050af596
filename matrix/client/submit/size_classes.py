"""Lets tasks share a spec although they differ in their memory or timeout.

Each spec costs every node a request and a run queue. So once a job has asked for many sizes, those
that are close form a *class*, which is scheduled by its largest. A task keeps its own as `Limits`.
"""

import math
from collections.abc import Callable, Hashable
from typing import TypeVar

from matrix.client.submit.submission import NamedSpec
from matrix.model.errors import InputError
from matrix.model.job import Limits

N = TypeVar("N", int, float)

EXACT_SIZES = 32
"""So many different sizes of memory, and of timeout, are scheduled just as they were asked for."""
STEPS = 8
"""Classes between two powers of two. A task reserves less than an eighth more than it asked for."""
MAX_JOB_SPECS = 10_000
"""Each spec is stored with a copy of the submitter's environment."""


class SizeClasses:
    def __init__(self) -> None:
        self._memories: set[int] = set()
        self._timeouts: set[float] = set()

    def of(self, own: Limits) -> Limits:
        """The upper end of the class, which is `own` itself if that is scheduled exactly."""
        memory, timeout = own.memory_bytes, own.timeout_s
        return Limits(
            memory and _class_of(memory, self._memories),
            timeout and _class_of(timeout, self._timeouts),
        )


def _class_of(size: N, exact: set[N]) -> N:
    if len(exact) < EXACT_SIZES:
        exact.add(size)
    if size in exact:
        return size
    step = 2.0 ** math.floor(math.log2(size)) / STEPS
    return type(size)(math.ceil(size / step) * step)


class SpecTable:
    """The specs of a job whose tasks are all known before it is submitted.

    A class's spec asks for no more than its largest task, so it fits wherever all of them do.
    """

    def __init__(self) -> None:
        self.specs: list[NamedSpec] = []
        self._classes = SizeClasses()
        self._ids: dict[tuple[Hashable, Limits], int] = {}
        self._largest: list[Limits] = []

    def add(
        self, key: Hashable, own: Limits, make: Callable[[], NamedSpec]
    ) -> tuple[int, Limits | None]:
        """Returns a task's spec id, and its limits if it needs them.

        `make` gives its spec. Those of tasks with equal keys differ at most in their limits.
        """
        upper = self._classes.of(own)
        spec_id = self._ids.setdefault((key, upper), len(self.specs))
        if spec_id == len(self.specs):
            if spec_id == MAX_JOB_SPECS:
                raise InputError(f"a job has at most {MAX_JOB_SPECS:,} different sets of options.")
            self.specs.append(make())
            self._largest.append(own)
        elif own != self._largest[spec_id]:
            self._enlarge(spec_id, own, make)
        return spec_id, None if own == upper else own

    def _enlarge(self, spec_id: int, own: Limits, make: Callable[[], NamedSpec]) -> None:
        largest = _larger(own, self._largest[spec_id])
        if largest != self._largest[spec_id]:
            spec = largest.applied_to(self.specs[spec_id].spec)
            self.specs[spec_id], self._largest[spec_id] = NamedSpec(spec, make().task), largest


def _larger(one: Limits, other: Limits) -> Limits:
    return Limits(
        one.memory_bytes and max(one.memory_bytes, other.memory_bytes or 0),
        one.timeout_s and max(one.timeout_s, other.timeout_s or 0),
    )
