"""Submits calls with their identities, unless an earlier run has submitted them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any

from matrix.futures.durable.descriptions import Describer, Description, digest, hash_of, joined
from matrix.futures.durable.future import CallFuture
from matrix.futures.durable.rerun import Rerun
from matrix.futures.durable.stored import CallRecord
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.results.delivery import has_failed
from matrix.futures.submit import tasks
from matrix.futures.submit.serialize import name_of
from matrix.model.job import JobSpec


class IdentifiedCalls:
    """Those of one run of a script, or of one attempt of a task."""

    def __init__(
        self, job: OpenJob, describer: Describer, rerun: Rerun | None, family: bytes = b""
    ) -> None:
        """`family` stands for the call that makes these, if it is not a script."""
        self._family = family
        self._job = job
        self._describer = describer
        self.rerun = rerun
        self._counting = threading.Lock()
        self._counts = dict[bytes, int]()
        self._settings: dict[int, bytes] = {}

    def submit_call(
        self,
        future: TaskFuture[Any],
        spec_id: int,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        after: Sequence[Future[Any]],
    ) -> None:
        """A call that is found is never pickled, so its large arguments are not stored again."""
        assert isinstance(future, CallFuture)
        job, future.name = self._job, name_of(function)
        if (setting := self._settings.get(spec_id)) is None:
            setting = self._settings[spec_id] = self._describer.setting(job.specs.stored[spec_id])
        call = self._describer.call(setting, function, args, kwargs)
        if spec_id in job.specs.streamed:
            job.printer.stream(future)
        identity: bytes | tasks.Identify | None
        if (call.inputs or after) and not all(map(self._is_known, chain(call.inputs, after))):
            identity = partial(self._identify, future, call, after, spec_id, [])
        elif (identity := self._identify(future, call, after, spec_id, [])) is None:
            return
        packed = job.packer.function(function)
        tasks.submit_call(job, future, spec_id, packed, args, kwargs, after, identity)

    def submit_command(self, task: tasks.NewTask, spec: JobSpec, line: str) -> None:
        """`spec` is its own, and not the one that it shares."""
        assert isinstance(task.future, CallFuture)
        call = self._describer.command(spec, line)
        identify = partial(self._identify, task.future, call, task.after, task.spec_id, task.row)
        tasks.submit(self._job, task._replace(identity=identify))

    def _is_known(self, parent: Future[Any]) -> bool:
        return self._is_ours(parent) or (parent.done() and not has_failed(parent))

    def _is_ours(self, parent: Future[Any]) -> bool:
        return (
            isinstance(parent, CallFuture) and parent.owner is self._job and bool(parent.location)
        )

    def _identify(
        self,
        future: CallFuture[Any],
        call: Description,
        after: Sequence[Future[Any]],
        spec_id: int,
        row: list[bytes],
    ) -> bytes | None:
        """A parent stands for its task. So whenever one runs again, its descendants do."""
        ancestry, future.lineage = self._family, frozenset([call.source])
        if parents := [*call.inputs, *after]:
            future.parents = parents
            awaited = sorted({self._task_of(parent) for parent in after})
            ancestry = digest(b",".join([ancestry, *map(self._input, call.inputs), b"", *awaited]))
            ours = (one.lineage for one in parents if isinstance(one, CallFuture))
            future.lineage = joined([future.lineage, *ours])
        key = self._counted(ancestry + call.text)
        family = self._counted(ancestry + call.role) if call.role else key
        shell, lineage = future.shell, hash_of(future.lineage)
        options = (not shell.check, shell.text) if shell else (False, False)
        record = CallRecord(key, call.name, call.version, lineage, family, *options)
        if self.rerun and self.rerun.claim(future, record, self._job.specs.stored[spec_id], row):
            return None
        return bytes(record)

    def _counted(self, text: bytes) -> bytes:
        """A hash that tells equal texts apart by their order."""
        key = digest(text)
        with self._counting:
            self._counts[key] = count = self._counts.get(key, 0) + 1
        return key if count == 1 else digest(b"%b%d" % (key, count))

    def _task_of(self, parent: Future[Any]) -> bytes:
        """Names the parent's task. Empty for another executor's future."""
        if not (isinstance(parent, CallFuture) and parent.location and self._is_ours(parent)):
            return b""
        # A command that may fail has dependants even then, and a retry gives it another result.
        may_change = parent.shell is not None and not parent.shell.check
        return b"%d.%d.%d" % (*parent.location, parent.generation if may_change else 0)

    def _input(self, parent: Future[Any]) -> bytes:
        if not (task := self._task_of(parent)):
            return self._describer.value(parent.result(), b"another executor")
        assert isinstance(parent, CallFuture)
        return task + ascii(parent.shell).encode() if parent.shell else task
