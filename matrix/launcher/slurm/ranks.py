"""Takes the ranks of a task's steps into its run, and gives them their part of its slot."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from matrix.launcher.errors import LaunchError, blame
from matrix.launcher.mpi import guards
from matrix.launcher.parts import Parts
from matrix.launcher.process import tree
from matrix.launcher.process.environment import thread_variables
from matrix.launcher.process.gpus import gpu_variables
from matrix.launcher.process.runs import Phase, Run
from matrix.launcher.process.tree import Identity
from matrix.launcher.slurm.placement import Portion
from matrix.launcher.slurm.variables import Changes

T = TypeVar("T")


@dataclass
class _LocalStep:
    """What one step has of a run's slot."""

    cpu_ids: list[int]
    gpu_ids: list[str]
    awaited: int
    """Its ranks that have yet to report."""
    ranks: list[Identity] = field(default_factory=list)

    def is_running(self) -> bool:
        return self.awaited > 0 or any(map(tree.is_alive, self.ranks))


class Ranks:
    def __init__(self, parts: Parts) -> None:
        self._node, self._supervisor = parts.site.node, parts.supervisor
        self._steps: dict[tuple[Run, bytes], _LocalStep] = {}
        """By Slurm's id."""

    def admit(
        self,
        run: Run | None,
        rank: Identity | None,
        place: int,
        count: int,
        seen: Mapping[bytes, bytes],
    ) -> Changes:
        """`place` is among the step's `count` ranks on this piece. `seen` has its variables."""
        if run is None or rank is None or run.phase is not Phase.RUNNING:
            raise LaunchError("the task that started this step has ended")
        self._supervisor.adopt(run, rank)
        portion = Portion.read(seen[b"SLURM_MATRIX_PORTION"])
        step = self._step(run, seen[b"SLURM_STEP_ID"], portion, count)
        step.awaited -= 1
        step.ranks.append(rank)
        try:
            # Slurm binds the first rank of every step to the same CPU, so even unpinned ones move.
            tree.pin([rank.pid], _part(step.cpu_ids, place, count) or os.sched_getaffinity(0))
        except OSError as error:
            raise blame(error, "pin a rank of", b"srun") from error
        cores = portion.cpus_per_rank or run.slot.cores // count or 1
        changes: Changes = dict.fromkeys((b"SLURM_HOSTFILE", b"SLURM_TASK_PROLOG"))
        changes[b"MATRIX_NODE"] = self._node
        changes[b"MATRIX_CPUS"] = changes[b"SLURM_CPUS_PER_TASK"] = b"%d" % cores
        # A script may have chosen the very number that we did, so only -c raises it.
        if (threads := seen[b"MATRIX_DEFAULT_THREADS"]).isdigit() and threads == seen[
            b"OMP_NUM_THREADS"
        ]:
            changes |= thread_variables(portion.cpus_per_rank or min(cores, int(threads)))
        if gpus := step.gpu_ids:
            changes |= gpu_variables(_part(gpus, place, count) if portion.splits_gpus else gpus)
        if seen[b"SLURM_NTASKS"] != b"1":
            has_pmi, has_pmix = bool(seen[b"PMI_FD"]), bool(seen[b"PMIX_RANK"])
            changes |= guards.for_step(has_pmi=has_pmi, has_pmix=has_pmix)
        return changes

    def _step(self, run: Run, step_id: bytes, portion: Portion, count: int) -> _LocalStep:
        """A step that asks for part of the slot gets what the task's other steps use least."""
        if (run, step_id) not in self._steps:
            self._steps = {
                key: step
                for key, step in self._steps.items()
                if key[0].attempt.id in self._supervisor.runs and step.is_running()
            }
            others = [step for (its_run, _), step in self._steps.items() if its_run is run]
            cpus = portion.cpus_per_rank * count
            gpus = portion.gpus_per_rank * count or portion.gpus_per_node
            self._steps[run, step_id] = _LocalStep(
                _least_used(run.slot.cpu_ids, cpus, (step.cpu_ids for step in others)),
                _least_used(run.slot.gpu_ids, gpus, (step.gpu_ids for step in others)),
                count,
            )
        return self._steps[run, step_id]


def _least_used(ids: Sequence[T], count: int, held: Iterable[Iterable[T]]) -> list[T]:
    """All of them, if `count` is 0."""
    users = Counter(chain.from_iterable(held))
    return sorted(ids, key=users.__getitem__)[:count] if count else list(ids)


def _part(ids: list[T], place: int, count: int) -> list[T]:
    """One of `count` equal parts. If there are too few for that, neighbours share one."""
    each = len(ids) // count
    first = place * each if each else place * len(ids) // count
    return ids[first : first + (each or 1)]
