"""Makes function calls of a graph's tasks, and pickles only once what many of them share."""

import operator
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef, Tuple
from dask.sizeof import sizeof

from matrix.futures.submit.serialize import FUNCTION_BYTES, PackedFunction, Packer
from matrix.futures.submit.tasks import SharedValue

Graph = dict[Hashable, Any]
"""Dask's nodes: tasks, aliases and data."""
Call = tuple[PackedFunction, tuple[object, ...], dict[str, object]]


class _Nested(Exception):
    """An argument is itself a task, which only a worker may run."""


class Calls:
    """It knows objects by their identity, so the tasks must outlive it."""

    def __init__(self, packer: Packer, tasks: Collection[Any]) -> None:
        self._packer = packer
        plain = [task for task in tasks if type(task) is Task]
        self._function_uses = Counter(id(task.func) for task in plain)
        self._functions: dict[int, PackedFunction] = {}
        self._argument_uses = Counter(
            id(one) for task in plain for one in (*task.args, *task.kwargs.values())
        )
        self._repeated: dict[int, object] = {}

    def data(self, value: object, uses: int) -> object:
        """What to pass for a value that so many calls take."""
        if uses == 1 or sizeof(value) < FUNCTION_BYTES:
            return value
        return SharedValue(self._packer, value)

    def of(self, task: Any, inputs: Mapping[Hashable, object]) -> Call:
        """`inputs` has a future, or data, for each of the task's dependencies.

        A task is taken apart if it can be, which is quicker, and lets workers keep its function.
        """
        if type(task) is Task:
            try:
                args = tuple([self._argument(one, inputs) for one in task.args])
                kwargs = {name: self._argument(one, inputs) for name, one in task.kwargs.items()}
            except _Nested:
                pass
            else:
                return self._function(task.func), args, kwargs
        return self._function(operator.call), (task, inputs), {}

    def _function(self, function: object) -> PackedFunction:
        if (packed := self._functions.get(id(function))) is None:
            packed = self._packer.function(function, self._function_uses[id(function)])
            self._functions[id(function)] = packed
        return packed

    def _argument(self, thing: Any, inputs: Mapping[Hashable, object]) -> object:
        if isinstance(thing, TaskRef):
            return inputs[thing.key]
        if isinstance(thing, Alias):
            return inputs[thing.target]
        if type(thing) in (List, Tuple):
            return thing.constructor([self._argument(one, inputs) for one in thing.args])
        if isinstance(thing, DataNode):
            return thing.value
        if isinstance(thing, GraphNode):
            raise _Nested
        if (uses := self._argument_uses[id(thing)]) < 2:
            return thing
        if id(thing) not in self._repeated:
            self._repeated[id(thing)] = self.data(thing, uses)
        return self._repeated[id(thing)]
