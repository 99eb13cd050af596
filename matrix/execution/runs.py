"""An attempt, from its start until its last process is dead."""

import os
import time
from enum import Enum, auto

from matrix.execution.loop import NEVER, clock
from matrix.execution.output import Capture
from matrix.model.job import JobSpec
from matrix.model.launching import Attempt, Ended, Seat
from matrix.model.outcome import Outcome, Reason


class Phase(Enum):
    """A run only moves down this list, at its deadline at the latest."""

    RUNNING = auto()
    LINGERING = auto()
    """The leader exited by itself, and what it left behind may finish."""
    TERMINATED = auto()
    KILLED = auto()


class Run:
    """The *leader* is the process that the launcher starts; its exit status is the attempt's."""

    # Most runs never change these, so they cost nothing to start.
    phase = Phase.RUNNING
    deadline = NEVER
    status: int | None = None
    """The leader's wait status, once it is reaped. From then on its pid may be another's."""
    timed_out = False
    interrupted = False
    abandoned = False
    """Nobody will read its output."""
    sessions: frozenset[int] = frozenset()
    """Besides the leader's, the sessions in which its processes have been seen."""
    stdout: Capture | None = None
    stderr: Capture | None = None
    script: int | None = None
    """A descriptor through which bash reads a script too long to be an argument."""

    leader: int

    def __init__(self, job: int, spec: JobSpec, seat: Seat, attempt: Attempt, mark: bytes) -> None:
        self.job = job
        self.spec = spec
        self.seat = seat
        self.attempt = attempt
        self.mark = mark
        self.started = time.time()
        self.born = clock()
        """None of its processes is older."""

    def captures(self) -> list[Capture]:
        return [capture for capture in (self.stdout, self.stderr) if capture]

    def discard(self) -> None:
        """Release what it holds, and keep no output."""
        for capture in self.captures():
            capture.discard()
        if self.script is not None:
            os.close(self.script)
        self.stdout = self.stderr = self.script = None

    def finish(self) -> Ended:
        """Release what it holds. Every process must be dead."""
        assert self.status is not None
        if self.abandoned:
            self.discard()
        if self.script is not None:
            os.close(self.script)
        reason: Reason | None = None
        code = os.waitstatus_to_exitcode(self.status)
        if code:
            reason, code = ("exit", code) if code > 0 else ("signal", 128 - code)
        outcome = Outcome(
            "timeout" if self.timed_out else reason,
            code,
            self.started,
            time.time(),
            stdout=self.stdout.close() if self.stdout else b"",
            stderr=self.stderr.close() if self.stderr else b"",
        )
        return Ended(self.attempt.id, outcome, self.interrupted)
