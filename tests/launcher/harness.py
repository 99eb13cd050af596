"""Stands in for the daemon, on a socket to a real launcher process."""

import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from msgspec.structs import replace

from matrix.formats.commands import compile_command
from matrix.formats.placeholders import Columns, compile_pattern
from matrix.launcher.framing import Frames, frame
from matrix.launcher.loop import clock
from matrix.launcher.process.state import own_state
from matrix.model.command import Command, Pattern
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import (
    Attempt,
    Define,
    Ended,
    Feed,
    LauncherOrder,
    Lease,
    RankMap,
    Report,
    Slot,
)
from matrix.model.outcome import Outcome, TaskOutput
from matrix.model.process import ProcessState

PATIENCE_S = 30
ENVIRONMENT = {b"PATH": b"/usr/bin:/bin"}


def command(*words: str) -> Command:
    """As typed with one list of values, except that the value is never appended."""
    encoded = [os.fsencode(word) for word in words]
    return compile_command(
        encoded, Columns(1), append=False, pipefail=True, environment=ENVIRONMENT
    ).command


def pattern(text: str) -> Pattern:
    return compile_pattern(os.fsencode(text), Columns(1))


def submitter(limits=None, **changes) -> ProcessState:
    """This process's state, with some changes. `limits` has soft limits, or pairs."""
    own = own_state()
    for name, limit in (limits or {}).items():
        own.limits[name] = limit if isinstance(limit, tuple) else (limit, own.limits[name][1])
    return replace(own, **{"ignored": (), "blocked": (), **changes})


def needing_a_fork() -> ProcessState:
    return submitter({"CPU": (900, 1000)})


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def exists(process: psutil.Process) -> bool:
    """Zombies count: the launcher must also have reaped what it reports as dead."""
    return process.is_running()


def variables(outcome: Outcome) -> dict[bytes, bytes]:
    """What `env -0` printed."""
    return dict(entry.split(b"=", 1) for entry in outcome.stdout.split(b"\0")[:-1])


class Daemon:
    """Keeps everything that the launcher reports, and checks that nothing comes back twice."""

    def __init__(
        self,
        root: Path,
        *,
        name: str = "n1",
        prelude: str = "",
        patch: str = "",
        lease: bool = True,
        pass_fds: Sequence[int] = (),
    ) -> None:
        """`prelude` is shell code that sets the launcher's limits, signals or environment.

        `patch` is Python code that the launcher runs first.
        """
        if patch:
            (root / "sitecustomize.py").write_text(patch)
            prelude += f"\nexport PYTHONPATH={root}:$PYTHONPATH"
        self.work = root / "work"
        self.work.mkdir(exist_ok=True)
        self.name = name
        self.boot_time = time.time() - clock()
        self.cluster_dir = root / "cluster"
        self.cluster_dir.mkdir(exist_ok=True)
        self.output_dir = self.cluster_dir / "output"
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(PATIENCE_S)
        with theirs:
            arguments = [str(theirs.fileno()), name, self.cluster_dir, self.output_dir]
            arguments.append(repr(self.boot_time))
            launcher = [sys.executable, "-P", "-m", "matrix.launcher", *arguments]
            self.launcher = psutil.Popen(
                ["bash", "-c", f'{prelude}\nexec "$@"', "bash", *launcher],
                pass_fds=[theirs.fileno(), *pass_fds],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
        self.reports: list[Report] = []
        self.started: dict[int, float] = {}
        self.ended: dict[int, Ended] = {}
        self.returned: list[int] = []
        self.freed: list[int] = []
        self.lent: list[tuple[int, int]] = []
        self.reclaimed: list[int] = []
        self._frames = Frames(Report)
        self._specs: dict[int, JobSpec] = {}
        self._jobs = itertools.count(1)
        self._slots = itertools.count(1)
        self._attempts = itertools.count(1)
        if lease:
            self.lease(3600)

    def send(self, *orders: LauncherOrder) -> None:
        self.socket.sendall(b"".join(map(frame, orders)))

    def lease(self, seconds: float) -> None:
        self.send(Lease(clock() + seconds))

    def define(self, *words: str, node_bytes: int = 0, **options) -> int:
        job = next(self._jobs)
        options = {"directory": bytes(self.work), "environment": ENVIRONMENT} | options
        self._specs[job] = JobSpec(command=command(*words), **options)
        self.send(Define(job, job, self._specs[job], node_bytes))
        return job

    def prepare(self, job: int, values: Sequence[str], slots: int) -> Feed:
        """One attempt for each value, with indexes from 1."""
        attempts = [
            Attempt(next(self._attempts), index, 1, [os.fsencode(value)])
            for index, value in enumerate(values, 1)
        ]
        cores = self._specs[job].demand.cpus
        return Feed(job, [Slot(next(self._slots), cores) for _ in range(slots)], attempts)

    def feed(self, job: int, values: Sequence[str] = ("",), slots: int | None = None) -> list[int]:
        feed = self.prepare(job, values, len(values) if slots is None else slots)
        self.send(feed)
        return [attempt.id for attempt in feed.attempts]

    def slot(self, job: int, cores: int, *, rank_map: RankMap | None = None, **identities) -> int:
        """Start one attempt in a slot with these `cpu_ids` and `gpu_ids`."""
        attempt = Attempt(next(self._attempts), 1, 1, [b""], rank_map)
        self.send(Feed(job, [Slot(next(self._slots), cores, **identities)], [attempt]))
        return attempt.id

    def start(self, *words: str, value: str = "", **options) -> int:
        return self.feed(self.define(*words, **options), [value])[0]

    def run(self, *words: str, value: str = "", **options) -> Outcome:
        return self.end(self.start(*words, value=value, **options)).outcome

    def end(self, attempt: int) -> Ended:
        self.until(lambda: attempt in self.ended or attempt in self.returned)
        return self.ended[attempt]

    def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.receive()

    def receive(self) -> list[Report]:
        data = self.socket.recv(1 << 20)
        assert data, "the launcher exited"
        reports = self._frames.feed(data)
        for report in reports:
            self._record(report)
        return reports

    def settle(self, attempts: Sequence[int]) -> None:
        self.until(lambda: set(attempts) <= {*self.ended, *self.returned})

    def work_off(self, feed: Feed) -> list[int]:
        """Send a feed, and wait for its attempts and its slots. Returns the attempts.

        A call's end may be reported before its worker is idle. A feed at that moment would get a
        second worker.
        """
        self.send(feed)
        self.settle(attempts := [attempt.id for attempt in feed.attempts])
        self.until(lambda: all(slot.id in self.freed for slot in feed.slots))
        return attempts

    def process(self, pid_file: str) -> psutil.Process:
        """The process whose pid a task writes to this file."""
        path = self.work / pid_file
        eventually(lambda: path.exists() and path.read_text().endswith("\n"))
        return psutil.Process(self.pid(pid_file))

    def pid(self, pid_file: str) -> int:
        return int((self.work / pid_file).read_text())

    def read(self, job: int, output: TaskOutput) -> bytes:
        if isinstance(output, bytes):
            return output
        with (self.output_dir / str(job) / output.name).open("rb") as file:
            file.seek(output.offset)
            return file.read(output.size)

    def output_sizes(self) -> list[int]:
        return [path.stat().st_size for path in self.output_dir.glob("*/*")]

    def close(self) -> int:
        self.socket.close()
        self.launcher.stdin.close()
        return self.launcher.wait(PATIENCE_S)

    def _record(self, report: Report) -> None:
        self.reports.append(report)
        back = [ended.attempt for ended in report.ended] + report.returned
        assert len(back) == len(set(back) - {*self.ended, *self.returned})
        assert len(report.freed) == len(set(report.freed) - set(self.freed))
        self.started.update(report.started)
        self.ended.update((ended.attempt, ended) for ended in report.ended)
        self.returned += report.returned
        self.freed += report.freed
        self.lent += report.lent
        self.reclaimed += report.reclaimed
