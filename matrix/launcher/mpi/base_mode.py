"""What every piece does, whichever way its command is launched."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from matrix.launcher.errors import LaunchError, Starved, stderr_line
from matrix.launcher.loop import Loop
from matrix.launcher.mpi import layout, relays
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.relays import Opened, Relay
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import RankMap


class MpiServices(NamedTuple):
    """What all the pieces in one launcher share."""

    loop: Loop
    supervisor: Supervisor
    reporter: Reporter
    scratch: Scratch
    detector: MpiDetector


class BaseLaunchMode(ABC):
    def __init__(
        self,
        services: MpiServices,
        starter: ProcessStarter,
        execution: Execution,
        rank_map: RankMap,
    ) -> None:
        self._loop, self._supervisor, self._reporter, self._scratch, self._detector = services
        self._starter = starter
        self._execution = execution
        self._rank_map = rank_map
        self._ranks_here = rank_map.pieces[rank_map.here].ranks
        self._hostfiles: list[bytes] = []

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        """The most descriptors that a piece has open at once, beyond those of a plain command."""
        return 0

    def begin(self) -> None:
        """Start the piece. After LaunchError or Starved, nothing has been started or sent."""
        execution = self._execution
        if execution.files and self._rank_map.here:
            # Whatever this piece wrote before piece 0 emptied the files would be lost.
            self._supervisor.await_piece(execution)
            return
        try:
            self._start()
        except (LaunchError, Starved) as error:
            if not execution.leaders:
                raise
            self._fail_to_start(error)
        else:
            if execution.files:
                self._broadcast(Opened())

    def on_relay(self, piece: int, data: bytes) -> None:
        if self._execution.state is not ExecutionState.RUNNING:
            return
        message = relays.decode(data)
        if isinstance(message, Opened):
            self._start_late(self._start)
        else:
            self._on_message(piece, message)

    def close(self) -> None:
        self._detector.forget(self._execution)
        for content in self._hostfiles:
            self._scratch.return_hostfile(content)

    @abstractmethod
    def on_exit(self, leader: int, code: int) -> None: ...

    @abstractmethod
    def _start(self) -> None:
        """Start the leaders, or else make the execution await another piece."""

    @abstractmethod
    def _on_message(self, piece: int, message: Relay) -> None: ...

    def _start_late(self, start: Callable[[], None]) -> None:
        """Call `start` for an execution that awaited a message from another piece."""
        try:
            self._starter.enter_directory(self._execution)
            start()
        except (LaunchError, Starved) as error:
            self._fail_to_start(error)
        else:
            if self._execution.leaders:
                self._supervisor.stop_awaiting(self._execution)

    def _program(self) -> bytes:
        """The file that the task's command executes, or empty bytes if there is none."""
        return self._starter.locate(self._execution) or b""

    def _stop_singletons(self, advice: str) -> None:
        self._supervisor.fail(self._execution, "launch", 126, stderr_line(advice))

    def _take_hostfile(self, names: list[str]) -> bytes:
        return self._take_file(layout.hostfile(self._rank_map, names))

    def _take_file(self, content: bytes) -> bytes:
        path = self._scratch.take_hostfile(content)
        self._hostfiles.append(content)
        return path

    def _send(self, piece: int, message: Relay) -> None:
        self._reporter.relay(self._execution.attempt.id, piece, relays.encode(message))

    def _broadcast(self, message: Relay) -> None:
        """Send a message from piece 0 to every other piece."""
        for piece in range(1, len(self._rank_map.pieces)):
            self._send(piece, message)

    def _fail_to_start(self, error: LaunchError | Starved) -> None:
        """Fail the attempt, because it is too late to return it as never started."""
        failure = as_launch_error(error)
        self._supervisor.fail(self._execution, "launch", failure.exit_code, failure.stderr_line)


def as_launch_error(error: LaunchError | Starved) -> LaunchError:
    if isinstance(error, LaunchError):
        return error
    return LaunchError("cannot start a process: the node has run out of processes or memory")
