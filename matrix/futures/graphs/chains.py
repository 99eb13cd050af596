"""Fuses chains of tasks on a collection's partitions, as Dask does for its arrays and bags.

A dataframe's graph comes with several steps to a partition, and each would write all of it. The
price is that a node's loss repeats a whole chain. So `delayed` calls, whose keys are strings and
which may each take hours, stay tasks of their own.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from dask._task_spec import Task, TaskRef

from matrix.futures.graphs.calls import Graph


def fuse_chains(nodes: Graph, wanted: Iterable[Hashable]) -> None:
    """A chain takes the key of its last task."""
    readers = Counter(key for node in nodes.values() for key in node.dependencies)
    readers.update(wanted)
    before: dict[Hashable, Hashable] = {}
    for key, node in nodes.items():
        if isinstance(key, tuple) and isinstance(node, Task) and len(node.dependencies) == 1:
            [parent] = node.dependencies
            if (
                isinstance(parent, tuple)
                and isinstance(nodes[parent], Task)
                and readers[parent] == 1
            ):
                before[key] = parent
    inner = set(before.values())
    for last in [key for key in before if key not in inner]:
        steps, key = [nodes[last]], last
        while key in before:
            steps.append(nodes.pop(key := before[key]))
        keys = list(steps[-1].dependencies)
        nodes[last] = Task(last, _run, steps[::-1], keys, *map(TaskRef, keys))


def _run(steps: list[Any], keys: list[Hashable], *values: object) -> object:
    first, *rest = steps
    value = first(dict(zip(keys, values, strict=True)))
    for step in rest:
        value = step(dict.fromkeys(step.dependencies, value))
    return value
