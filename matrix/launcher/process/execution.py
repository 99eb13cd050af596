"""The processes of one attempt on this node, from their start until the last is dead."""

import os
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from matrix.launcher.loop import NEVER, clock
from matrix.launcher.output.capture import Capture
from matrix.launcher.output.redirects import Redirect
from matrix.launcher.output.writer import Printed
from matrix.launcher.process.files import TaskFiles
from matrix.launcher.process.leftovers import LeftoverProcesses
from matrix.launcher.process.pace import Pace
from matrix.launcher.process.spawn import Descriptors, Start
from matrix.launcher.process.tree import ProcessIdentity
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Slot
from matrix.model.outcome import Caveats, KilledProcesses, Outcome, Reason, Stamps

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

    def on_forwarded(self, piece: int, data: bytes) -> None: ...

    def close(self) -> None: ...

    def complete(self, outcome: Outcome) -> Outcome:
        """Add what only the mode knows, after `close`."""

    def has_files(self) -> bool: ...

    def remove_files(self) -> None:
        """Called on a thread, after `close`."""


class Execution:
    """The record of an attempt's processes, or of a worker's.

    Its *leaders* are the processes that run the task's command: one, or one for each rank.

    The outcome is the first failure, of a leader or of the execution as a whole. Whoever starts it
    fills in its directory, descriptors and launch mode, partly on a thread. It cannot finish during
    a start, so nothing that the thread uses is closed. Only the Supervisor changes its state,
    starts and leaders.
    """

    # Most executions never change these, so they cost nothing to start.
    state = ExecutionState.RUNNING
    deadline = NEVER
    awaits_piece = False
    """It awaits a message from another piece, and goes on even without a leader."""
    has_started = False
    """It has had a process, or was reported as started. It is then too late to return it."""
    is_starved = False
    """It is to be returned, because the node was short of what it needed to start."""
    idle = False
    """It is a worker that has no slot."""
    reason: Reason | None = None
    exit_code = 0
    remark = b""
    """Why it failed, as a last line for its standard error."""
    sampled_bytes = 0
    """The most memory that its processes were seen to use together."""
    largest_bytes = 0
    """The kernel's peak of its largest process, which counts mapped files."""
    mapped_bytes = 0
    """The most of such files that one of its processes was seen to have resident."""
    pace = Pace()
    next_sample = 0.0
    """A reading of the boot clock, before which its memory is not sampled again."""
    leftovers: LeftoverProcesses | None = None
    """Set once it is LINGERING."""
    killed: KilledProcesses | None = None
    interrupted = False
    abandoned = False
    """Nobody will read its output."""
    mode: LaunchMode | None = None
    stdout: Capture | None = None
    stderr: Capture | None = None
    script: int | None = None
    """A descriptor through which bash reads a script too long to be an argument."""
    files: TaskFiles | None = None
    """Set if its task has inputs or outputs."""
    adopted: Sequence[ProcessIdentity] = ()
    """The ranks of its Slurm steps on this node, which are slurmstepd's children."""
    step_pieces: Sequence["StepPiece"] = ()
    """Where its Slurm steps may run, if that is more than its own slot."""

    directory: bytes
    fds: list[int]
    """The descriptors that become its processes' 0, 1 and 2."""

    def __init__(
        self,
        group: int,
        spec: JobSpec,
        slot: Slot,
        attempt: Attempt,
        mark: bytes,
        unmet: tuple[str, ...],
    ) -> None:
        self.group = group
        self.spec = spec
        self.slot = slot
        self.attempt = attempt
        self.mark = mark
        self.unmet = unmet
        self.leaders: list[int] = []
        """The pids of the leaders that are not yet reaped. A reaped one's pid may be anyone's."""
        self.sessions: set[int] = set()
        """The sessions in which its processes have been seen."""
        self.starts: list[Start] = []
        """What threads are doing for it."""
        self.redirects: dict[int, Redirect] = {}
        """By stream."""
        self.created = self.started = clock()
        """Readings of the boot clock. None of its processes is older than `created`."""

    def active(self) -> bool:
        """Whether a leader, a start or a piece is awaited. If not, only orphans can remain."""
        return self.awaits_piece or bool(self.leaders or self.starts)

    @property
    def input_stamps(self) -> Stamps | None:
        return self.files.inputs if self.files else None

    def streams(self) -> Descriptors:
        stdin, stdout, stderr = self.fds
        return (stdin, 0), (stdout, 1), (stderr, 2)

    def captures(self) -> list[Capture]:
        return [capture for capture in (self.stdout, self.stderr) if capture]

    def take_stalled_s(self) -> float:
        """For how long its output has waited for the file system since the last call."""
        return max((capture.take_stalled_s() for capture in self.captures()), default=0.0)

    def note_exit(self, code: int) -> None:
        """Record a leader's exit. `code` is negative after a signal."""
        if code and not self.exit_code:
            self.exit_code = code if code > 0 else 128 - code
            self.reason = self.reason or ("exit" if code > 0 else "signal")

    @property
    def ranks_here(self) -> int:
        rank_map = self.attempt.rank_map
        return rank_map.pieces[rank_map.here].ranks if rank_map else 1

    def note_memory(self, used_bytes: int) -> None:
        self.sampled_bytes = max(self.sampled_bytes, used_bytes)

    def peak_bytes(self) -> int | None:
        """For each rank, as `--mem` is. None if it is too small to tell."""
        spike_bytes = self.largest_bytes - self.mapped_bytes
        return max(self.sampled_bytes // self.ranks_here, spike_bytes) or None

    def may_pass_pipes(self) -> bool:
        """Whether the next attempt may reuse its pipes, which saves much of a very short task.

        An attempt that was cut short might have left an outside process, such as an ssh master,
        writing to them.
        """
        is_clean = self.state is ExecutionState.RUNNING and self.reason in (None, "exit")
        return is_clean and self.attempt.rank_map is None and clock() - self.started < BRIEF_S

    def inherit_pipes(self, donor: "Execution") -> None:
        self.stdout, self.stderr = donor.stdout, donor.stderr
        for capture in (self.stdout, self.stderr):
            if capture:
                capture.reuse()

    def finish(self, boot_time: float) -> Outcome:
        """Its outcome, without the output. Every process must be dead."""
        assert not self.active()
        if self.mode is None:
            return self._outcome(boot_time)
        self.mode.close()
        return self.mode.complete(self._outcome(boot_time))

    def _outcome(self, boot_time: float) -> Outcome:
        started, ended = boot_time + self.started, boot_time + clock()
        if not (self.sampled_bytes or self.largest_bytes or self.killed or self.unmet):
            return Outcome(self.reason, self.exit_code, started, ended)
        caveats = Caveats(self.killed, self.unmet) if self.killed or self.unmet else None
        peak_bytes = self.peak_bytes()
        return Outcome(self.reason, self.exit_code, started, ended, peak_bytes, caveats=caveats)

    def take_output(self) -> tuple[Printed, Printed]:
        if self.abandoned:
            self.close_pipes()
        stdout = self.stdout.take() if self.stdout else b""
        return stdout, self.stderr.take(self.remark) if self.stderr else self.remark

    def close_pipes(self) -> None:
        """This drops any output that was not taken."""
        for capture in self.captures():
            capture.close()
        self.stdout = self.stderr = None

    def has_files(self) -> bool:
        """Whether `close_files` has anything to do."""
        if self.redirects or self.files or self.script is not None:
            return True
        return self.mode is not None and self.mode.has_files()

    def close_files(self) -> list[str]:
        """Called on a thread, after `finish`. Returns why output is lost, if any is."""
        if self.remark and 2 in self.redirects:
            self.redirects[2].add(self.remark)
        losses = [loss for file in self.redirects.values() if (loss := file.close())]
        if self.script is not None:
            with suppress(OSError):
                os.close(self.script)
        if self.mode is not None:
            self.mode.remove_files()
        if self.files and self.has_started and not (self.reason or self.interrupted):
            self.files.after_exit()
        return losses
