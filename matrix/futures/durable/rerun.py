"""Gives a run's futures the calls of earlier runs: their results, or their unfinished tasks."""

import os
import threading
from collections import Counter
from functools import partial
from typing import Any, Literal

from matrix.client.control import cancel_tasks
from matrix.client.query.jobs import JobReader
from matrix.futures.durable.earlier import EarlierCalls, EarlierChunk
from matrix.futures.durable.files import stamps_now
from matrix.futures.durable.leftovers import Leftovers
from matrix.futures.durable.stored import CallRecord, record_at
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.model.job import JobSpec
from matrix.model.outcome import FileStamps
from matrix.model.records import ChunkState, Result
from matrix.model.requests import NewResults
from matrix.model.states import UNFINISHED, StateCode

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
        self, future: TaskFuture[Any], call: CallRecord, spec: JobSpec, row: list[bytes]
    ) -> bool:
        """Returns False if the call must be submitted. `row` is a command's."""
        with self._lock:
            self._leftovers.on_made(call)
            fate: Fate = "new"
            if found := self._earlier.find(call.key):
                chunk, offset = found
                files = self._files_now(spec, row)
                state = chunk.state if chunk.state and not files else chunk.read(self._reader)
                if state.codes[offset] not in UNFINISHED:
                    fate = self._take_result(future, chunk, offset, files)
                elif self._may_adopt(chunk, state, offset, spec, files):
                    fate = self._adopt(future, chunk, state, offset)
                self._leftovers.on_found(chunk, offset, is_claimed=fate != "new")
            if fate == "new" and not self.fates["new"]:
                self._job.before_new_calls()
            if fate == "new" and spec.outputs:
                self._kill_writers(call)
            self.fates[fate] += 1
            return fate != "new"

    def settle(self, *, is_waiting: bool, is_final: bool) -> int:
        """As `Leftovers.settle`."""
        with self._lock:
            return self._leftovers.settle(is_waiting=is_waiting, is_final=is_final)

    def _files_now(self, spec: JobSpec, row: list[bytes]) -> FileStamps | None:
        if not (spec.inputs or spec.outputs):
            return None
        return stamps_now(os.fsencode(self._job.session.directory.path), spec, row)

    def _take_result(
        self, future: TaskFuture[Any], chunk: EarlierChunk, offset: int, files: FileStamps | None
    ) -> Fate:
        result = chunk.take_result(offset)
        if result and _is_finished_work(future, result) and result.outcome.files == files:
            future.location = chunk.number, offset
            if self._job.give_found(future, result):
                return "found"
            future.location = None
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
        if not files and _options_of(before) == _options_of(spec):
            return True
        if (running := self._job.running().get((chunk.number, offset))) is None:
            return _options_of(before) == _options_of(spec)
        return not files or (running.inputs or {}) == files.inputs

    def _kill_writers(self, call: CallRecord) -> None:
        """Earlier commands with the same outputs must be dead before this one starts."""
        for number, offset in self._job.running():
            chunk = self._earlier.chunks.get(number)
            is_unclaimed = chunk is not None and offset in chunk.unclaimed
            if chunk and is_unclaimed and record_at(chunk.identities, offset).name == call.name:
                cancel_tasks(self._job.session, self._reader, {number: [offset]})

    def _adopt(
        self, future: TaskFuture[Any], chunk: EarlierChunk, state: ChunkState, offset: int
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


def _is_finished_work(future: TaskFuture[Any], result: Result) -> bool:
    if future.shell is not None and not future.shell.check:
        return result.code != StateCode.CANCELLED and result.outcome.reason in (None, "exit")
    return result.code == StateCode.SUCCEEDED


def _options_of(spec: JobSpec) -> object:
    """Those that are no part of an identity. A call that has not started gets the new ones."""
    python = spec.python and spec.python.executable
    return spec.demand, spec.timeout_s, spec.retries, spec.priority, spec.restartable, python
