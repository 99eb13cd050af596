"""The processes of one attempt on this node, from their start until the last is dead."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from matrix.launcher.loop import NEVER, clock
from matrix.launcher.process.output import Capture
from matrix.launcher.process.spawn import Streams
from matrix.launcher.process.tree import ProcessIdentity
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Ended, Slot
from matrix.model.outcome import Outcome, Reason

if TYPE_CHECKING:
    from matrix.launcher.slurm.placement import StepPiece

BRIEF_S = 0.02
"""An execution that ends within this may pass its pipes on."""


class ExecutionState(Enum):
    """An execution only moves down this list, at its deadline at the latest."""

    RUNNING = auto()
    LINGERING = auto()
    """The leaders exited by themselves, and what they left behind may finish."""
    TERMINATED = auto()
    KILLED = auto()


class LaunchMode(Protocol):
    """What the supervisor and the launcher ask of a piece of an attempt that has ranks."""

    def on_exit(self, leader: int, code: int) -> None:
        """`code` is negative after a signal."""

    def on_relay(self, piece: int, data: bytes) -> None: ...

    def close(self) -> None: ...


class Execution:
    """The record of an attempt's processes, or of a worker's.

    Its *leaders* are the processes that run the task's command: one, or one for each rank.

    The outcome is the first failure, of a leader or of the execution as a whole. Whoever starts it
    fills in its directory, streams and launch mode. Only the Supervisor changes its state and
    leaders.
    """

    # Most executions never change these, so they cost nothing to start.
    state = ExecutionState.RUNNING
    deadline = NEVER
    awaits_piece = False
    """It awaits a message from another piece, and goes on even without a leader."""
    idle = False
    """It is a worker that has no slot."""
    reason: Reason | None = None
    exit_code = 0
    remark = b""
    """Why it failed, as a last line for its standard error."""
    max_rss_bytes = 0
    interrupted = False
    abandoned = False
    """Nobody will read its output."""
    mode: LaunchMode | None = None
    stdout: Capture | None = None
    stderr: Capture | None = None
    script: int | None = None
    """A descriptor through which bash reads a script too long to be an argument."""
    adopted: Sequence[ProcessIdentity] = ()
    """The ranks of its Slurm steps on this node, which are slurmstepd's children."""
    step_pieces: Sequence["StepPiece"] = ()
    """Where its Slurm steps may run, if that is more than its own slot."""

    directory: bytes
    streams: Streams

    def __init__(
        self, group: int, spec: JobSpec, slot: Slot, attempt: Attempt, mark: bytes
    ) -> None:
        self.group = group
        self.spec = spec
        self.slot = slot
        self.attempt = attempt
        self.mark = mark
        self.leaders: list[int] = []
        """The pids of the leaders that are not yet reaped. A reaped one's pid may be anyone's."""
        self.sessions: set[int] = set()
        """The sessions in which its processes have been seen."""
        self.files: dict[int, int] = {}
        """The descriptors of the streams that go to a file, by stream."""
        self.started = time.time()
        self.created = clock()
        """A reading of the boot clock. None of its processes is older."""

    def active(self) -> bool:
        """Whether a leader is unreaped or a piece is awaited. If not, only orphans can remain."""
        return self.awaits_piece or bool(self.leaders)

    def captures(self) -> list[Capture]:
        return [capture for capture in (self.stdout, self.stderr) if capture]

    def note_exit(self, code: int) -> None:
        """Record a leader's exit. `code` is negative after a signal."""
        if code and not self.exit_code:
            self.exit_code = code if code > 0 else 128 - code
            self.reason = self.reason or ("exit" if code > 0 else "signal")

    def note_memory(self, rss_bytes: int) -> None:
        self.max_rss_bytes = max(self.max_rss_bytes, rss_bytes)

    def may_pass_pipes(self) -> bool:
        """Whether the next attempt may reuse its pipes, which saves much of a very short task.

        An attempt that was cut short might have left an outside process, such as an ssh master,
        writing to them.
        """
        is_clean = self.state is ExecutionState.RUNNING and not self.reason
        return is_clean and self.attempt.rank_map is None and clock() - self.created < BRIEF_S

    def inherit_pipes(self, donor: "Execution") -> None:
        self.stdout, self.stderr = donor.stdout, donor.stderr
        for capture in (self.stdout, self.stderr):
            if capture:
                capture.pass_to(self.attempt)

    def finish(self) -> Ended:
        """Take its output, and release all but its pipes. Every process must be dead."""
        assert not self.active()
        if self.abandoned:
            self.discard()
        else:
            self._release()
        outcome = Outcome(
            self.reason,
            self.exit_code,
            self.started,
            time.time(),
            self.max_rss_bytes or None,
            self.stdout.take() if self.stdout else b"",
            self.stderr.take(self.remark) if self.stderr else self.remark,
        )
        return Ended(self.attempt.id, outcome, self.interrupted)

    def discard(self) -> None:
        """Close all that it has open, and drop any output that was not taken."""
        self._release()
        for capture in self.captures():
            capture.close()
        self.stdout = self.stderr = None

    def _release(self) -> None:
        if self.mode is not None:
            self.mode.close()
        if self.script is not None:
            os.close(self.script)
        if self.remark and 2 in self.files:
            # A full FIFO must not stop the launcher.
            os.set_blocking(self.streams[2], False)
            with suppress(OSError):
                os.write(self.streams[2], self.remark)
        while self.files:
            # A network file system may report the task's failed write only now.
            with suppress(OSError):
                os.close(self.files.popitem()[1])
        self.mode = self.script = None
