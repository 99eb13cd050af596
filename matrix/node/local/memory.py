"""How much of this node's memory an attempt reserves."""

import math
import statistics
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from matrix.model.estimate import UNMEASURED_BYTES, Estimate
from matrix.model.records import Shortage, TaskRange
from matrix.model.resources import CORES, MEMORY, Amount, Demand

GROWTH = 1.5
"""A task that was shed gets this many times what it had used or reserved."""
_PEAKS_KEPT, _ENOUGH_PEAKS = 32, 4
_MARGIN, _DEVIATIONS = 1.1, 3


def with_memory(
    need: Amount, demand: Demand, tasks: TaskRange, estimate: Estimate | None, capacity: Amount
) -> Amount:
    """`need` has the attempt's cores, and `estimate` is for so many cores of this node.

    Under `--mem auto` it is history's bound, or else the cores' share of the node. A limit is
    doubled for each attempt that passed it, or raised to history's bound if that is larger.
    """
    if not (tasks.overflows or demand.is_memory_auto):
        return need
    predicted = predicted_bytes(estimate) * (demand.ranks or 1)
    if demand.is_memory_auto:
        guess = predicted or _share(need[CORES], capacity)
        memory = max(guess, tasks.shortage.least_bytes if tasks.shortage else 0)
    else:
        memory = max(need[MEMORY] << tasks.overflows, predicted)
    return need.with_count(MEMORY, min(memory, capacity[MEMORY])) if capacity[MEMORY] else need


def predicted_bytes(estimate: Estimate | None) -> int:
    """For each rank, or 0 with no history. Runs that were timed and not measured were small."""
    if estimate is None:
        return 0
    return estimate.upper_bytes or (0 if estimate.seconds is None else UNMEASURED_BYTES)


def _share(cores: int, capacity: Amount) -> int:
    return capacity[MEMORY] * cores // max(capacity[CORES], 1)


def width_for_memory(
    width: int, least: int, most_bytes: int, free_bytes: int, wanted_bytes: Callable[[int], int]
) -> int:
    """Narrows a moldable task of `--mem auto`, whose memory may grow with its width.

    It must fit the node, if any width does. It gives up at most half of its cores not to wait.
    """
    most_bytes = max(most_bytes, wanted_bytes(least))
    fitting = (cores for cores in range(width, least, -1) if wanted_bytes(cores) <= most_bytes)
    width = next(fitting, least)
    narrower = range(width, max(least, math.ceil(width / 2)) - 1, -1)
    return next((cores for cores in narrower if wanted_bytes(cores) <= free_bytes), width)


def after_shedding(task: TaskRange, had_bytes: int, most_cpus: int) -> TaskRange:
    """`had_bytes` is the more of what its attempt used and reserved."""
    times = task.shortage.times if task.shortage else 0
    shortage = Shortage(times + 1, math.ceil(GROWTH * had_bytes), most_cpus)
    return replace(task, attempts=task.attempts + 1, shortage=shortage)


class RecentPeaks:
    """What a node learns from the latest attempts of one run queue of `--mem auto`."""

    def __init__(self, capacity: Amount, ranks: int) -> None:
        self._capacity = capacity
        self._ranks = ranks
        self._peaks: deque[int] = deque(maxlen=_PEAKS_KEPT)
        self._ratios: deque[float] = deque(maxlen=_PEAKS_KEPT)
        """Of a peak to its predicted bound."""
        self._guess_bytes = 0
        self._factor = 1.0

    def add(self, peak_bytes: int, estimate: Estimate | None, cores: int) -> None:
        """`peak_bytes` is for each rank, and `estimate` for so many cores."""
        if predicted := predicted_bytes(estimate):
            self._ratios.append(peak_bytes / predicted)
            typical = statistics.median_low(self._ratios)
            self._factor = _MARGIN * typical if typical > 1 else 1.0
        else:
            self._peaks.append(peak_bytes * self._ranks)
            self._guess_bytes = self._guess(cores) // self._ranks

    def _guess(self, cores: int) -> int:
        """Enough that the tasks which fit together seldom pass the sum of their reservations."""
        largest = _MARGIN * max(self._peaks)
        if len(self._peaks) < _ENOUGH_PEAKS:
            return int(max(largest, _share(cores, self._capacity)))
        mean = statistics.fmean(self._peaks)
        deviation = math.sqrt(statistics.fmean((peak - mean) ** 2 for peak in self._peaks))
        together = max(1, min(self._capacity[MEMORY] / mean, self._capacity[CORES] / cores))
        return int(min(largest, _MARGIN * mean + _DEVIATIONS * deviation / math.sqrt(together)))

    def corrected(self, estimate: Estimate | None, cores: int) -> Estimate:
        """Only a bound on memory: a guess if history has none, and raised if most pass theirs."""
        upper_bytes = int(self._factor * predicted_bytes(estimate)) or self._guess_bytes
        return Estimate(cores, upper_bytes=upper_bytes or None)
