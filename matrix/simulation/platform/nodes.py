"""Which nodes are free, and which a job gets."""

import heapq
import itertools
from collections.abc import Sequence

from matrix.formats.elastisim.topology import Host


class Nodes:
    """A node is its place in the platform's list. Lower places are given out first."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._gpus = [host.gpus.number for host in hosts]
        self._jobs = [0] * len(hosts)
        self._free: dict[int, list[int]] = {}
        """Heaps, by the number of GPUs."""
        for node, gpus in enumerate(self._gpus):
            self._free.setdefault(gpus, []).append(node)

    def free(self, gpus: int) -> int:
        """How many have no job, and at least so many GPUs."""
        return sum(map(len, self._heaps(gpus)))

    def take(self, count: int, gpus: int) -> list[int]:
        """Free nodes, and when those run out, the ones with the fewest jobs."""
        heaps = self._heaps(gpus)
        taken = [
            heapq.heappop(min(filter(None, heaps))) for _ in range(min(count, self.free(gpus)))
        ]
        if len(taken) < count:
            busy = itertools.compress(itertools.count(), self._jobs)
            fitting = (node for node in busy if self._gpus[node] >= gpus)
            taken += heapq.nsmallest(count - len(taken), fitting, key=self._jobs.__getitem__)
        for node in taken:
            self._jobs[node] += 1
        return taken

    def release(self, nodes: Sequence[int]) -> None:
        for node in nodes:
            self._jobs[node] -= 1
            if not self._jobs[node]:
                heapq.heappush(self._free[self._gpus[node]], node)

    def _heaps(self, gpus: int) -> list[list[int]]:
        return [heap for number, heap in self._free.items() if number >= gpus]
