"""Makes a call in one rank; and in rank 0, the list of all the ranks' results."""

import contextlib
import os

from matrix.futures import wire
from matrix.futures.pickles import load
from matrix.futures.ranks import world
from matrix.futures.worker.__main__ import CallHandler
from matrix.futures.worker.values import WorkerValues
from matrix.launcher.mpi.call_protocol import RankAnswer
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.values import ValueFile


class RankHandler(CallHandler):
    def __init__(self, spec: JobSpec, rank: int, size: int) -> None:
        super().__init__(spec)
        self._rank, self._size = rank, size
        self._world_size = spec.demand.ranks or 1

    def answer(self, attempt: Attempt) -> RankAnswer:
        succeeded, value, written, _ = self.call(attempt)
        try:
            world.refuse_other_size(self._world_size)
        except RuntimeError as error:
            self._delete(written)
            return self._failure(error)
        if not succeeded:
            return RankAnswer(self._rank, False, self._out_of_file(value, written), log=self.log)
        return RankAnswer(self._rank, True, value, written, self.log, self._path_of(written))

    def gather(self, answers: list[RankAnswer]) -> RankAnswer:
        """Large arrays are mapped and written again, so none needs memory of its own here."""
        values = self._values
        try:
            self.log = self._joined([answer.log for answer in answers if answer.log])
            value = values.dump([load(answer.value, values) for answer in answers])
        except Exception as error:
            return self._failure(error)
        finally:
            self._remove_parts(answers)
        return RankAnswer(0, True, value, values.written, self.log)

    def _dump_error(self, error: BaseException) -> bytes:
        with contextlib.suppress(AttributeError, TypeError):  # It may be frozen.
            error.add_note(f"Raised in rank {self._rank} of {self._size}.")
        return super()._dump_error(error)

    def _failure(self, error: Exception) -> RankAnswer:
        value = self._dump_error(error)
        value = self._out_of_file(value, self._values.written)
        return RankAnswer(self._rank, False, value, log=self.log)

    def _out_of_file(self, value: bytes, file: ValueFile | None) -> bytes:
        """Only the first piece's node would keep a file, and any rank may raise."""
        if file is not None:
            value = WorkerValues(None).dump(load(value, self._values))
            self._delete(file)
        return value

    def _joined(self, logs: list[bytes]) -> bytes | None:
        """Each is the value of a list of entries, and has no file."""
        entries = [entry for log in logs for entry in load(log, self._values)]
        return WorkerValues(None).dump(entries) if entries else None

    def _remove_parts(self, answers: list[RankAnswer]) -> None:
        """With this host's copies of other hosts' files."""
        for answer in answers:
            self._delete(answer.value_file)
        parts = (part for answer in answers for part in (answer.value, answer.log) if part)
        self._values.remove_blobs([blob for part in parts for blob in wire.blobs_in(part)])

    def _path_of(self, file: ValueFile | None) -> bytes | None:
        return os.fsencode(self._values.path_of(file)) if file else None

    def _delete(self, file: ValueFile | None) -> None:
        if path := self._path_of(file):
            with contextlib.suppress(OSError):
                os.unlink(path)
