"""What a job's task would take of one node at each width, and how a plan sees that."""

import math
from collections.abc import Callable

from matrix.formats.plans import PlanTask
from matrix.model.estimate import Estimate
from matrix.model.resources import CORES, MEMORY, Amount, Demand
from matrix.planning.widths import useful_widths


class TaskSizes:
    """For a task that the node can run alone. A plan counts only cores.

    So a task that needs a share of the memory, the GPUs or a named resource counts as that share of
    the cores. If it is moldable it gets those cores, and otherwise they idle in the plan.
    """

    def __init__(
        self,
        demand: Demand,
        estimate: Estimate,
        capacity: Amount,
        cpu_model: str = "",
        *,
        least_cores: int = 1,
        correct: Callable[[Estimate], Estimate] = lambda estimate: estimate,
    ) -> None:
        """`least_cores` is what every task counts as, so that no more run than `--jobs` allows."""
        self._demand = demand
        self._estimate = estimate
        self._capacity = capacity
        self._cpu_model = cpu_model
        self._correct = correct
        need = demand.need(demand.ranks or 1, capacity)
        shares = [n / capacity[name] for name, n in need.counts.items() if capacity[name]]
        if need.gpu_shares:
            shares.append(need.gpu_parts / capacity.gpu_parts)
        self._least_cores = max(least_cores, self._cores_for(max(shares)))
        """What it counts as for all that it asks for, whatever its width."""
        self.widths = useful_widths(demand, estimate.planned_bytes, capacity, self._least_cores)
        """The values that `MATRIX_CPUS` may have."""

    def at(self, cpus: int) -> Estimate:
        return self._correct(self._estimate.on(cpus, self._cpu_model))

    def width_for(self, cores: int) -> int:
        """The width of a task to which a plan has given so many cores."""
        return max(self.widths[0], min(cores, self.widths[-1]))

    def plan_task(self, name: str, window_s: float) -> PlanTask:
        """Needs a predicted run time. The result has no widths if the window is too short.

        The task must end in time even by its upper bound.
        """
        least, most = self.widths[0], self.widths[-1]
        narrow, wide = self.at(least), self.at(most)
        assert narrow.seconds is not None and wide.seconds is not None
        bounds = narrow.upper_s or narrow.seconds, wide.upper_s or wide.seconds
        if least < most:
            fixed_s, shared_s = _amdahl(least, most, narrow.seconds, wide.seconds)
            widths, bound = self.widths, _amdahl(least, most, *bounds)
        else:
            # Its work too is its time on one core, so cores that it wastes do not count as work.
            cores, work_s = self._counts_as(most), self.at(1).seconds or wide.seconds
            fixed_s, shared_s = _amdahl(1, cores, work_s * (self._demand.ranks or 1), wide.seconds)
            widths, bound = range(cores, cores + 1), (bounds[1], 0.0)
        serial_s = max(fixed_s + shared_s, 1e-6)
        task = PlanTask(name, serial_s, fixed_s / serial_s, widths, bound)
        return task.within(window_s)

    def _counts_as(self, cpus: int) -> int:
        demand, cores = self._demand, max(cpus, self._least_cores)
        if (room := self._capacity[MEMORY]) and not demand.memory_bytes:
            predicted = self._estimate.planned_bytes(cpus) * (demand.ranks or 1)
            cores = max(cores, self._cores_for(predicted / room))
        return min(cores, self._capacity[CORES])

    def _cores_for(self, share: float) -> int:
        return math.ceil(share * self._capacity[CORES] - 1e-9)


def _amdahl(least: int, most: int, narrow_s: float, wide_s: float) -> tuple[float, float]:
    """Returns the a and b for which a + b / cores gives these times at these two widths."""
    shared_s = (narrow_s - wide_s) / (1 / least - 1 / most) if least < most else 0.0
    return wide_s - shared_s / most, shared_s
