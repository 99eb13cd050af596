"""Refuses, with the reason, a task that the cluster could never run."""

from collections.abc import Sequence

from matrix.formats.wording import plural
from matrix.model.errors import InputError
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand

_CANNOT = "the cluster cannot run this task"
_GROW = "Ask for fewer, or start a larger cluster. To try it on one machine, use --local-nodes N."


def refuse_misfit(demand: Demand, capacities: Sequence[Amount]) -> None:
    if not demand.fits(capacities):
        raise InputError("\n".join(filter(None, misfit(demand, capacities))))


def misfit(demand: Demand, capacities: Sequence[Amount]) -> tuple[str, str | None]:
    """Returns why the demand does not fit, and advice if there is any."""
    ranks = demand.ranks or 1
    each = demand.ranks_per_node or (-(-ranks // demand.whole_nodes) if demand.whole_nodes else 1)
    least = demand.need(min(each, ranks), Amount())
    for name, needed in least.counts.items():
        largest = max((capacity[name] for capacity in capacities), default=0)
        if needed > largest:
            return (
                f"no node can run this task: it needs {_amount(name, needed)} on one node, and the "
                f"largest has {_amount(name, largest)}.",
                _advice(name, needed, demand),
            )
    able = [capacity for capacity in capacities if capacity // least]
    if not able:
        wanted = " and ".join(_amount(name, n) for name, n in least.counts.items())
        return f"no node can run this task: none has {wanted} together.", None
    if demand.whole_nodes or demand.ranks_per_node:
        nodes = demand.whole_nodes or -(-ranks // each)
        return f"{_CANNOT}: it needs {nodes} nodes, and {len(able)} fit.", _GROW
    room = sum(demand.ranks_within(capacity, capacity) for capacity in able)
    return f"{_CANNOT}: it has {ranks} ranks, and there is room for {room}.", _GROW


def _amount(name: str, count: int) -> str:
    if name == MEMORY:
        return f"{count / 2**30:.3g}G of memory"
    unit = {CORES: "core", GPUS: "GPU"}.get(name)
    return plural(count, unit) if unit else f"{count} of {name}"


def _advice(name: str, needed: int, demand: Demand) -> str:
    if name == CORES and demand.ranks is None:
        return f"If the program uses MPI, ask for --ranks {needed} and it will span nodes."
    option = {CORES: "--cores", MEMORY: "--mem", GPUS: "--gpus"}.get(name, f"--resource {name}=N")
    return f"Ask for less, or say what the nodes have with `matrix up {option}`."
