"""--launch once: one process on piece 0, which reaches the other slots by remote shell or srun."""

import os
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import LaunchError, Starved, shown
from matrix.launcher.mpi import detection, guards, layout, mpirun, remote_shell_server
from matrix.launcher.mpi.detection import MpiProcess
from matrix.launcher.mpi.relays import Execute, Executed, HasSlot, Relay, Succeeded
from matrix.launcher.mpi.roles import BaseRole, Services, as_launch_error
from matrix.launcher.mpi.scratch import remove_tree
from matrix.launcher.process.environment import Share
from matrix.launcher.process.runs import Phase, Run
from matrix.launcher.process.start import Starter
from matrix.launcher.slurm import placement
from matrix.launcher.slurm import variables as slurm
from matrix.launcher.slurm.placement import StepPiece
from matrix.model.launcher_messages import RankMap


class Once(BaseRole):
    """A remote command is a helper of its piece: pinned, counted and killed with it.

    Its exit status goes to its caller. Only the command on piece 0 says how the task went.
    """

    _share: Share

    def __init__(self, services: Services, starter: Starter, run: Run, rank_map: RankMap) -> None:
        super().__init__(services, starter, run, rank_map)
        self._names = mpirun.host_names(rank_map)
        self._directory: bytes | None = None
        self._switchboard: remote_shell_server.RemoteShellServer | None = None
        self._is_in_slurm = len(rank_map.pieces) <= placement.MOST_PIECES and all(
            piece.slurm_node for piece in rank_map.pieces
        )
        self._slotted: dict[int, StepPiece] = {}
        """By piece. In a Slurm job the command starts once all have said where they are."""

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        return 0 if rank_map.here else _most_calls(rank_map) + 2

    def on_exit(self, leader: int, code: int) -> None:
        if not code and self._run.phase is Phase.RUNNING:
            self._broadcast(Succeeded())

    def close(self) -> None:
        if self._switchboard is not None:
            self._switchboard.close()
        if self._directory is not None:
            remove_tree(self._directory)
        super().close()

    def _start(self) -> None:
        run, rank_map, slot = self._run, self._rank_map, self._run.slot
        extra = self._guards()
        cpus = slot.cores // self._ranks_here
        directory = self._directory = self._scratch.new_directory()
        hostfile = self._take_hostfile(self._names)
        # On every piece, because Open MPI's daemons insist that it exists.
        shell = remote_shell_server.install_shell(directory)
        variables = (
            slurm.rank_variables(rank_map, cpus)[0]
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
                users={*run.spec.environment, *run.spec.env},
            )
        )
        if slot.gpu_ids and rank_map.pieces[1:] and b"I_MPI_GTOOL" not in run.spec.environment:
            variables |= mpirun.intel_gpu_variables(rank_map, slot.gpu_ids)
        # The ranks that mpirun starts inherit this, so it is told the cores of one of them.
        self._share = Share(cpus, slot.cpu_ids, slot.gpu_ids, variables)
        run.held = bool(rank_map.here)
        if self._is_in_slurm:
            self._slotted[rank_map.here] = placement.piece_of(run, self._starter.site.address)
        if rank_map.here and self._is_in_slurm:
            self._send(0, HasSlot(self._slotted[rank_map.here]))
        elif self._is_in_slurm and len(self._slotted) < len(rank_map.pieces):
            run.held = True
        elif not rank_map.here:
            self._start_command()

    def _guards(self) -> guards.Guards:
        """Raises LaunchError if the command is sure to start the wrong number of ranks."""
        size, program = layout.size(self._rank_map), self._program()
        if size == 1:
            return {}
        if os.path.basename(program) == b"srun" and not self._is_in_slurm:
            raise LaunchError(
                "srun can start a task's ranks only on nodes that MATRIX was started on inside a"
                f" Slurm allocation, and on at most {placement.MOST_PIECES:,}; use mpirun"
            )
        if detection.mpi_of_program(program) and not detection.spawns_ranks(program):
            raise LaunchError(
                f"{shown(program)} uses MPI, and under --launch once would be its only rank;"
                " put mpirun or srun before it"
            )
        return guards.for_mpirun(kind) if (kind := detection.kind_of_mpirun(program)) else {}

    def _start_command(self) -> None:
        run, share = self._run, self._share
        assert self._directory is not None and share.rank_map is not None
        pieces = [piece for _, piece in sorted(self._slotted.items())]
        if pieces and all(piece.launcher for piece in pieces):
            # The wrapper sets these too, but a script may call srun by its path.
            run.step_pieces, counts = pieces, [piece.ranks for piece in pieces]
            hostfile = self._take_file(placement.hostfile(pieces, counts))
            share = replace(
                share,
                rank_map={**share.rank_map, **placement.step_variables(pieces, counts, hostfile)},
            )
        self._switchboard = remote_shell_server.RemoteShellServer(
            self._loop, self._directory, _most_calls(self._rank_map), self._on_call
        )
        pid = self._starter.spawn(run, share)
        self._supervisor.lead(run, pid)
        self._lookout.watch(run, pid, self._on_mpi)

    def _on_mpi(self, process: MpiProcess) -> None:
        if process.has_wrong_launcher:
            self._stop_singletons(guards.wrong_launcher(process.mpi))
        elif process.has_own_launcher:
            self._lookout.forget(self._run)

    def _on_call(self, host: bytes, request: Execute) -> None:
        assert self._switchboard is not None
        name = host.decode(errors="replace")
        if self._run.phase is not Phase.RUNNING:
            self._switchboard.refuse(request.call, "the task is ending")
        elif name not in self._names:
            self._switchboard.refuse(request.call, f"{shown(host)} is not in $MATRIX_HOSTFILE")
        elif piece := self._names.index(name):
            self._send(piece, request)
        else:
            self._execute(request)

    def _on_message(self, piece: int, message: Relay) -> None:
        match message:
            case HasSlot():
                self._slotted[piece] = message.piece
                if len(self._slotted) == len(self._rank_map.pieces):
                    self._start_late(self._start_command)
            case Execute():
                self._execute(message)
            case Executed():
                self._answer(message)
            case Succeeded():
                self._supervisor.release(self._run)
            case _:
                raise AssertionError(message)

    def _execute(self, request: Execute) -> None:
        try:
            pid = self._starter.spawn_shell(
                self._run, self._share, request.script, request.directory, request.variables
            )
        except (LaunchError, Starved) as error:
            failure = as_launch_error(error)
            self._answer(Executed(request.call, failure.exit_code, failure.line))
        else:
            self._supervisor.help(self._run, pid, partial(self._on_helper_exit, request.call))

    def _on_helper_exit(self, call: int, code: int) -> None:
        if self._run.phase is Phase.RUNNING:
            self._answer(Executed(call, code if code >= 0 else 128 - code))

    def _answer(self, result: Executed) -> None:
        if self._switchboard is None:
            self._send(0, result)
        else:
            self._switchboard.answer(result)


def _most_calls(rank_map: RankMap) -> int:
    """Enough for a script that starts every rank with a call of its own."""
    return layout.size(rank_map) + 1
