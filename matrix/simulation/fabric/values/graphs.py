"""Graphs of calls, and the chunks in which an executor sends them."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from matrix.model.job import Chunk, Parent
from matrix.model.values import FILE_BYTES


@dataclass(frozen=True)
class PlannedCall:
    parents: tuple[int, ...]
    """The numbers of earlier calls."""
    seconds: float
    size: int
    """Of what it returns or raises."""
    is_kept: bool = False
    """The user keeps its future to the end, and then asks for the value."""
    spec_id: int = 0
    failures: int = 0
    """How many of its attempts raise."""
    function: str = ""


class CallGraph:
    """Calls are numbered from 0, in the order of their submission. A call's index is one more."""

    def __init__(
        self, calls: Sequence[PlannedCall], chunk_sizes: Sequence[int], *, pipelines: bool = True
    ) -> None:
        """The last of `chunk_sizes` is repeated as need be."""
        self.calls = calls
        self.dependants: defaultdict[int, list[int]] = defaultdict(list)
        for number, call in enumerate(calls):
            for parent in call.parents:
                self.dependants[parent].append(number)
        starts = itertools.accumulate(
            itertools.chain(chunk_sizes, itertools.cycle(chunk_sizes[-1:]))
        )
        bounds = [0, *itertools.takewhile(len(calls).__gt__, starts), len(calls)]
        self.numbers = list(itertools.starmap(range, itertools.pairwise(bounds)))
        """By chunk."""
        self.places = [(at, n - one.start) for at, one in enumerate(self.numbers) for n in one]
        """Each call's chunk and offset."""
        self._pipelines = pipelines
        self.chunks = list(map(self._chunk, self.numbers))

    def is_pipelined(self, parent: int, dependant: int) -> bool:
        is_near = self.places[parent][0] == self.places[dependant][0]
        is_alike = self.calls[parent].spec_id == self.calls[dependant].spec_id
        return self._pipelines and is_near and is_alike

    def is_dropped(self, number: int) -> bool:
        dependants = self.dependants[number]
        is_gone = bool(dependants) and not self.calls[number].is_kept
        return is_gone and all(self.is_pipelined(number, one) for one in dependants)

    def _is_fused(self, parent: int) -> bool:
        """Whether its dependant may take its value in memory."""
        if len(self.dependants[parent]) != 1 or not self.is_dropped(parent):
            return False
        [number] = self.dependants[parent]
        parents = self.calls[number].parents
        return self.is_dropped(number) and all(self.is_pipelined(p, number) for p in parents)

    def _chunk(self, numbers: range) -> Chunk:
        first, calls = numbers.start, self.calls[numbers.start : numbers.stop]
        spec_ids = [call.spec_id for call in calls]
        pipelined = {
            offset: [p - first for p in call.parents if self.is_pipelined(p, first + offset)]
            for offset, call in enumerate(calls)
        }
        return Chunk(
            [(first + 1, numbers.stop + 1, 1)],
            rows=[[call.function.encode()] for call in calls],
            spec_id=spec_ids[0],
            parents={
                offset: [Parent(*self.places[parent]) for parent in call.parents]
                for offset, call in enumerate(calls)
                if call.parents
            },
            spec_ids=spec_ids if len(set(spec_ids)) > 1 else None,
            pipelined={offset: parents for offset, parents in pipelined.items() if parents},
            dropped=frozenset(n - first for n in numbers if self.is_dropped(n)),
            fused={n - first: self.dependants[n][0] - first for n in numbers if self._is_fused(n)},
        )


Edges = list[tuple[int, ...]]
"""Each call's parents."""


def chain(calls: int) -> Edges:
    return [(), *((number,) for number in range(calls - 1))]


def tree(leaves: int) -> Edges:
    """Pairs are reduced level by level."""
    return [()] * leaves + [(2 * number, 2 * number + 1) for number in range(leaves - 1)]


def fan_out(width: int) -> Edges:
    return [(), *[(0,)] * width]


def diamond(width: int) -> Edges:
    return [*fan_out(width), tuple(range(1, width + 1))]


def draw_graph(random: Random) -> CallGraph:
    def long_chain(calls: int) -> Edges:
        return chain(2 * calls)

    def large_tree(calls: int) -> Edges:
        return tree(3 * calls)

    def tangle(calls: int) -> Edges:
        return [tuple(random.sample(range(n), min(n, random.randint(0, 3)))) for n in range(calls)]

    shapes: list[Callable[[int], Edges]] = [
        chain,
        long_chain,
        long_chain,
        tree,
        large_tree,
        fan_out,
        diamond,
        tangle,
        tangle,
    ]
    edges: Edges = []
    for shape in random.choices(shapes, k=random.randint(1, 2)):
        first = len(edges)
        edges += (tuple(first + p for p in parents) for parents in shape(random.randint(2, 7)))
    has_dependants = set(itertools.chain.from_iterable(edges))
    seconds = random.choices((0.001, 0.001, 0.02, 0.02, 0.3, 1.2), k=2)
    sizes = random.choices((0, FILE_BYTES, 25_000_000, 25_000_000), k=2)
    kept, other_spec, failing = (random.choice((0.0, 0.0, 0.15)) for _ in range(3))
    calls = [
        PlannedCall(
            parents,
            random.choice(seconds) * random.uniform(0.5, 1.5),
            random.choice(sizes),
            is_kept=number not in has_dependants or random.random() < kept,
            spec_id=int(random.random() < other_spec),
            failures=random.choice((1, 1000)) if random.random() < failing else 0,
        )
        for number, parents in enumerate(edges)
    ]
    return CallGraph(calls, [*random.choices((1, 3, 100, 100), k=2), random.choice((5, 100))])
