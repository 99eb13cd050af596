"""Constraint programming, with the CP-SAT solver of OR-Tools."""

from collections.abc import Iterator
from typing import NamedTuple

from ortools.sat.python import cp_model

from matrix.formats.plans import Problem, Task
from matrix.model.errors import InputError
from matrix.planning.moldable.schedule import IN_ORDER, Request, Schedule, lay_out, request

MAX_CHOICES = 10_000
"""Pairs of a task and a width."""

_TICKS = 10**8
"""In the window. The solver counts in integers."""
_WORKERS = 8
"""Strategies that take turns. Fixed, so that the number of cores does not change the result."""


class _Choice(NamedTuple):
    request: Request
    is_taken: cp_model.IntVar
    start: cp_model.IntVar


def check_size(problem: Problem) -> None:
    if (choices := sum(len(task.widths) for task in problem.tasks)) > MAX_CHOICES:
        raise InputError(
            f"the tasks have {choices:,} possible widths in all, and --method exact takes "
            f"{MAX_CHOICES:,}. Use --method anneal, or lower max_cores."
        )


class Solver(cp_model.CpSolverSolutionCallback):
    """One thread calls `solve`, while another may read `best` and call `stop`."""

    def __init__(self, best: Schedule, seed: int) -> None:
        super().__init__()
        self.best = best
        problem = self._problem = best.problem
        self._model = cp_model.CpModel()
        self._choices = [choice for task in problem.tasks for choice in self._widths(task)]
        self._constrain()
        self._solver = cp_model.CpSolver()
        parameters = self._solver.parameters
        parameters.random_seed = seed
        parameters.num_workers = _WORKERS
        parameters.interleave_search = True
        parameters.catch_sigint_signal = False

    def solve(self) -> None:
        if self.best.is_optimal:
            return
        status = self._solver.solve(self._model, self)
        assert status not in (cp_model.MODEL_INVALID, cp_model.INFEASIBLE), status
        if status != cp_model.OPTIMAL:
            return
        # The model's optimum is a bound, which the schedule may have missed by rounding.
        work = sum(self._ticks(slot.request.task.serial_s) for slot in self.best.slots)
        self.best = self.best._replace(is_optimal=work >= self._solver.objective_value)

    def stop(self) -> None:
        """It has no effect until the search has begun, so repeat it until `solve` returns."""
        self._solver.stop_search()

    def on_solution_callback(self) -> None:
        """Only the order and the widths are taken, so rounding cannot make a schedule invalid."""
        taken = [choice for choice in self._choices if self.value(choice.is_taken)]
        taken.sort(key=lambda choice: self.value(choice.start))
        requests = {choice.request.task: choice.request for choice in taken}
        for task in self._problem.tasks:
            requests.setdefault(task, request(task, task.widths[0]))
        if (found := lay_out(self._problem, requests.values(), IN_ORDER)).loss < self.best.loss:
            self.best = found
        if self.best.is_optimal:
            self.stop_search()

    def _ticks(self, seconds: float) -> int:
        """Rounded down, so that the model admits every valid schedule."""
        return int(seconds / self._problem.window_s * _TICKS)

    def _widths(self, task: Task) -> Iterator[_Choice]:
        flags = [self._model.new_bool_var("") for _ in task.widths]
        self._model.add_at_most_one(flags)
        for cores, is_taken in zip(task.widths, flags, strict=True):
            start = self._model.new_int_var(0, _TICKS - self._ticks(task.run_s(cores)), "")
            yield _Choice(request(task, cores), is_taken, start)

    def _constrain(self) -> None:
        model, cores = self._model, self._problem.cores
        intervals, areas, works = [], [], []
        for wanted, is_taken, start in self._choices:
            ticks = self._ticks(wanted.run_s)
            intervals.append(model.new_optional_fixed_size_interval_var(start, ticks, is_taken, ""))
            areas.append(ticks * wanted.cores * is_taken)
            works.append(self._ticks(wanted.task.serial_s) * is_taken)
        model.add_cumulative(intervals, [one.request.cores for one in self._choices], cores)
        # Implied, but it gives the solver its bound.
        model.add(sum(areas) <= cores * _TICKS)
        model.maximize(sum(works))
        slots = {(slot.request.task, slot.cores): slot for slot in self.best.slots}
        for wanted, is_taken, start in self._choices:
            slot = slots.get((wanted.task, wanted.cores))
            model.add_hint(is_taken, slot is not None)
            model.add_hint(start, self._ticks(slot.start_s) if slot else 0)
