"""The launcher's handle on one worker process, and the calls that it has been given."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import start_error, stderr_line
from matrix.launcher.framing import frame
from matrix.launcher.loop import NEVER, clock
from matrix.launcher.output.capture import read_pipe
from matrix.launcher.output.excerpts import LiveStream
from matrix.launcher.output.spool import PipeWatch, Spool
from matrix.launcher.output.writer import Printed
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.services import Services
from matrix.launcher.workers.leaks import MemoryTrend
from matrix.launcher.workers.pipes import LastLog, OutputPipe, ResultPipe, WorkerPipe, WorkerSocket
from matrix.launcher.workers.protocol import (
    ANSWER,
    DRAIN,
    DRAINED,
    READY,
    CallResult,
    WorkerDescriptors,
)
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt, Define, Ended, Slot
from matrix.model.live_output import DESCRIPTORS
from matrix.model.outcome import INLINE_BYTES, Caveats, Outcome


class WorkerHandle:
    """The supervisor sees a worker as one long execution, and so finds and ends its processes."""

    def __init__(
        self,
        services: Services,
        execution: Execution,
        definition: Define,
        on_ready: Callable[["WorkerHandle"], None],
        on_loan: Callable[["WorkerHandle", bytes], None],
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
        self.calls_left = execution.spec.python.max_calls or sys.maxsize
        self.memory = MemoryTrend(execution)
        self._reporter, self._writer = services.reporter, services.writer
        self._on_ready, self._on_loan = on_ready, on_loan
        self.job = job = definition.job
        self._spec = definition.spec
        self._caveats = Caveats(unmet=execution.unmet) if execution.unmet else None
        self._next_caveats = self._caveats
        self._spare_tickets = 0
        self._call_started = self._reporter.now()
        self._shift_s = 0.0
        """Turns the worker's times for this batch into the cluster's."""
        self._reported: Attempt | None = None
        self._told_to_exit = False
        with ExitStack() as closing:
            try:
                self._tickets, self._results = WorkerPipe(closing), ResultPipe(closing)
                self._stdout, self._stderr = out, err = [
                    OutputPipe(closing, Spool(self._writer, job, INLINE_BYTES), kept=to == "keep")
                    for to in (execution.spec.stdout, execution.spec.stderr)
                ]
                self._socket = WorkerSocket(closing, services.loop, self._on_byte)
                ends = (self._tickets.reader, self._results.pipe.writer)
                self._last_log = LastLog(closing)
                pipes = WorkerDescriptors(
                    *ends, out.pipe.reader, err.pipe.reader, self._last_log.fd
                )
                self._socket.send_pipes(pipes)
            except OSError as error:
                raise start_error(error, "connect to", execution.spec.python.executable) from error
            for stream in (out, err):
                read = partial(self._read, stream)
                watch = PipeWatch(services.loop, stream.pipe.reader, stream.spool, read)
                closing.callback(watch.close)
            closing.callback(self._writer.forget, self._answer_drain)
            closing.callback(self._writer.forget, self._go_on)
            self._close = closing.pop_all().close
        execution.fds = [self._socket.theirs.fileno(), out.pipe.writer, err.pipe.writer]

    def on_spawned(self) -> None:
        """Only now is it sent its setup, so that it cannot be ready before it is supervised."""
        assert self.execution.spec.python is not None
        self.since, self._call_started = clock(), self._reporter.now()
        python = self.execution.spec.python
        self._socket.send(frame(self._spec if python.takes_spec else python.setup))
        if self.calls:
            self._on_ready(self)

    def can_serve(self, definition: Define) -> bool:
        """Whether the group's own worker would be a process just like this one."""
        if definition.group == self.execution.group:
            return True
        return definition.job == self.job and _of_process(definition.spec) == _of_process(
            self._spec
        )

    def is_usable(self) -> bool:
        return (
            self.execution.state is ExecutionState.RUNNING
            and self.execution.active()
            and not self._told_to_exit
        )

    def take_slot(self, slot: Slot) -> None:
        """Raises OSError if it cannot be moved to the slot's CPUs."""
        if self.execution.slot.cpu_ids != slot.cpu_ids:
            tree.pin(tree.trees(self.execution.leaders), slot.cpu_ids or os.sched_getaffinity(0))
        self.execution.slot, self.execution.idle = slot, False

    def leave_slot(self) -> None:
        self.execution.idle, self.since = True, clock()

    def remark_on_next_call(self, words: str) -> None:
        self._next_caveats = replace(self._caveats or Caveats(), worker=words)

    def answer_loan(self) -> None:
        self._socket.send(ANSWER)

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
        self.call_s = (results[-1].ended - results[0].started) / len(results)
        self.calls_left -= len(results)
        calls, report = self.calls, self._reporter.ended
        self._check_times(results)
        # Output is read only after collecting, so all that was kept is the first one's.
        stdout, stderr = self._stdout.spool.cut(), self._stderr.spool.cut()
        for result in results:
            fused = tuple(map(self._outcome, result.fused)) if result.fused else ()
            end = Ended(calls.popleft().id, self._outcome(result), read=result.read, fused=fused)
            if stdout or stderr:
                self._report(end, stdout, stderr)
                stdout = stderr = b""
            else:
                report(end)
        self._call_started = (fused[-1] if fused else end.outcome).ended
        if self._spec.depth:
            self._reporter.mark_urgent()  # A task is waiting for these.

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
            self._reporter.started(self._reported.id, self._call_started - self._reporter.boot_time)
        return len(self.calls) > 1

    def live_streams(self) -> list[LiveStream]:
        """Those of the call in progress."""
        self.collect()
        if not (self.calls and self.has_started and self._has_begun()):
            return []
        spools = zip(DESCRIPTORS, (self._stdout.spool, self._stderr.spool), strict=True)
        return [LiveStream(self.job, self.calls[0], stream, spool) for stream, spool in spools]

    def tell_to_exit(self) -> None:
        """Hang up, so that the worker exits. A call in progress gets the outcome of the process."""
        self._told_to_exit = True
        self._socket.hang_up()

    def take_innocent(self) -> Attempt | None:
        """Of a dead worker: the call that may have been killed for what earlier calls had left."""
        execution = self.execution
        if execution.reason != "memory" or execution.interrupted:
            return None
        self._drain()
        self.take_back()
        has_made_calls = self.call_s is not None
        return self.calls.pop() if has_made_calls and self.calls and self._has_begun() else None

    def finish(self) -> bytes | None:
        """Report or return the calls of a worker whose processes are all dead.

        If the process ran but the worker failed to start, returns what it said, if that is short.
        """
        self._drain()
        self.take_back()
        complaint = None
        if self.calls and self._death_fails_call():
            outcome, stdout, stderr = self._last_outcome()
            interrupted = self.execution.interrupted
            self._report(Ended(self.calls.pop().id, outcome, interrupted), stdout, stderr)
            if outcome.reason == "launch" and self.execution.has_started:
                complaint = stderr if isinstance(stderr, bytes) else None
        self._reporter.returned(call.id for call in self.calls)
        self._close()
        return complaint

    def _outcome(self, result: CallResult) -> Outcome:
        caveats, self._next_caveats = self._next_caveats, self._caveats
        return Outcome(
            None if result.succeeded else "exit",
            0 if result.succeeded else 1,
            result.started + self._shift_s,
            result.ended + self._shift_s,
            value=result.value,
            caveats=caveats,
            value_file=result.value_file,
            log=result.log,
        )

    def _check_times(self, results: list[CallResult]) -> None:
        """If the wall clock has stepped under the worker, put what we saw in place of its times."""
        earliest = self._call_started - self._shift_s
        latest = self._reporter.now() - self._shift_s
        if earliest <= results[0].started <= results[-1].ended <= latest:
            return
        for result in results:
            if not earliest <= result.started <= latest:
                result.started = earliest
            if not result.started <= result.ended <= latest:
                result.ended = latest
            earliest = result.ended

    def _report(self, ended: Ended, out: Printed, err: Printed) -> None:
        def report(whole: Outcome) -> None:
            self._reporter.ended(replace(ended, outcome=whole))
            if self.execution.idle:
                # The node is waiting for this, as it would for the slot.
                self._reporter.mark_urgent()

        self._writer.finish(ended.outcome, out, err, report)

    def _send(self) -> None:
        self.since = clock()
        self._call_started = self._reporter.boot_time + self.since
        self._shift_s = self._call_started - time.time()
        self._socket.send(frame(list(self.calls)))

    def _on_byte(self, byte: bytes) -> None:
        if byte == DRAIN:
            self._answer_drain()
        elif byte != READY:
            self._on_loan(self, byte)
        elif self.has_started:
            self.collect()
            self._go_on()
        else:
            self.has_started = True
            self._send()
            self._on_ready(self)

    def _go_on(self) -> None:
        """Calls whose output fits in the pipe never wait for us, so their worker waits here."""
        if self._writer.is_congested(self.job):
            self._writer.after_next_write(self._go_on)
        else:
            self._on_ready(self)

    def _answer_drain(self) -> None:
        self._drain()
        if self._stdout.spool.has_room() and self._stderr.spool.has_room():
            self._socket.send(DRAINED)
        else:
            self._writer.after_next_write(self._answer_drain)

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
                stream.keep(data)

    def _has_begun(self) -> bool:
        return self._tickets.unread_bytes() < len(self.calls)

    def _death_fails_call(self) -> bool:
        """A new worker's death always fails a call, or workers could be started without end."""
        if self._has_begun():
            return True
        return not (self.execution.interrupted or self.execution.is_starved) and (
            self.call_s is None or self.execution.reason == "timeout"
        )

    def _last_outcome(self) -> tuple[Outcome, Printed, Printed]:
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
        self._stderr.keep(remark)
        if execution.abandoned:
            self._stdout.spool.discard()
            self._stderr.spool.discard()
        times = self._call_started, self._reporter.now()
        outcome = Outcome(
            reason,
            execution.exit_code,
            *times,
            execution.peak_bytes(),
            caveats=self._next_caveats,
            log=self._last_log.read(),
        )
        return outcome, self._stdout.spool.cut(), self._stderr.spool.cut() or remark


def _of_process(spec: JobSpec) -> JobSpec:
    """Without the options that a worker never reads. It does hand its priority to children."""
    return replace(spec, kind=None, timeout_s=None, retries=0, restartable=False)
