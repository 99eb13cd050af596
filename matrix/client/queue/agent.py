"""Makes the calls on the batch system that the policies' home asks for."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from matrix.client import access
from matrix.client.log import log
from matrix.client.query.allocations import coming_allocations, mention_waiting, read_policies
from matrix.client.session import Session
from matrix.client.startup import BRIEF, Startup
from matrix.client.submit.fit import Supply
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.cluster.liveness import POLL_S, Patience
from matrix.home.allocations.batch_jobs import UNANSWERED_S
from matrix.home.allocations.policies import LIST_S
from matrix.model.errors import ClusterError
from matrix.model.policies import STALE_CALL_S, BatchAnswer
from matrix.model.requests import CATALOGUE, Assigned, NextCall
from zht.client.connection import ConnectionClosed
from zht.effects import Timing
from zht.net.shell import now

SETTLE_S = UNANSWERED_S + 2 * LIST_S
"""Enough for the home to learn what became of a submission that nobody answered for."""


class Agent:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._told: list[str] = []
        self.period_s = max(1.0, Timing(session.settings.lease_s).ping_s)
        """How often an agent that stays should call `serve`."""

    def serve(self) -> Assigned:
        """Make calls until the home has none, and tell of any new trouble with a policy."""
        assigned = self._call(None)
        for trouble in assigned.troubles:
            if trouble not in self._told:
                log.warning("matrix: %s", trouble)
        self._told = assigned.troubles
        return assigned

    def settle(self) -> None:
        """Return when the policies have asked for what the work that is there now needs."""
        since, patience = self._call(math.inf).now, Patience(SETTLE_S)
        while not self._call(since).is_settled:
            if patience.has_run_out():
                log.warning("matrix: the policies have yet to catch up: see `matrix alloc list`")
                break
            time.sleep(POLL_S + patience.waited_s / 20)

    def _call(self, since: float | None) -> Assigned:
        session, is_on_node = self._session, allocation_name() is not None
        pilot = session.pilot.name if session.pilot else None
        done: tuple[int, BatchAnswer] | None = None
        submitted: str | None = None
        while True:
            asked_at = now()
            assigned = session.call(CATALOGUE, NextCall(done, pilot, is_on_node, since, submitted))
            done = submitted = None
            if (call := assigned.call) is None:
                return assigned
            if now() - asked_at < STALE_CALL_S:
                from matrix.cluster.batch.submit.calls import perform

                done, submitted = (call.number, perform(call, session.directory)), call.submits


@contextmanager
def writing(directory: Directory, *, queues: bool = False) -> Iterator[Session]:
    """A session for a command that runs nothing here. Afterwards the policies are settled."""
    with access.require(directory, BRIEF, queues=queues) as session:
        yield session
        if directory.has_policy and session.has_our_format:
            Agent(session).settle()


@contextmanager
def anchored(directory: Directory) -> Iterator[Session]:
    """A session whose cluster stays up between allocations, on a node here that has no cores."""
    # A task has no need of that: it does not outlive its own node.
    startup = None if access.is_in_task_of(directory) else Startup(Shape(nodes=1, cores=0, gpus=0))
    with access.require(directory, startup, queues=True) as session:
        agent, is_over = Agent(session), threading.Event()

        def keep_serving() -> None:
            has_told = False
            with suppress(ClusterError, ConnectionClosed):  # The session's user hears of those.
                while not is_over.wait(agent.period_s):
                    agent.serve()
                    has_cores = bool(Supply(session).pilots)
                    coming = [] if has_cores else coming_allocations(read_policies(session))
                    if coming and not has_told:
                        mention_waiting(coming)
                    has_told = bool(coming)

        thread = threading.Thread(target=keep_serving, name="matrix-agent", daemon=True)
        thread.start()
        try:
            yield session
        finally:
            is_over.set()
            thread.join()
        with suppress(ClusterError):
            agent.settle()
