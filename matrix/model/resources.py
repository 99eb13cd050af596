"""What nodes have and what tasks ask for."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from matrix.model.gpu_shares import WHOLE, Gpus, GpuShare, GpuShares

if TYPE_CHECKING:  # Every launcher and worker imports this module.
    from fractions import Fraction

CORES, MEMORY, GPUS = "cores", "memory", "gpus"

Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Launch = Literal["rank", "node", "once"]
Memory = int | Literal["auto"]
"""What a user gives as a task's memory: bytes for each rank, or `auto`."""


def is_auto(typed: object) -> bool:
    return isinstance(typed, str) and typed.strip().lower() == "auto"


def memory_headroom(node_bytes: int) -> int:
    """A node would run out once less than this is left.

    It covers what a task can take between two readings, and the node's own processes.
    """
    return min(max(node_bytes // 32, 32 << 20), node_bytes // 8, 1 << 30)


class Amount(Struct, frozen=True, array_like=True):
    """A number of cores, bytes of memory, GPUs and units of named resources."""

    counts: dict[str, int] = {}
    """Its GPUs are whole devices."""
    gpu_shares: GpuShares = ()
    """Parts of further devices: see `Gpus`."""

    @classmethod
    def of_gpus(cls, gpus: "int | Fraction") -> "Amount":
        """Whole devices, or a share of one."""
        if 0 < gpus < 1:
            return cls({}, (GpuShare(math.floor(gpus * WHOLE)),))
        return cls({GPUS: int(gpus)} if gpus else {})

    @property
    def gpus(self) -> Gpus:
        return Gpus(self[GPUS], self.gpu_shares)

    @property
    def gpu_parts(self) -> int:
        """Of all its devices together."""
        return self[GPUS] * WHOLE + sum(share.parts for share in self.gpu_shares)

    def names(self) -> set[str]:
        """The resources that it has some of."""
        counted = {name for name, n in self.counts.items() if n}
        return counted | {GPUS} if self.gpu_shares else counted

    def with_count(self, name: str, count: int) -> "Amount":
        return Amount(self.counts | {name: count}, self.gpu_shares)

    def with_gpus(self, gpus: Gpus) -> "Amount":
        is_counted = gpus.whole or GPUS in self.counts
        return Amount(self.counts | {GPUS: gpus.whole} if is_counted else self.counts, gpus.shares)

    def __getitem__(self, name: str) -> int:
        return self.counts.get(name, 0)

    def __add__(self, other: "Amount") -> "Amount":
        total = Amount(self.counts | {name: self[name] + n for name, n in other.counts.items()})
        if self.gpu_shares or other.gpu_shares:
            return total.with_gpus(self.gpus.plus(other.gpus))
        return total

    def __sub__(self, other: "Amount") -> "Amount":
        rest = Amount(self.counts | {name: self[name] - n for name, n in other.counts.items()})
        if self.gpu_shares or other.gpu_shares:
            return rest.with_gpus(self.gpus.minus(other.gpus))
        return rest

    def __mul__(self, times: int) -> "Amount":
        counts = {name: n * times for name, n in self.counts.items()}
        return Amount(counts, self.gpu_shares and tuple(sorted(self.gpu_shares * times)))

    def __floordiv__(self, need: "Amount") -> int:
        """How many times `need` fits."""
        have = self.counts.get
        times = [have(name, 0) // n for name, n in need.counts.items() if n > 0]
        if need.gpu_shares:
            return self.gpus.times(need.gpus, max(0, min(times, default=sys.maxsize)))
        return max(0, min(times))

    def __and__(self, other: "Amount") -> "Amount":
        """The part of this room that `other` has too."""
        least = Amount({name: min(n, other[name]) for name, n in self.counts.items()})
        if self.gpu_shares or other.gpu_shares:
            return least.with_gpus(self.gpus.within(other.gpus))
        return least

    def short_of(self, need: "Amount") -> list[str]:
        short = [name for name, n in need.counts.items() if n > 0 and self[name] < n]
        if need.gpu_shares and GPUS not in short and not self.gpus.times(need.gpus, 1):
            short.append(GPUS)
        return short


class Demand(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one task asks for."""

    cpus: Positive = 1
    """Per rank."""
    memory_bytes: Count = 0
    """Per rank."""
    per_node: Amount = Amount()
    """GPUs or a share of one, and named resources, on each node that the task uses."""
    ranks: Positive | None = None
    """None for a plain task, which is one process and sees no rank variables."""
    ranks_per_node: Positive | None = None
    whole_nodes: Positive | None = None
    launch: Launch = "rank"
    max_cpus: Positive | None = None
    """Makes a plain task moldable: it gets from `cpus` to this many cores."""
    is_memory_auto: bool = False
    """For `--mem auto`: it reserves what history predicts, and has no limit of its own."""

    @property
    def may_run_alone(self) -> bool:
        """Whether one node would do, if it were large enough."""
        return self._node_count() in (None, 1)

    def need(self, ranks: int, capacity: Amount) -> Amount:
        """What this many of the task's ranks take of a node."""
        counts = {CORES: ranks * self.cpus, **self.per_node.counts}
        if self.whole_nodes:
            counts[CORES] = max(counts[CORES], capacity[CORES])
        if self.memory_bytes:
            counts[MEMORY] = ranks * self.memory_bytes
        return Amount(counts, self.per_node.gpu_shares)

    def need_alone(self, capacity: Amount) -> Amount | None:
        """What the whole task takes of a node, if it can run there by itself."""
        ranks = self.ranks or 1
        need = self.need(ranks, capacity)
        return need if self.may_run_alone and capacity // need else None

    def ranks_within(self, room: Amount, capacity: Amount) -> int:
        """How many of the task's ranks fit into `room`, on a node of this capacity."""
        ranks = self.ranks or 1
        if nodes := self._node_count():
            each = min(ranks, self.ranks_per_node or math.ceil(ranks / nodes))
            return each if room // self.need(each, capacity) else 0
        if room.short_of(self.per_node):
            return 0
        return min(ranks, room // Amount({CORES: self.cpus, MEMORY: self.memory_bytes}))

    def split(self, offers: Iterable[tuple[str, int]]) -> list[tuple[str, int]] | None:
        """Divide the ranks among the fewest nodes that suffice. None if no set does.

        Offers and the result are (node, ranks). Of equal offers, earlier ones win.
        """
        best = sorted((offer for offer in offers if offer[1] > 0), key=lambda offer: -offer[1])
        left = self.ranks or 1
        if self.whole_nodes and not self.ranks_per_node:
            each, over = divmod(left, self.whole_nodes)
            chosen = best[: self.whole_nodes]
            pieces = [(name, each + (place < over)) for place, (name, _) in enumerate(chosen)]
            return pieces if len(pieces) == self.whole_nodes else None
        pieces = []
        for name, ranks in best:
            pieces.append((name, min(ranks, left)))
            if (left := left - ranks) <= 0:
                return pieces
        return None

    def fits(self, capacities: Sequence[Amount]) -> bool:
        """Whether an idle cluster of these nodes can run the task."""
        return self.split(("", self.ranks_within(each, each)) for each in capacities) is not None

    def at_once(self, capacities: Sequence[Amount]) -> int:
        """About how many such tasks these nodes can run at a time."""
        if alone := sum(each // need for each in capacities if (need := self.need_alone(each))):
            return alone
        ranks = sum(self.ranks_within(each, each) for each in capacities)
        return max(1, ranks // (self.ranks or 1)) if self.fits(capacities) else 0

    def _node_count(self) -> int | None:
        if self.ranks_per_node:
            return math.ceil((self.ranks or 1) / self.ranks_per_node)
        return self.whole_nodes
