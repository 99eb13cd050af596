"""--launch node: one process for each piece, with the whole seat."""

from msgspec.structs import replace

from matrix.launcher.errors import LaunchError, shown
from matrix.launcher.mpi import detection, layout
from matrix.launcher.mpi.detection import MpiProcess
from matrix.launcher.mpi.relays import Relay
from matrix.launcher.mpi.roles import BaseRole
from matrix.launcher.process.environment import Share
from matrix.launcher.slurm import variables as slurm


class PerNode(BaseRole):
    """Rank and size count the processes that are started, so here they count pieces."""

    def on_exit(self, leader: int, code: int) -> None:
        """The other pieces need not know."""

    def _start(self) -> None:
        run, team, seat = self._run, self._team, self._run.seat
        rank, size = team.here, len(team.pieces)
        has_peers = layout.size(team) > 1
        if has_peers and detection.mpi_of_program(program := self._program()):
            raise LaunchError(_advice(program))
        one_each = replace(team, pieces=[replace(piece, ranks=1) for piece in team.pieces])
        variables = slurm.rank_variables(one_each, seat.cores)[0] | (
            layout.team_variables(team, self._take_hostfile(layout.hosts(team)))
            | layout.rank_variables(rank, size, 0)
            | layout.torch_variables(rank, size, 0, 1, team.here)
        )
        pid = self._starter.spawn(run, Share(seat.cores, seat.cpu_ids, seat.gpu_ids, variables))
        self._supervisor.lead(run, pid)
        if has_peers and not team.here:
            self._lookout.watch(run, pid, self._on_mpi)

    def _on_mpi(self, process: MpiProcess) -> None:
        if not process.has_own_launcher:
            self._stop_singletons(_advice(process.program))

    def _on_message(self, piece: int, message: Relay) -> None:
        raise AssertionError(message)


def _advice(program: bytes) -> str:
    return (
        f"{shown(program)} uses MPI, and under --launch node each copy would be its only rank;"
        " for one rank on each node, use --ranks-per-node 1 instead"
    )
