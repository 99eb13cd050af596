"""The tasks to be quoted, as `run` would plan them for a cluster of one size."""

from collections.abc import Sequence
from functools import cached_property
from random import Random

from msgspec.structs import replace

from matrix.client.history.samples import History
from matrix.client.submit.start_order import OrderingOptions, StartOrderPlanner
from matrix.model.job import JobSpec
from matrix.model.resources import Amount
from matrix.planning.ordering import start_orders_of
from matrix.quote.run_times import KindBasis
from matrix.quote.simulated import PlannedTask
from matrix.quote.tasks import ListedTasks


class QuotedJob:
    def __init__(
        self,
        ordering: OrderingOptions,
        tasks: ListedTasks,
        history: History,
        capacities: Sequence[Amount],
        kinds: Sequence[KindBasis],
        *,
        is_part: bool,
    ) -> None:
        """`kinds` is by place. With `is_part`, the tasks stand for a larger job."""
        planner = StartOrderPlanner(ordering, history, capacities, lambda message: None)
        chunks = list(planner.arrange(iter(tasks.chunks), is_part=is_part))
        start_orders = [one for chunk in chunks for one in chunk.start_orders or [0] * len(chunk)]
        if planner.order == "random":  # The same inputs give the same quote.
            start_orders = start_orders_of(Random(0).sample(range(len(tasks)), len(tasks)))
        first, *others = ordering.specs
        self.specs: list[JobSpec] = [replace(first, order=planner.order), *others]
        places = ((chunk, at) for chunk in chunks for at in range(len(chunk)))
        self.tasks = [
            PlannedTask(chunk.spec_id_at(at), parents, chunk.estimate(at), start_order, kind.curve)
            for (chunk, at), parents, start_order, kind in zip(
                places, tasks.parents, start_orders, kinds, strict=True
            )
        ]

    @cached_property
    def widths(self) -> list[int]:
        """Each task's cores, per rank."""
        return [
            task.estimate.cpus if task.estimate else self.specs[task.spec_id].demand.cpus
            for task in self.tasks
        ]

    def only(self, places: Sequence[int]) -> list[PlannedTask]:
        kept = {old: new for new, old in enumerate(places)}
        return [
            self.tasks[place]._replace(
                parents=[kept[one] for one in self.tasks[place].parents if one in kept]
            )
            for place in places
        ]
