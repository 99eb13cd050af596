"""Grants a call before its parents are recorded, to the node that ran them.

Nothing here is stored. Such a call stays WAITING in the table although it has a holder, so if that
node dies with the parents' results, the call is simply waiting for them again. Its home learns from
reconciliation which waiting calls have holders, and until then must assume that any may.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from matrix.home.assignment import nearest
from matrix.home.dependencies import WaitingTasks
from matrix.model.records import TaskRange


class PipelineStep(NamedTuple):
    grants: dict[str, dict[int, Counter[str]]]
    """By node and offset: the calls to grant, each with its input's bytes by node."""
    hurry: dict[str, list[int]]
    """By node: the parents that it should record now, as their dependants will run elsewhere."""


class PipelinedTasks:
    """Those of one chunk, as far as is known in one view."""

    def __init__(self, waiting: WaitingTasks, held: Iterable[TaskRange]) -> None:
        self._waiting = waiting
        self._dependants: dict[int, list[int]] = {}
        for offset, parents in waiting.unrecorded.items():
            for parent in parents:
                self._dependants.setdefault(parent, []).append(offset)
        self._finished: dict[int, tuple[str, int]] = {}
        """By offset: the node that holds a parent's result, and the size of its value file."""
        self._hurried: set[int] = set()
        self.granted = {offset for tasks in held for offset in range(tasks.start, tasks.stop)}
        """The offsets of tasks that have, or have had, a holder."""

    def on_finished(self, node: str, sizes: Mapping[int, int]) -> list[int]:
        """Returns the dependants, which `step` must look at."""
        self._finished |= {offset: (node, size) for offset, size in sizes.items()}
        return sorted({one for parent in sizes for one in self._dependants.get(parent, ())})

    def step(self, offsets: Iterable[int]) -> PipelineStep:
        """Decide on those of these waiting calls that lack only records of pipelined parents."""
        step = PipelineStep({}, {})
        for offset in offsets:
            if offset not in self.granted and self._waiting.is_held_up_only_by(
                offset, self._finished.keys()
            ):
                self._decide(offset, step)
        return step

    def _decide(self, offset: int, step: PipelineStep) -> None:
        parents = sorted(self._waiting.unrecorded[offset])
        bytes_on = Counter(self._waiting.input_bytes.get(offset, ()))
        for node, size in map(self._finished.__getitem__, parents):
            bytes_on[node] += size
        holders = [self._finished[parent][0] for parent in parents]
        target = nearest(bytes_on, preferred=holders)
        elsewhere = [
            (at, node) for at, node in zip(parents, holders, strict=True) if node != target
        ]
        if not elsewhere:
            self.granted.add(offset)
            step.grants.setdefault(target, {})[offset] = bytes_on
        for parent, node in elsewhere:
            if parent not in self._hurried:
                self._hurried.add(parent)
                step.hurry.setdefault(node, []).append(parent)
