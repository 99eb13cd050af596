"""What the user should know about the successes that count, where MATRIX cannot be sure of them."""

import os
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cache

from matrix.client.files import StampCollector
from matrix.client.query.reader import JobReader
from matrix.client.resume.new_tasks import NewTasks
from matrix.client.resume.runs import Run, streams_of
from matrix.formats.makers import Makers
from matrix.formats.wording import first_few, plural
from matrix.model.gpu_shares import as_decimal
from matrix.model.job import CHUNK_TASKS, JobSpec
from matrix.model.outcome import MISSING
from matrix.model.paths import FileQuery, absolute, paths_of, shown

SPANS_SHOWN = 20
LEFT_BEHIND_KEPT = 100
_ARRAY_INDEXES = (b"SLURM_ARRAY_TASK_ID", b"PBS_ARRAY_INDEX", b"PBS_ARRAYID")
_UNSTAMPED = "before any --inputs were declared. Those are taken to be unchanged"


@dataclass
class _Difference:
    how: str
    """In the first such task."""
    tasks: int = 0
    spans: list[range] = field(default_factory=list)
    """The indexes of the first of those tasks."""

    def add(self, index: int) -> None:
        self.tasks += 1
        if self.spans and self.spans[-1].stop == index:
            self.spans[-1] = range(self.spans[-1].start, index + 1)
        elif len(self.spans) < SPANS_SHOWN:
            self.spans.append(range(index, index + 1))

    def indexes(self) -> str:
        listed = ",".join(f"{one[0]}-{one[-1]}" if one[1:] else str(one[0]) for one in self.spans)
        return listed + ",..." * (sum(map(len, self.spans)) < self.tasks)


class Notes:
    def __init__(self, new: NewTasks, reader: Callable[[int], JobReader | None]) -> None:
        self._new = new
        self._reader = reader
        self._between = cache(self._compare_specs)
        self._unstamped: set[int] = set()
        self._differences: dict[str, _Difference] = {}
        """By what differs."""
        self._others: list[str] = []
        self.left_behind: tuple[bytes, ...] = ()
        """As in `Lineage`, so that the next resume says so again."""

    def add_unstamped(self, position: int) -> None:
        self._unstamped.add(position)

    def compare(self, number: int, runs: list[tuple[int, Run]]) -> None:
        """With the runs of one chunk that count, each by its offset."""
        chunk = self._new.chunk(number)
        indexes = chunk.all_indexes()
        for offset, run in runs:
            index, spec_id = indexes[offset], chunk.spec_id_at(offset)
            differences = self._between(run.found_in, run.spec_id, spec_id)
            now = streams_of(self._new.specs[spec_id], index, chunk.values(offset, index))
            if now != run.streams:
                differences = differences | {
                    flag: _difference(flag, then and os.fsdecode(then), path and os.fsdecode(path))
                    for flag, then, path in zip(
                        ("--stdout", "--stderr"), run.streams, now, strict=True
                    )
                    if then != path
                }
            if number * CHUNK_TASKS + offset in self._unstamped:
                differences = differences | {"--inputs": _UNSTAMPED}
            for what, how in differences.items():
                self._differences.setdefault(what, _Difference(how)).add(index)

    def look_for_dropped(self, dropped: Set[bytes], files: StampCollector) -> None:
        """`dropped` are outputs of earlier versions. They stay, so a glob may read them."""
        inputs: dict[bytes, int] = {}
        left = {absolute(self._new.specs[0].directory, path): path for path in dropped}
        for number in range(self._new.chunk_count if dropped else 0):
            chunk = self._new.chunk(number)
            for offset, task in enumerate(chunk.tasks()):
                spec = self._new.specs[chunk.spec_id_at(offset)]
                for path in paths_of(spec.outputs, *task):
                    left.pop(absolute(spec.directory, path), None)
                for path in paths_of(spec.inputs, *task):
                    inputs.setdefault(absolute(spec.directory, path), number * CHUNK_TASKS + offset)
        paths = sorted(left)
        makers = Makers({path: at for at, path in enumerate(paths)}, set(inputs))
        read = {
            paths[at]: reader
            for one, reader in inputs.items()
            for at in makers.of(one)
            if paths[at] != one
        }
        [(_, stamps)] = files.stamp_each([(None, dict.fromkeys(map(FileQuery, read)))])
        if found := [path for path in read if stamps[FileQuery(path)] != MISSING]:
            self.left_behind = tuple(left[path] for path in found[:LEFT_BEHIND_KEPT])
            names = [repr(os.fsdecode(shown(path))) for path in self.left_behind]
            self._others.append(
                f"the inputs of {self._new.describe(read[found[0]])} take in what a task that has "
                f"left the workflow once wrote: {first_few(names)}.\n"
                "If that is not meant, delete it, and repeat the command."
            )

    def lines(self) -> Iterator[str]:
        for one in self._differences.values():
            yield (
                f"{plural(one.tasks, 'task')} counted as done, but ran {one.how}.\n"
                f"To run {'them' if one.tasks > 1 else 'it'} again, add --redo {one.indexes()}."
            )
        yield from self._others

    def _compare_specs(self, job: int, its_spec: int, our_spec: int) -> dict[str, str]:
        if (reader := self._reader(job)) is None:
            return {}
        then, now = _settings(reader.spec(its_spec)), _settings(self._new.specs[our_spec])
        return {key: _difference(key, then[key], now[key]) for key in now if then[key] != now[key]}


def _settings(spec: JobSpec) -> dict[str, object]:
    """Those that may change what a task does, and yet are no part of its identity."""
    demand = spec.demand
    element = next(filter(None, map(spec.environment.get, _ARRAY_INDEXES)), None)
    return {
        "--ranks": demand.ranks,
        "--ranks-per-node": demand.ranks_per_node,
        "--nodes": demand.whole_nodes,
        "--launch": None if demand.launch == "rank" else demand.launch,
        "--gpus": as_decimal(parts) if (parts := demand.per_node.gpu_parts) else None,
        "the batch array's element": element and os.fsdecode(element),
    }


def _difference(what: str, then: object, now: object) -> str:
    if then is None:
        return f"without {what} {now}"
    return f"with {what} {then}, not {'without' if now is None else now}"
