"""--launch rank: one process for each rank, each with a socket to the PMI server."""

import os
import socket
import zlib
from functools import partial

from matrix.launcher.errors import LaunchError, printable, start_error, stderr_line
from matrix.launcher.mpi import detection, guards, layout, pmi
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import Mpi, MpiProcess
from matrix.launcher.mpi.relays import Relay
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.slurm import variables as slurm
from matrix.model.launcher_messages import RankMap

_LAUNCHERS: dict[Mpi | None, str] = {"Open MPI": "mpirun", "Cray MPICH": "srun"}
"""What must start the ranks of each MPI that is known to ignore PMI-1."""


class PerRank(BaseLaunchMode):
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

    def _start(self) -> None:
        execution, rank_map = self._execution, self._rank_map
        common: slurm.Changes = {
            **layout.rank_map_variables(rank_map, self._take_hostfile(layout.hosts(rank_map))),
            # With Slurm's library, Intel MPI would look for srun and not for us.
            b"I_MPI_PMI_LIBRARY": None,
        }
        if self._size > 1 and (mpi := detection.mpi_of_program(program := self._program())):
            if mpi in _LAUNCHERS:
                raise LaunchError(self._advice(program, f"uses {mpi}", _LAUNCHERS[mpi]))
            self._mpi_program = program
        in_slurm = slurm.rank_variables(rank_map, execution.slot.cores // self._ranks_here)
        for local_rank, rank in enumerate(self._ranks):
            with self._connect(rank) as theirs:
                variables = (
                    common
                    | in_slurm[local_rank]
                    | (guards.for_rank(rank, self._size) if self._size > 1 else {})
                    | (
                        slurm.refusing_variables(guards.launcher_in_each_rank("srun"))
                        if rank
                        else {}
                    )
                    | layout.rank_variables(rank, self._size, local_rank)
                    | layout.torch_variables(
                        rank, self._size, local_rank, self._ranks_here, rank_map.here
                    )
                    | {
                        b"PMI_FD": b"%d" % theirs.fileno(),
                        b"PMI_RANK": b"%d" % rank,
                        b"PMI_SIZE": b"%d" % self._size,
                    }
                )
                resources = layout.rank_resources(
                    execution.slot, self._ranks_here, local_rank, variables
                )
                pid = self._starter.spawn(execution, resources)
            self._rank_of[pid] = rank
            self._supervisor.add_leader(execution, pid)
        if self._size > 1 and not (rank_map.here or self._mpi_program):
            self._detector.watch(execution, execution.leaders[0], self._on_mpi)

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

    def _connect(self, rank: int) -> socket.socket:
        """Open a rank's PMI socket, and return the rank's end, which the next child inherits.

        The caller must close that end before it starts any other child.
        """
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise start_error(error, "open a socket for", b"PMI") from error
        ours.setblocking(False)
        theirs.set_inheritable(True)
        self._sockets[rank] = ours
        self._loop.watch(ours.fileno(), partial(self._read, rank))
        return theirs

    def _on_message(self, piece: int, message: Relay) -> None:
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
