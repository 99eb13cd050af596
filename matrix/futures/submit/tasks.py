"""Makes a task of a call or a command, with the futures that it mentions as its parents."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec import msgpack

from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.results.delivery import dependency_error, has_failed
from matrix.futures.submit.serialize import FUNCTION_BYTES, PackedFunction, Packer
from matrix.futures.sweeper import Handle
from matrix.futures.wire import ResultRef
from matrix.model.job import Limits, Parent

MAX_PARENTS = 1_000_000

Identify = Callable[[], bytes | None]
"""Gives a task's identity once its parents are known. None: an earlier run has submitted it."""


class NewTask(NamedTuple):
    future: TaskFuture[Any]
    spec_id: int
    row: list[bytes]
    inputs: Sequence[Future[Any]] = ()
    """The futures whose results go to the function, unlike those of `after`."""
    after: Sequence[Future[Any]] = ()
    limits: Limits | None = None
    identity: bytes | Identify = b""


class SharedValue(Future[None]):
    """Stands for an object among the arguments of many calls, so that it is pickled once."""

    def __init__(self, packer: Packer, thing: object) -> None:
        super().__init__()
        self.handles: list[Handle] = []
        self.value = packer.value(thing, self.handles, FUNCTION_BYTES)
        self.set_result(None)


def submit_call(
    job: OpenJob,
    future: TaskFuture[Any],
    spec_id: int,
    function: PackedFunction,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    after: Sequence[Future[Any]],
    identity: bytes | Identify = b"",
) -> int:
    """Returns the size of the pickled arguments, and raises whatever pickling them raises."""
    inputs: dict[Future[Any], int] = {}
    if spec_id in job.specs.streamed:
        job.printer.stream(future)
    handles = [*function.handles]
    arguments = job.packer.arguments(args, kwargs, inputs, handles)
    if handles:
        future.handles += tuple(handles)
    row = [function.name, function.flags, function.value, arguments]
    if inputs or after or not isinstance(identity, bytes):
        submit(job, NewTask(future, spec_id, row, list(inputs), after, None, identity))
    else:
        job.outbox.add(future, spec_id, row, [], None, identity)
    return len(arguments)


def submit(job: OpenJob, task: NewTask) -> None:
    """The cluster waits for parents in the same job. For any other parent, the client waits."""
    future = task.future
    parents = future.parents = [*task.inputs, *task.after]
    if len(parents) > MAX_PARENTS:
        raise ValueError(f"a task may depend on {MAX_PARENTS:,} others, not {len(parents):,}")
    awaited = {parent for parent in parents if not _ref_in(job, parent) and not parent.done()}
    if not awaited:
        _add_to_outbox(job, task)
        return

    def on_done(parent: Future[Any]) -> None:
        awaited.remove(parent)
        if not future.done() and (not awaited or has_failed(parent)):
            try:
                _add_to_outbox(job, task)
            except Exception as error:
                job.callbacks.fail(future, error)

    for parent in list(awaited):
        parent.add_done_callback(lambda done: job.callbacks.post(partial(on_done, done)))


def _add_to_outbox(job: OpenJob, task: NewTask) -> None:
    future = task.future
    edges = []
    for parent in dict.fromkeys(future.parents):
        if _needs_edge(parent):
            if ref := _ref_in(job, parent):
                may_fail = ref.shell is not None and not ref.shell.check
                edges.append(Parent(ref.chunk, ref.offset, may_fail=may_fail))
        elif has_failed(parent):
            future.parents = ()
            job.callbacks.fail(future, dependency_error(future, parent))
            return
    identity = task.identity if isinstance(task.identity, bytes) else task.identity()
    if identity is None:
        return
    if task.inputs:
        handles: list[Handle] = []
        values = [_value_of(job, parent, handles) for parent in task.inputs]
        task.row.append(job.packer.inputs(values, handles))
        future.handles += tuple(handles)
    job.outbox.add(future, task.spec_id, task.row, edges, task.limits, identity)


def _needs_edge(parent: Future[Any]) -> bool:
    """Whether the cluster must know of it: to wait for its record, or to start near its file."""
    if not parent.done():
        return True
    return isinstance(parent, TaskFuture) and (
        parent.is_unrecorded or (parent.has_file and not has_failed(parent))
    )


def _ref_in(job: OpenJob, future: Future[Any]) -> ResultRef | None:
    """None if the future is another executor's, or still waits in the client."""
    if isinstance(future, TaskFuture) and future.owner is job and future.location:
        return ResultRef(*future.location, future.shell)
    return None


def _value_of(job: OpenJob, parent: Future[Any], handles: list[Handle]) -> bytes:
    if isinstance(parent, TaskFuture) and (ref := _ref_in(job, parent)):
        return parent.value or msgpack.encode(ref)
    if isinstance(parent, SharedValue):
        handles += parent.handles
        return parent.value
    return job.packer.value(parent.result(), handles)
