"""--launch node: one process for each piece, with the whole seat."""

from matrix.execution.environment import Share
from matrix.execution.teams import layout
from matrix.execution.teams.relays import Relay
from matrix.execution.teams.roles import BaseRole


class PerNode(BaseRole):
    """Rank and size count the processes that are started, so here they count pieces."""

    def on_exit(self, leader: int, code: int) -> None:
        """The other pieces need not know."""

    def _start(self) -> None:
        run, team, seat = self._run, self._team, self._run.seat
        rank, size = team.here, len(team.pieces)
        variables = (
            layout.team_variables(team, self._take_hostfile(layout.hosts(team)))
            | layout.rank_variables(rank, size, 0)
            | layout.torch_variables(rank, size, 0, 1, team.here)
        )
        share = Share(seat.cores, seat.cpu_ids, seat.gpu_ids, variables)
        self._supervisor.lead(run, self._starter.spawn(run, share))

    def _on_message(self, piece: int, message: Relay) -> None:
        raise AssertionError(message)
