"""Has the nodes stamp files, in batches and in parallel, as they see what the tasks will see.

Only if no node could run the job just now does this process look at the files itself.
"""

import itertools
import os
import secrets
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from matrix.client.session import NODE_S, Deadline, PendingAnswer, Session
from matrix.client.submit.fit import Supply
from matrix.cluster.directory import Directory
from matrix.formats.stamps import Stamper
from matrix.model.errors import ClusterError
from matrix.model.node_requests import Stamped, StampFiles
from matrix.model.paths import FileQuery
from matrix.model.resources import CORES
from matrix.peers import host_name

T = TypeVar("T")

CHUNKS_AT_ONCE = 4
"""So many chunks' files make a round worth its messages."""
FAST_BATCH, SLOW_BATCH = 1024, 16
AT_ONCE = 16
"""Batches on one node, if its file system is slow. On a fast one, threads would only contend."""
SLOW_S, LATENCY_S = 0.0005, 0.02
"""A file system is slow if a batch takes so long for each file, and the latency on top."""
REMEMBERED = 500_000
_POLL_S = 0.004

Queries = Mapping[FileQuery, str | None]
"""Each with the host that last used its files, if any, which is the first to be asked."""
Answers = Mapping[FileQuery, int]
_Batch = list[FileQuery]


class StampCollector:
    """It looks at a file only once, unless it has had to forget the stamp."""

    def __init__(self, directory: Directory, session: Session | None) -> None:
        self._cluster_dir = os.fsencode(directory.path)
        self._session = session
        self._known: dict[FileQuery, int] = {}

    def stamp_each(self, rounds: Iterable[tuple[T, Queries]]) -> Iterator[tuple[T, Answers]]:
        """Yields each round's item with its stamps. It reads the next while nodes are looking."""
        nodes = _Nodes(self._session) if self._session else None
        stamper, ahead = Stamper(self._cluster_dir), deque[tuple[T, Future[Answers]]]()
        thread = ThreadPoolExecutor(1, "matrix-files")
        try:
            for item, queries in rounds:
                ahead.append((item, thread.submit(self._stamp, queries, nodes, stamper)))
                if len(ahead) > 1:
                    yield ahead[0][0], ahead.popleft()[1].result()
            yield from ((item, stamps.result()) for item, stamps in ahead)
        finally:
            thread.shutdown(wait=False, cancel_futures=True)

    def _stamp(self, queries: Queries, nodes: "_Nodes | None", stamper: Stamper) -> Answers:
        if len(self._known) > REMEMBERED:
            self._known = {}
        wanted = {query: host for query, host in queries.items() if query not in self._known}
        left = nodes.stamp(wanted, self._known) if nodes else list(wanted)
        self._known |= _look_here(left, stamper)
        return self._known


def _is_slow(files: int, began: float) -> bool:
    return time.monotonic() - began > LATENCY_S + SLOW_S * files


def _look_here(queries: list[FileQuery], stamper: Stamper) -> dict[FileQuery, int]:
    stamps: list[int] = []
    began = time.monotonic()
    for start in range(0, len(queries), SLOW_BATCH):
        stamps += map(stamper.stamp, queries[start : start + SLOW_BATCH])
        if _is_slow(len(stamps), began):
            with ThreadPoolExecutor(AT_ONCE) as pool:
                stamps += pool.map(stamper.stamp, queries[len(stamps) :])
            break
    return dict(zip(queries, stamps, strict=True))


class _Nodes:
    """One check. Any node will do for a batch that its own node has not taken."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._check = secrets.randbits(63)
        self._numbers = itertools.count()
        self._is_slow = True
        """Until a batch has shown otherwise."""
        self._waiting: dict[str | None, _Batch] = {}
        """By host."""
        self._under_way: dict[tuple[str, int], tuple[_Batch, float]] = {}
        """By node and number, each batch with the time at which it was sent."""

    def stamp(self, queries: Queries, stamps: dict[FileQuery, int]) -> _Batch:
        """Adds to `stamps`. Returns the queries that are left when no node is."""
        waiting = self._waiting = {None: []}
        for query, host in queries.items():
            waiting.setdefault(host, []).append(query)
        deadline, silent = Deadline(self._session), set[str]()
        while self._under_way or any(waiting.values()):
            if not (hosts := self._hosts()):
                self._under_way.clear()
                return [query for query in queries if query not in stamps]
            hosts = {node: host for node, host in hosts.items() if node not in silent} or hosts
            for gone in waiting.keys() - {None, *hosts.values()}:
                waiting[None] += waiting.pop(gone)
            asked = {key: self._ask(*key, None) for key in self._under_way} | self._start(hosts)
            for key, pending in asked.items():
                if (answer := _answer(pending)) == "unknown":
                    silent.add(key[0])
                    waiting[None] += self._under_way.pop(key)[0]
                    deadline.check()
                    continue
                deadline = Deadline(self._session)
                if answer != "busy":
                    batch, sent_at = self._under_way.pop(key)
                    stamps.update(zip(batch, answer, strict=True))
                    self._is_slow = _is_slow(len(batch), sent_at)
            time.sleep(_POLL_S if self._under_way or silent else 0)
        return []

    def _hosts(self) -> dict[str, str]:
        """Of the nodes that could run the job."""
        members, pilots = self._session.view.by_name, Supply(self._session).pilots
        nodes = (node for one in pilots for node, has in one.capacities.items() if has[CORES])
        return {node: host_name(members[node]) for node in nodes if node in members}

    def _start(self, hosts: dict[str, str]) -> dict[tuple[str, int], PendingAnswer[Stamped]]:
        asked, busy = {}, Counter(node for node, _ in self._under_way)
        even_part = sum(map(len, self._waiting.values())) // len(hosts) + 1
        size, at_once = (SLOW_BATCH, AT_ONCE) if self._is_slow else (min(even_part, FAST_BATCH), 2)
        for node, host in hosts.items():
            for _ in range(at_once - busy[node]):
                if queries := self._waiting.get(host) or self._waiting[None]:
                    key, batch = (node, next(self._numbers)), queries[-size:]
                    del queries[-size:]
                    self._under_way[key] = batch, time.monotonic()
                    asked[key] = self._ask(*key, batch)
        return asked

    def _ask(self, node: str, number: int, batch: _Batch | None) -> PendingAnswer[Stamped]:
        return self._session.send(node, StampFiles(self._check, number, batch), NODE_S)


def _answer(pending: PendingAnswer[Stamped]) -> Stamped:
    with suppress(ClusterError):
        return pending.result()
    return "unknown"
