"""--launch once: one process on piece 0, which reaches the other slots by remote shell or srun."""

import os
import socket
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import LaunchError, StartFailure, as_launch_error, printable
from matrix.launcher.mpi import (
    detection,
    guards,
    layout,
    mpirun,
    piece_messages,
    remote_shell_server,
)
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import MpiProcess
from matrix.launcher.mpi.piece_messages import Execute, Executed, HasSlot, PieceMessage, Succeeded
from matrix.launcher.mpi.scratch import remove_tree
from matrix.launcher.process.environment import ProcessResources
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.spawn import Start
from matrix.launcher.process.start import ProcessStarter, check_directory
from matrix.launcher.slurm import placement
from matrix.launcher.slurm import variables as slurm
from matrix.launcher.slurm.placement import StepPiece
from matrix.model.launcher_messages import RankMap


class Once(BaseLaunchMode):
    """Runs the command on piece 0, and serves its remote shell on every piece.

    A remote command is a helper process of its piece: it is pinned, counted and killed with the
    piece. Its exit status goes to its caller. Only the command on piece 0 decides the outcome.
    """

    _resources: ProcessResources

    def __init__(
        self,
        services: MpiServices,
        starter: ProcessStarter,
        execution: Execution,
        rank_map: RankMap,
    ) -> None:
        super().__init__(services, starter, execution, rank_map)
        self._names = mpirun.host_names(rank_map)
        self._directory: bytes | None = None
        self._listener: socket.socket | None = None
        self._shell_server: remote_shell_server.RemoteShellServer | None = None
        self._is_in_slurm = len(rank_map.pieces) <= placement.MOST_PIECES and all(
            piece.slurm_node for piece in rank_map.pieces
        )
        self._step_pieces: dict[int, StepPiece] = {}
        """By piece number. In a Slurm job the command starts once every piece has sent HasSlot."""

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        return 0 if rank_map.here else _most_calls(rank_map) + 2

    def on_exit(self, leader: int, code: int) -> None:
        if not code and self._execution.state is ExecutionState.RUNNING:
            self._broadcast(Succeeded())

    def on_forwarded(self, piece: int, data: bytes) -> None:
        # mpirun may exit just before its daemons do, and their callers are then no leftovers.
        if self._execution.state is not ExecutionState.LINGERING:
            super().on_forwarded(piece, data)
        elif isinstance(message := piece_messages.decode(data), Executed):
            self._answer(message)

    def close(self) -> None:
        if self._shell_server is not None:
            self._shell_server.close()
        super().close()

    def has_files(self) -> bool:
        return self._directory is not None

    def remove_files(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._directory is not None:
            remove_tree(self._directory)

    def _start(self, start: Start) -> None:
        execution, rank_map, slot = self._execution, self._rank_map, self._execution.slot
        check_directory(execution.directory)
        extra = self._guards(start)
        cpus = slot.cores // self._ranks_here
        directory = self._directory = self._scratch.new_directory()
        hostfile = self._take_hostfile(self._names)
        # On every piece, because Open MPI's daemons insist that the shell exists.
        shell = remote_shell_server.install_shell(directory)
        variables = (
            self._slurm_variables(directory, cpus)
            | extra
            | layout.rank_map_variables(rank_map, hostfile)
            | layout.rank_variables(layout.local_ranks(rank_map).start, layout.size(rank_map), 0)
            | remote_shell_server.shell_variables(shell)
            | mpirun.variables(
                rank_map,
                self._names,
                hostfile=hostfile,
                merged_hostfile=self._take_hostfile(mpirun.merged_names(rank_map, self._names)),
                shell=shell,
                scratch=directory,
                users={*execution.spec.environment, *execution.spec.env},
            )
        )
        if (
            slot.gpu_ids
            and rank_map.pieces[1:]
            and b"I_MPI_GTOOL" not in execution.spec.environment
        ):
            variables |= mpirun.intel_gpu_variables(rank_map, slot.gpu_ids)
        # The ranks that mpirun starts inherit its variables, so it is told the cores of one rank.
        self._resources = ProcessResources(cpus, slot.cpu_ids, slot.gpu_ids, variables)
        if self._is_in_slurm:
            self._step_pieces[rank_map.here] = placement.piece_of(
                execution, self._starter.node.step_address
            )
        if not (rank_map.here or (self._is_in_slurm and rank_map.pieces[1:])):
            self._start_command(start)

    def _slurm_variables(self, directory: bytes, cpus: int) -> slurm.Changes:
        """`directory` is the piece's own, and `cpus` are those of a rank."""
        return slurm.rank_variables(self._rank_map, cpus)[0]

    def _step_variables(self, pieces: list[StepPiece]) -> slurm.Changes:
        """The wrapper sets these too, but a script may call srun by its path."""
        counts = [piece.ranks for piece in pieces]
        hostfile = self._take_file(placement.hostfile(pieces, counts))
        return placement.step_variables(pieces, counts, hostfile)

    def _on_start(self, leader: int) -> None:
        if leader:
            self._on_command(leader)
            return
        self._supervisor.await_piece(self._execution)
        if here := self._rank_map.here:
            self._supervisor.start_clock(self._execution)
            if self._is_in_slurm:
                self._send(0, HasSlot(self._step_pieces[here]))

    def _guards(self, start: Start) -> guards.Guards:
        """Raises LaunchError if the command is sure to start the wrong number of ranks."""
        size, (program, path) = layout.size(self._rank_map), self._program(start)
        if size == 1:
            return {}
        if os.path.basename(program) == b"srun" and not self._is_in_slurm:
            raise LaunchError(
                "srun can start a task's ranks only on nodes that MATRIX was started on inside a"
                f" Slurm allocation, and on at most {placement.MOST_PIECES:,}; use mpirun"
            )
        if detection.mpi_of_program(path) and not detection.spawns_ranks(path):
            raise LaunchError(
                f"{printable(program)} uses MPI, and under --launch once would be its only rank;"
                " put mpirun or srun before it"
            )
        flavour = detection.flavour_of_mpirun(path)
        return guards.for_mpirun(flavour) if flavour else {}

    def _start_command(self, start: Start) -> None:
        execution, resources = self._execution, self._resources
        assert self._directory is not None and resources.rank_variables is not None
        pieces = [piece for _, piece in sorted(self._step_pieces.items())]
        if pieces and all(piece.launcher for piece in pieces):
            execution.step_pieces, in_step = pieces, self._step_variables(pieces)
            resources = replace(resources, rank_variables={**resources.rank_variables, **in_step})
        self._listener = remote_shell_server.listen(self._directory)
        self._starter.spawn(execution, start, resources)

    def _on_command(self, leader: int) -> None:
        assert self._listener is not None
        self._shell_server = remote_shell_server.RemoteShellServer(
            self._loop, self._listener, _most_calls(self._rank_map), self._on_call
        )
        self._supervisor.start_clock(self._execution)
        self._detector.watch(self._execution, leader, self._on_mpi)

    def _on_mpi(self, process: MpiProcess) -> None:
        if process.has_wrong_launcher:
            self._stop_singletons(guards.wrong_launcher(process.mpi))
        elif process.has_own_launcher:
            self._detector.forget(self._execution)

    def _on_call(self, host: bytes, request: Execute) -> None:
        assert self._shell_server is not None
        name = host.decode(errors="replace")
        if self._execution.state is not ExecutionState.RUNNING:
            self._shell_server.refuse(request.call, "the task is ending")
        elif name not in self._names:
            self._shell_server.refuse(request.call, f"{printable(host)} is not in $MATRIX_HOSTFILE")
        elif piece := self._names.index(name):
            self._send(piece, request)
        else:
            self._execute(request)

    def _on_message(self, piece: int, message: PieceMessage) -> None:
        match message:
            case HasSlot():
                self._step_pieces[piece] = message.piece
                if len(self._step_pieces) == len(self._rank_map.pieces):
                    self._start_with(self._start_command, self._on_command)
                    self._supervisor.stop_awaiting(self._execution)
            case Execute():
                self._execute(message)
            case Executed():
                self._answer(message)
            case Succeeded():
                self._supervisor.stop_awaiting(self._execution)
            case _:
                raise AssertionError(message)

    def _execute(self, request: Execute) -> None:
        spawn = partial(
            self._starter.spawn_shell,
            self._execution,
            self._resources,
            request.script,
            request.directory,
            request.variables,
        )
        self._supervisor.start(
            self._execution,
            spawn,
            partial(self._on_helper, request.call),
            partial(self._on_helper_exit, request.call),
        )

    def _on_helper(self, call: int, pid: int, failure: StartFailure | None) -> None:
        if failure is not None and self._execution.state is ExecutionState.RUNNING:
            error = as_launch_error(failure)
            self._answer(Executed(call, error.exit_code, error.stderr_line))

    def _on_helper_exit(self, call: int, code: int) -> None:
        if self._execution.state in (ExecutionState.RUNNING, ExecutionState.LINGERING):
            self._answer(Executed(call, code if code >= 0 else 128 - code))

    def _answer(self, result: Executed) -> None:
        if self._rank_map.here:
            self._send(0, result)
        else:
            assert self._shell_server is not None
            self._shell_server.answer(result)


def _most_calls(rank_map: RankMap) -> int:
    """Enough calls at once for a script that starts each rank with a remote shell of its own."""
    return layout.size(rank_map) + 1
