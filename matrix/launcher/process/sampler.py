"""Measures tasks' memory on a thread, as the kernel may need seconds to count their pages."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution
from matrix.launcher.threads import Threads

Known = TypeVar("Known")
Found = TypeVar("Found")
Roots = list[list[int]]
"""For each execution, the processes from which all its others descend."""


class MemorySampler(NamedTuple):
    threads: Threads
    executions: Mapping[int, Execution]
    """The unfinished ones, by attempt."""
    roots_of: Callable[[list[Execution]], Roots]

    def run(
        self,
        executions: list[Execution],
        measure: Callable[[Roots, Known], Found],
        known: Known,
        then: Callable[[Found], None],
    ) -> None:
        """`measure` gets no execution, as only the loop may look at one."""
        self.threads.run(partial(measure, self.roots_of(executions), known), then)


def walk(pids: list[int], known_bytes: int) -> int:
    """Their memory, with shared pages counted once. A figure above `known_bytes` is confirmed."""
    used = sum(map(tree.proportional_bytes, pids))
    # A process that forks or exits during a walk has its shared pages counted twice.
    return min(used, sum(map(tree.proportional_bytes, pids))) if used > known_bytes else used
