"""Turns Dask's disk shuffles into tasks that pass their shards on as values.

Without a `distributed` client, dataframes and bags shuffle through a partd store: *writers* append
shards to files in a temporary directory, and *readers* each collect one part. A reader on another
host would find no shards, and a writer that ran twice would double its rows. Here the same tasks
get a store in memory. A writer returns what it appended, and the readers depend on the writers.
"""

import io
import itertools
import pickle
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask._task_spec import GraphNode, Task, TaskRef

from matrix.futures.graphs.calls import Graph
from matrix.futures.picklers import ResultPickler

FAN = 32
"""With more writers and more readers than this, shards are regrouped in stages."""
_FRAME_STORE = "maybe_buffered_partd"
_FRAME_WRITER = "dask.dataframe.dask_expr._shuffle._shuffle_group"
_WRITERS = {"dask.bag.core.partition", _FRAME_WRITER}
_READERS = {"dask.bag.core.collect", "dask.dataframe.shuffle.collect"}


class Shards(NamedTuple):
    """Pickles, end to end in one buffer, so that a reader maps it and touches only its own."""

    spans: dict[int, list[tuple[int, int]]]
    """By part."""
    buffer: Any

    def of(self, part: int) -> Iterator[memoryview]:
        return (memoryview(self.buffer)[start:stop] for start, stop in self.spans.get(part, ()))


class _Appended:
    """A writer's store."""

    def __init__(self) -> None:
        self._spans: dict[int, list[tuple[int, int]]] = {}
        self._file = io.BytesIO()

    def append(self, shards: Mapping[int, object], **_: object) -> None:
        for part, shard in shards.items():
            start = self._file.tell()
            ResultPickler(self._file).dump(shard)
            self._spans.setdefault(int(part), []).append((start, self._file.tell()))

    def copy(self, part: int, pickled: memoryview) -> None:
        start = self._file.tell()
        self._spans.setdefault(part, []).append((start, start + self._file.write(pickled)))

    def shards(self) -> Shards:
        return Shards(self._spans, pickle.PickleBuffer(self._file.getbuffer()))


class _Collected(NamedTuple):
    """A reader's store."""

    sources: Sequence[Shards]

    def get(self, part: int, **_: object) -> Any:
        found = [pickle.loads(shard) for source in self.sources for shard in source.of(part)]
        if not found or isinstance(found[0], list):
            return list(itertools.chain.from_iterable(found))
        from dask.dataframe.dispatch import concat

        return concat(found, uniform=True)


def _write(task: Any, store: Hashable, keys: list[Hashable], *values: object) -> Shards:
    task({store: (appended := _Appended()), **dict(zip(keys, values, strict=True))})
    return appended.shards()


def _split(frame: Any, column: str, parts: Container[int], store: _Appended) -> None:
    """In place of a dataframe's writer, whose `groupby` takes twice as long."""
    from dask.dataframe.dispatch import group_split_dispatch

    if len(frame):
        shards = group_split_dispatch(frame, frame[column], int(frame[column].max()) + 1)
        store.append({part: one for part, one in shards.items() if len(one) and part in parts})


def _read(task: Any, store: Hashable, keys: list[Hashable], *values: Any) -> object:
    """The values of `keys` come first, and then the shards."""
    return task({store: _Collected(values[len(keys) :]), **dict(zip(keys, values, strict=False))})


def _regroup(parts: list[int], *sources: Shards) -> Shards:
    appended = _Appended()
    for part, source in itertools.product(parts, sources):
        for pickled in source.of(part):
            appended.copy(part, pickled)
    return appended.shards()


def without_partd(nodes: Graph) -> Graph:
    """`nodes` are culled, and are changed in place."""
    if any(type(node).__name__ == "P2PBarrierTask" for node in nodes.values()):
        raise NotImplementedError(
            'the method "p2p", which Dask picks while a distributed.Client exists, needs the '
            'workers of that client. Close it, or shuffle and rechunk with the method "tasks".'
        )
    users: dict[Hashable, list[Hashable]] = {key: [] for key in nodes if _is_store(nodes[key])}
    for key, node in nodes.items() if users else ():
        for store in node.dependencies & users.keys():
            users[store].append(key)
    for store, keys in users.items():
        _replace(nodes, store, keys)
    return nodes


def _is_store(node: Any) -> bool:
    return not node.dependencies and any(
        _name_of(task.func).startswith("partd.") or type(task.func).__name__ == _FRAME_STORE
        for task in _tasks_in(node)
    )


def _replace(nodes: Graph, store: Hashable, users: list[Hashable]) -> None:
    writers: list[Hashable] = []
    readers: dict[Hashable, list[int]] = {}
    for key in sorted(users, key=_position):
        calls = [(_name_of(task.func), task.args) for task in _tasks_in(nodes[key])]
        parts = [args[1] for name, args in calls if name in _READERS]
        if any(name in _WRITERS for name, _ in calls) == bool(parts):
            raise NotImplementedError(
                f"{key!r} uses a partd store, whose files tasks on other hosts cannot see. Before "
                'you build the graph, call dask.config.set({"dataframe.shuffle.method": "tasks"}).'
            )
        if parts:
            readers[key] = parts
        else:
            writers.append(key)
            if _name_of(nodes[key].func) == _FRAME_WRITER and isinstance(nodes[key].args[1], str):
                nodes[key] = Task(key, _split, *nodes[key].args)
    parts = sorted({part for some in readers.values() for part in some})
    sources = _route(nodes, ("regroup", store), writers, parts)
    for key in users:
        others = list(nodes[key].dependencies - {store})
        shards = dict.fromkeys(one for part in readers.get(key, ()) for one in sources[part])
        function = _read if key in readers else _write
        whole = partial(function, nodes[key], store, others)
        nodes[key] = Task(key, whole, *map(TaskRef, [*others, *shards]))
    del nodes[store]


def _route(
    nodes: Graph, name: tuple[Hashable, ...], sources: list[Hashable], parts: list[int]
) -> dict[int, list[Hashable]]:
    """For each part, the keys that have its shards. Adds the tasks of any stages between."""
    if min(len(sources), len(parts)) <= FAN:
        return dict.fromkeys(parts, sources)
    routes: dict[int, list[Hashable]] = {}
    size = max(FAN, -(-len(parts) // FAN))
    for first in range(0, len(parts), size):
        some, merged = parts[first : first + size], []
        for start in range(0, len(sources), FAN):
            merged.append(key := (*name, first, start))
            nodes[key] = Task(key, _regroup, some, *map(TaskRef, sources[start : start + FAN]))
        routes |= _route(nodes, (*name, "then", first), list(merged), some)
    return routes


def _position(key: Hashable) -> int:
    """A partition's number, so that rows stay in their order."""
    return key[-1] if isinstance(key, tuple) and isinstance(key[-1], int) else 0


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"


def _tasks_in(node: Any) -> Iterator[Any]:
    """Itself, and those that are nested or fused in it."""
    if isinstance(node, Task):
        yield node
        for argument in node.args:
            inner: Iterable[Any] = argument.values() if type(argument) is dict else [argument]
            for one in inner:
                if isinstance(one, GraphNode):
                    yield from _tasks_in(one)
