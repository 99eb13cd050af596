"""A batch system with a finite machine. Its books are what the checks go by."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

from matrix.model.settings import NodeSettings
from matrix.simulation.fabric.world import World

KILL_WAIT_S = 30.0
"""From SIGTERM to SIGKILL."""

Cause = Literal["exit", "limit", "scancel", "requeue", "kill"]


class BatchScript(Protocol):
    def terminate(self) -> None:
        """Every process of the job gets SIGTERM."""

    def kill(self) -> None:
        """Whatever is left of the job dies."""


@dataclass(eq=False)
class Pool:
    """Nodes of one sort: what Slurm calls a partition."""

    node: NodeSettings
    free: int


@dataclass(eq=False)
class BatchRequest:
    name: str
    pool: Pool
    nodes: int
    time_s: float
    launch: Callable[["Allocation"], BatchScript]
    may_requeue: bool = True
    id: str = ""
    state: Literal["pending", "running", "ending", "ended"] = "pending"
    after: list["BatchRequest"] = field(default_factory=list)
    submitted_at: float = 0.0
    eligible_at: float | None = None
    """When its wait in the queue is over. That begins once the jobs before it have ended."""
    ended_at: float = math.inf
    runs: list["Allocation"] = field(default_factory=list)


@dataclass(eq=False)
class Allocation:
    """One run of a batch job."""

    request: BatchRequest
    began: float
    script: BatchScript = field(init=False)
    cause: Cause | None = None
    ending_at: float = math.inf
    """When it exited or was signalled. As in Slurm, it is charged until then."""
    ended_at: float = math.inf
    """It has its nodes until then."""
    log: str = ""

    def used_s(self, now: float) -> float:
        return min(now, self.ending_at) - self.began


class BatchSystem:
    def __init__(self, world: World, wait_s: Callable[[], float]) -> None:
        self._world = world
        self._wait_s = wait_s
        self._ids = itertools.count(1)
        self.requests: dict[str, BatchRequest] = {}
        """All that it ever had, by id."""
        self.queue: list[BatchRequest] = []
        """Those that have not ended."""
        self.on_start: Callable[[Allocation], None] = lambda allocation: None

    @property
    def running(self) -> list[Allocation]:
        return [request.runs[-1] for request in self.queue if request.state == "running"]

    def submit(self, request: BatchRequest, after: Sequence[str] = ()) -> str:
        request.id, request.submitted_at = str(next(self._ids)), self._world.now
        request.after = [self.requests[earlier] for earlier in after]
        self.requests[request.id] = request
        self.queue.append(request)
        self._world.note(f"job {request.id}, {request.name}, is submitted after {list(after)}")
        self._world.after(0, self._schedule)
        return request.id

    def cancel(self, request: BatchRequest) -> None:
        if request.state == "pending":
            self._world.note(f"job {request.id} is cancelled while pending")
            self._close(request)
        elif request.state == "running":
            self.signal(request.runs[-1], "scancel")
        elif request.state == "ending" and request.runs[-1].cause == "requeue":
            request.runs[-1].cause = "scancel"

    def signal(self, allocation: Allocation, cause: Cause) -> None:
        if allocation.cause is None:
            self._begin_end(allocation, cause)
            self._world.after(KILL_WAIT_S, partial(self.end, allocation))
            allocation.script.terminate()

    def end(self, allocation: Allocation, cause: Cause = "exit") -> None:
        if allocation.ended_at != math.inf:
            return
        if allocation.cause is None:
            self._begin_end(allocation, cause)
        allocation.ended_at, request = self._world.now, allocation.request
        allocation.script.kill()
        request.pool.free += request.nodes
        if allocation.cause == "requeue" and request.may_requeue:
            request.state, request.eligible_at = "pending", None
            self._world.after(0, self._schedule)
        else:
            self._close(request)

    def _begin_end(self, allocation: Allocation, cause: Cause) -> None:
        self._world.note(f"job {allocation.request.id} ends by {cause}")
        allocation.cause, allocation.ending_at = cause, self._world.now
        allocation.request.state = "ending"

    def _close(self, request: BatchRequest) -> None:
        request.state, request.ended_at = "ended", self._world.now
        self.queue.remove(request)
        self._world.after(0, self._schedule)

    def _schedule(self) -> None:
        now = self._world.now
        for request in [one for one in self.queue if one.state == "pending"]:
            if request.eligible_at is None:
                if all(earlier.state == "ended" for earlier in request.after):
                    request.eligible_at = now + (wait_s := self._wait_s())
                    self._world.after(wait_s, self._schedule)
            elif request.eligible_at <= now and request.nodes <= request.pool.free:
                self._start(request)

    def _start(self, request: BatchRequest) -> None:
        self._world.note(f"job {request.id}, {request.name}, starts")
        request.state = "running"
        request.pool.free -= request.nodes
        request.runs.append(allocation := Allocation(request, self._world.now))
        self.on_start(allocation)
        allocation.script = request.launch(allocation)
        self._world.after(request.time_s, partial(self.signal, allocation, "limit"))
