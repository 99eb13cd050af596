"""A client's connection to a running cluster."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Generic, Literal, NoReturn, Self, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.health import ANSWER_S, HealthWatch
from matrix.client.notices import Notices
from matrix.cluster.diagnosis import Diagnosis, SharedDiagnosis, Stopped
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import Patience
from matrix.daemon.epoch import FORMAT, Epoch
from matrix.daemon.files import allow_descriptors
from matrix.model import requests as r
from matrix.model.errors import ClusterError, InputError
from matrix.model.records import Eligibility, Summary
from matrix.model.requests import PRESENCE_S
from matrix.model.settings import Pilot
from matrix.peers import PilotNodes, decode_answer, pilot_of, pilots_in
from zht.client.connection import Connection, ConnectionClosed
from zht.clock import Timer
from zht.effects import Timing
from zht.errors import Refused, Unreachable
from zht.messages import HEALTH
from zht.net.calls import Answer, Target
from zht.view import View

A = TypeVar("A")

PATIENCE_LEASES = 6
"""How long a request waits with no sign of a stall or a recovery. A failover may take over 3."""
NODE_S = 2.0
"""How long a question to one node waits, as that node may be dead."""
_CHECK_S = 0.2
_MANY_NODES = 100
"""With fewer nodes, the usual limit of open files allows a socket to each."""


class Deadline:
    """It starts again while a store stalls or the cluster recovers, however long that takes.

    The cluster is not blamed for the time for which this client is suspended.
    """

    def __init__(self, session: "Session", seconds: float | None = None) -> None:
        self._session = session
        self._seconds = session.patience_s if seconds is None else seconds
        self._restarts = session.deadline_restarts
        self._patience = Patience(self._seconds)

    def has_passed(self) -> bool:
        if (restarts := self._session.deadline_restarts) != self._restarts:
            self._restarts, self._patience = restarts, Patience(self._seconds)
        return self._patience.has_run_out()

    def check(self) -> None:
        """Raises ClusterError if the cluster cannot go on, or if the deadline has passed."""
        self._session.check()
        if self.has_passed():
            self._session.give_up()


class PendingAnswer(Generic[A]):
    """A request that has been sent. `result` blocks, and gives up if the cluster cannot answer."""

    def __init__(self, session: "Session", request: r.Request[A]) -> None:
        self._session = session
        self._request = request
        self._answer: Answer | None = None
        self._unanswered = threading.Lock()
        """Held until the answer comes. It is far cheaper than a future, to make and to import."""
        self._unanswered.acquire()

    def on_answer(self, answer: Answer) -> None:
        self._answer = answer
        self._unanswered.release()

    @property
    def is_done(self) -> bool:
        return self._answer is not None

    def result(self) -> A:
        deadline = Deadline(self._session)
        while (answer := self._answer) is None:
            if not self._unanswered.acquire(timeout=_CHECK_S) and not self.is_done:
                try:
                    deadline.check()
                except ClusterError:
                    if not self.is_done:  # A node's last act may have been to answer us.
                        raise
        if isinstance(answer, Refused):
            raise InputError(str(answer)) from answer
        if isinstance(answer, Unreachable):
            raise self._session.diagnosis.unreachable(self._session.view) from answer
        return decode_answer(self._request, answer)


class Session:
    """Requests go to whichever node has their partition, so no node is a client's own."""

    def __init__(self, directory: Directory, epoch: Epoch, view: View) -> None:
        self.directory = directory
        self.epoch = epoch
        self.settings = epoch.settings()
        self.partitions = view.partitions
        self.patience_s = PATIENCE_LEASES * max(self.settings.lease_s, Timing().lease_s)
        kind = SharedDiagnosis if self.settings.is_shared else Diagnosis
        self.diagnosis = kind(epoch, self.patience_s)
        self.notices = Notices(directory.path, is_shared=self.settings.is_shared)
        if len(view.members) >= _MANY_NODES:
            allow_descriptors()
        self._connection = Connection(directory.key(), cluster=epoch.number, view=view)
        machine = self._connection.machine
        self._health = HealthWatch(
            machine.effects.clock, machine.caller, view, self.settings.lease_s, self.notices
        )
        self._checked_restarts = 0
        self._presence = r.ClientPresent()
        self._presence_timer = self.timer(self._repeat_presence)
        self._is_present = False
        self._announced_at = -math.inf
        self.pilot: Pilot | None = None
        """The one in this process's allocation, or the one that it has started."""
        self.eligibility = Eligibility()
        """Which pilots may run the jobs that this client submits."""

    @property
    def view(self) -> View:
        view = self._connection.machine.caller.view
        assert view is not None
        return view

    @property
    def pilots(self) -> dict[str, PilotNodes]:
        return pilots_in(self.view, self.settings)

    @property
    def has_joined(self) -> bool:
        """Its pilot is not the one that started the cluster."""
        return self.pilot not in (None, self.settings.first_pilot)

    @property
    def has_our_format(self) -> bool:
        """Daemons of the first release do not. They tell no health, and keep no outlines."""
        return self.settings.format == FORMAT

    @property
    def owns(self) -> int | None:
        return self._presence.owns

    def nodes_of(self, pilot: Pilot) -> set[str]:
        """Those that are members, and those that have departed."""
        members = (*self.view.members, *(gone.member for gone in self.view.departed))
        return {one.name for one in members if pilot_of(one, self.settings).name == pilot.name}

    def send(
        self, target: Target, request: r.Request[A], timeout_s: float = math.inf
    ) -> PendingAnswer[A]:
        pending = PendingAnswer(self, request)
        call = partial(self._connection.machine.caller.call, timeout_s=timeout_s, once=request.once)
        self._connection.post(call, target, r.SERVICE, msgpack.encode(request), pending.on_answer)
        return pending

    def call(self, partition: int, request: r.Request[A]) -> A:
        return self.send(partition, request).result()

    def call_all(self, requests: Sequence[tuple[int, r.Request[A]]]) -> list[A]:
        return [pending.result() for pending in list(starmap(self.send, requests))]

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the connection's thread, where it must not block."""
        self._connection.post(action)

    def timer(self, action: Callable[[], None]) -> Timer:
        """A timer that must be set on the connection's thread, where `action` also runs."""
        return self._connection.machine.effects.clock.timer(action)

    def ask(
        self, partition: int, request: r.Request[A], then: Callable[[A | Exception], None]
    ) -> None:
        """`call` for the connection's thread. It resends until an answer, or `close`."""

        def on_answer(answer: Answer) -> None:
            then(answer if isinstance(answer, Exception) else decode_answer(request, answer))

        body, caller = msgpack.encode(request), self._connection.machine.caller
        caller.call(partition, r.SERVICE, body, on_answer, timeout_s=math.inf, once=request.once)

    def home_of(self, job: int, chunk: int = 0) -> int:
        return r.home_of(job, chunk, self.partitions)

    def ask_nodes(
        self, request: r.Request[A], timeout_s: float = NODE_S, nodes: Iterable[str] | None = None
    ) -> dict[str, A]:
        """The answers of the members, or of these `nodes`, that gave one in time."""
        names = self.view.by_name if nodes is None else nodes
        asked = {name: self.send(name, request, timeout_s) for name in names}
        answers = {}
        for name, pending in asked.items():
            with contextlib.suppress(ClusterError):
                answers[name] = pending.result()
        return answers

    def get(self, partition: int, key: bytes) -> bytes | None:
        return self.call(partition, r.Get(key))

    def refresh_view(self) -> None:
        """Any answer brings the latest view with it."""
        self.get(r.CATALOGUE, b"")

    def get_many(self, wanted: Iterable[tuple[int, bytes]]) -> dict[bytes, bytes | None]:
        """By key, as many as one answer of each partition holds. Format 1 gives none."""
        by_partition: dict[int, list[bytes]] = {}
        for partition, key in wanted if self.has_our_format else ():
            by_partition.setdefault(partition, []).append(key)
        answers = self.call_all([(at, r.GetMany(keys)) for at, keys in by_partition.items()])
        return dict(chain.from_iterable(map(zip, by_partition.values(), answers)))

    def poll_summary(self, job: int, version: int) -> Summary | None:
        return self.call(self.home_of(job), r.PollSummary(job, version))

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        cursor: bytes | None = start
        while cursor is not None:
            page = self.call(partition, r.Scan(prefix, cursor))
            yield from page.items
            cursor = page.next

    def only_watch(self) -> None:
        """From now on, idle allocations need not stay for this client."""
        self._presence = replace(self._presence, only_watches=True)
        self._announced_at = -math.inf

    def announce_presence(self, owns: int | None = None) -> None:
        """From now on keep a temporary pilot up, and stop `--resume` cancelling job `owns`."""
        pilot = self.pilot.name if self.pilot else None
        before, self._presence = self._presence, replace(self._presence, owns=owns, pilot=pilot)
        asked_at = time.monotonic()
        if self._presence == before and asked_at - self._announced_at < PRESENCE_S:
            return
        if not self.call(r.CATALOGUE, self._presence):
            raise Stopped(f"the cluster in {self.directory.path} is stopping")
        self._is_present, self._announced_at = True, asked_at
        self._connection.post(partial(self._presence_timer.set, PRESENCE_S))

    def _repeat_presence(self) -> None:
        self._presence_timer.set(PRESENCE_S)
        # So that the user hears of a stall even if the main thread is waiting for a file itself.
        self._watch_health()
        body = msgpack.encode(self._presence)
        caller = self._connection.machine.caller
        caller.call(r.CATALOGUE, r.SERVICE, body, lambda _: None, timeout_s=PRESENCE_S)

    def leave(self) -> bool | Literal["pilot"]:
        """Withdraw the client's presence. Returns the answer to `ClientLeaves`."""
        self._connection.post(self._presence_timer.cancel)
        own = self.pilot.name if self.pilot and self.pilot.is_temporary else None
        request, timeout_s = r.ClientLeaves(own), 2 * self.patience_s if own else NODE_S
        try:
            return self._is_present and self.send(r.CATALOGUE, request, timeout_s).result()
        except ClusterError:
            return False

    def hears_from(self, nodes: Iterable[str]) -> bool:
        """Whether any of them answers, as a node does even while it waits for its file system."""
        from queue import SimpleQueue

        asked, answers = list(nodes), SimpleQueue[Answer]()
        call = partial(self._connection.machine.caller.call, timeout_s=ANSWER_S)
        for node in asked:
            self._connection.post(call, node, HEALTH, b"", answers.put)
        return any(not isinstance(answers.get(), Unreachable) for _ in asked)

    @property
    def deadline_restarts(self) -> int:
        """Grows with each sign that a store is stalled, or that the cluster is recovering."""
        return self._health.deadline_restarts

    def check(self) -> None:
        """Raises ClusterError if the cluster cannot go on. Call it often, while waiting."""
        self.post(self._watch_health)
        if (restarts := self.deadline_restarts) != self._checked_restarts:
            self._checked_restarts = restarts
            self.diagnosis.on_progress()
        if self._health.is_in_doubt or not self.has_our_format:
            self._check_directory()
        else:
            self.diagnosis.forget()
        if (errors := self._health.unreadable) is not None and (view := self.view).stranded:
            raise self.diagnosis.records_lost(view, errors)

    def pause(self, seconds: float) -> None:
        """Sleep, but raise ClusterError as soon as the cluster cannot go on."""
        end = time.monotonic() + seconds
        while (left_s := end - time.monotonic()) > 0:
            time.sleep(min(left_s, _CHECK_S))
            self.check()

    def give_up(self) -> NoReturn:
        """Raise the error for a cluster that has not answered for `patience_s`."""
        from matrix.cluster.recovery.private_parts import fetch_private_parts

        # A node with a private part writes nothing to the cluster directory when it stops.
        fetch_private_parts(self.epoch)
        self._check_directory()
        raise self.diagnosis.give_up(self.view)

    def _watch_health(self) -> None:
        if self.has_our_format:
            self._health.watch_for(2 * PRESENCE_S)

    def _check_directory(self) -> None:
        """The directory knows of deaths, and of views, that no node may be left to tell us of."""
        if view := self.epoch.view(after=self.view.number):
            self.post(partial(self._connection.machine.caller.on_view, view))
        self.diagnosis.check(view or self.view, is_silent=self._health.is_silent)

    def close(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            self.post(self._health.note_view)  # An eviction may be what has just ended the job.
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
