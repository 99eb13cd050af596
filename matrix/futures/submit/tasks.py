"""Makes a task of a call or a command, with the futures that it mentions as its parents."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from msgspec import msgpack

from matrix.futures.future import TaskFuture
from matrix.futures.job import OpenJob
from matrix.futures.results.delivery import blame, has_failed
from matrix.futures.submit.serialize import Function
from matrix.futures.wire import Place
from matrix.model.job import Parent

MAX_PARENTS = 1_000_000


class Task(NamedTuple):
    future: TaskFuture[Any]
    spec_id: int
    row: list[bytes]
    inputs: Sequence[Future[Any]] = ()
    """Its results go to the function, unlike those of `after`."""
    after: Sequence[Future[Any]] = ()


def submit_call(
    job: OpenJob,
    future: TaskFuture[Any],
    spec_id: int,
    function: Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    after: Sequence[Future[Any]],
) -> int:
    """Returns the bytes of the arguments, and raises whatever pickling them does."""
    inputs: dict[Future[Any], int] = {}
    future.claims += function.claims
    arguments = job.packer.arguments(args, kwargs, inputs, future.claims)
    row = [function.name, function.flags, function.value, arguments]
    if inputs or after:
        submit(job, Task(future, spec_id, row, list(inputs), after))
    else:
        job.outbox.add(future, spec_id, row, [])
    return len(arguments)


def submit(job: OpenJob, task: Task) -> None:
    """The table orders the job's own tasks. For any other future, the client waits."""
    future = task.future
    parents = future.parents = [*task.inputs, *task.after]
    if len(parents) > MAX_PARENTS:
        raise ValueError(f"a task may depend on {MAX_PARENTS:,} others, not {len(parents):,}")
    awaited = {parent for parent in parents if not _place_in(job, parent) and not parent.done()}
    if not awaited:
        _release(job, task)
        return

    def on_done(parent: Future[Any]) -> None:
        awaited.remove(parent)
        if not future.done() and (not awaited or has_failed(parent)):
            try:
                _release(job, task)
            except Exception as error:
                job.callbacks.fail(future, error)

    for parent in list(awaited):
        parent.add_done_callback(lambda done: job.callbacks.post(partial(on_done, done)))


def _release(job: OpenJob, task: Task) -> None:
    future = task.future
    edges = []
    for parent in future.parents:
        if not parent.done() or (isinstance(parent, TaskFuture) and parent.is_unrecorded):
            if place := _place_in(job, parent):
                may_fail = place.shell is not None and not place.shell.check
                edges.append(Parent(place.chunk, place.offset, may_fail=may_fail))
        elif has_failed(parent):
            future.parents = ()
            job.callbacks.fail(future, blame(future, parent))
            return
    if task.inputs:
        values = [_value_of(job, future, parent) for parent in task.inputs]
        task.row.append(job.packer.value(values, future.claims))
    job.outbox.add(future, task.spec_id, task.row, edges)


def _place_in(job: OpenJob, future: Future[Any]) -> Place | None:
    """None if it is another executor's, or still waits in the client."""
    if isinstance(future, TaskFuture) and future.owner is job and future.place:
        return Place(*future.place, future.shell)
    return None


def _value_of(job: OpenJob, future: TaskFuture[Any], parent: Future[Any]) -> bytes:
    if isinstance(parent, TaskFuture) and (place := _place_in(job, parent)):
        return parent.value or msgpack.encode(place)
    return job.packer.value(parent.result(), future.claims)
