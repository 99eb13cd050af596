"""Gives a new job's tasks their turns, widths and estimates. Daemons predict nothing."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from statistics import median
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.history.lookup import SLOW_S, HistoryLookup, Subject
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
"""So many of a job's first tasks are measured for history's sake."""
SAMPLED_ENTRIES = 16_384
"""Of the directories that they name. A value may be `/`, and nobody has asked for its size."""
ESTIMATED_TASKS = 16_384
"""Unless an option needs more, later tasks share one estimate, and a job this long streams."""


class Wishes(NamedTuple):
    specs: Sequence[JobSpec]
    """By kind."""
    order: Order | None
    """None leaves it to us."""
    features: Mapping[str, Pattern]
    has_parents: bool = False

    @property
    def is_moldable(self) -> bool:
        return any(spec.demand.max_cpus for spec in self.specs)

    @property
    def may_go_by_history(self) -> bool:
        """Whether the order could be `longest`."""
        return self.order == "longest" if self.order else self.is_moldable or self.has_parents


class StartOrderPlanner:
    def __init__(
        self,
        wishes: Wishes,
        history: History | None,
        capacities: Sequence[Amount],
        say: Callable[[str], None],
    ) -> None:
        self._wishes = wishes
        self._history = history
        self._capacities = capacities
        self._say = say
        self._is_moldable = wishes.is_moldable
        self._needs_all = wishes.order in ("size", "longest")
        self._survey = HistoryLookup(
            wishes.specs,
            wishes.features,
            history,
            is_thorough=self._needs_all or self._is_moldable,
            entries=math.inf if self._needs_all else SAMPLED_ENTRIES,
        )
        self.order = wishes.order or "given"
        """Settled by `arrange`."""

    def arrange(self, chunks: Iterator[Chunk]) -> Iterable[Chunk]:
        """They stay in index order. If they have turns, they come as a list."""
        if self.order != "given" or self._wishes.specs[0].distribution in ("block", "cyclic"):
            held, is_all = _hold(chunks, MAX_ORDERED_TASKS)
            if not is_all:
                raise InputError(
                    f"with --order, block or cyclic, a job holds at most {MAX_ORDERED_TASKS:,} "
                    "tasks.\nSplit it into several jobs, or sort the input yourself."
                )
        elif self._is_moldable or self._wishes.may_go_by_history:
            held, is_all = _hold(chunks, ESTIMATED_TASKS)
            if not is_all:
                return self._stream(chain(held, chunks))
        else:
            return self._stream(chunks)
        if self._needs_all or self._is_moldable:
            return self._plan(held) if held else []
        estimated = list(self._stream(held))
        if self._wishes.may_go_by_history:
            return self._longest_path_first(estimated)
        return _with_start_orders(estimated, self._plain_start_orders(held))

    def note(self, job: int) -> None:
        """Call it after the last chunk, so that later jobs learn from this one."""
        if self._history is not None:
            self._history.note(self._survey.predictors, job)
            self._history.flush()

    def _stream(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """The queue is long, or the tasks are rigid, so each is as narrow as it may be."""
        survey, seen = self._survey, 0
        for chunk in chunks:
            size = len(chunk)
            looked_at = size if self._wishes.features else max(0, SAMPLED_TASKS - seen)
            subjects = survey.look_at(chunk, looked_at)
            if survey.can_predict and seen < ESTIMATED_TASKS and len(subjects) < size:
                subjects = survey.look_at(chunk, size)
            seen += size
            chunk = _with_traits(chunk, subjects)
            if len(subjects) < size:
                subjects = [survey.typical(chunk)]
            if any(subject.predictor for subject in subjects) or self._is_moldable:
                spec = self._wishes.specs[chunk.spec_id]
                widths = (self._moldable(spec, subject).least for subject in subjects)
                chunk = self._with_estimates(chunk, subjects, widths)
            yield chunk

    def _plan(self, chunks: list[Chunk]) -> list[Chunk]:
        specs = self._wishes.specs
        subjects = [self._survey.look_at(chunk, len(chunk)) for chunk in chunks]
        pairs = list(zip(chunks, subjects, strict=True))
        arranged = [_with_traits(*pair) for pair in pairs]
        if self._wishes.order is None and self._survey.can_predict:
            self.order = "longest"
        seconds: list[float] = []
        if self._survey.can_predict or self._is_moldable:
            tasks = _guess_unknown(
                [self._moldable(specs[chunk.spec_id], one) for chunk, some in pairs for one in some]
            )
            seconds = [task.seconds(task.least) for task in tasks]
            cores = [capacity[CORES] for capacity in self._capacities]
            widths = iter(choose_widths(tasks, graph_of(chunks), cores, specs[0].max_running))
            arranged = [
                self._with_estimates(chunk, some, islice(widths, len(some)))
                for chunk, some in zip(arranged, subjects, strict=True)
            ]
        if self.order == "given" and specs[0].distribution not in ("block", "cyclic"):
            return arranged
        return _with_start_orders(
            arranged, self._start_orders(chunks, list(chain(*subjects)), seconds)
        )

    def _longest_path_first(self, chunks: list[Chunk]) -> list[Chunk]:
        """If anything is known. A task with no estimate is quick, or new."""
        if not self._survey.can_predict:
            return chunks
        self.order = "longest"
        estimates = (chunk.estimate(offset) for chunk in chunks for offset in range(len(chunk)))
        seconds = [(one and one.seconds) or SLOW_S for one in estimates]
        return _with_start_orders(chunks, critical_start_orders(graph_of(chunks), seconds))

    def _start_orders(
        self, chunks: list[Chunk], tasks: list[Subject], seconds: list[float]
    ) -> list[int]:
        if self.order == "size":
            sizes = [task.features.get(SIZE, 0) for task in tasks]
            if not any(sizes):
                self._say("--order size: no task names a file with data, so the order is as given")
            return start_orders_of(largest_first(sizes))
        if self.order != "longest":
            return self._plain_start_orders(chunks)
        if not self._survey.can_predict:
            name = next(iter(self._wishes.features), SIZE)
            seconds = [1 + max(0, task.features.get(name, 0)) for task in tasks]
            instead = f"goes by {name}" if len(set(seconds)) > 1 else "takes them to be equal"
            self._say(f"--order longest: these tasks have no history yet, so it {instead}")
        return critical_start_orders(graph_of(chunks), seconds)

    def _plain_start_orders(self, chunks: list[Chunk]) -> list[int]:
        places = list(range(sum(map(len, chunks))))
        if self.order == "random":
            random.shuffle(places)
        elif self.order == "name":
            # An array has no rows, and its indexes ascend.
            names = [name for chunk in chunks for name in chunk.names or chunk.rows or ()]
            places.sort(key=names.__getitem__ if names else None)
        return start_orders_of(places)

    def _moldable(self, spec: JobSpec, subject: Subject) -> Moldable:
        """A rigid task has a range of one. Its work is 0 if that is unknown."""
        ranks = spec.demand.ranks or 1
        estimate = subject.estimate(1)
        least, most = width_range(spec.demand, estimate.upper_bytes, self._capacities)
        curve = subject.predictor.curve if subject.predictor else Curve()
        return Moldable(estimate.seconds or 0, curve, least * ranks, most * ranks)

    def _with_estimates(
        self, chunk: Chunk, subjects: list[Subject], widths: Iterable[int]
    ) -> Chunk:
        ranks = self._wishes.specs[chunk.spec_id].demand.ranks or 1
        pairs = zip(subjects, widths, strict=True)
        return replace(chunk, estimates=[one.estimate(cpus // ranks, ranks) for one, cpus in pairs])


def _hold(chunks: Iterator[Chunk], most: int) -> tuple[list[Chunk], bool]:
    """The first chunks, and whether they are all, with at most so many tasks."""
    held = []
    for chunk in chunks:
        held.append(chunk)
        if (most := most - len(chunk)) < 0:
            return held, False
    return held, True


def _guess_unknown(tasks: list[Moldable]) -> list[Moldable]:
    """A task without history is taken to be like the others."""
    typical = median([task.work_s for task in tasks if task.work_s] or [1.0])
    return [task if task.work_s else task._replace(work_s=typical) for task in tasks]


def _with_traits(chunk: Chunk, subjects: list[Subject]) -> Chunk:
    traits = {offset: one.features for offset, one in enumerate(subjects) if one.features}
    return replace(chunk, features=msgpack.encode(traits)) if traits else chunk


def _with_start_orders(chunks: list[Chunk], start_orders: list[int]) -> list[Chunk]:
    remaining = iter(start_orders)
    return [replace(chunk, start_orders=list(islice(remaining, len(chunk)))) for chunk in chunks]
