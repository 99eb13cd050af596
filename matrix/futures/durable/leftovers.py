"""Decides what becomes of the calls of earlier runs that this run does not make.

A script that is run again waits only for finished calls until it gets to where it was. So once it
waits for unfinished ones, it has made all the earlier calls that it wants for now. It may yet want
more later, so until it ends, a call that is running is stopped only if its code has changed.
"""

from collections import defaultdict
from collections.abc import Container

from matrix.client.query.reader import JobReader
from matrix.futures.durable.earlier import EarlierCalls, EarlierChunk
from matrix.futures.durable.stored import CallRecord, record_at
from matrix.futures.future import Location
from matrix.futures.job import OpenJob
from matrix.model.job import CHUNK_TASKS
from matrix.model.requests import Cancel, MarkOutdated
from matrix.model.states import UNFINISHED, StateCode


class Leftovers:
    def __init__(self, job: OpenJob, reader: JobReader, earlier: EarlierCalls) -> None:
        self._job = job
        self._reader = reader
        self._earlier = earlier
        self._versions = defaultdict[int, set[int]](set)
        self._lineages = defaultdict[int, set[int]](set)
        """These two are by name, for the calls that this run has made."""
        self._edited: set[int] = set()
        """The names of which this run has made a version that no earlier run did."""
        self._replaced: set[Location] = set()
        """This run has made these again, as new tasks."""
        self._revived = defaultdict[int, list[int]](list)
        """By chunk: the outdated calls that this run has made after all."""
        self._stopped: set[Location] = set()
        self._decided_on: tuple[int, int, bool] | None = None

    def on_made(self, call: CallRecord) -> None:
        self._versions[call.name].add(call.version)
        if (call.name, call.version) not in self._earlier.versions:
            self._edited.add(call.name)
        self._lineages[call.name].add(call.lineage)

    def on_found(self, chunk: EarlierChunk, offset: int, *, is_claimed: bool) -> None:
        assert chunk.state is not None
        if not is_claimed:
            self._replaced.add((chunk.number, offset))
            return
        chunk.unclaimed.remove(offset)
        if offset in chunk.state.outdated:
            self._revived[chunk.number].append(offset)

    @property
    def unwanted(self) -> int:
        return len(self._stopped - self._replaced)

    def replace_now(self, locations: list[Location]) -> None:
        """Cancels these calls. All queued leftovers go too, as a cancel for each would be slow."""
        self._replaced.update(locations)
        if not self._stopped.issuperset(locations):
            self.settle(is_waiting=True, is_final=False)

    def settle(self, *, is_waiting: bool, is_final: bool) -> None:
        """Mark what is outdated, and cancel that.

        `is_final`: the run has made all its calls. One that has made none changes nothing.
        """
        known = len(self._edited), len(self._replaced), is_waiting
        if not self._versions or (known == self._decided_on and not (is_final or self._revived)):
            return
        self._decided_on = known
        chunks = [chunk for chunk in self._earlier.chunks.values() if chunk.unclaimed]
        added = defaultdict[int, list[int]](list)
        stopped: list[Location] = []
        for chunk in chunks:
            state = chunk.read(self._reader)
            running = self._job.running() if is_waiting and not state.is_finished else None
            for offset in chunk.unclaimed:
                code, location = state.codes[offset], (chunk.number, offset)
                if self._is_outdated(chunk, offset, code, running, is_final):
                    if code in UNFINISHED and location not in self._stopped:
                        stopped.append(location)
                    if offset not in state.outdated:
                        added[chunk.number].append(offset)
            state.outdated.update(added.get(chunk.number, ()))
        self._stop(stopped)
        self._mark(added)

    def _is_outdated(
        self,
        chunk: EarlierChunk,
        offset: int,
        code: int,
        running: Container[Location] | None,
        is_final: bool,
    ) -> bool:
        """`running` is None unless the run is waiting."""
        call, location = record_at(chunk.identities, offset), (chunk.number, offset)
        is_edited = call.name in self._edited and call.version not in self._versions[call.name]
        if is_edited or location in self._replaced:
            return True
        if code == StateCode.SUCCEEDED:
            return is_final and call.lineage not in self._lineages.get(call.name, [call.lineage])
        return is_final or (code in UNFINISHED and running is not None and location not in running)

    def _stop(self, locations: list[Location]) -> None:
        if locations:
            self._stopped.update(locations)
            first, *more = (chunk * CHUNK_TASKS + offset for chunk, offset in locations)
            session = self._job.session
            session.call(session.home_of(self._job.id), Cancel(self._job.id, first, more=more))

    def _mark(self, added: dict[int, list[int]]) -> None:
        session, job = self._job.session, self._job.id
        revived, self._revived = self._revived, defaultdict(list)
        marks = (MarkOutdated(job, one, added[one], revived[one]) for one in {*added, *revived})
        session.call_all([(session.home_of(job, mark.chunk), mark) for mark in marks])
