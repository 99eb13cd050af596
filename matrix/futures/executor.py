"""`matrix.Executor`."""

import concurrent.futures
import copy
import os
import shlex
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from subprocess import CompletedProcess
from typing import Any, Self, TypeVar, Unpack

from matrix.client.log import log
from matrix.cluster.directory import Directory
from matrix.formats.words import starts_mpi
from matrix.futures import current
from matrix.futures.arguments import ExecutorArguments
from matrix.futures.durable.mapping import read_in_order
from matrix.futures.errors import as_standard_errors
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.options import (
    Options,
    Paths,
    map_chunksize,
    refuse_unknown,
)
from matrix.futures.own_job import OwnJob
from matrix.futures.submit import tasks
from matrix.futures.submit.mapping import MapCall, MapPlan, columns_of
from matrix.futures.submit.task_options import TaskOptions
from matrix.futures.wire import ShellCall
from matrix.model.errors import ClusterError
from matrix.model.job import CHUNK_BYTES

T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs functions and commands as the tasks of one job.

    It joins the cluster in `dir`, by default `$MATRIX_DIR` or `./.matrix`, or starts one on this
    machine. At most `max_workers` of its tasks run at once.

    With `resume`, the job goes on without this program, and keeps its results under `name`. When
    the program runs again, the calls that have finished return at once.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        name: str | None = None,
        resume: bool = False,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if isinstance(dir, int):
            raise TypeError(f"the first argument is a directory. Did you mean max_workers={dir}?")
        if resume and name is None:
            raise ValueError('resume=True needs a name for the job, as in name="sweep"')
        with as_standard_errors():
            given = name, max_workers, initializer, initargs, max_tasks_per_child
            job = _open_job(Directory.find(dir), ExecutorArguments.checked(*given), resume=resume)
        self._use(job, {})
        weakref.finalize(self, job.callbacks.post, job.callbacks.close).atexit = False
        if max_workers and not (current.attempt or job.session.eligibility.is_queued):
            _mention_if_fewer(self._max_workers, max_workers)

    def _use(self, job: OpenJob, options: Options) -> None:
        self._job = job
        self._options = TaskOptions(job, options)
        self._after: Sequence[Future[Any]] = ()
        self._origin: Executor | None = None
        """The executor that `options` made this one from, which must live as long as this one."""

    @property
    def job(self) -> int:
        """Its id, as `matrix status` and `matrix cancel` take it."""
        return self._job.id

    @property
    def _max_workers(self) -> int:
        """Dask reads this to decide how many tasks to have in flight."""
        return self._job.specs.slots(self._options.spec.demand)

    def options(self, **options: Unpack[Options]) -> Self:
        """The same executor and job, with these options added for what is submitted through it."""
        refuse_unknown(options)
        after = options.pop("after", ())
        after = [after] if isinstance(after, Future) else list(after)
        if not all(isinstance(parent, Future) for parent in after):
            raise TypeError("after takes a list of futures")
        for key in ("inputs", "outputs"):
            if isinstance(paths := options.get(key), Iterator):
                options[key] = list(paths)
        other = copy.copy(self)
        other._origin = self._origin or self
        other._after = [*self._after, *after]
        if options:
            other._options = self._options.adding(options)
        return other

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """A future among the arguments is waited for, and replaced by its result."""
        job, spec_id = self._job, self._options.for_function()
        future: TaskFuture[T] = job.future_type(job, b"")
        job.admit(future)
        try:
            if job.calls is None:
                function = job.packer.function(fn)
                future.name = function.name
                tasks.submit_call(job, future, spec_id, function, args, kwargs, self._after)
            else:
                job.calls.submit_call(future, spec_id, fn, args, kwargs, self._after)
        except BaseException as error:
            self._fail(future, error)
        return future

    def shell(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        *,
        check: bool = True,
        text: bool = False,
        inputs: Paths | None = None,
        outputs: Paths | None = None,
    ) -> Future[CompletedProcess[Any]]:
        """Run a line of bash, or a list of words, and capture its output.

        It fails if one of its `inputs` is missing, or if it does not write all its `outputs`.
        """
        if inputs is not None:
            return self.options(inputs=inputs).shell(
                command, check=check, text=text, outputs=outputs
            )
        if outputs is not None:
            return self.options(outputs=outputs).shell(command, check=check, text=text)
        args = command if isinstance(command, str) else [os.fspath(word) for word in command]
        line = args if isinstance(args, str) else shlex.join(args)
        script = os.fsencode(line)
        if not line.strip() or "\0" in line or len(script) > CHUNK_BYTES:
            raise ValueError(f"a command is 1 to {CHUNK_BYTES} bytes, none of them null")
        job, options = self._job, self._options
        spec_id, values, limits = options.for_command(starts_mpi=starts_mpi(script))
        shell = ShellCall(args, check, text)
        future: TaskFuture[CompletedProcess[Any]] = job.future_type(job, script, shell)
        job.admit(future)
        try:
            if options.spec.is_streamed:
                job.printer.stream(future)
            task = tasks.NewTask(future, spec_id, [script, *values], (), self._after, limits)
            if job.calls:
                job.calls.submit_command(task, options.spec, line)
            else:
                tasks.submit(job, task)
        except BaseException as error:
            self._fail(future, error)
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
    ) -> Iterator[T]:
        """With no `chunksize`, items are sent in slices, sized by how long they take."""
        deadline = None if timeout is None else time.monotonic() + timeout
        columns = columns_of(iterables)
        with as_standard_errors():
            chunksize = map_chunksize(self._options.spec, chunksize, len(columns[0]))
        if self._job.calls is not None:
            self._job.callbacks.refuse_if_ended()
            futures = deque(self.submit(fn, *items) for items in zip(*columns, strict=True))
            return read_in_order(self._job, futures, deadline)
        tasks = len(columns[0]) // chunksize if chunksize else 1
        spec_id, function = self._options.for_function(), self._job.packer.function(fn, tasks)
        plan = MapPlan(spec_id, function, columns, self._after, self._max_workers, chunksize)
        return MapCall(self._job, plan).results(deadline)

    def get(self, graph: Any, keys: Any, **kwargs: Any) -> Any:
        """A scheduler for Dask, as in `dask.compute(x, scheduler=pool.get)`.

        The whole graph goes to the cluster at once. `kwargs` are for other schedulers.
        """
        from matrix.futures.graphs.scheduler import get

        self._refuse_ranks("Dask")
        self._job.callbacks.refuse_if_ended()
        if self._job.calls is not None:
            with self._ordinary() as ordinary:
                options = self._options.given | {"after": self._after}
                return ordinary.options(**options).get(graph, keys)
        spec_id = self._options.with_one_hash_seed().for_function()
        return get(self._job, spec_id, self._after, graph, keys)

    def joblib_backend(self) -> Any:
        """For `joblib.parallel_config(backend=...)` and `joblib.Parallel(backend=...)`."""
        from matrix.futures.durable.joblib_backend import ItemBackend
        from matrix.futures.joblib_backend import Backend

        self._refuse_ranks("joblib")
        if self._job.calls is not None:
            return ItemBackend(self, self._max_workers, self._job)
        return Backend(self, self._max_workers, self._job.kill)

    def kill(self, *futures: Future[Any]) -> None:
        """Cancel these tasks, even if they are running. Returns when their processes are dead."""
        if not all(isinstance(one, TaskFuture) and one.owner is self._job for one in futures):
            raise ValueError("kill takes futures of this executor")
        self._job.kill(futures)
        if threading.current_thread() is not self._job.callbacks.thread:
            concurrent.futures.wait(futures)

    def restart_workers(self) -> None:
        """What is submitted from now on runs in new workers, which import their modules afresh."""
        self._job.callbacks.refuse_if_ended()
        self._job.script.restart()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._job.shutdown(wait=wait, cancel_futures=cancel_futures)

    def __exit__(self, type_: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._job.on_error(error)
        self.shutdown()

    def _ordinary(self) -> "Executor":
        """Another executor like this one, which keeps no value longer than it is needed."""
        job = self._job
        own = job.arguments if isinstance(job, OwnJob) else ExecutorArguments()
        initializer, initargs = own.initializer or (None, ())
        return Executor(
            job.session.directory.path,
            max_workers=own.max_workers,
            initializer=initializer,
            initargs=initargs,
            max_tasks_per_child=own.max_calls,
        )

    def _refuse_ranks(self, library: str) -> None:
        if self._options.spec.demand.ranks:
            raise ValueError(f"{library} expects one result of each call, and ranks give a list")

    def _fail(self, future: TaskFuture[Any], error: BaseException) -> None:
        """An error, as of pickling, fails the future. An interruption is raised to the caller."""
        if not isinstance(error, Exception):
            if future.location is None:
                future.cancel()
            raise error
        if isinstance(error, ClusterError):
            error = BrokenExecutor(str(error))
        self._job.callbacks.fail(future, error)


def current_executor() -> Executor:
    """In a task: an executor that submits to the task's own job. Waiting frees the task's cores."""
    from matrix.futures.nested import job_of_current_call

    executor = Executor.__new__(Executor)
    with as_standard_errors():
        job = job_of_current_call()
    executor._use(job, {"priority": priority} if (priority := job.specs.base.priority) else {})
    return executor


def _mention_if_fewer(slots: int, wanted: int) -> None:
    if slots < wanted:
        log.warning(
            f"matrix: max_workers is {wanted}, but the cluster has cores for {slots} at once. For "
            f"more, add nodes, or overcommit this machine: `matrix up --cores {wanted}`, or "
            f"Executor(LocalCluster(cores={wanted}).dir)."
        )


def _open_job(directory: Directory, arguments: ExecutorArguments, *, resume: bool) -> OwnJob:
    if not resume:
        return OwnJob(directory, arguments)
    from matrix.futures.durable.job import DurableJob

    return DurableJob(directory, arguments)
