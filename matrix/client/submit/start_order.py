"""Gives a new job's tasks their start orders, widths and estimates. Daemons predict nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from matrix.client.history.samples import History
from matrix.client.submit.estimates import ESTIMATED_TASKS, Estimator
from matrix.client.submit.submission import Upload
from matrix.model.errors import InputError
from matrix.model.job import MAX_ORDERED_TASKS, Chunk, JobSpec, Order
from matrix.model.pattern import Pattern
from matrix.model.resources import Amount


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
    def measures_all(self) -> bool:
        """Whether the order rests on each task's size or history."""
        return self.order in ("size", "longest")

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
        self._say = say
        self._estimator = Estimator(
            options.specs,
            options.features,
            history,
            capacities,
            say,
            measures_all=options.measures_all,
        )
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
                return self._estimator.stream(chain(buffered, chunks))
        else:
            return self._estimator.stream(chunks)
        from matrix.client.submit.whole_job import WholeJobPlanner

        whole = WholeJobPlanner(self._options, self._estimator, self._capacities, self._say)
        arranged = whole.arrange(buffered)
        self.order = whole.order
        return arranged

    def register(self, upload: Upload) -> None:
        """Add the job to history, for later jobs to learn from. Call it after the last chunk."""
        if self._history is not None:
            self._history.add_job(self._estimator.lookup.predictors, upload.job)
            upload.beside_commit = self._history.flush


def _buffer(chunks: Iterator[Chunk], most: int) -> tuple[list[Chunk], bool]:
    """Read chunks until they have over `most` tasks. Returns them, and whether all fitted."""
    buffered = []
    for chunk in chunks:
        buffered.append(chunk)
        if (most := most - len(chunk)) < 0:
            return buffered, False
    return buffered, True
