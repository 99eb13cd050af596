"""Samples what the lasting processes and the cluster directory hold, and judges its growth."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.harness import own_bytes
from bench.soak.bed import Bed, Command, allocation_of, role_of

MB = 1e6
ALLOWED = {
    "heap, MB": 6,
    "descriptors": 8,
    "threads": 4,
    "values, MB": 20,
    "the rest, MB": 20,
    "stores": 8,
    "daemons": 3,
}
"""How much the lowest sample may rise from the second quarter of the time to the last.

Work comes and goes, and a leak raises the floor. The heap must have room for the first filling of
LevelDB's write buffer, which has 4 MiB.
"""
LASTING = ("daemon", "launcher", "matrix work", "client", "client's daemon")


class Series(NamedTuple):
    owner: str
    measure: str


class Growth:
    def __init__(self, bed: Bed, allocation: str, service: Command) -> None:
        self._bed, self._allocation, self._service = bed, allocation, service
        self._lasting: dict[str, psutil.Process] = {}
        self._samples: dict[Series, list[float]] = defaultdict(list)
        self._ended: set[str] = set()

    def sample(self) -> None:
        if len(self._lasting) < len(LASTING):
            self._lasting = dict(self._find()) | self._lasting
        for owner, process in self._lasting.items():
            try:
                heap, descriptors = own_bytes(process) / MB, process.num_fds()
                found = {"heap, MB": heap, "descriptors": descriptors}
                self._note(owner, found | {"threads": process.num_threads()})
            except (psutil.NoSuchProcess, OSError, StopIteration):
                self._ended.add(owner)
        root = self._bed.directory.path
        stores = sum(path.is_dir() for path in root.glob("epochs/*/n*"))
        values = _megabytes(root / "values")
        rest = sum(
            _megabytes(root / name) for name in ("epochs", "events", "output", "allocations")
        )
        found = {"stores": stores, "values, MB": values, "the rest, MB": rest}
        self._note("cluster directory", found)
        daemons = sum(role_of(process) == "daemon" for process in self._bed.processes())
        self._note("all nodes", {"daemons": daemons})

    def _note(self, owner: str, found: dict[str, float]) -> None:
        for measure, value in found.items():
            self._samples[Series(owner, measure)].append(value)

    def _find(self) -> Iterator[tuple[str, psutil.Process]]:
        for process in self._bed.processes():
            if (role := role_of(process)) in LASTING and allocation_of(process) == self._allocation:
                yield role, process
        for client in self._service.processes():
            yield "client", client
            for process in client.children(recursive=True):
                if role_of(process) == "daemon":
                    yield "client's daemon", process

    def report(self) -> Iterator[str]:
        """Prints the floors, and yields what is wrong."""
        yield from (f"no {owner} was found" for owner in LASTING if owner not in self._lasting)
        yield from (f"the spared {owner} has ended" for owner in sorted(self._ended))
        print("The lowest sample in each quarter of the spared time:")
        for (owner, measure), values in sorted(self._samples.items()):
            cuts = [len(values) * quarter // 4 for quarter in range(5)]
            parts = (values[cuts[n] : cuts[n + 1]] or values for n in range(4))
            floors = list(map(min, parts))
            print(f"  {owner}, {measure}:", ", ".join(f"{one:.1f}" for one in floors), flush=True)
            if (rise := floors[3] - floors[1]) > ALLOWED[measure]:
                yield f"{owner}, {measure}: a rise of {rise:.1f}, and {ALLOWED[measure]} is allowed"


def _megabytes(folder: Path) -> float:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total / MB
