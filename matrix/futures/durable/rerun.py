"""Gives a run's futures the calls of earlier runs: their results, or their unfinished tasks."""

import os
import threading
from collections import Counter
from functools import partial
from typing import Any, Literal

from matrix.client.query.follow import await_tasks
from matrix.client.query.reader import JobReader
from matrix.futures.durable.earlier import EarlierCalls, EarlierChunk
from matrix.futures.durable.files import stamps_now
from matrix.futures.durable.future import CallFuture
from matrix.futures.durable.leftovers import Leftovers
from matrix.futures.durable.stored import CallRecord, is_finished_work
from matrix.futures.job import OpenJob
from matrix.model.job import JobSpec
from matrix.model.outcome import FileStamps
from matrix.model.records import ChunkState
from matrix.model.requests import NewResults
from matrix.model.states import UNFINISHED, StateCode

FRESH_S = 0.1
Fate = Literal["found", "adopted", "new"]


class Rerun:
    """Any thread may call it."""

    def __init__(self, job: OpenJob, reader: JobReader, earlier: EarlierCalls) -> None:
        self._job = job
        self._reader = reader
        self._earlier = earlier
        self._lock = threading.RLock()
        self._leftovers = Leftovers(job, reader, earlier)
        self.fates = Counter[Fate]()

    def claim(
        self, future: CallFuture[Any], call: CallRecord, spec: JobSpec, row: list[bytes]
    ) -> bool:
        """Returns False if the call must be submitted. `row` is a command's."""
        with self._lock:
            self._leftovers.on_made(call)
            fate: Fate = "new"
            if found := self._earlier.find(call.key):
                chunk, offset = found
                files = self._files_now(spec, row)
                state = chunk.state_for(self._reader, offset, 0 if files else FRESH_S)
                future.generation = state.generations.get(offset, 0)
                if state.codes[offset] not in UNFINISHED:
                    fate = self._take_result(future, chunk, offset, files)
                elif self._may_adopt(chunk, state, offset, spec, files):
                    fate = self._adopt(future, chunk, state, offset)
                self._leftovers.on_found(chunk, offset, is_claimed=fate != "new")
            if fate == "new":
                self._make_way(future, call, spec)
            self.fates[fate] += 1
            return fate != "new"

    def settle(self, *, is_waiting: bool, is_final: bool) -> int:
        """As `Leftovers.settle`. Returns how many calls are cancelled, and were not made anew."""
        with self._lock:
            self._leftovers.settle(is_waiting=is_waiting, is_final=is_final)
            return self._leftovers.unwanted

    def _files_now(self, spec: JobSpec, row: list[bytes]) -> FileStamps | None:
        if not (spec.inputs or spec.outputs):
            return None
        return stamps_now(os.fsencode(self._job.session.directory.path), spec, row)

    def _take_result(
        self, future: CallFuture[Any], chunk: EarlierChunk, offset: int, files: FileStamps | None
    ) -> Fate:
        result, may_fail = chunk.take_result(offset), bool(future.shell and not future.shell.check)
        if result and is_finished_work(result, may_fail=may_fail) and result.outcome.files == files:
            future.location = chunk.number, offset
            try:
                if self._job.give_found(future, result):
                    return "found"
            finally:
                future.location = future.location if future.done() else None
        return "new"

    def _may_adopt(
        self,
        chunk: EarlierChunk,
        state: ChunkState,
        offset: int,
        spec: JobSpec,
        files: FileStamps | None,
    ) -> bool:
        job, generation = self._reader.job, state.generations.get(offset, 0)
        if (
            job.cancels.stops_unstarted(chunk.number, offset, generation)
            or offset in state.outdated
        ):
            return False
        before = self._reader.spec(job.overrides.variant(state.spec_id_at(offset)).base)
        if before.directory != spec.directory:  # The project has been moved or copied.
            return False
        inputs = files.inputs if files else {}
        # One that no node reports may have ended just now, with other inputs.
        may_have_read = inputs and state.codes[offset] == StateCode.PROCESSING
        if not may_have_read and _options_of(before) == _options_of(spec):
            return True
        running = self._job.running().get((chunk.number, offset))
        return running is not None and (running.inputs or {}) == inputs

    def _make_way(self, future: CallFuture[Any], call: CallRecord, spec: JobSpec) -> None:
        future.generation = self._reader.job.cancels.first_generation(self._reader.job.generation)
        if not self.fates["new"]:
            self._job.before_new_calls()
        if spec.outputs:
            self._end_writers(call)

    def _end_writers(self, call: CallRecord) -> None:
        """Earlier commands with the same outputs must have ended before this one starts."""
        writers = [
            (chunk.number, offset)
            for chunk, offset in self._earlier.named(call.name)
            if chunk.state_for(self._reader, offset, 0).codes[offset] in UNFINISHED
        ]
        self._leftovers.replace_now(writers)
        for number, offset in writers:
            await_tasks(self._job.session, self._reader, {number: [offset]})

    def _adopt(
        self, future: CallFuture[Any], chunk: EarlierChunk, state: ChunkState, offset: int
    ) -> Fate:
        future.location = chunk.number, offset
        chunk.adopted[offset] = future
        if not chunk.is_followed:
            chunk.is_followed = True
            self._job.follow(chunk.number, state, partial(self._on_results, chunk))
        return "adopted"

    def _on_results(self, chunk: EarlierChunk, new: NewResults) -> None:
        """On the callback thread."""
        with self._lock:
            chunk.on_results(new)
            assert chunk.state is not None
            codes = chunk.state.codes
            offsets = [offset for offset in chunk.adopted if codes[offset] not in UNFINISHED]
            ended = [(chunk.adopted.pop(at), codes[at], chunk.take_result(at)) for at in offsets]
        for future, code, result in ended:
            if result is None:
                self._job.delivery.on_code(future, code)
            else:
                self._job.delivery.on_recorded(future, result)


def _options_of(spec: JobSpec) -> object:
    """Those that are no part of an identity. A call that has not started gets the new ones."""
    python = spec.python and spec.python.executable
    return spec.demand, spec.timeout_s, spec.retries, spec.priority, spec.restartable, python
