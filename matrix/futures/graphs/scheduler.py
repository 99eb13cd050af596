"""Gives a whole graph to the cluster, and waits for the results that were asked for."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from dask._task_spec import Alias, DataNode, convert_legacy_graph
from dask.core import flatten
from dask.local import nested_get
from dask.order import order
from dask.utils import key_split

from matrix.futures.errors import DependencyError
from matrix.futures.future import Location, TaskFuture
from matrix.futures.graphs.calls import Calls, Graph
from matrix.futures.graphs.chains import fuse_chains
from matrix.futures.graphs.shuffles import without_partd
from matrix.futures.job import OpenJob
from matrix.futures.results.delivery import has_failed
from matrix.futures.submit.tasks import submit_call


def get(job: OpenJob, spec_id: int, after: Sequence[Future[Any]], graph: Any, keys: Any) -> Any:
    wanted = list(flatten([keys]))
    nodes = convert_legacy_graph(graph if isinstance(graph, Mapping) else graph.__dask_graph__())
    nodes = without_partd(_culled(nodes, wanted))
    fuse_chains(nodes, wanted)
    # Otherwise a parent in another executor would keep every task waiting in the client.
    wait(after)
    run = _GraphRun(job, spec_id, after)
    try:
        with job.outbox.held():
            outputs = run.submit(nodes, wanted)
        del graph, nodes
        _await_all([output for output in outputs.values() if isinstance(output, Future)])
    except BaseException:
        run.cancel()
        raise
    results = {
        key: out.result() if isinstance(out, Future) else out for key, out in outputs.items()
    }
    return nested_get(keys, results)


def _culled(nodes: Graph, wanted: list[Hashable]) -> Graph:
    needed = {key: nodes[key] for key in wanted}
    unvisited = list(needed)
    while unvisited:
        for key in nodes[dependant := unvisited.pop()].dependencies:
            if key not in needed:
                if key not in nodes:
                    raise ValueError(f"{dependant!r} depends on {key!r}, which is not in the graph")
                needed[key] = nodes[key]
                unvisited.append(key)
    return needed


class _GraphRun:
    def __init__(self, job: OpenJob, spec_id: int, after: Sequence[Future[Any]]) -> None:
        self._job = job
        self._spec_id = spec_id
        self._after = after
        self._submitted: set[Location | None] = set()
        self._latest: TaskFuture[Any] | None = None

    def submit(self, nodes: Graph, wanted: list[Hashable]) -> dict[Hashable, object]:
        """Returns the future, or the data, of each wanted key.

        Any other future is let go once its last dependant is submitted. So most are dropped, and
        the values of the rest are deleted as the graph advances.
        """
        priorities = order(nodes)  # It refuses a cycle, also one of aliases.
        sources = _sources(nodes)
        tasks = {key: node for key, node in nodes.items() if not isinstance(node, Alias | DataNode)}
        readers = Counter(sources[key] for task in tasks.values() for key in task.dependencies)
        kept = {sources[key] for key in wanted}
        calls = Calls(self._job.packer, tasks.values())
        held: dict[Hashable, object] = {}

        def take(key: Hashable) -> object:
            if key not in held:
                held[key] = calls.data(nodes[key].value, readers[key])
            readers[key] -= 1
            return held[key] if readers[key] or key in kept else held.pop(key)

        for key in sorted(tasks, key=priorities.__getitem__):
            inputs = {parent: take(sources[parent]) for parent in tasks[key].dependencies}
            held[key] = self._submit(key, calls, tasks[key], inputs, is_wanted=key in kept)
        self._latest = None
        ends = {key: sources[key] for key in wanted}
        return {key: held[end] if end in tasks else nodes[end].value for key, end in ends.items()}

    def _submit(
        self,
        key: Hashable,
        calls: Calls,
        task: Any,
        inputs: dict[Hashable, object],
        *,
        is_wanted: bool,
    ) -> Future[Any]:
        job, name = self._job, key_split(key)[:100].encode(errors="replace")
        function, args, kwargs = calls.of(task, inputs)
        future: TaskFuture[Any] = TaskFuture(job, name)
        future.is_intermediate = not is_wanted
        self._latest = future
        job.admit(future)
        named = function._replace(name=name)
        submit_call(job, future, self._spec_id, named, args, kwargs, self._after)
        self._submitted.add(future.location)
        if future.location is None:  # A parent has failed already, or the executor has.
            _await_all([future])
        return future

    def cancel(self) -> None:
        """Running tasks are killed. It does not wait for that."""
        if (interrupted := self._latest) is not None:
            if interrupted.location is None:
                interrupted.cancel()
            self._submitted.add(interrupted.location)
        unfinished = list(self._job.callbacks.unfinished)
        locations = (future.location for future in unfinished if isinstance(future, TaskFuture))
        self._job.outbox.cancel([at for at in locations if at and at in self._submitted])


def _sources(nodes: Graph) -> dict[Hashable, Hashable]:
    """For each key, the task or the data that it stands for."""
    sources = {key: key for key, node in nodes.items() if not isinstance(node, Alias)}
    for key in nodes.keys() - sources.keys():
        path = []
        while key not in sources:
            path.append(key)
            key = nodes[key].target
        sources.update(dict.fromkeys(path, sources[key]))
    return sources


def _await_all(futures: list[Future[Any]]) -> None:
    """Raises the first failure at once. A task's failure reaches all that depend on it."""
    ended: SimpleQueue[Future[Any]] = SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    for _ in futures:
        if has_failed(future := ended.get()):
            error = future.exception()  # This raises CancelledError if it was cancelled.
            assert error is not None
            raise (isinstance(error, DependencyError) and error.__cause__) or error
