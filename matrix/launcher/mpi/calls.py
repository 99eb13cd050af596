"""A function with ranks runs as a command with ranks. This gives it its call, and takes its value.

Every rank's answer goes to piece 0. The first exception there ends the attempt. Otherwise rank 0
is sent all the answers, and makes the one value that the outcome of piece 0 then has.
"""

import os
from contextlib import suppress

from msgspec.structs import replace

from matrix.launcher.errors import start_error, stderr_line
from matrix.launcher.loop import NEVER, Timer, clock
from matrix.launcher.mpi import layout, piece_messages
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.call_protocol import RankAnswer, RankCall
from matrix.launcher.mpi.call_server import CallServer
from matrix.launcher.mpi.piece_messages import Gathered, OfCall, PieceMessage, Vanished
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.threads import waiting_to
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import RankMap
from matrix.model.outcome import Outcome

EXPLANATION_S = 5.0
"""How long mpirun has to say why a rank has vanished."""
_ARGUMENTS = (b"-P", b"-m", b"matrix.futures.ranks")


def command_of_ranks(spec: JobSpec) -> JobSpec:
    """All but the last word of a function's command start its ranks, as mpirun does."""
    assert spec.python is not None
    words = (*spec.command.words[:-1], spec.python.executable, *_ARGUMENTS)
    return replace(spec, command=Command(words), python=None)


class CallOfRanks:
    """Stands in front of the launch mode of one piece."""

    def __init__(
        self,
        services: MpiServices,
        timer: Timer,
        mode: BaseLaunchMode,
        execution: Execution,
        rank_map: RankMap,
        spec: JobSpec,
    ) -> None:
        """The handler of `timer` must call `enforce_deadline`. Raises LaunchError or Starved."""
        self._supervisor, self._reporter = services.supervisor, services.reporter
        self._timer = timer
        self._mode = mode
        self._execution = execution
        self._rank_map = rank_map
        is_per_node = spec.demand.launch == "node"
        self._size = len(rank_map.pieces) if is_per_node else layout.size(rank_map)
        self._paths: list[bytes] = []
        self._answers: dict[int, RankAnswer] = {}
        self._final: RankAnswer | None = None
        self._vanished: int | None = None
        self._deadline = NEVER
        try:
            self._server = CallServer(
                services.loop,
                execution.mark,
                RankCall(spec, replace(execution.attempt, fused=())),
                lambda: execution.fds[1:],
                self._on_own_answer,
                lambda rank: self._tell_first(Vanished(rank)),
            )
        except OSError as error:
            raise start_error(error, "open a socket for", b"ranks") from error

    def on_exit(self, leader: int, code: int) -> None:
        self._mode.on_exit(leader, code)

    def on_forwarded(self, piece: int, data: bytes) -> None:
        if isinstance(message := piece_messages.decode(data), OfCall):
            self._on_message(message)
        else:
            self._mode.on_forwarded(piece, data)

    def close(self) -> None:
        self._server.close()
        self._mode.close()

    def has_files(self) -> bool:
        return bool(self._paths) or self._mode.has_files()

    def remove_files(self) -> None:
        for path in self._paths:
            waiting_to("remove", path)
            with suppress(OSError):
                os.unlink(path)
        self._mode.remove_files()

    def complete(self, outcome: Outcome) -> Outcome:
        if final := self._final:
            # A value beside a reason is taken for an exception. The file is named to be deleted.
            value = final.value if outcome.reason == (None if final.succeeded else "exit") else None
            return replace(outcome, value=value, value_file=final.value_file, log=final.log)
        if self._rank_map.here or outcome.reason or self._execution.interrupted:
            return outcome
        self._execution.remark = self._no_answer()
        return replace(outcome, reason="exit")

    def enforce_deadline(self) -> None:
        if clock() < self._deadline:
            self._timer.fire_by(self._deadline)
        else:
            self._supervisor.fail(self._execution, "exit", 1, self._no_answer())

    def _no_answer(self) -> bytes:
        who = "a rank" if self._vanished is None else f"rank {self._vanished}"
        return stderr_line(f"{who} exited before its function had returned")

    def _on_own_answer(self, answer: RankAnswer) -> None:
        if answer.path:
            self._paths.append(answer.path)
        elif answer.succeeded and answer.rank:
            self._server.release(answer.rank)
        self._tell_first(answer)

    def _tell_first(self, message: RankAnswer | Vanished) -> None:
        if self._rank_map.here:
            self._send(0, message)
        else:
            self._on_message(message)

    def _on_message(self, message: OfCall) -> None:
        if isinstance(message, Gathered):
            self._server.release()
        elif self._execution.state is not ExecutionState.RUNNING:
            return
        elif isinstance(message, RankAnswer):
            self._on_answer(message)
        elif self._vanished is None:
            self._vanished, self._deadline = message.rank, clock() + EXPLANATION_S
            self._timer.fire_by(self._deadline)

    def _on_answer(self, answer: RankAnswer) -> None:
        if not answer.succeeded:
            self._final = answer
            self._supervisor.fail(self._execution, "exit", 1, b"")
        elif len(self._answers) < self._size:
            self._answers[answer.rank] = answer
            if len(self._answers) == self._size:
                self._gather()
        else:
            self._final = answer
            self._server.release()
            for piece in range(1, len(self._rank_map.pieces)):
                self._send(piece, Gathered())

    def _gather(self) -> None:
        if self._server.has(0):
            self._server.ask(0, [answer for _, answer in sorted(self._answers.items())])
        else:
            remark = stderr_line("rank 0 has exited, or is not on the task's first node")
            self._supervisor.fail(self._execution, "exit", 1, remark)

    def _send(self, piece: int, message: PieceMessage) -> None:
        self._reporter.forward(self._execution.attempt.id, piece, piece_messages.encode(message))
