"""How much of this node's memory an attempt reserves."""

from matrix.model.estimate import Estimate
from matrix.model.records import TaskRange
from matrix.model.resources import MEMORY, Amount, Demand


def with_memory(
    need: Amount, demand: Demand, tasks: TaskRange, estimate: Estimate | None, capacity: Amount
) -> Amount:
    """`need` has the attempt's cores, and `estimate` is for so many cores of this node.

    Doubles the memory for each attempt that ran out, or takes history's bound if larger.
    """
    if not tasks.overflows:
        return need
    predicted = (estimate and estimate.upper_bytes) or 0
    memory = min(max(need[MEMORY] << tasks.overflows, predicted), capacity[MEMORY])
    return need.with_count(MEMORY, memory)
