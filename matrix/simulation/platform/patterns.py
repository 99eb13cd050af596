"""How a payload is spread over ranks. Every pattern but `uniform` conserves it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matrix.formats.elastisim.application import Payload
from matrix.formats.elastisim.formulas import Formula, Variables
from matrix.model.errors import InputError


class Flows(NamedTuple):
    """`size` bytes from each source to each target but itself, so all-to-all is one record."""

    sources: range
    targets: range
    size: float


def vector(payload: Payload, variables: Variables, ranks: int) -> Sequence[float]:
    """Each rank's part of the payload."""
    if not isinstance(payload.size, Formula):
        return _listed(payload, payload.size, ranks, ranks)
    total = payload.size.amount(variables)
    takers = {
        "root_only": range(1),
        "even_ranks": range(0, ranks, 2),
        "odd_ranks": range(1, ranks, 2) or range(1),
    }.get(payload.pattern, range(ranks))
    parts = [0.0] * ranks
    each = total if payload.pattern == "uniform" else total / len(takers)
    parts[takers.start : takers.stop : takers.step] = [each] * len(takers)
    return parts


def matrix(payload: Payload, variables: Variables, ranks: int) -> list[Flows]:
    """The payload as flows between ranks. No pair of ranks is in two of the records."""
    if isinstance(payload.size, Formula):
        return _generated(payload.pattern, payload.size.amount(variables), ranks)
    sizes = enumerate(_listed(payload, payload.size, ranks, ranks * ranks))
    return [_flow(*divmod(place, ranks), size) for place, size in sizes if size]


def pairs(flows: Sequence[Flows]) -> Iterator[tuple[int, int, float]]:
    for sources, targets, size in flows:
        yield from ((i, j, size) for i in sources for j in targets if i != j)


def gpu_matrix(
    payload: Payload, variables: Variables, nodes: int, gpus: int
) -> tuple[list[float], list[Flows]]:
    """The bytes between the busiest two GPUs of each node, and the flows between nodes."""
    pattern, count = payload.pattern, nodes * gpus
    if gpus == 1 or (not isinstance(payload.size, Formula) and len(payload.size) == nodes**2):
        return [0.0] * nodes, matrix(payload, variables, nodes)
    if not isinstance(payload.size, Formula) or pattern in ("gather", "scatter", "master_worker"):
        return _by_node(matrix(payload, variables, count), nodes, gpus)
    total = payload.size.amount(variables)
    if pattern == "all_to_all":
        between = total * (count - gpus) / (count - 1)
    else:
        between = total / gpus if nodes > 1 else 0.0
    (busiest,), _ = _by_node(_generated(pattern, (total - between) / nodes, gpus), 1, gpus)
    return [busiest] * nodes, _generated(pattern, between, nodes)


def _generated(pattern: str, total: float, ranks: int) -> list[Flows]:
    if ranks == 1 or not total:
        return []
    everyone, root, rest = range(ranks), range(1), range(1, ranks)
    match pattern:
        case "all_to_all":
            return [Flows(everyone, everyone, total / (ranks * (ranks - 1)))]
        case "gather":
            return [Flows(rest, root, total / (ranks - 1))]
        case "scatter":
            return [Flows(root, rest, total / (ranks - 1))]
        case "master_worker":
            return _generated("scatter", total / 2, ranks) + _generated("gather", total / 2, ranks)
    # Of two ranks, each is both of the other's neighbours.
    both = (1, -1) if ranks > 2 else (1,)
    shifts = {"ring": both, "ring_clockwise": (1,), "ring_counter_clockwise": (-1,)}[pattern]
    each = total / (ranks * len(shifts))
    return [_flow(rank, (rank + shift) % ranks, each) for rank in everyone for shift in shifts]


def _by_node(flows: list[Flows], nodes: int, gpus: int) -> tuple[list[float], list[Flows]]:
    inside: defaultdict[tuple[int, int], float] = defaultdict(float)
    between: defaultdict[tuple[int, int], float] = defaultdict(float)
    for source, target, size in pairs(flows):
        if (ends := (source // gpus, target // gpus))[0] == ends[1]:
            inside[min(source, target), max(source, target)] += size
        else:
            between[ends] += size
    busiest = [0.0] * nodes
    for (gpu, _), size in inside.items():
        busiest[gpu // gpus] = max(busiest[gpu // gpus], size)
    return busiest, [_flow(*ends, size) for ends, size in between.items()]


def _flow(source: int, target: int, size: float) -> Flows:
    return Flows(range(source, source + 1), range(target, target + 1), size)


def _listed(payload: Payload, values: Sequence[float], ranks: int, wanted: int) -> Sequence[float]:
    if len(values) != wanted:
        raise InputError(
            f"{payload.where}: a {payload.pattern} for {ranks:,} ranks has {wanted:,} numbers, "
            f"not {len(values):,}."
        )
    return values
