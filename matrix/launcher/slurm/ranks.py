"""Adopting the ranks of a task's Slurm steps, and giving each its part of the task's slot."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from matrix.launcher.errors import LaunchError, start_error
from matrix.launcher.mpi import guards
from matrix.launcher.process import tree
from matrix.launcher.process.environment import thread_variables
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.gpus import gpu_variables
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.process.tree import ProcessIdentity
from matrix.launcher.slurm import element
from matrix.launcher.slurm.placement import StepResources, part
from matrix.launcher.slurm.variables import Changes

T = TypeVar("T")


@dataclass
class _LocalStep:
    """What one step has of an execution's slot."""

    cpu_ids: list[int]
    gpu_ids: list[str]
    awaited: int
    """Its ranks that have yet to report."""
    ranks: list[ProcessIdentity] = field(default_factory=list)

    def is_running(self) -> bool:
        return self.awaited > 0 or any(map(tree.is_alive, self.ranks))


class StepRanks:
    def __init__(self, node: bytes, supervisor: Supervisor) -> None:
        self._node, self._supervisor = node, supervisor
        self._steps: dict[tuple[Execution, bytes], _LocalStep] = {}
        """By execution and Slurm's step id."""

    def admit(
        self,
        execution: Execution | None,
        rank: ProcessIdentity | None,
        place: int,
        count: int,
        seen: Mapping[bytes, bytes],
    ) -> Changes:
        """Adopt and pin a rank, and return the changes to its environment.

        The rank is number `place` of the step's `count` on this piece. `seen` has its variables.
        """
        if execution is None or rank is None or execution.state is not ExecutionState.RUNNING:
            raise LaunchError("the task that started this step has ended")
        self._supervisor.adopt(execution, rank)
        wanted = StepResources.read(seen[b"SLURM_MATRIX_PORTION"])
        step = self._step(execution, seen[b"SLURM_STEP_ID"], wanted, count)
        step.awaited -= 1
        step.ranks.append(rank)
        try:
            # Slurm binds the first rank of every step to the same CPU, so even unpinned ones move.
            tree.pin([rank.pid], part(step.cpu_ids, place, count) or os.sched_getaffinity(0))
        except OSError as error:
            raise start_error(error, "pin a rank of", b"srun") from error
        cores = wanted.cpus_per_rank or execution.slot.cores // count or 1
        changes: Changes = dict.fromkeys((b"SLURM_HOSTFILE", b"SLURM_TASK_PROLOG"))
        changes[b"MATRIX_NODE"] = self._node
        changes[b"MATRIX_CPUS"] = changes[b"SLURM_CPUS_PER_TASK"] = b"%d" % cores
        # A script may have chosen the very number that we did, so only -c raises it.
        threads = seen[b"MATRIX_DEFAULT_THREADS"]
        if threads.isdigit() and threads == seen[b"OMP_NUM_THREADS"]:
            changes |= thread_variables(wanted.cpus_per_rank or min(cores, int(threads)))
        if gpus := step.gpu_ids:
            changes |= gpu_variables(part(gpus, place, count) if wanted.splits_gpus else gpus)
        if seen[b"SLURM_NTASKS"] != b"1":
            has_pmi, has_pmix = bool(seen[b"PMI_FD"]), bool(seen[b"PMIX_RANK"])
            changes |= guards.for_step(has_pmi=has_pmi, has_pmix=has_pmix)
        if script := execution.spec.script:
            node, has_own_cpus = seen[b"SLURM_NODEID"], bool(wanted.cpus_per_rank)
            changes |= element.rank_variables(execution, script, node, has_own_cpus=has_own_cpus)
        return changes

    def _step(
        self, execution: Execution, step_id: bytes, wanted: StepResources, count: int
    ) -> _LocalStep:
        """A step that asks for part of the slot gets what the task's other steps use least."""
        if (execution, step_id) not in self._steps:
            self._steps = {
                key: step
                for key, step in self._steps.items()
                if key[0].attempt.id in self._supervisor.executions and step.is_running()
            }
            others = [step for (owner, _), step in self._steps.items() if owner is execution]
            cpus = wanted.cpus_per_rank * count
            gpus = wanted.gpus_per_rank * count or wanted.gpus_per_node
            self._steps[execution, step_id] = _LocalStep(
                _least_used(execution.slot.cpu_ids, cpus, (step.cpu_ids for step in others)),
                _least_used(execution.slot.gpu_ids, gpus, (step.gpu_ids for step in others)),
                count,
            )
        return self._steps[execution, step_id]


def _least_used(ids: Sequence[T], count: int, taken: Iterable[Iterable[T]]) -> list[T]:
    """The `count` ids that are taken least often, or all the ids if `count` is 0."""
    users = Counter(chain.from_iterable(taken))
    return sorted(ids, key=users.__getitem__)[:count] if count else list(ids)
