"""--launch rank: one process for each rank, each with a socket to the PMI server."""

import os
import socket
import zlib
from functools import partial

from matrix.launcher.errors import LaunchError, StartFailure, printable, start_error, stderr_line
from matrix.launcher.mpi import detection, guards, layout, pmi
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import Mpi, MpiProcess
from matrix.launcher.mpi.piece_messages import PieceMessage
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.spawn import Start
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.slurm import variables as slurm
from matrix.model.launcher_messages import RankMap

_LAUNCHERS: dict[Mpi | None, str] = {"Open MPI": "mpirun", "Cray MPICH": "srun"}
"""What must start the ranks of each MPI that is known to ignore PMI-1."""


class PerRank(BaseLaunchMode):
    """Starts the ranks one after another, so that each is supervised while the next one starts."""

    _common: slurm.Changes
    _in_slurm: list[slurm.Changes]
    _new_socket: socket.socket
    """Our end of the socket of the rank that was spawned last."""

    def __init__(
        self,
        services: MpiServices,
        starter: ProcessStarter,
        execution: Execution,
        rank_map: RankMap,
    ) -> None:
        super().__init__(services, starter, execution, rank_map)
        self._size = layout.size(rank_map)
        self._ranks = layout.local_ranks(rank_map)
        self._rank_of: dict[int, int] = {}
        """By pid."""
        self._sockets: dict[int, socket.socket] = {}
        """By rank."""
        self._mpi_program: bytes | None = None
        """The path of an MPI program that the ranks are known to run."""
        identity = (
            execution.group,
            execution.attempt.index,
            execution.attempt.number,
            rank_map.port,
        )
        name = b"matrix_%d_%d_%d_%d_%x" % (*identity, zlib.crc32(rank_map.pieces[0].node.encode()))
        self._server = pmi.PmiServer(
            rank_map, name, pmi.PmiCallbacks(self._reply, self._send, self._fail)
        )

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        return rank_map.pieces[rank_map.here].ranks + 1

    def on_exit(self, leader: int, code: int) -> None:
        rank = self._rank_of.pop(leader)
        # The rank's last request may be unread: MPI_Abort does not wait for an answer.
        self._read(rank)
        self._hang_up(rank)
        if not code and self._mpi_program and not self._server.is_used:
            self._stop_singletons(
                self._advice(self._mpi_program, "ignored our PMI-1 server", "srun")
            )
        elif not code:
            self._server.on_success(rank)
        elif self._size > 1 and code > 0:
            self._fail(code, f"rank {rank} exited with status {code}")
        elif self._size > 1:
            remark = stderr_line(f"rank {rank} was killed by signal {-code}")
            self._supervisor.fail(self._execution, "signal", 128 - code, remark)

    def close(self) -> None:
        for rank in list(self._sockets):
            self._hang_up(rank)
        super().close()

    def _start(self, start: Start) -> None:
        execution, rank_map = self._execution, self._rank_map
        self._common = {
            **layout.rank_map_variables(rank_map, self._take_hostfile(layout.hosts(rank_map))),
            # With Slurm's library, Intel MPI would look for srun and not for us.
            b"I_MPI_PMI_LIBRARY": None,
        }
        if self._size > 1:
            program, path = self._program(start)
            if mpi := detection.mpi_of_program(path):
                if mpi in _LAUNCHERS:
                    raise LaunchError(self._advice(program, f"uses {mpi}", _LAUNCHERS[mpi]))
                self._mpi_program = program
        self._in_slurm = slurm.rank_variables(rank_map, execution.slot.cores // self._ranks_here)
        self._spawn_rank(0, start)

    def _on_start(self, leader: int) -> None:
        self._on_rank(0, leader)
        if self._size > 1 and not (self._rank_map.here or self._mpi_program):
            self._detector.watch(self._execution, leader, self._on_mpi)

    def _spawn_rank(self, local_rank: int, start: Start) -> None:
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise start_error(error, "open a socket for", b"PMI") from error
        # An inheritable descriptor would leak to the children of other threads. So the child copies
        # its end, to a number that it has no other use for.
        variables = self._variables(local_rank, ours.fileno())
        slot = self._execution.slot
        resources = layout.rank_resources(slot, self._ranks_here, local_rank, variables)
        with theirs:
            try:
                pmi_socket = ((theirs.fileno(), ours.fileno()),)
                self._starter.spawn(self._execution, start, resources, pmi_socket)
            except StartFailure:
                ours.close()
                raise
        self._new_socket = ours

    def _on_rank(self, local_rank: int, leader: int) -> None:
        rank = self._rank_of[leader] = self._ranks[local_rank]
        ours = self._sockets[rank] = self._new_socket
        ours.setblocking(False)
        self._loop.watch(ours.fileno(), partial(self._read, rank))
        if (following := local_rank + 1) < self._ranks_here:
            self._start_with(
                partial(self._spawn_rank, following), partial(self._on_rank, following)
            )
        else:
            self._supervisor.start_clock(self._execution)

    def _variables(self, local_rank: int, pmi_fd: int) -> slurm.Changes:
        rank, size = self._ranks[local_rank], self._size
        return (
            self._common
            | self._in_slurm[local_rank]
            | (guards.for_rank(rank, size) if size > 1 else {})
            | (slurm.refusing_variables(guards.launcher_in_each_rank("srun")) if rank else {})
            | layout.rank_variables(rank, size, local_rank)
            | layout.torch_variables(rank, size, local_rank, self._ranks_here, self._rank_map.here)
            | {b"PMI_FD": b"%d" % pmi_fd, b"PMI_RANK": b"%d" % rank, b"PMI_SIZE": b"%d" % size}
        )

    def _on_mpi(self, process: MpiProcess) -> None:
        """Open MPI is left to its guard, which gives the same advice in the program's output."""
        if process.has_own_launcher or process.mpi == "Open MPI":
            return
        self._detector.forget(self._execution)
        self._mpi_program = process.program
        if launcher := _LAUNCHERS.get(process.mpi):
            self._stop_singletons(self._advice(process.program, f"uses {process.mpi}", launcher))

    def _advice(self, program: bytes, why: str, launcher: str) -> str:
        return guards.needs_launcher(
            printable(program), why, self._size, launcher, os.fsdecode(program)
        )

    def _on_message(self, piece: int, message: PieceMessage) -> None:
        self._server.on_message(piece, message)

    def _read(self, rank: int) -> None:
        if rank not in self._sockets:
            return
        try:
            data = self._sockets[rank].recv(pmi.LINE_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if data:
            self._server.on_data(rank, data)
        else:
            self._hang_up(rank)

    def _reply(self, rank: int, answer: bytes) -> None:
        try:
            if rank in self._sockets:
                self._sockets[rank].sendall(answer)
        except BlockingIOError:
            # The protocol is in lock-step, so one answer always fits.
            self._fail(1, f"rank {rank} does not read the answers to its PMI requests")
            self._hang_up(rank)
        except ConnectionError:
            self._hang_up(rank)

    def _hang_up(self, rank: int) -> None:
        if connection := self._sockets.pop(rank, None):
            self._loop.forget(connection.fileno())
            connection.close()

    def _fail(self, exit_code: int, explanation: str) -> None:
        self._supervisor.fail(self._execution, "exit", exit_code, stderr_line(explanation))
