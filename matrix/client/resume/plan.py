"""What `--resume` would inherit, adopt and run. Working that out changes nothing."""

from collections.abc import Iterator, Sequence

from matrix.client.files import StampCollector
from matrix.client.query.reader import Table
from matrix.client.query.running import RunningTasks
from matrix.client.query.selection import Selection, select
from matrix.client.resume.earlier import EarlierJobs
from matrix.client.resume.matching import Matcher
from matrix.client.resume.new_tasks import NewTasks
from matrix.client.resume.notes import Notes
from matrix.client.resume.runs import Run
from matrix.client.resume.staleness import Judge
from matrix.client.resume.upstream import Upstream
from matrix.cluster.directory import Directory
from matrix.model.errors import InputError
from matrix.model.job import CHUNK_TASKS, Adopted
from matrix.model.records import Result


def select_redo(new: NewTasks, typed: Sequence[str]) -> Selection:
    found: dict[int, set[int]] = {}
    for one in typed:
        if not (selection := select(one, range(new.chunk_count), new.chunk)):
            raise InputError(
                f"--redo {one}: there is no such task. Give indexes, a name or a glob."
            )
        for chunk, offsets in selection.items():
            found.setdefault(chunk, set()).update(offsets)
    return {chunk: sorted(found[chunk]) for chunk in sorted(found)}


class ResumePlan:
    """Its counts and notes are complete once `successes` has been read to its end."""

    def __init__(
        self,
        table: Table,
        directory: Directory,
        new: NewTasks,
        earlier: EarlierJobs,
        files: StampCollector,
        running: RunningTasks,
        redo: Selection,
    ) -> None:
        self._new = new
        self._matcher = Matcher(new, directory, running)
        earlier.match(self._matcher)
        upstream = Upstream(table, new.specs[0])
        self.notes = Notes(new, upstream.reader)
        judge = Judge(new, files, upstream, self.notes, earlier.other_writer)
        judge.judge(redo)
        self.notes.look_for_dropped(self._matcher.dropped, files)
        self.has_stale = judge.has_stale or self._matcher.has_lost_output
        self.without_output = self._matcher.without_output()
        self.done = 0
        self.adopted: dict[int, Adopted] = {}
        """By position."""
        self.sources: set[int] = set()
        """The jobs that the successes are from."""

    def successes(self) -> Iterator[tuple[int, Run, Result, int]]:
        """Each that counts: its chunk, its run, its result as it was, and its offset."""
        for chunk in range(self._new.chunk_count):
            runs = []
            for run, result, offset in self._new.results(chunk):
                runs.append((offset, run))
                if run.running:
                    self.adopted[chunk * CHUNK_TASKS + offset] = run.running
                elif result:
                    self.done += 1
                    self.sources.add(run.found_in)
                    yield chunk, run, result, offset
            if runs:
                self.notes.compare(chunk, runs)

    def to_run(self, *, with_why: bool) -> Iterator[tuple[int, str]]:
        """Each task that is neither inherited nor adopted, by its position."""
        doubts = self._new.doubts() if with_why else {}
        for chunk in range(self._new.chunk_count):
            whys, first = self._new.whys(chunk), chunk * CHUNK_TASKS
            for offset in range(len(self._new.chunk(chunk))):
                if offset not in whys:
                    why = doubts.get(first + offset)
                    yield (
                        first + offset,
                        why or (self._matcher.why_unmatched(first + offset) if with_why else ""),
                    )
                elif why := whys[offset]:
                    yield first + offset, why
