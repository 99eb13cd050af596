"""The launcher's handle on one worker process, and the calls that it has been given."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from matrix.launcher.errors import start_error, stderr_line
from matrix.launcher.framing import frame
from matrix.launcher.loop import NEVER, Loop, clock
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.output import read_pipe
from matrix.launcher.reports import Reporter
from matrix.launcher.workers.pipes import OutputPipe, ResultPipe, WorkerPipe, WorkerSocket
from matrix.launcher.workers.protocol import DRAINED, READY, WorkerDescriptors
from matrix.model.launcher_messages import Attempt, Ended, Slot
from matrix.model.outcome import Outcome, Reason


class WorkerHandle:
    """The supervisor sees a worker as one long execution, and so finds and ends its processes."""

    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        execution: Execution,
        output_dir: bytes,
        on_ready: Callable[["WorkerHandle"], None],
    ) -> None:
        """Opens what the process will be started with. Raises LaunchError or Starved."""
        assert execution.spec.python is not None
        self.execution = execution
        self.calls: deque[Attempt] = deque()
        """The calls that it was given and that are neither reported nor returned, in order."""
        self.since = clock()
        """When it was started, was last given a batch, or became idle."""
        self.return_by = NEVER
        """When the calls that it has not begun are overdue."""
        self.has_started = False
        self.call_s: float | None = None
        """The mean time of the calls that ended last, if any has."""
        self._reporter = reporter
        self._on_ready = on_ready
        self._spare_tickets = 0
        self._call_started = execution.started
        self._reported: Attempt | None = None
        self._told_to_exit = False
        with ExitStack() as closing:
            try:
                self._tickets, self._results = WorkerPipe(closing), ResultPipe(closing)
                self._stdout = out = OutputPipe(
                    closing, output_dir, kept=execution.spec.stdout == "keep"
                )
                self._stderr = err = OutputPipe(
                    closing, output_dir, kept=execution.spec.stderr == "keep"
                )
                self._socket = WorkerSocket(closing, loop, self._on_byte)
                ends = (self._tickets.reader, self._results.pipe.writer)
                pipes = WorkerDescriptors(*ends, out.pipe.reader, err.pipe.reader)
                self._socket.send_setup(pipes, execution.spec.python.setup)
            except OSError as error:
                raise start_error(error, "connect to", execution.spec.python.executable) from error
            for stream in (out, err):
                loop.watch(stream.pipe.reader, partial(self._read, stream))
                closing.callback(loop.forget, stream.pipe.reader)
            self.close = closing.pop_all().close
        execution.streams = (self._socket.theirs.fileno(), out.pipe.writer, err.pipe.writer)

    def is_usable(self) -> bool:
        return (
            self.execution.state is ExecutionState.RUNNING
            and self.execution.active()
            and not self._told_to_exit
        )

    def take_slot(self, slot: Slot) -> None:
        self.execution.slot, self.execution.idle = slot, False

    def leave_slot(self) -> None:
        self.execution.idle, self.since = True, clock()

    def give(self, batch: list[Attempt], return_by: float) -> None:
        """Give a batch to a worker that has no calls. One that is starting gets it once ready."""
        self.calls += batch
        self._spare_tickets = len(batch) - 1
        self.return_by = return_by if self._spare_tickets else NEVER
        os.write(self._tickets.writer, bytes(len(batch)))
        if self.has_started:
            self._send()

    def collect(self) -> None:
        """Report the calls that have ended."""
        if self._told_to_exit or not (results := self._results.read()):
            return
        calls, report = self.calls, self._reporter.ended
        # Output is read only after collecting, so all that was kept is the first one's.
        stdout, stderr = self._stdout.spool.cut(), self._stderr.spool.cut()
        for result in results:
            reason: Reason | None = None if result.succeeded else "exit"
            code = 1 if reason else 0
            outcome = Outcome(
                reason, code, result.started, result.ended, None, stdout, stderr, result.value
            )
            report(Ended(calls.popleft().id, outcome))
            stdout = stderr = b""
        self._call_started = results[-1].ended
        self.call_s = (self._call_started - results[0].started) / len(results)

    def take_back(self) -> None:
        """Return to the daemon the calls that the worker has not begun. At most one call is left.

        The first of a batch stays, as the slot's own: otherwise a worker that is slow to start or
        to prepare would never get to make a call.
        """
        count = len(self._tickets.read(self._spare_tickets))
        self._spare_tickets, self.return_by = 0, NEVER
        self._reporter.returned(reversed([self.calls.pop().id for _ in range(count)]))
        self.collect()

    def report_start(self) -> bool:
        """Report the call in progress as started. Returns whether more starts may follow."""
        if self.calls and self.calls[0] is not self._reported:
            if not self._has_begun():
                return self.has_started
            self._reported = self.calls[0]
            self._reporter.started(self._reported.id, self._call_started)
        return len(self.calls) > 1

    def tell_to_exit(self) -> None:
        """Hang up, so that the worker exits. A call in progress gets the outcome of the process."""
        self._told_to_exit = True
        self._socket.hang_up()

    def finish(self) -> Outcome | None:
        """Report or return the calls of a worker whose processes are all dead.

        Returns the outcome of the call that the death has failed, if there is one.
        """
        self._drain()
        self.take_back()
        outcome = None
        if self.calls and self._death_fails_call():
            outcome = self._last_outcome(self.calls[0])
            self._reporter.ended(Ended(self.calls.pop().id, outcome, self.execution.interrupted))
        self._reporter.returned(call.id for call in self.calls)
        self.close()
        return outcome

    def _send(self) -> None:
        self.since, self._call_started = clock(), time.time()
        self._socket.send(frame(list(self.calls)))

    def _on_byte(self, byte: bytes) -> None:
        if byte != READY:
            self._drain()
            self._socket.send(DRAINED)
        elif self.has_started:
            self.collect()
            self._on_ready(self)
        else:
            self.has_started = True
            self._send()
            self._on_ready(self)

    def _drain(self) -> None:
        self._read(self._stdout)
        self._read(self._stderr)
        self.collect()

    def _read(self, stream: OutputPipe) -> None:
        # In this order: the worker cannot pass the call that wrote these bytes until they are
        # read, whereas bytes that come after the count could be a later call's.
        if count := stream.pipe.unread_bytes():
            self.collect()
            data = read_pipe(stream.pipe.reader, count)
            if self.calls:
                stream.keep(data, self.calls[0])

    def _has_begun(self) -> bool:
        return self._tickets.unread_bytes() < len(self.calls)

    def _death_fails_call(self) -> bool:
        """A new worker's death always fails a call, or workers could be started without end."""
        if self._has_begun():
            return True
        return not self.execution.interrupted and (
            self.call_s is None or self.execution.reason == "timeout"
        )

    def _last_outcome(self, call: Attempt) -> Outcome:
        execution = self.execution
        reason, remark = execution.reason or "exit", execution.remark
        if reason in ("exit", "signal") and not execution.interrupted:
            how = f"exited with code {execution.exit_code}"
            if reason == "signal":
                how = f"was killed by signal {execution.exit_code - 128}"
            if self.has_started:
                remark = stderr_line(f"the Python worker {how} during this call")
            else:
                reason, remark = "launch", stderr_line(f"the Python worker {how} as it started")
        self._stderr.keep(remark, call)
        if execution.abandoned:
            self._stdout.spool.discard()
            self._stderr.spool.discard()
        return Outcome(
            reason,
            execution.exit_code,
            self._call_started,
            time.time(),
            execution.max_rss_bytes or None,
            self._stdout.spool.cut(),
            self._stderr.spool.cut() or remark,
        )
