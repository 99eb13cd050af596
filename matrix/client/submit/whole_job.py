"""Chooses start orders and widths, for which all of a job's tasks must be at hand."""

import random
from collections.abc import Callable, Sequence
from itertools import chain, islice
from statistics import median

from msgspec.structs import replace

from matrix.client.history.lookup import SLOW_S, MeasuredTask
from matrix.client.submit.estimates import Estimator, with_features
from matrix.client.submit.start_order import OrderingOptions
from matrix.formats.graphs import graph_of
from matrix.model.job import Chunk, JobSpec
from matrix.model.resources import CORES, Amount
from matrix.planning.ordering import critical_start_orders, largest_first, start_orders_of
from matrix.planning.sample import SIZE
from matrix.planning.scaling import Curve
from matrix.planning.widths import Moldable, choose_widths


class WholeJobPlanner:
    def __init__(
        self,
        options: OrderingOptions,
        estimator: Estimator,
        capacities: Sequence[Amount],
        say: Callable[[str], None],
    ) -> None:
        self._options = options
        self._estimator = estimator
        self._lookup = estimator.lookup
        self._capacities = capacities
        self._say = say
        self.order = options.order or "given"
        """`arrange` may change it to `longest`."""

    def arrange(self, chunks: list[Chunk]) -> list[Chunk]:
        if self._options.measures_all or self._options.is_planned:
            return self._plan(chunks) if chunks else []
        estimated = list(self._estimator.stream(chunks))
        if self._options.may_go_by_history:
            return self._longest_path_first(estimated)
        return _with_start_orders(estimated, self._plain_start_orders(chunks))

    def _plan(self, chunks: list[Chunk]) -> list[Chunk]:
        specs = self._options.specs
        measured = [self._lookup.measure(chunk, len(chunk)) for chunk in chunks]
        pairs = list(zip(chunks, measured, strict=True))
        arranged = [with_features(*pair) for pair in pairs]
        for pair in pairs:
            self._estimator.say_if_unknown(*pair)
        if self._options.order is None and self._lookup.can_predict:
            self.order = "longest"
        seconds: list[float] = []
        if self._lookup.can_predict or self._options.is_moldable:
            tasks = _guess_unknown(
                [
                    self._moldable(*one)
                    for pair in pairs
                    for one in self._estimator.with_specs(*pair)
                ]
            )
            seconds = [task.seconds(task.least) for task in tasks]
            cores = [capacity[CORES] for capacity in self._capacities]
            cores = cores or [max(task.least for task in tasks)]  # No node has been seen yet.
            widths = iter(choose_widths(tasks, graph_of(chunks), cores, specs[0].max_running))
            arranged = [
                self._estimator.with_estimates(chunk, some, islice(widths, len(some)))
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

    def _moldable(self, spec: JobSpec, task: MeasuredTask) -> Moldable:
        curve = task.predictor.curve if task.predictor else Curve()
        return Moldable(task.work_s(), curve, *self._estimator.widths(spec, task))


def _guess_unknown(tasks: list[Moldable]) -> list[Moldable]:
    """A task without history is taken to be like the others."""
    typical = median([task.work_s for task in tasks if task.work_s] or [1.0])
    return [task if task.work_s else task._replace(work_s=typical) for task in tasks]


def _with_start_orders(chunks: list[Chunk], start_orders: list[int]) -> list[Chunk]:
    remaining = iter(start_orders)
    return [replace(chunk, start_orders=list(islice(remaining, len(chunk)))) for chunk in chunks]
