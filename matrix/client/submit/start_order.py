"""Gives a new job's tasks their start orders, widths and estimates. Daemons predict nothing."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from statistics import median
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.history.features import is_sized_by_history
from matrix.client.history.lookup import SLOW_S, HistoryLookup, MeasuredTask
from matrix.client.history.samples import History
from matrix.formats.graphs import graph_of
from matrix.model.errors import InputError
from matrix.model.job import MAX_ORDERED_TASKS, Chunk, JobSpec, Order
from matrix.model.pattern import Pattern
from matrix.model.resources import CORES, Amount
from matrix.planning.ordering import critical_start_orders, largest_first, start_orders_of
from matrix.planning.prediction import SIZE, Curve
from matrix.planning.widths import Moldable, choose_widths, width_range

SAMPLED_TASKS = 512
"""This many of a job's first tasks are measured, so that history can learn from them."""
SAMPLED_ENTRIES = 16_384
"""The most directory entries read for that: a value may be `/`, and nobody asked for its size."""
ESTIMATED_TASKS = 16_384
"""Unless an option needs more, tasks beyond this many share one estimate and are not buffered."""
_FILL_WITHOUT_HISTORY = "have no history yet, so it goes by the first that end"
_AUTO_WITHOUT_HISTORY = (
    "have no history yet, so it guesses: "
    "first their cores' share of a node, then by the tasks that have ended"
)


class OrderingOptions(NamedTuple):
    """What the user asked for, as far as it bears on start orders, widths and estimates."""

    specs: Sequence[JobSpec]
    """By spec id."""
    order: Order | None
    """None if there is no `--order`, so that the planner chooses."""
    features: Mapping[str, Pattern]
    has_parents: bool = False

    @property
    def is_moldable(self) -> bool:
        return any(spec.demand.max_cpus for spec in self.specs)

    @property
    def fills(self) -> bool:
        return any(spec.fill_until is not None for spec in self.specs)

    @property
    def is_planned(self) -> bool:
        """Whether the tasks are planned together, if they are not too many."""
        return self.is_moldable or self.fills

    @property
    def may_go_by_history(self) -> bool:
        """Whether the order could be `longest`."""
        return self.order == "longest" if self.order else self.is_planned or self.has_parents


class StartOrderPlanner:
    def __init__(
        self,
        options: OrderingOptions,
        history: History | None,
        capacities: Sequence[Amount],
        say: Callable[[str], None],
    ) -> None:
        self._options = options
        self._history = history
        self._capacities = capacities
        self._largest = sorted(capacities, key=lambda capacity: -capacity[CORES])[:1]
        self._say = say
        self._is_moldable = options.is_moldable
        self._is_sized = any(map(is_sized_by_history, options.specs))
        self._needs_all = options.order in ("size", "longest")
        self._lookup = HistoryLookup(
            options.specs,
            options.features,
            history,
            is_thorough=self._needs_all or self._is_sized,
            entries=math.inf if self._needs_all else SAMPLED_ENTRIES,
        )
        self._said: set[str] = set()
        self.order = options.order or "given"
        """`arrange` may change it to `longest`."""

    def arrange(self, chunks: Iterator[Chunk], *, is_part: bool = False) -> Iterable[Chunk]:
        """Returns the chunks in the same order, and as a list if they were given start orders.

        With `is_part`, they stand for a job of more than `ESTIMATED_TASKS`.
        """
        if self.order != "given" or self._options.specs[0].distribution in ("block", "cyclic"):
            buffered, is_all = _buffer(chunks, MAX_ORDERED_TASKS)
            if not is_all:
                raise InputError(
                    f"with --order, block or cyclic, a job holds at most {MAX_ORDERED_TASKS:,} "
                    "tasks.\nSplit it into several jobs, or sort the input yourself."
                )
        elif self._options.is_planned or self._options.may_go_by_history:
            buffered, is_all = _buffer(chunks, ESTIMATED_TASKS)
            if is_part or not is_all:
                return self._stream(chain(buffered, chunks))
        else:
            return self._stream(chunks)
        if self._needs_all or self._options.is_planned:
            return self._plan(buffered) if buffered else []
        estimated = list(self._stream(buffered))
        if self._options.may_go_by_history:
            return self._longest_path_first(estimated)
        return _with_start_orders(estimated, self._plain_start_orders(buffered))

    def register(self, job: int) -> None:
        """Add the job to history, for later jobs to learn from. Call it after the last chunk."""
        if self._history is not None:
            self._history.add_job(self._lookup.predictors, job)
            self._history.flush()

    def _stream(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Adds features and estimates. Tasks are many or rigid, so each gets its fewest cores."""
        lookup, seen = self._lookup, 0
        sampled = ESTIMATED_TASKS if self._is_sized else SAMPLED_TASKS
        for chunk in chunks:
            size = len(chunk)
            count = size if self._options.features else max(0, sampled - seen)
            measured = lookup.measure(chunk, count)
            if lookup.can_predict and seen < ESTIMATED_TASKS and len(measured) < size:
                measured = lookup.measure(chunk, size)
            seen += size
            chunk = _with_features(chunk, measured)
            self._say_if_unknown(chunk, measured)
            if len(measured) < size:
                measured = [lookup.typical(chunk)]
            if any(task.predictor for task in measured) or self._is_moldable:
                if chunk.spec_ids and len(measured) < size:
                    measured *= size  # Their widths may differ.
                widths = (self._widths(*pair)[0] for pair in self._with_specs(chunk, measured))
                chunk = self._with_estimates(chunk, measured, widths)
            yield chunk

    def _plan(self, chunks: list[Chunk]) -> list[Chunk]:
        specs = self._options.specs
        measured = [self._lookup.measure(chunk, len(chunk)) for chunk in chunks]
        pairs = list(zip(chunks, measured, strict=True))
        arranged = [_with_features(*pair) for pair in pairs]
        for pair in pairs:
            self._say_if_unknown(*pair)
        if self._options.order is None and self._lookup.can_predict:
            self.order = "longest"
        seconds: list[float] = []
        if self._lookup.can_predict or self._is_moldable:
            tasks = _guess_unknown(
                [self._moldable(*one) for pair in pairs for one in self._with_specs(*pair)]
            )
            seconds = [task.seconds(task.least) for task in tasks]
            cores = [capacity[CORES] for capacity in self._capacities]
            cores = cores or [max(task.least for task in tasks)]  # No node has been seen yet.
            widths = iter(choose_widths(tasks, graph_of(chunks), cores, specs[0].max_running))
            arranged = [
                self._with_estimates(chunk, some, islice(widths, len(some)))
                for chunk, some in zip(arranged, measured, strict=True)
            ]
        if self.order == "given" and specs[0].distribution not in ("block", "cyclic"):
            return arranged
        return _with_start_orders(
            arranged, self._start_orders(chunks, list(chain(*measured)), seconds)
        )

    def _longest_path_first(self, chunks: list[Chunk]) -> list[Chunk]:
        """Changes nothing if history knows no task. One with no estimate is quick or new."""
        if not self._lookup.can_predict:
            return chunks
        self.order = "longest"
        estimates = (chunk.estimate(offset) for chunk in chunks for offset in range(len(chunk)))
        seconds = [(one and one.seconds) or SLOW_S for one in estimates]
        return _with_start_orders(chunks, critical_start_orders(graph_of(chunks), seconds))

    def _start_orders(
        self, chunks: list[Chunk], tasks: list[MeasuredTask], seconds: list[float]
    ) -> list[int]:
        if self.order == "size":
            sizes = [task.features.get(SIZE, 0) for task in tasks]
            if not any(sizes):
                self._say("--order size: no task names a file with data, so the order is as given")
            return start_orders_of(largest_first(sizes))
        if self.order != "longest":
            return self._plain_start_orders(chunks)
        if not self._lookup.can_predict:
            name = next(iter(self._options.features), SIZE)
            seconds = [1 + max(0, task.features.get(name, 0)) for task in tasks]
            instead = f"goes by {name}" if len(set(seconds)) > 1 else "takes them to be equal"
            self._say(f"--order longest: these tasks have no history yet, so it {instead}")
        return critical_start_orders(graph_of(chunks), seconds)

    def _plain_start_orders(self, chunks: list[Chunk]) -> list[int]:
        positions = list(range(sum(map(len, chunks))))
        if self.order == "random":
            random.shuffle(positions)
        elif self.order == "name":
            # An array has no rows, and its indexes ascend.
            names = [name for chunk in chunks for name in chunk.names or chunk.rows or ()]
            positions.sort(key=names.__getitem__ if names else None)
        return start_orders_of(positions)

    def _say_if_unknown(self, chunk: Chunk, measured: list[MeasuredTask]) -> None:
        """Says once for each option that it has to do without history."""
        if not self._is_sized:
            return
        which = "some of these tasks" if self._lookup.can_predict else "these tasks"
        for spec, task in self._with_specs(chunk, measured):
            if task.predictor is None:
                if spec.fill_until is not None:
                    self._say_once("--fill", f"{which} {_FILL_WITHOUT_HISTORY}")
                if spec.demand.is_memory_auto:
                    self._say_once("--mem auto", f"{which} {_AUTO_WITHOUT_HISTORY}")

    def _say_once(self, option: str, text: str) -> None:
        if option not in self._said:
            self._said.add(option)
            self._say(f"{option}: {text}")

    def _with_specs(
        self, chunk: Chunk, measured: list[MeasuredTask]
    ) -> Iterator[tuple[JobSpec, MeasuredTask]]:
        specs = self._options.specs
        return ((specs[chunk.spec_id_at(at)], one) for at, one in enumerate(measured))

    def _widths(self, spec: JobSpec, task: MeasuredTask) -> tuple[int, int]:
        """The fewest cores and the most, of all its ranks. A rigid task has one possible width."""
        demand, ranks = spec.demand, spec.demand.ranks or 1
        memory = task.footprint() if demand.max_cpus else None
        least, most = width_range(demand, memory.planned if memory else None, self._largest)
        return least * ranks, most * ranks

    def _moldable(self, spec: JobSpec, task: MeasuredTask) -> Moldable:
        curve = task.predictor.curve if task.predictor else Curve()
        return Moldable(task.work_s(), curve, *self._widths(spec, task))

    def _with_estimates(
        self, chunk: Chunk, measured: list[MeasuredTask], widths: Iterable[int]
    ) -> Chunk:
        estimates = []
        for offset, (task, cpus) in enumerate(zip(measured, widths, strict=True)):
            ranks = self._options.specs[chunk.spec_id_at(offset)].demand.ranks or 1
            estimates.append(task.estimate(cpus // ranks, ranks))
        return replace(chunk, estimates=estimates)


def _buffer(chunks: Iterator[Chunk], most: int) -> tuple[list[Chunk], bool]:
    """Read chunks until they have over `most` tasks. Returns them, and whether all fitted."""
    buffered = []
    for chunk in chunks:
        buffered.append(chunk)
        if (most := most - len(chunk)) < 0:
            return buffered, False
    return buffered, True


def _guess_unknown(tasks: list[Moldable]) -> list[Moldable]:
    """A task without history is taken to be like the others."""
    typical = median([task.work_s for task in tasks if task.work_s] or [1.0])
    return [task if task.work_s else task._replace(work_s=typical) for task in tasks]


def _with_features(chunk: Chunk, measured: list[MeasuredTask]) -> Chunk:
    features = {offset: one.features for offset, one in enumerate(measured) if one.features}
    return replace(chunk, features=msgpack.encode(features)) if features else chunk


def _with_start_orders(chunks: list[Chunk], start_orders: list[int]) -> list[Chunk]:
    remaining = iter(start_orders)
    return [replace(chunk, start_orders=list(islice(remaining, len(chunk)))) for chunk in chunks]
