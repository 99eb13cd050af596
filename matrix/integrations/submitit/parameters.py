"""submitit's parameters, and the options of `Client.submit` that they mean."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

from submitit import AutoExecutor
from submitit.helpers import CommandFunction, DelayedSubmission

CHECKPOINT_GRACE_S = 45
"""Within the 60 s by which nodes leave before their allocation ends."""

_LEAST = {"nodes": 1, "tasks_per_node": 0, "cpus_per_task": 1, "array_parallelism": 1, "retries": 0}


@dataclass(frozen=True, kw_only=True)
class Parameters:
    name: str | None = None
    timeout_min: float = 0
    mem_gb: float = 0
    nodes: int = 1
    tasks_per_node: int = 1
    cpus_per_task: int = 1
    gpus_per_node: float = 0
    stderr_to_stdout: bool = False
    array_parallelism: int | None = None
    setup: Sequence[str] = ()
    grace_s: float | None = None
    retries: int = 0
    queue: bool = False
    detach: bool = False

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Parameters":
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - known:
            raise ValueError(f"there is no parameter {min(unknown)}. There are: {', '.join(known)}")
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if wanted := _expected(name, value):
                raise ValueError(f"{name} must be {wanted}, not {value!r}")
        return cls(**given)

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.tasks_per_node)

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def options(self, calls: Sequence[DelayedSubmission], max_num_timeout: int) -> dict[str, Any]:
        checkpoints = any(map(is_checkpointable, calls))
        requeues = max_num_timeout if checkpoints and self.timeout_min else 0
        grace_s = CHECKPOINT_GRACE_S if checkpoints else None
        options = {
            "name": self.name,
            "kind": "+".join(sorted({_kind(call.function) for call in calls}))[:200],
            "cpus": self.cpus_per_task,
            "mem": math.ceil(self.mem_gb * 2**30 / self.ranks_per_node),
            "gpus": self.gpus_per_node,
            "timeout": self.timeout_min * 60 or None,
            "grace": grace_s if self.grace_s is None else self.grace_s,
            "retries": self.retries + requeues,
            "restartable": all(map(is_checkpointable, calls)),
            "jobs": self.array_parallelism,
            "queue": self.queue,
        }
        if self.ranks > 1:
            options |= {"ranks": self.ranks, "ranks_per_node": self.ranks_per_node}
            options["launch"] = "rank"
        return {name: value for name, value in options.items() if value is not None}


class OwnNames(set[str]):
    """The parameters that take the prefix `matrix_`.

    AutoExecutor gives a parameter with no prefix to the last executor that lists it. If we listed
    `array_parallelism` or `setup`, scripts that never choose MATRIX would lose them. So the names
    are members, but are listed in quotes, which serves for AutoExecutor's error messages.
    """

    def __init__(self) -> None:
        names = {field.name for field in fields(Parameters)}
        super().__init__(names - AutoExecutor._valid_parameters())

    def __iter__(self) -> Iterator[str]:
        return map(repr, sorted(super().__iter__()))


def is_checkpointable(call: DelayedSubmission) -> bool:
    return any(hasattr(call.function, name) for name in ("checkpoint", "__submitit_checkpoint__"))


def _expected(name: str, value: Any) -> str | None:
    """What the value should have been, if it is not."""
    if name == "name":
        return None if isinstance(value, str) else "a string"
    if name == "setup":
        are_lines = isinstance(value, Sequence) and all(isinstance(one, str) for one in value)
        return None if are_lines and not isinstance(value, str) else "a list of lines of bash"
    if name in ("stderr_to_stdout", "queue", "detach"):
        return None if isinstance(value, bool) else "True or False"
    if name in _LEAST:
        is_fit = isinstance(value, Integral) and int(value) >= _LEAST[name]
        return None if is_fit else f"a whole number from {_LEAST[name]}"
    return None if isinstance(value, Real) and 0 <= float(value) < math.inf else "a number from 0"


def _kind(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    if isinstance(function, CommandFunction) and function.command:
        return str(function.command[0]).rpartition("/")[2]
    return str(getattr(function, "__name__", type(function).__name__))
