"""Stays with a pilot of `matrix work` until it has gone, and is an agent meanwhile."""

import math
from collections.abc import Callable
from typing import Literal

from matrix.client.queue.agent import Agent
from matrix.client.session import Session
from matrix.client.stopping import await_departure, retire
from matrix.cluster.diagnosis import with_logged_errors
from matrix.cluster.liveness import Patience
from matrix.model.errors import ClusterError

End = Literal["idle", "cut-off", "stopped"]


class Shift:
    def __init__(self, session: Session) -> None:
        assert session.pilot is not None
        self._session = session
        self._pilot = session.pilot
        self.nodes = session.nodes_of(self._pilot)
        self.has_work = True
        """Some job is unfinished, as last heard."""
        self._heard_at = -math.inf

    def serve(self, is_signalled: Callable[[], bool]) -> End:
        session, agent = self._session, Agent(self._session)
        session.only_watch()
        lost: Patience | None = None
        try:
            while not self._has_left():
                if is_signalled():
                    retire(session, self._pilot)
                    return "cut-off"
                if self._pilot.name in session.pilots:
                    assigned, lost = agent.serve(), None
                    self.has_work, self._heard_at = assigned.has_work, assigned.now
                elif self.nodes.isdisjoint(session.view.by_name):
                    if self._has_stopped_cleanly():  # A newcomer has gone on from their stores.
                        break
                    # Evicted nodes that are alive join again.
                    lost = lost or Patience(session.patience_s)
                    if lost.has_run_out():
                        raise ClusterError(with_logged_errors("its nodes are lost.", session.epoch))
                session.pause(agent.period_s)
                session.refresh_view()
            await_departure(session, self._pilot)
        except ClusterError:
            if not self._has_stopped_cleanly():
                raise
        return self._end()

    def _has_left(self) -> bool:
        view = self._session.view
        has_any = any(gone.member.name in self.nodes and not gone.lost for gone in view.departed)
        return has_any and self.nodes.isdisjoint(view.by_name)

    def _has_stopped_cleanly(self) -> bool:
        epoch = self._session.epoch
        # The next cluster may have deleted the evidence.
        found = [one for one in map(epoch.heartbeat, self.nodes) if one is not None]
        return not found or (
            any(one.has_stopped for one in found) and not epoch.logged_errors(self.nodes)
        )

    def _end(self) -> End:
        epoch = self._session.epoch
        found = [one for one in map(epoch.heartbeat, self.nodes) if one is not None]
        is_at_end = self._pilot.stops_at - self._heard_at < self._session.settings.lease_s
        if any(one.is_cut_off for one in found) if found else is_at_end:
            return "cut-off"
        return "stopped" if epoch.is_ordered_to_stop() and self.has_work else "idle"
