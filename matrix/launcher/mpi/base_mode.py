"""What every piece does, whichever way its command is launched."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matrix.launcher.errors import StartFailure, stderr_line
from matrix.launcher.loop import Loop
from matrix.launcher.mpi import layout, piece_messages
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.piece_messages import Opened, PieceMessage
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.spawn import Start
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import RankMap
from matrix.model.outcome import Outcome


class MpiServices(NamedTuple):
    """What all the pieces in one launcher share."""

    loop: Loop
    supervisor: Supervisor
    reporter: Reporter
    scratch: Scratch
    detector: MpiDetector


class BaseLaunchMode(ABC):
    """A method that is given a `Start` runs on a thread, and must leave the loop's parts alone."""

    IS_QUIET = False
    """Whether a leader needs nothing of the launcher once it is spawned."""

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
        self._is_reported = False
        self._early: list[tuple[int, PieceMessage]] | None = []
        """Messages that wait for the piece's first start. No sender goes far without an answer."""

    @staticmethod
    def descriptors(rank_map: RankMap) -> int:
        """The most descriptors that a piece has open at once, beyond those of a plain command."""
        return 0

    def begin(self) -> None:
        if self._starter.has_redirects() and self._rank_map.here:
            # Whatever this piece wrote before piece 0 emptied the files would be lost.
            self._supervisor.await_piece(self._execution)
            self._report_start()
        else:
            self._start_with(self._open_and_start, self._on_first_start)

    def on_forwarded(self, piece: int, data: bytes) -> None:
        if self._execution.state is not ExecutionState.RUNNING:
            return
        message = piece_messages.decode(data)
        if isinstance(message, Opened):
            self._start_with(self._open_and_start, self._on_first_start)
            self._supervisor.stop_awaiting(self._execution)
        elif self._early is not None:
            self._early.append((piece, message))
        else:
            self._on_message(piece, message)

    def close(self) -> None:
        self._detector.forget(self._execution)
        for content in self._hostfiles:
            self._scratch.release(content)

    def has_files(self) -> bool:
        return False

    def remove_files(self) -> None:  # noqa: B027 - most modes have none.
        """Called on a thread, after `close`."""

    def complete(self, outcome: Outcome) -> Outcome:
        return outcome

    @abstractmethod
    def on_exit(self, leader: int, code: int) -> None: ...

    @abstractmethod
    def _start(self, start: Start) -> None:
        """Make the piece's files, and spawn its first leader if it is to have one now."""

    @abstractmethod
    def _on_start(self, leader: int) -> None:
        """Go on after `_start`. `leader` is 0 if there is none."""

    @abstractmethod
    def _on_message(self, piece: int, message: PieceMessage) -> None: ...

    def _start_with(self, work: Callable[[Start], None], then: Callable[[int], None]) -> None:
        """Do `work` on a thread. If it succeeds, `then` is given the leader that it spawned."""
        if self._execution.state is ExecutionState.RUNNING:
            quiet = self.IS_QUIET and not self._starter.has_redirects()
            after = partial(self._after_work, then)
            self._supervisor.start(self._execution, work, after, quiet=quiet)

    def _after_work(
        self, then: Callable[[int], None], leader: int, failure: StartFailure | None
    ) -> None:
        if failure is not None:
            self._supervisor.fail_to_start(self._execution, failure)
        elif leader or self._execution.state is ExecutionState.RUNNING:
            then(leader)

    def _open_and_start(self, start: Start) -> None:
        self._starter.open(self._execution, start)
        self._start(start)

    def _on_first_start(self, leader: int) -> None:
        self._report_start()
        if self._execution.redirects and not self._rank_map.here:
            self._broadcast(Opened())
        self._on_start(leader)
        early, self._early = self._early or [], None
        for piece, message in early:
            if self._execution.state is ExecutionState.RUNNING:
                self._on_message(piece, message)

    def _report_start(self) -> None:
        if not self._is_reported:
            self._is_reported = self._execution.has_started = True
            execution = self._execution
            self._reporter.started(execution.attempt.id, execution.started, execution.input_stamps)

    def _program(self, start: Start) -> tuple[bytes, bytes]:
        """What the task's command executes, as the task names it and in full. Empty if nothing."""
        name = self._starter.locate(self._execution, start)
        return (name, os.path.join(self._execution.directory, name)) if name else (b"", b"")

    def _stop_singletons(self, advice: str) -> None:
        self._supervisor.fail(self._execution, "launch", 126, stderr_line(advice))

    def _take_hostfile(self, names: list[str]) -> bytes:
        return self._take_file(layout.hostfile(self._rank_map, names))

    def _take_file(self, content: bytes) -> bytes:
        self._scratch.hold(content)
        self._hostfiles.append(content)
        return self._scratch.hostfile(content)

    def _send(self, piece: int, message: PieceMessage) -> None:
        self._reporter.forward(self._execution.attempt.id, piece, piece_messages.encode(message))

    def _broadcast(self, message: PieceMessage) -> None:
        """Send a message from piece 0 to every other piece."""
        for piece in range(1, len(self._rank_map.pieces)):
            self._send(piece, message)
