"""What one attempt takes of this node, where that is not simply what its job asks for."""

import math

from matrix.model.resources import CORES, MEMORY, Amount, Demand


def moulded(
    need: Amount, demand: Demand, planned: int, capacity: Amount, free_cores: int, queued: int
) -> Amount:
    """A moldable task's width: as planned, or its part of the cores that would idle otherwise.

    It starts with as little as half of the planned width, or those cores would idle meanwhile.
    """
    widest = min(demand.max_cpus or demand.cpus, capacity[CORES])
    for_memory = math.ceil(need[MEMORY] * capacity[CORES] / max(capacity[MEMORY], 1))
    if free_cores < (planned := min(planned, widest)) <= 2 * free_cores:
        planned = free_cores
    width = max(demand.cpus, for_memory, planned, free_cores // queued)
    return need.with_count(CORES, min(width, widest))
