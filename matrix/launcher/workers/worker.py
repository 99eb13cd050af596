"""One worker process, and the calls that it has been given."""

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from matrix.launcher.channel import frame
from matrix.launcher.errors import blame, line
from matrix.launcher.loop import NEVER, Loop, clock
from matrix.launcher.process.output import read_pipe
from matrix.launcher.process.runs import Phase, Run
from matrix.launcher.reports import News
from matrix.launcher.workers.pipes import Line, Pipe, Results, Stream
from matrix.launcher.workers.wire import DRAINED, READY, Pipes
from matrix.model.launcher_messages import Attempt, Ended
from matrix.model.outcome import Outcome, Reason


class Worker:
    """To the supervisor it is one long run, which is how all its processes are found and ended."""

    def __init__(
        self,
        loop: Loop,
        news: News,
        run: Run,
        blob_dir: bytes,
        on_ready: Callable[["Worker"], None],
    ) -> None:
        """Opens what the process will be started with. Raises LaunchError or Starved."""
        assert run.spec.python is not None
        self.run = run
        self.calls: deque[Attempt] = deque()
        """Those that it was given and that have not come back, in order."""
        self.since = clock()
        """When it was started, was last given a batch, or became idle."""
        self.return_by = NEVER
        """When the calls that it has not begun are overdue."""
        self.has_started = False
        self.call_s: float | None = None
        """The mean time of the calls that ended last, if any has."""
        self._news = news
        self._on_ready = on_ready
        self._spare_tickets = 0
        self._call_started = run.started
        self._announced: Attempt | None = None
        self._dismissed = False
        with ExitStack() as closing:
            try:
                self._tickets, self._results = Pipe(closing), Results(closing)
                self._stdout = out = Stream(closing, blob_dir, kept=run.spec.stdout == "keep")
                self._stderr = err = Stream(closing, blob_dir, kept=run.spec.stderr == "keep")
                self._line = Line(closing, loop, self._on_word)
                ends = (self._tickets.reader, self._results.pipe.writer)
                pipes = Pipes(*ends, out.pipe.reader, err.pipe.reader)
                self._line.introduce(pipes, run.spec.python.setup)
            except OSError as error:
                raise blame(error, "connect to", run.spec.python.executable) from error
            for stream in (out, err):
                loop.watch(stream.pipe.reader, partial(self._read, stream))
                closing.callback(loop.forget, stream.pipe.reader)
            self.close = closing.pop_all().close
        run.streams = (self._line.theirs.fileno(), out.pipe.writer, err.pipe.writer)

    def is_sound(self) -> bool:
        return self.run.phase is Phase.RUNNING and self.run.active() and not self._dismissed

    def give(self, batch: list[Attempt], return_by: float) -> None:
        """It must have no calls. One that is still starting is sent them when it is ready."""
        self.calls += batch
        self._spare_tickets = len(batch) - 1
        self.return_by = return_by if self._spare_tickets else NEVER
        os.write(self._tickets.writer, bytes(len(batch)))
        if self.has_started:
            self._send()

    def collect(self) -> None:
        """Report the calls that have ended."""
        if self._dismissed or not (results := self._results.read()):
            return
        calls, report = self.calls, self._news.ended
        # Output is read only after collecting, so all that was kept is the first one's.
        stdout, stderr = self._stdout.spool.cut(), self._stderr.spool.cut()
        for succeeded, started, ended, value in results:
            reason: Reason | None = None if succeeded else "exit"
            outcome = Outcome(
                reason, 0 if succeeded else 1, started, ended, None, stdout, stderr, value
            )
            report(Ended(calls.popleft().id, outcome))
            stdout = stderr = b""
        self._call_started = results[-1][2]
        self.call_s = (self._call_started - results[0][1]) / len(results)

    def take_back(self) -> None:
        """Return the calls that it has not begun, after which at most one is left.

        The first of a batch stays, as the slot's own: otherwise a worker that is slow to start or
        to prepare would never get to make a call.
        """
        count = len(self._tickets.read(self._spare_tickets))
        self._spare_tickets, self.return_by = 0, NEVER
        self._news.returned(reversed([self.calls.pop().id for _ in range(count)]))
        self.collect()

    def announce(self) -> bool:
        """Report the call in progress as started. Says whether there can be more to report."""
        if self.calls and self.calls[0] is not self._announced:
            if not self._has_begun():
                return self.has_started
            self._announced = self.calls[0]
            self._news.started(self._announced.id, self._call_started)
        return len(self.calls) > 1

    def dismiss(self) -> None:
        """Tell it to exit. A call that it is making gets the outcome of the process."""
        self._dismissed = True
        self._line.hang_up()

    def finish(self) -> Outcome | None:
        """Every process is dead. Gives the outcome of a call that was failed for that."""
        self._drain()
        self.take_back()
        outcome = None
        if self.calls and self._is_to_blame():
            outcome = self._last_outcome(self.calls[0])
            self._news.ended(Ended(self.calls.pop().id, outcome, self.run.interrupted))
        self._news.returned(call.id for call in self.calls)
        self.close()
        return outcome

    def _send(self) -> None:
        self.since, self._call_started = clock(), time.time()
        self._line.send(frame(list(self.calls)))

    def _on_word(self, word: bytes) -> None:
        if word != READY:
            self._drain()
            self._line.send(DRAINED)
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

    def _read(self, stream: Stream) -> None:
        # In this order: the worker cannot pass the call that wrote these bytes until they are
        # read, whereas bytes that come after the count could be a later call's.
        if count := stream.pipe.unread_bytes():
            self.collect()
            data = read_pipe(stream.pipe.reader, count)
            if self.calls:
                stream.keep(data, self.calls[0])

    def _has_begun(self) -> bool:
        return self._tickets.unread_bytes() < len(self.calls)

    def _is_to_blame(self) -> bool:
        """A new worker's death always costs a call, or workers could be started without end."""
        if self._has_begun():
            return True
        return not self.run.interrupted and (self.call_s is None or self.run.reason == "timeout")

    def _last_outcome(self, call: Attempt) -> Outcome:
        run = self.run
        reason, remark = run.reason or "exit", run.remark
        if reason in ("exit", "signal") and not run.interrupted:
            how = f"exited with code {run.exit_code}"
            if reason == "signal":
                how = f"was killed by signal {run.exit_code - 128}"
            if self.has_started:
                remark = line(f"the Python worker {how} during this call")
            else:
                reason, remark = "launch", line(f"the Python worker {how} as it started")
        self._stderr.keep(remark, call)
        if run.abandoned:
            self._stdout.spool.discard()
            self._stderr.spool.discard()
        return Outcome(
            reason,
            run.exit_code,
            self._call_started,
            time.time(),
            run.max_rss_bytes or None,
            self._stdout.spool.cut(),
            self._stderr.spool.cut() or remark,
        )
