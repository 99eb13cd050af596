"""Decides which of the matched runs still count: by their files, and then by their ancestry."""

import os
from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from matrix.client.files import CHUNKS_AT_ONCE, Answers, Queries, StampCollector
from matrix.client.resume.new_tasks import NewTasks
from matrix.client.resume.notes import Notes
from matrix.client.resume.runs import Origin, Run
from matrix.client.resume.upstream import Upstream
from matrix.formats.stamps import has_fewer_files, keeping_count
from matrix.model.job import CHUNK_TASKS
from matrix.model.outcome import MISSING, FileStamps, Stamps
from matrix.model.paths import FileQuery, absolute, input_query, paths_of, shown

_NO_STAMPS = FileStamps()


class _Candidate(Struct, frozen=True, gc=False):
    position: int
    run: Run
    inputs: dict[bytes, FileQuery]
    outputs: dict[bytes, FileQuery]


class _Valid(Struct, frozen=True, gc=False):
    """A run that counts so far."""

    origin: Origin
    parents: list[Origin]
    is_first_stamped: bool
    """Its task had no inputs then. Those that it has now may have brought it more parents."""


class Judge:
    def __init__(
        self,
        new: NewTasks,
        files: StampCollector,
        upstream: Upstream,
        notes: Notes,
        overwritten: Callable[[int, bytes], str | None],
    ) -> None:
        """`overwritten` says why an output may have another writer than a job, if it may."""
        self._new = new
        self._files = files
        self._upstream = upstream
        self._notes = notes
        self._overwritten = overwritten
        self._parents: dict[int, list[int]] = {}
        """Within the new job. This and the next are by position, and only for a workflow."""
        self._valid: dict[int, _Valid] = {}
        self.has_stale = False

    def judge(self, redo: Mapping[int, list[int]]) -> None:
        """`redo` has offsets by chunk."""
        for candidates, stamps in self._files.stamp_each(self._rounds(redo)):
            stale = {}
            for one in candidates:
                if why := self._by_files(one, stamps):
                    stale[one.position] = why
                elif self._new.lineage.workflow is not None:
                    is_first = bool(one.inputs) and not (one.run.files and one.run.files.inputs)
                    self._valid[one.position] = _Valid(one.run.origin, one.run.parents, is_first)
            self._set_stale(stale)
        self._set_stale(self._by_ancestry())

    def _rounds(self, redo: Mapping[int, list[int]]) -> Iterator[tuple[list[_Candidate], Queries]]:
        chunks = range(self._new.chunk_count)
        for first in chunks[::CHUNKS_AT_ONCE]:
            stale: dict[int, str] = {}
            candidates = [
                one
                for number in chunks[first : first + CHUNKS_AT_ONCE]
                for one in self._candidates(number, set(redo.get(number, ())), stale)
            ]
            self._set_stale(stale)
            queries = {
                query: one.run.host
                for one in candidates
                for query in (*one.inputs.values(), *one.outputs.values())
            }
            yield candidates, queries

    def _set_stale(self, whys: dict[int, str]) -> None:
        self.has_stale |= bool(whys)
        self._new.set_stale(whys)

    def _candidates(
        self, number: int, redo: set[int], stale: dict[int, str]
    ) -> Iterator[_Candidate]:
        """Those that only their files or parents can make stale. The others are put in `stale`."""
        chunk, first = self._new.chunk(number), number * CHUNK_TASKS
        for offset, parents in chunk.parents.items():
            if within := [p.chunk * CHUNK_TASKS + p.offset for p in parents if p.job is None]:
                self._parents[first + offset] = within
        indexes = chunk.all_indexes()
        for offset, run in self._new.runs(number).items():
            why = self._upstream.why_stale(run, chunk.parents.get(offset, ()))
            if why := "--redo names it" if offset in redo else why:
                stale[first + offset] = why
                continue
            spec, index = self._new.specs[chunk.spec_id_at(offset)], indexes[offset]
            values, directory = chunk.values(offset, index), spec.directory
            outputs = paths_of(spec.outputs, index, values)
            yield _Candidate(
                first + offset,
                run,
                {
                    p: input_query(directory, p, outputs)
                    for p in paths_of(spec.inputs, index, values)
                },
                {} if run.running else {p: FileQuery(absolute(directory, p)) for p in outputs},
            )

    def _by_files(self, task: _Candidate, stamps: Answers) -> str | None:
        """If the run still counts, its stamps are brought up to date."""
        run, then = task.run, task.run.files or _NO_STAMPS
        inputs: Stamps = {path: stamps[query] for path, query in task.inputs.items()}
        outputs: Stamps = {path: stamps[query] for path, query in task.outputs.items()}
        if inputs == then.inputs and outputs == then.outputs and outputs:
            return None
        for path, stamp in inputs.items():
            if stamp == MISSING:
                return f"its input {_named(path)} is missing"
            if then.inputs and stamp != then.inputs.get(path):
                how = "has changed" if path in then.inputs else "is new"
                return f"its input {_named(path)} {how}"
        if inputs and (removed := then.inputs.keys() - inputs.keys()):
            return f"{_named(min(removed))} is no longer among its inputs"
        for path, stamp in outputs.items():
            if stamp == MISSING:
                return f"its output {_named(path)} is missing"
            if has_fewer_files(stamp, then.outputs.get(path, MISSING)):
                return f"files are missing from its output {_named(path)}"
            stamp = outputs[path] = keeping_count(stamp, then.outputs.get(path, stamp))
            if stamp != then.outputs.get(path) and (
                why := run.doubt or self._overwritten(run.found_in, task.outputs[path].path)
            ):
                return f"its output {_named(path)} is not as it left it, and {why}"
        if run.doubt and not outputs:
            return run.doubt
        if (now := FileStamps(then.inputs | inputs, then.outputs | outputs)) != then:
            self._new.set_run(task.position, replace(run, files=now))
            if not then.inputs and inputs:
                self._notes.add_unstamped(task.position)
        return None

    def _by_ancestry(self) -> dict[int, str]:
        """A run counts only if its parents' runs are the very ones that it now comes after."""
        valid, stale = self._valid, {}
        for position, own in valid.items():
            parents = self._parents.get(position, ())
            now = [valid[parent].origin for parent in parents if parent in valid]
            if len(now) == len(parents) and now != own.parents and (why := _changed(own, set(now))):
                stale[position] = why
        running = [*stale, *{p for some in self._parents.values() for p in some if p not in valid}]
        children: dict[int, list[int]] = {}
        for child, parents in self._parents.items() if running else ():
            for parent in parents:
                children.setdefault(parent, []).append(child)
        for parent in running:  # It grows as this goes on.
            if some := [
                one for one in children.get(parent, ()) if one in valid and one not in stale
            ]:
                why = f"it comes after {self._new.describe(parent)}, which runs"
                stale |= dict.fromkeys(some, why)
                running += some
        return stale


def _changed(own: _Valid, now: set[Origin]) -> str | None:
    if max(now, default=(0, 0))[0] > own.origin[0]:
        return "a task that it comes after has run since"
    is_same = now >= set(own.parents) if own.is_first_stamped else now == set(own.parents)
    return None if is_same else "the tasks that it comes after have changed"


def _named(path: bytes) -> str:
    return repr(os.fsdecode(shown(path)))
