"""The two ways in which a node ends on purpose.

Draining hands the queue over, lets running tasks finish, and waits for the partitions to move.
Stopping moves nothing: it ends the tasks, records what had already finished, and exits.
"""

from collections.abc import Callable

from msgspec.structs import replace

from matrix.model.peer_messages import Grant, Halted
from matrix.model.states import NoLane
from matrix.node.context import Context
from matrix.node.gangs.reservations import Reservations
from matrix.node.queues.walltime import WalltimeLimit
from zht.messages import Stage
from zht.view import View

LINGER_S = 2.0
"""How long a stopping node serves its partitions for peers that are still recording."""


class Lifecycle:
    def __init__(
        self, context: Context, pieces: Reservations, set_stage: Callable[[Stage], None]
    ) -> None:
        self._context = context
        self._peers = context.peers
        self._pieces = pieces
        self._set_stage = set_stage
        self.is_draining = False
        self.is_stopping = False
        self._has_recorded = self._have_all_recorded = False
        self._halted: set[str] = set()
        self._walltime_end = context.peers.clock.timer(self.stop)
        self._linger = context.peers.clock.timer(lambda: None)

    @property
    def is_up(self) -> bool:
        return not (self.is_draining or self.is_stopping)

    @property
    def has_stopped(self) -> bool:
        is_time = self.is_stopping and (self._have_all_recorded or not self._linger.is_set)
        return is_time and not self._context.launchers

    def must_return(self, evicting: View) -> bool:
        """After an eviction. A draining node returns only for records that no other node has."""
        is_needed = any(self._peers.me in names for names in evicting.copies)
        return not self.is_stopping and (is_needed or not self.is_draining)

    def drain(self) -> None:
        if self.is_up:
            self.is_draining, self._context.is_accepting = True, False
            self._set_stage("draining")

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping, self._context.is_accepting = True, False
            self._context.runs.stop()
            self._pieces.stop()
            self._linger.set(LINGER_S)

    def set_walltime(self, left_s: float, whole_s: float) -> None:
        """Stop after `left_s` of `whole_s`, and start nothing that would be cut off."""
        self._context.runs.walltime = WalltimeLimit(self._peers.clock, left_s, whole_s)
        self._walltime_end.set(max(left_s, 0))

    def on_halted(self, name: str, halted: Halted) -> None:
        self._have_all_recorded |= halted.for_all
        self._halted.add(name)
        if not self._have_all_recorded and self._halted >= self._peers.view.by_name.keys():
            self._peers.broadcast(Halted(for_all=True))

    def settle(self) -> None:
        context = self._context
        if self.is_stopping:
            context.complete.hurry()
            if not context.complete and not self._has_recorded:
                self._has_recorded = True
                self._peers.send(self._peers.coordinator, Halted())
        elif self.is_draining and self._peers.others:
            self._hand_over()
            if not (context.runs or context.complete or self._pieces):
                self._set_stage("drained")

    def _hand_over(self) -> None:
        shares = self._context.shares
        for share in [share for share in shares if share.queue]:
            grant = Grant(
                {
                    share.job: [
                        replace(task_range, lane=NoLane.ANY_SLOT)
                        for task_range in share.queue.take_all()
                    ]
                }
            )
            self._peers.send(self._peers.random.choice(self._peers.others), grant)
            shares.drop_if_empty(share)
