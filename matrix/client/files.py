"""Has the nodes stamp files, in batches and in parallel, as they see what the tasks will see.

Only if no node could run the job just now does this process look at the files itself.
"""

import itertools
import os
import secrets
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal

from matrix.client.session import NODE_S, Deadline, PendingAnswer, Session
from matrix.client.submit.fit import Supply
from matrix.cluster.directory import Directory
from matrix.formats.stamps import Stamper
from matrix.model.errors import ClusterError
from matrix.model.node_requests import Stamped, StampFiles
from matrix.model.paths import FileQuery
from matrix.model.resources import CORES
from matrix.peers import host_name

BATCH = 256
MOST_AT_ONCE = 16
"""Batches on one node."""
SLOW_S = 0.0005
"""If a file takes this long, the file system is remote, and more batches at once are faster."""
REMEMBERED = 500_000
_POLL_S = 0.002

_Batch = list[FileQuery]


class FileChecker:
    """It looks at a file only once, unless it has had to forget the stamp."""

    def __init__(self, directory: Directory, session: Session | None) -> None:
        self._cluster_dir = os.fsencode(directory.path)
        self._session = session
        self._known: dict[FileQuery, int] = {}

    def stamps(self, queries: Mapping[FileQuery, str | None]) -> Mapping[FileQuery, int]:
        """Each query has the host that last used its files, if any, which is asked first."""
        if len(self._known) > REMEMBERED:
            self._known = {}
        by_host: dict[str | None, _Batch] = {}
        for query, host in queries.items():
            if query not in self._known:
                by_host.setdefault(host, []).append(query)
        size = max(1, min(BATCH, sum(map(len, by_host.values())) // MOST_AT_ONCE))
        batches = [
            (host, some[start : start + size])
            for host, some in by_host.items()
            for start in range(0, len(some), size)
        ]
        if batches and self._session:
            batches = _Check(self._session, self._known).run(batches)
        if batches:
            self._look_here([batch for _, batch in batches])
        return self._known

    def _look_here(self, batches: list[_Batch]) -> None:
        stamper, left = Stamper(self._cluster_dir), deque(batches)

        def look(batch: _Batch) -> None:
            self._known.update(zip(batch, map(stamper.stamp, batch), strict=True))

        while left:
            began = time.monotonic()
            look(batch := left.popleft())
            if time.monotonic() - began > SLOW_S * len(batch):
                break
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            list(pool.map(look, left))


class _Check:
    """One round of batches. Any node will do for one that its own node has not taken."""

    def __init__(self, session: Session, stamps: dict[FileQuery, int]) -> None:
        self._session = session
        self._stamps = stamps
        self._id = secrets.randbits(63)
        self._numbers = itertools.count()
        self._at_once = 1
        self._under_way: dict[tuple[str, int], tuple[_Batch, float]] = {}
        """By node and number, each batch with the time at which it was sent."""

    def run(self, batches: list[tuple[str | None, _Batch]]) -> list[tuple[str | None, _Batch]]:
        """Returns those that are left when no node is."""
        queues: dict[str | None, deque[_Batch]] = {None: deque()}
        for host, batch in batches:
            queues.setdefault(host, deque()).append(batch)
        deadline, silent = Deadline(self._session), set[str]()
        while any(queues.values()) or self._under_way:
            if not (hosts := self._hosts()):
                left = [
                    *itertools.chain(*queues.values()),
                    *(b for b, _ in self._under_way.values()),
                ]
                return [(None, batch) for batch in left]
            hosts = {node: host for node, host in hosts.items() if node not in silent} or hosts
            for gone in queues.keys() - {None, *hosts.values()}:
                queues[None] += queues.pop(gone)
            asked = {key: self._ask(*key, None) for key in self._under_way}
            asked |= self._start(hosts, queues)
            for (node, number), pending in asked.items():
                if (answer := _answer(pending)) == "unknown":
                    silent.add(node)
                    queues[None].append(self._under_way.pop((node, number))[0])
                    deadline.check()
                else:
                    deadline = Deadline(self._session)
                    self._note(node, number, answer)
            time.sleep(_POLL_S * self._at_once)
        return []

    def _hosts(self) -> dict[str, str]:
        """Of the nodes that could run the job."""
        members, pilots = self._session.view.by_name, Supply(self._session).pilots
        nodes = (node for one in pilots for node, has in one.capacities.items() if has[CORES])
        return {node: host_name(members[node]) for node in nodes if node in members}

    def _start(
        self, hosts: dict[str, str], queues: dict[str | None, deque[_Batch]]
    ) -> dict[tuple[str, int], PendingAnswer[Stamped]]:
        asked, busy = {}, [node for node, _ in self._under_way]
        for node, host in hosts.items():
            for _ in range(self._at_once - busy.count(node)):
                if queue := queues.get(host) or queues[None]:
                    key, batch = (node, next(self._numbers)), queue.popleft()
                    self._under_way[key], asked[key] = (
                        (batch, time.monotonic()),
                        self._ask(*key, batch),
                    )
        return asked

    def _ask(self, node: str, number: int, batch: _Batch | None) -> PendingAnswer[Stamped]:
        return self._session.send(node, StampFiles(self._id, number, batch), NODE_S)

    def _note(self, node: str, number: int, answer: list[int] | Literal["busy"]) -> None:
        batch, sent_at = self._under_way[node, number]
        if answer != "busy":
            del self._under_way[node, number]
            self._stamps.update(zip(batch, answer, strict=True))
        elif time.monotonic() - sent_at > SLOW_S * BATCH:
            self._at_once = MOST_AT_ONCE


def _answer(
    pending: PendingAnswer[Stamped],
) -> Stamped:
    with suppress(ClusterError):
        return pending.result()
    return "unknown"
