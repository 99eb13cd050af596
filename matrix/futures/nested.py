"""A worker as a client of its own job, for the tasks that its calls submit."""

import concurrent.futures
import contextlib
import os
import threading
from collections import deque

from msgspec.structs import replace

from matrix.client.query.reader import read_job
from matrix.client.session import Session
from matrix.cluster.directory import Directory
from matrix.futures import current, waiting
from matrix.futures.durable.calls import IdentifiedCalls
from matrix.futures.durable.descriptions import Describer
from matrix.futures.durable.earlier import EarlierCalls
from matrix.futures.durable.future import CallFuture
from matrix.futures.durable.rerun import Rerun
from matrix.futures.durable.stored import identities_of, record_at
from matrix.futures.job import OpenJob
from matrix.futures.submit.numbering import Numbering
from matrix.futures.submit.specs import Specs
from matrix.futures.worker.fetcher import connect_from_worker
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import (
    CHILD_CHUNKS,
    CHUNK_TASKS,
    FIRST_CHILD_CHUNK,
    FIRST_CHILD_INDEX,
    JobSpec,
)
from matrix.model.requests import ReserveChunks
from matrix.model.resources import Demand
from zht.client.connection import ConnectionClosed

_opening = threading.Lock()
_job: "NestedJob | None" = None
"""It serves all of this worker's calls, one after another."""


def job_of_current_call() -> "NestedJob":
    global _job
    with _opening:
        if (attempt := current.attempt) is None:
            raise RuntimeError("current_executor() is for a function that an executor is running")
        if current.spec is None:
            raise RuntimeError(
                "this cluster was started by another release, whose tasks cannot submit tasks. "
                "Run `matrix down`, and then `matrix up`."
            )
        if current.spec.demand.ranks:
            raise RuntimeError("a function with ranks cannot submit tasks")
        if _job is None or (_job.callbacks.broken_reason and current.children is None):
            _job = NestedJob(current.spec)
        if current.children is None:
            _job.begin(attempt.position)
            current.children = _job
        return _job


class _ParentSpec:
    """Children get their parent's environment and priority, and its present directory."""

    def __init__(self, parent: JobSpec) -> None:
        variables = {name: value.fill(0, ()) for name, value in parent.env.items()}
        self._spec = JobSpec(
            command=parent.command,
            directory=os.getcwdb(),
            environment=parent.environment | variables,
            name=parent.name,
            demand=Demand(),
            priority=parent.priority,
            max_running=parent.max_running,
            python=parent.python,
            process=parent.process,
            depth=current.depth_of_children(),
        )

    def spec(self) -> JobSpec:
        if (directory := os.getcwdb()) != self._spec.directory:
            self._spec = replace(self._spec, directory=directory)
        return self._spec

    def freeze(self) -> None:
        """Children have the globals that their parent's worker was given."""

    def restart(self) -> None:
        raise RuntimeError("only the program that made the executor can restart its workers")


class _ReservedNumbering(Numbering):
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._numbers = deque[int]()
        self._refilling = threading.Lock()

    def begin(self, position: int, family: bytes) -> list[int]:
        """Returns the numbers that earlier attempts of the call have reserved."""
        self._request = ReserveChunks(self._job, position, family, adopts=False)
        self._numbers.clear()
        earlier = self._reserve(replace(self._request, adopts=True))
        return [number for first in earlier for number in range(first, first + CHILD_CHUNKS)]

    def take(self) -> int | None:
        return self._numbers.popleft() if self._numbers else None

    def refill(self) -> None:
        with self._refilling:
            if not self._numbers:
                self._reserve(self._request)

    def first_index(self, chunk: int, size: int) -> int:
        return FIRST_CHILD_INDEX + (chunk - FIRST_CHILD_CHUNK) * CHUNK_TASKS

    def _reserve(self, request: ReserveChunks) -> list[int]:
        try:
            reserved = self._session.call(self._session.home_of(self._job), request)
        except InputError as error:
            raise RuntimeError(str(error)) from None
        self._numbers += range(reserved.first, reserved.first + CHILD_CHUNKS)
        return reserved.earlier


class NestedJob(OpenJob):
    """It deletes no values, as a call that runs again needs those of its children."""

    may_idle = True
    future_type = CallFuture

    def __init__(self, parent: JobSpec) -> None:
        self.script = _ParentSpec(parent)
        directory = Directory.find(current.cluster_dir)
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(connect_from_worker(directory))
            super().__init__(session, int(current.job), stack, keeps_values=True)
            if (reader := read_job(session, self.id)) is None:
                raise ClusterError(f"job {self.id} has been forgotten")
            session.eligibility = reader.job.eligibility
            self.is_durable = reader.job.run is not None
            self.specs = Specs(session, self.id, self.script.spec(), is_first=False)
            self._describer = Describer(os.fsencode(directory.path), None)
            self._numbering = _ReservedNumbering(session, self.id)
            self._start(stack, self._numbering, None)
            self._resources = stack.pop_all()

    def begin(self, position: int) -> None:
        """The call at this position has asked for its executor."""
        session, family, rerun = self.session, self._family(position), None
        chunks = self._numbering.begin(position, family)
        if (identities := identities_of(session, self.id, chunks)) and (
            reader := read_job(session, self.id)
        ):
            rerun = Rerun(self, reader, EarlierCalls(identities))
        self.calls = IdentifiedCalls(self, self._describer, rerun, family)

    def _family(self, position: int) -> bytes:
        """A call that has an identity may be repeated by another task."""
        chunk, offset = divmod(position, CHUNK_TASKS)
        if not (self.is_durable or chunk >= FIRST_CHILD_CHUNK):
            return position.to_bytes(8)
        return record_at(identities_of(self.session, self.id, [chunk])[chunk], offset).family

    def admit(
        self, future: concurrent.futures.Future[object], *, is_follow_up: bool = False
    ) -> None:
        if current.children is not self:
            job_of_current_call()
        super().admit(future, is_follow_up=is_follow_up)

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        """The executor stays usable."""
        for future in list(self.callbacks.unfinished) if cancel_futures else ():
            future.cancel()
        if wait and threading.current_thread() is not self.callbacks.thread:
            with waiting.waiting():
                while futures := list(self.callbacks.unfinished):
                    concurrent.futures.wait(futures)

    def on_error(self, error: BaseException) -> None:
        """As with the standard pool, the block still waits for its tasks."""

    def end(self, *, has_failed: bool) -> None:
        """A call that returns waits for its children. Its job cancels those of one that fails."""
        try:
            if os.getpid() == self._pid:
                self._end_call(has_failed=has_failed)
        finally:
            current.children = None

    def _end_call(self, *, has_failed: bool) -> None:
        if has_failed:
            for future in list(self.callbacks.unfinished):
                self.callbacks.cancel(future)
        self.shutdown(wait=True)
        self.outbox.drain()
        if self.calls and self.calls.rerun:
            with contextlib.suppress(ClusterError, InputError, ConnectionClosed):
                self.calls.rerun.settle(is_waiting=False, is_final=not has_failed)

    def _on_broken(self, reason: str) -> None:
        super()._on_broken(reason)
        self.callbacks.close()

    def _end(self) -> None:
        self._resources.close()
