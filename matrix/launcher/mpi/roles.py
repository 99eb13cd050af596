"""What every piece does, whichever way its command is launched."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from matrix.launcher.errors import LaunchError, Starved, line
from matrix.launcher.loop import Loop
from matrix.launcher.mpi import layout, relays
from matrix.launcher.mpi.detection import Lookout
from matrix.launcher.mpi.relays import Opened, Relay
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.runs import Phase, Run
from matrix.launcher.process.start import Starter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import News
from matrix.model.launcher_messages import RankMap


class Services(NamedTuple):
    loop: Loop
    supervisor: Supervisor
    news: News
    scratch: Scratch
    lookout: Lookout


class BaseRole(ABC):
    def __init__(self, services: Services, starter: Starter, run: Run, rank_map: RankMap) -> None:
        self._loop, self._supervisor, self._news, self._scratch, self._lookout = services
        self._starter = starter
        self._run = run
        self._rank_map = rank_map
        self._ranks_here = rank_map.pieces[rank_map.here].ranks
        self._hostfiles: list[bytes] = []

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        """The most that it holds at once, beyond those of a plain run."""
        return 0

    def begin(self) -> None:
        """If it raises LaunchError or Starved, it has started nothing and told nobody."""
        run = self._run
        if run.files and self._rank_map.here:
            # Whatever this piece wrote before piece 0 emptied the files would be lost.
            run.held = True
            return
        try:
            self._start()
        except (LaunchError, Starved) as error:
            if not run.leaders:
                raise
            self._fail_to_start(error)
        else:
            if run.files:
                self._broadcast(Opened())

    def on_relay(self, piece: int, data: bytes) -> None:
        if self._run.phase is not Phase.RUNNING:
            return
        message = relays.decode(data)
        if isinstance(message, Opened):
            self._start_late(self._start)
        else:
            self._on_message(piece, message)

    def close(self) -> None:
        self._lookout.forget(self._run)
        for content in self._hostfiles:
            self._scratch.return_hostfile(content)

    @abstractmethod
    def on_exit(self, leader: int, code: int) -> None: ...

    @abstractmethod
    def _start(self) -> None:
        """Start the leaders, or else hold the run."""

    @abstractmethod
    def _on_message(self, piece: int, message: Relay) -> None: ...

    def _start_late(self, start: Callable[[], None]) -> None:
        """For a run that was held until another piece had spoken."""
        try:
            self._starter.enter_directory(self._run)
            start()
        except (LaunchError, Starved) as error:
            self._fail_to_start(error)
        else:
            if self._run.leaders:
                self._supervisor.release(self._run)

    def _program(self) -> bytes:
        """The file that the task's command executes, or nothing."""
        return self._starter.locate(self._run) or b""

    def _stop_singletons(self, advice: str) -> None:
        self._supervisor.fail(self._run, "launch", 126, line(advice))

    def _take_hostfile(self, names: list[str]) -> bytes:
        return self._take_file(layout.hostfile(self._rank_map, names))

    def _take_file(self, content: bytes) -> bytes:
        path = self._scratch.take_hostfile(content)
        self._hostfiles.append(content)
        return path

    def _send(self, piece: int, message: Relay) -> None:
        self._news.relay(self._run.attempt.id, piece, relays.encode(message))

    def _broadcast(self, message: Relay) -> None:
        """From piece 0 to the others."""
        for piece in range(1, len(self._rank_map.pieces)):
            self._send(piece, message)

    def _fail_to_start(self, error: LaunchError | Starved) -> None:
        """Too late to return the attempt as never started."""
        failure = as_launch_error(error)
        self._supervisor.fail(self._run, "launch", failure.exit_code, failure.line)


def as_launch_error(error: LaunchError | Starved) -> LaunchError:
    if isinstance(error, LaunchError):
        return error
    return LaunchError("cannot start a process: the node has run out of processes or memory")
