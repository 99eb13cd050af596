"""Adds GPUs to a seed's nodes and jobs, from a random stream of their own."""

from fractions import Fraction
from random import Random

from msgspec.structs import replace

from matrix.model.job import JobSpec
from matrix.model.resources import CORES, GPUS, Amount
from matrix.model.settings import NodeSettings

_OF_A_TASK = ("0", "0.1", "0.25", "1/3", "0.4", "0.5", "0.6", "0.75", "1", "1")
_OF_A_PARENT = ("0", "0.001", "0.01")
"""So little that all the tasks of a tree can wait on one device, and leave room for a leaf."""
_OF_A_LEAF = ("0", "0.25", "0.5")


class RandomGpus:
    """With no random stream, it leaves everything as it is."""

    def __init__(self, random: Random | None = None) -> None:
        self._random = random

    def for_node(self, node: NodeSettings) -> NodeSettings:
        """It also gets more cores, or its shares would seldom fill a device."""
        if self._random is None:
            return node
        gpus = self._random.randint(1, 3)
        cores = node.capacity[CORES] + self._random.choice((0, 2, 4))
        return replace(
            node,
            capacity=Amount({CORES: cores, GPUS: gpus}),
            cpu_ids=tuple(range(cores)),
            gpu_ids=tuple(map(str, range(gpus))),
        )

    def for_spec(self, spec: JobSpec) -> JobSpec:
        return self._with_one_of(_OF_A_TASK, spec)

    def for_tree(self, specs: list[JobSpec]) -> list[JobSpec]:
        """`specs` are by depth."""
        parents = [self._with_one_of(_OF_A_PARENT, spec) for spec in specs[:-1]]
        return [*parents, self._with_one_of(_OF_A_LEAF, specs[-1])]

    def _with_one_of(self, amounts: tuple[str, ...], spec: JobSpec) -> JobSpec:
        if self._random is None:
            return spec
        gpus = Amount.of_gpus(Fraction(self._random.choice(amounts)))
        return replace(spec, demand=replace(spec.demand, per_node=gpus))
