"""Constraint programming, with the CP-SAT solver of OR-Tools."""

from typing import NamedTuple

from ortools.sat.python import cp_model

from matrix.formats.plans import PlanTask, Problem
from matrix.model.errors import InputError
from matrix.planning.moldable.schedule import IN_ORDER, PlacedTask, Schedule, lay_out, request

MAX_CHOICES = 10_000
"""The most pairs of a task and a width that the solver is given."""

_TICKS = 10**8
"""The window's length in ticks, because the solver counts in integers."""


class _Variables(NamedTuple):
    task: PlanTask
    is_placed: cp_model.IntVar
    cores: cp_model.IntVar
    start: cp_model.IntVar
    interval: cp_model.IntervalVar
    area: cp_model.LinearExpr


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
        model = self._model = cp_model.CpModel()
        placements = {placement.request.task: placement for placement in best.placements}
        tasks = self._tasks = [self._add(task, placements.get(task)) for task in problem.tasks]
        intervals, widths = [one.interval for one in tasks], [one.cores for one in tasks]
        model.add_cumulative(intervals, widths, problem.cores)
        # The constraint above implies this one, but it gives the solver its bound.
        model.add(sum(one.area for one in tasks) <= problem.cores * _TICKS)
        model.maximize(sum(self._ticks(one.task.serial_s) * one.is_placed for one in tasks))
        self._solver = cp_model.CpSolver()
        self._solver.parameters.random_seed = seed
        # Several search threads would race, and the seed would no longer fix the search.
        self._solver.parameters.num_workers = 1
        self._solver.parameters.catch_sigint_signal = False

    def solve(self) -> None:
        if self.best.is_optimal:
            return
        status = self._solver.solve(self._model, self)
        assert status not in (cp_model.MODEL_INVALID, cp_model.INFEASIBLE), status
        # The model's optimum is a bound, which the schedule may have missed by rounding.
        work = sum(
            self._ticks(placement.request.task.serial_s) for placement in self.best.placements
        )
        if status == cp_model.OPTIMAL and work >= self._solver.objective_value:
            self.best = self.best._replace(is_optimal=True)

    def stop(self) -> None:
        """It has no effect until the search has begun, so repeat it until `solve` returns."""
        self._solver.stop_search()

    def on_solution_callback(self) -> None:
        """Only the order and the widths are taken, so rounding cannot make a schedule invalid."""
        order = sorted(
            self._tasks, key=lambda one: (-self.value(one.is_placed), self.value(one.start))
        )
        requests = [request(one.task, self.value(one.cores)) for one in order]
        if (found := lay_out(self._problem, requests, IN_ORDER)).loss < self.best.loss:
            self.best = found
        if self.best.is_optimal:
            self.stop_search()

    def _ticks(self, seconds: float) -> int:
        """Rounded down, so that the model admits every valid schedule."""
        return int(seconds / self._problem.window_s * _TICKS)

    def _add(self, task: PlanTask, hint: PlacedTask | None) -> _Variables:
        model, weighted = self._model, cp_model.LinearExpr.weighted_sum
        widths = task.widths
        lengths = [self._ticks(task.run_s(n)) for n in widths]
        is_placed, has_width = model.new_bool_var(""), [model.new_bool_var("") for _ in widths]
        model.add(sum(has_width) == is_placed)

        def by_width(values: list[int]) -> cp_model.IntVar:
            """An unplaced task has the first value."""
            variable = model.new_int_var_from_domain(cp_model.Domain.from_values(values), "")
            model.add(variable == values[0] + weighted(has_width, [v - values[0] for v in values]))
            return variable

        cores, length = by_width(list(widths)), by_width(lengths)
        start, end = model.new_int_var(0, _TICKS, ""), model.new_int_var(0, _TICKS, "")
        interval = model.new_optional_interval_var(start, length, end, is_placed, "")
        area = weighted(has_width, [n * ticks for n, ticks in zip(widths, lengths, strict=True)])
        model.add_hint(is_placed, hint is not None)
        if hint is not None:
            model.add_hint(cores, hint.cores)
            model.add_hint(start, self._ticks(hint.start_s))
        return _Variables(task, is_placed, cores, start, interval, area)
