"""--launch once: one process on piece 0, which reaches the other seats through a remote shell."""

from functools import partial

from matrix.execution.environment import Share
from matrix.execution.errors import LaunchError, Starved, shown
from matrix.execution.runs import Phase, Run
from matrix.execution.starting import Starter
from matrix.execution.teams import layout, mpirun, switchboard
from matrix.execution.teams.relays import Execute, Executed, Relay, Succeeded
from matrix.execution.teams.roles import BaseRole, Services, as_launch_error
from matrix.execution.teams.scratch import remove_tree
from matrix.model.launching import Team


class Once(BaseRole):
    """A remote command is a helper of its piece: pinned, counted and killed with it.

    Its exit status goes to its caller. Only the command on piece 0 says how the task went.
    """

    _share: Share

    def __init__(self, services: Services, starter: Starter, run: Run, team: Team) -> None:
        super().__init__(services, starter, run, team)
        self._names = mpirun.host_names(team)
        self._directory: bytes | None = None
        self._switchboard: switchboard.Switchboard | None = None

    @staticmethod
    def descriptors(team: Team) -> int:
        return 0 if team.here else _most_calls(team) + 2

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
        run, team, seat = self._run, self._team, self._run.seat
        directory = self._directory = self._scratch.new_directory()
        hostfile = self._take_hostfile(self._names)
        # On every piece, because Open MPI's daemons insist that it exists.
        shell = switchboard.install_shell(directory)
        variables = (
            layout.team_variables(team, hostfile)
            | layout.rank_variables(layout.local_ranks(team).start, layout.size(team), 0)
            | switchboard.shell_variables(shell)
            | mpirun.variables(
                team,
                self._names,
                hostfile=hostfile,
                merged_hostfile=self._take_hostfile(mpirun.merged_names(team, self._names)),
                shell=shell,
                scratch=directory,
                users={*run.spec.environment, *run.spec.env},
            )
        )
        # The ranks that mpirun starts inherit this, so it is told the cores of one of them.
        self._share = Share(seat.cores // self._ranks_here, seat.cpu_ids, seat.gpu_ids, variables)
        if team.here:
            run.held = True
        else:
            self._switchboard = switchboard.Switchboard(
                self._loop, directory, _most_calls(team), self._on_call
            )
            self._supervisor.lead(run, self._starter.spawn(run, self._share))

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


def _most_calls(team: Team) -> int:
    """Enough for a script that starts every rank with a call of its own."""
    return layout.size(team) + 1
