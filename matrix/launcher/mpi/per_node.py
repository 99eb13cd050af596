"""--launch node: one process for each piece, with the whole slot."""

from msgspec.structs import replace

from matrix.launcher.errors import LaunchError, printable
from matrix.launcher.mpi import detection, layout
from matrix.launcher.mpi.base_mode import BaseLaunchMode
from matrix.launcher.mpi.detection import MpiProcess
from matrix.launcher.mpi.piece_messages import PieceMessage
from matrix.launcher.process.environment import ProcessResources
from matrix.launcher.process.spawn import Start
from matrix.launcher.slurm import variables as slurm


class PerNode(BaseLaunchMode):
    """Rank and size count the processes that are started, so here they count pieces."""

    IS_QUIET = True

    def on_exit(self, leader: int, code: int) -> None:
        """The other pieces need not know."""

    def _start(self, start: Start) -> None:
        execution, rank_map, slot = self._execution, self._rank_map, self._execution.slot
        rank, size = rank_map.here, len(rank_map.pieces)
        if layout.size(rank_map) > 1:
            program, path = self._program(start)
            if detection.mpi_of_program(path):
                raise LaunchError(_advice(program))
        one_each = replace(rank_map, pieces=[replace(piece, ranks=1) for piece in rank_map.pieces])
        variables = slurm.rank_variables(one_each, slot.cores)[0] | (
            layout.rank_map_variables(rank_map, self._take_hostfile(layout.hosts(rank_map)))
            | layout.rank_variables(rank, size, 0)
            | layout.torch_variables(rank, size, 0, 1, rank_map.here)
        )
        resources = ProcessResources(slot.cores, slot.cpu_ids, slot.gpu_ids, variables)
        self._starter.spawn(execution, start, resources)

    def _on_start(self, leader: int) -> None:
        self._supervisor.start_clock(self._execution)
        if layout.size(self._rank_map) > 1 and not self._rank_map.here:
            self._detector.watch(self._execution, leader, self._on_mpi)

    def _on_mpi(self, process: MpiProcess) -> None:
        if not process.has_own_launcher:
            self._stop_singletons(_advice(process.program))

    def _on_message(self, piece: int, message: PieceMessage) -> None:
        raise AssertionError(message)


def _advice(program: bytes) -> str:
    return (
        f"{printable(program)} uses MPI, and under --launch node each copy would be its only rank;"
        " for one rank on each node, use --ranks-per-node 1 instead"
    )
