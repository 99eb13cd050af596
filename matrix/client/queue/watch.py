"""Follows a directory's table from one cluster to the next, while a policy brings them up."""

import math
import time
from contextlib import ExitStack
from typing import Self

from matrix.client import access
from matrix.client.query.allocations import coming_allocations, mention_waiting, recorded_policies
from matrix.client.queue import policies
from matrix.client.queue.agent import Agent
from matrix.client.session import Session
from matrix.client.startup import BRIEF
from matrix.client.tables import ReopeningTable, open_table
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.directory import Directory
from matrix.home.allocations.batch_jobs import can_afford_another
from matrix.home.allocations.policies import LIST_S
from matrix.model.errors import ClusterError
from matrix.model.policies import Policy, PolicyState
from matrix.model.records import Summary

LOOK_S = 0.5
"""How often it looks for a new cluster."""


class QueueWatch(ReopeningTable):
    """With no cluster up it reads the stores, and starts no process that stays."""

    def __init__(self, directory: Directory, owns: int | None = None) -> None:
        self.directory = directory
        self._owns = owns
        self._opened = ExitStack()
        self._listed_at = self._served_at = -math.inf
        self._has_told = False
        self._reopen()
        super().__init__(directory, self.table, self._opened)

    def poll_summary(self, job: int, version: int) -> Summary | None:
        """Raises Stopped if no cluster is up."""
        while isinstance(self.table, Session):
            try:
                if time.monotonic() - self._served_at >= self._agent.period_s:
                    self._agent.serve()
                    self._served_at = time.monotonic()
                return self.table.poll_summary(job, version)
            except Stopped:
                self._reopen()
        raise Stopped(f"no cluster is up in {self.directory.path}")

    def await_cluster(self, until: float = math.inf) -> None:
        """Return when the table may have changed, or at the monotonic time `until`.

        Raises ClusterError if it never will change.
        """
        while not isinstance(self.table, Session) and time.monotonic() < until:
            if self.directory.newest() != self._epoch:
                self._reopen()
                return
            if time.monotonic() - self._listed_at >= LIST_S:
                self._check_policies()
                self._listed_at = time.monotonic()
            else:
                time.sleep(LOOK_S)

    def _reopen(self) -> None:
        self._opened.close()
        self._epoch = self.directory.newest()  # First, so that no later one goes unnoticed.
        self.table = self._opened.enter_context(open_table(self.directory))
        if isinstance(self.table, Session):
            self._agent, self._has_told = Agent(self.table), False
            if self._owns is not None:
                try:
                    self.table.announce_presence(self._owns)
                except Stopped:
                    self._reopen()

    def _check_policies(self) -> None:
        found = policies.current(self.table, self.directory)
        if not coming_allocations(found):
            with access.require(self.directory, BRIEF) as session:
                Agent(session).settle()
                found = recorded_policies(session)
            # Otherwise an allocation may have finished the job since we read the table.
            is_next = session.settings.is_brief and session.epoch.number == self._number + 1
            if is_next and not coming_allocations(found):
                raise ClusterError(_why_nothing_comes(found))
        if (coming := coming_allocations(found)) and not self._has_told:
            self._has_told = True
            mention_waiting(coming)

    @property
    def _number(self) -> int:
        return self._epoch.number if self._epoch else 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()


def _why_nothing_comes(found: list[tuple[Policy, PolicyState]]) -> str:
    troubles = list(filter(None, (state.trouble(policy.name) for policy, state in found)))
    if paused := [(policy, state) for policy, state in found if state.is_paused]:
        advice = "`matrix alloc resume NAME` asks for allocations again."
        if not any(can_afford_another(*one) for one in paused):
            advice = "To spend more, remove the policy, and add it with another --budget."
    else:
        troubles = troubles or ["no policy can get an allocation that its tasks fit."]
        advice = "Add a policy that can run it, or start `matrix work` in an allocation."
    return "\n".join(["the job stays queued, and no allocation is coming:", *troubles, advice])
