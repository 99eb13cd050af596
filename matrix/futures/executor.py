"""`matrix.Executor`."""

import concurrent.futures
import contextlib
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

from matrix.client.notices import log
from matrix.cluster.directory import Directory
from matrix.formats.words import starts_mpi
from matrix.futures import current
from matrix.futures.durable.future import CallFuture
from matrix.futures.durable.mapping import read_in_order
from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.options import (
    Options,
    Paths,
    function_spec,
    map_chunksize,
    refuse_unknown,
    specify,
    whole,
)
from matrix.futures.own_job import ExecutorArguments, OwnJob
from matrix.futures.submit import tasks
from matrix.futures.submit.mapping import MapCall, MapPlan, columns_of
from matrix.futures.submit.specs import shell_spec
from matrix.futures.wire import ShellCall
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import CHUNK_BYTES, Limits, unfit_as_name

T = TypeVar("T")
_ShellSpec = tuple[int, list[bytes], Limits | None]
"""A command's spec id, its values after its script, and its own limits."""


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
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if isinstance(max_workers, int) and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        _refuse_unfit(name, resume)
        with _as_standard_errors():
            limit = None if max_workers is None else whole("max_workers", max_workers)
            start = None if initializer is None else (initializer, tuple(initargs))
            most = max_tasks_per_child
            calls = None if most is None else whole("max_tasks_per_child", most)
            arguments = ExecutorArguments(name, limit, start, calls)
            job = (_durable_job() if resume else OwnJob)(Directory.find(dir), arguments)
        self._use(job)
        weakref.finalize(self, job.callbacks.post, job.callbacks.close).atexit = False
        if limit and not (current.attempt or job.session.eligibility.is_queued):
            _mention_if_fewer(self._max_workers, limit)

    def _use(self, job: OpenJob) -> None:
        self._job = job
        self._options: Options = {}
        self._after: Sequence[Future[Any]] = ()
        self._base = job.script.spec()
        """The script's spec when `_spec` was made from it."""
        self._spec = self._base
        self._spec_id: int | None = None
        """The id of `_spec`, once a function has been submitted with it."""
        self._shell_specs: dict[bool, _ShellSpec] = {}
        """By whether the command starts MPI itself."""
        self._origin: Executor | None = None
        """The executor that `options` made this one from, which must live as long as this one."""

    @property
    def job(self) -> int:
        """Its id, as `matrix status` and `matrix cancel` take it."""
        return self._job.id

    @property
    def _max_workers(self) -> int:
        """Dask reads this to decide how many tasks to have in flight."""
        return self._job.specs.slots(self._spec.demand)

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
            other._options = self._options | options
            other._spec_id, other._shell_specs = None, {}
            with _as_standard_errors():
                other._spec = specify(other._base, other._options)
                self._job.specs.refuse_misfit(other._spec.demand)
        return other

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """A future among the arguments is waited for, and replaced by its result."""
        job, spec_id = self._job, self._spec_id
        if spec_id is None or job.script.spec() is not self._base:
            spec_id = self._function_spec_id()
        if job.calls is not None:
            return self._submit_identified(spec_id, fn, args, kwargs)
        future: TaskFuture[T] = TaskFuture(job, b"")
        job.admit(future)
        try:
            function = job.packer.function(fn)
            future.name = function.name
            tasks.submit_call(job, future, spec_id, function, args, kwargs, self._after)
        except BaseException as error:
            self._fail(future, error)
        return future

    def _submit_identified(
        self, spec_id: int, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Future[T]:
        job = self._job
        future: CallFuture[T] = CallFuture(job, job.callbacks, b"")
        job.admit(future)
        assert job.calls is not None
        try:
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
        spec_id, values, limits = self._shell_spec(starts_mpi=starts_mpi(script))
        shell = ShellCall(args, check, text)
        job = self._job
        future: TaskFuture[CompletedProcess[Any]] = (
            CallFuture(job, job.callbacks, script, shell)
            if job.calls
            else TaskFuture(job, script, shell)
        )
        job.admit(future)
        try:
            if self._spec.is_streamed:
                self._job.printer.stream(future)
            task = tasks.NewTask(future, spec_id, [script, *values], (), self._after, limits)
            if job.calls:
                job.calls.submit_command(task, self._spec, line)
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
        with _as_standard_errors():
            chunksize = map_chunksize(self._spec, chunksize, len(columns[0]))
        if self._job.calls is not None:
            self._job.callbacks.refuse_if_ended()
            futures = deque(self.submit(fn, *items) for items in zip(*columns, strict=True))
            return read_in_order(self._job, futures, deadline)
        tasks = len(columns[0]) // chunksize if chunksize else 1
        spec_id, function = self._function_spec_id(), self._job.packer.function(fn, tasks)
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
                return ordinary.options(after=self._after, **self._options).get(graph, keys)  # type: ignore[misc]
        spec_id = self._with_one_hash_seed()._function_spec_id()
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
        if self._spec.demand.ranks:
            raise ValueError(f"{library} expects one result of each call, and ranks give a list")

    def _with_one_hash_seed(self) -> Self:
        """Dask's bags group by `hash`, which must therefore be the same in every worker."""
        env = dict(self._options.get("env") or {})
        inherited = os.fsdecode(self._spec.environment.get(b"PYTHONHASHSEED", b""))
        if str(env.get("PYTHONHASHSEED", inherited)).isdigit():
            return self
        return self.options(env=env | {"PYTHONHASHSEED": "1"})

    def _follow_script(self) -> None:
        if (base := self._job.script.spec()) is not self._base:
            self._spec, self._spec_id, self._shell_specs = specify(base, self._options), None, {}
            self._base = base

    def _function_spec_id(self) -> int:
        self._follow_script()
        if self._spec_id is None:
            spec = function_spec(self._spec, self._options)
            self._job.callbacks.refuse_if_ended()
            with _as_standard_errors():
                spec_id = self._job.specs.id_of(spec)
            self._job.estimates.add_spec(spec_id, spec)
            self._spec_id = spec_id
        return self._spec_id

    def _shell_spec(self, *, starts_mpi: bool) -> _ShellSpec:
        self._follow_script()
        if starts_mpi not in self._shell_specs:
            self._job.callbacks.refuse_if_ended()
            base = self._base
            own = specify(base, self._options, starts_mpi=True) if starts_mpi else self._spec
            shared, values = shell_spec(own, base)
            with _as_standard_errors():
                spec_id, spec, limits = self._job.specs.for_command(shared)
            self._job.estimates.add_spec(spec_id, spec)
            self._shell_specs[starts_mpi] = spec_id, values, limits
        return self._shell_specs[starts_mpi]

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
    with _as_standard_errors():
        executor._use(job := job_of_current_call())
    return (
        executor.options(priority=priority) if (priority := job.specs.base.priority) else executor
    )


def _mention_if_fewer(slots: int, wanted: int) -> None:
    if slots < wanted:
        log.warning(
            f"matrix: max_workers is {wanted}, but the cluster has cores for {slots} at once. For "
            f"more, add nodes, or overcommit this machine: `matrix up --cores {wanted}`, or "
            f"Executor(LocalCluster(cores={wanted}).dir)."
        )


def _durable_job() -> type[OwnJob]:
    from matrix.futures.durable.job import DurableJob

    return DurableJob


def _refuse_unfit(name: object, resume: bool) -> None:
    if name is None:
        if resume:
            raise ValueError('resume=True needs a name for the job, as in name="sweep"')
    elif not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    elif problem := unfit_as_name(name):
        raise ValueError(problem)


@contextlib.contextmanager
def _as_standard_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None
    except ClusterError as error:
        raise BrokenExecutor(str(error)) from None
