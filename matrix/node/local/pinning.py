"""Which of a node's free CPUs and GPUs a task gets."""

import bisect

from matrix.model.settings import NodeSettings, NumaNode


class _Domain:
    """What is free of one NUMA node."""

    def __init__(self, numa: NumaNode, node: NodeSettings) -> None:
        ours = set(node.cpu_ids)
        self.cores = [[cpu for cpu in core if cpu in ours] for core in numa.cores]
        """The free hardware threads of each core."""
        self._sizes = list(map(len, self.cores))
        self.free = sum(self._sizes)
        self.near = set(numa.gpu_ids)

    def take(self, count: int) -> list[int]:
        """Takes idle cores first.

        A wide task's last, odd thread goes to a core that is in use. A task of one thread gets an
        idle core, if there is one.
        """
        taken: list[int] = []
        cores = list(zip(self.cores, self._sizes, strict=True))
        idle = [core for core, size in cores if len(core) == size > 0]
        in_use = sorted((c for c, size in cores if 0 < len(c) < size), key=len, reverse=True)
        spare = sum(map(len, in_use))
        for core in (*idle, *in_use):
            if not (wanted := count - len(taken)):
                break
            if taken and wanted < len(core) and wanted <= spare and core not in in_use:
                continue
            taken += core[:wanted]
            del core[:wanted]
        self.free -= count
        return taken

    def release(self, core: list[int], cpu: int) -> None:
        bisect.insort(core, cpu)
        self.free += 1


class Pinning:
    def __init__(self, node: NodeSettings) -> None:
        layout = node.numa_nodes or (NumaNode(tuple((cpu,) for cpu in sorted(node.cpu_ids))),)
        self._domains = [_Domain(numa, node) for numa in layout]
        self._core_of = {
            cpu: (domain, core) for domain in self._domains for core in domain.cores for cpu in core
        }
        self._gpu_ids = node.gpu_ids
        self._free_gpus = set(node.gpu_ids)

    def take(self, cpus: int, gpus: int) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """Returns CPU ids (none if tasks are not pinned) and GPU ids. Enough must be free."""
        gpu_ids = self._take_gpus(gpus, cpus) if gpus else ()
        return self.take_cpus(cpus, gpu_ids), gpu_ids

    def take_cpus(self, cpus: int, gpu_ids: tuple[str, ...]) -> tuple[int, ...]:
        cpu_ids: list[int] = []
        while self._core_of and (wanted := cpus - len(cpu_ids)):
            domain = self._choose(wanted, gpu_ids)
            cpu_ids += domain.take(min(wanted, domain.free))
        return tuple(cpu_ids)

    def release(self, cpu_ids: tuple[int, ...], gpu_ids: tuple[str, ...]) -> None:
        for cpu in cpu_ids:
            domain, core = self._core_of[cpu]
            domain.release(core, cpu)
        self._free_gpus.update(gpu_ids)

    def _take_gpus(self, count: int, cpus: int) -> tuple[str, ...]:
        """Prefers a NUMA node that has enough free GPUs, and then one that also has the CPUs."""

        def fit(domain: _Domain) -> tuple[int, bool, int]:
            near = len(domain.near & self._free_gpus)
            return max(0, count - near), domain.free < cpus, near

        near = min(self._domains, key=fit).near
        free = (gpu for gpu in self._gpu_ids if gpu in self._free_gpus)
        taken = tuple(sorted(free, key=lambda gpu: gpu not in near)[:count])
        self._free_gpus.difference_update(taken)
        return taken

    def _choose(self, wanted: int, gpu_ids: tuple[str, ...]) -> _Domain:
        """Prefers a NUMA node with room for the whole task, and then one near the task's GPUs.

        Of those it takes the fullest, which leaves room for wide tasks, but spares any with an idle
        GPU.
        """

        def fit(domain: _Domain) -> tuple[bool, bool, int, bool, int]:
            lacking = max(0, wanted - domain.free)
            is_far = domain.near.isdisjoint(gpu_ids)
            return lacking > 0, is_far, lacking, bool(domain.near & self._free_gpus), domain.free

        return min((domain for domain in self._domains if domain.free), key=fit)
