"""Sees every simulated process start and end, and raises as soon as one breaks a promise."""

from collections import Counter, defaultdict
from collections.abc import Callable

from matrix.model.gpu_shares import WHOLE
from matrix.simulation.fabric.launcher import Behaviour, Process
from matrix.simulation.fabric.world import Violation, World

TaskId = tuple[int, int]
"""Job and index."""


class ProcessChecker:
    def __init__(self, world: World, behave: Callable[[Process], Behaviour]) -> None:
        self._world = world
        self._behave = behave
        self.running: list[Process] = []
        self.starts: Counter[TaskId] = Counter()
        self.succeeded: set[TaskId] = set()
        self.recorded: set[TaskId] = set()
        """Successes that a client has seen."""
        self.history: defaultdict[int, list[tuple[Process, float]]] = defaultdict(list)
        """By job: each process that has ended, and when."""
        self.changed_limits: set[int] = set()
        """The jobs whose --jobs has been updated, which `Steering` checks."""

    def on_start(self, process: Process) -> Behaviour:
        task = (process.job, process.attempt.index)
        self._world.note(f"task {task} starts on {process.node}")
        if task in self.recorded:
            raise Violation(f"task {task} ran again after its success was recorded")
        siblings = [other for other in self.running if other.job == process.job]
        for other in siblings:
            if other.attempt.index == task[1] and _attempt(other) != _attempt(process):
                raise Violation(f"task {task} runs on {other.node} and again on {process.node}")
        self._check_limit(process)
        self._check_slot(process)
        self.running.append(process)
        if process.attempt.rank_map is None or process.attempt.rank_map.here == 0:
            self.starts[task] += 1
        return self._behave(process)

    def on_resume(self, process: Process) -> None:
        self._world.note(f"task {process.job, process.attempt.index} goes on after waiting")
        self._check_limit(process)
        self._check_slot(process)

    def on_end(self, process: Process, *, succeeded: bool) -> None:
        self.running.remove(process)
        self.history[process.job].append((process, self._world.now))
        if succeeded:
            self.succeeded.add((process.job, process.attempt.index))

    def on_recorded(self, task: TaskId) -> None:
        self.recorded.add(task)

    def _check_limit(self, process: Process) -> None:
        limit = None if process.job in self.changed_limits else process.spec.max_running
        active = (one for one in self.running if one.job == process.job and not one.is_lent)
        if limit and len({one.attempt.index for one in (*active, process)}) > limit:
            raise Violation(f"job {process.job} runs more than {limit} tasks at once")

    def _check_slot(self, process: Process) -> None:
        """Simulated nodes always pin, so that each core has an identity to be checked."""
        slot, rank_map = process.slot, process.attempt.rank_map
        ranks = rank_map.pieces[rank_map.here].ranks if rank_map else 1
        if len(slot.cpu_ids) < ranks * process.spec.demand.cpus:
            raise Violation(f"a task of job {process.job} has too few cores on {process.node}")
        beside = [one for one in self.running if one is not process and one.node == process.node]
        if any(set(other.slot.cpu_ids) & set(slot.cpu_ids) for other in beside):
            raise Violation(f"{process.node} promised a core twice")
        if len(set(slot.gpu_ids)) != -(-process.spec.demand.per_node.gpu_parts // WHOLE):
            raise Violation(f"a task of job {process.job} has the wrong number of GPUs")
        for gpu in slot.gpu_ids:
            users = (one.spec.demand for one in (process, *beside) if gpu in one.slot.gpu_ids)
            if sum(min(demand.per_node.gpu_parts, WHOLE) for demand in users) > WHOLE:
                raise Violation(f"{process.node} runs tasks on more than the whole of GPU {gpu}")


def _attempt(process: Process) -> object:
    """Equal for the pieces of one attempt."""
    rank_map = process.attempt.rank_map
    return process if rank_map is None else (rank_map.port, process.attempt.number)
