"""A private Slurm, whose users and jobs work in a slow directory."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from matrix.cluster.directory import Directory
from tests.conftest import Matrix
from tests.deploy.beds import Slurm, install_matrix
from tests.faults.support import is_dead
from tests.filesystem.bed import Calls, FileSystem, compile_library

DELAY_S = 0.03
HANG_S = 900
"""A command that takes longer counts as hung."""
MAX_NODES = 4
_NODE = ("--ntasks-per-node=1", "--cpus-per-task=2")
"""Allocations share Slurm's three nodes, so that several run at once."""
_POLICY = ("--time", "1m", "--max-nodes", MAX_NODES, "--nodes-each", 2, "--idle", "20s")
_SPARED = "spared"


class Failed(Exception):
    """MATRIX has not kept a promise."""


class SlurmJob(NamedTuple):
    id: str
    state: str
    nodes: int
    is_spared: bool


class Command:
    """A Python process on the login node. What it prints is kept outside the slow directory."""

    def __init__(self, bed: "Bed", name: str, words: Iterable[object]) -> None:
        self.name, self.began = name, time.monotonic()
        self._stdout, self._stderr = (bed.said / f"{name}.{end}" for end in ("out", "err"))
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self._entry = subprocess.Popen(
                [sys.executable, *map(str, words)],
                env=bed.matrix.env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                **bed.slurm.options,
            )

    def processes(self) -> list[psutil.Process]:
        """The Python itself, which nsenter has forked. None once it has ended."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self._entry.pid).children() if self._entry.poll() is None else []
        return []

    def wait(self) -> int:
        try:
            return self._entry.wait(HANG_S)
        except subprocess.TimeoutExpired:
            raise Failed(f"{self.name} has not ended in {HANG_S} s:\n{self.said}") from None

    def failure(self) -> Failed:
        return Failed(f"{self.name} exited with {self._entry.returncode}:\n{self.said}")

    @property
    def printed(self) -> str:
        return self._stdout.read_text()

    @property
    def said(self) -> str:
        return self._stderr.read_text()[-2000:]


class Bed:
    def __init__(self, root: Path) -> None:
        names = "shared", "evidence", "said", "tmp", "slurm"
        self.shared, self.evidence, self.said, self.tmp, slurm = (root / name for name in names)
        for name in names:
            (root / name).mkdir()
        self._began = time.monotonic()
        self.matrix = Matrix(self.shared)
        self.directory = Directory(self.matrix.dir)
        self._fs = FileSystem(compile_library(root), self.shared, root)
        install_matrix(self.matrix)
        self.slurm = Slurm(self.matrix, slurm, cpus=(4, 4, 4))
        self._slurm_log = slurm / "slurmctld.log"
        self.shm = Path(f"/proc/{self.slurm.pid}/root/dev/shm")
        self._namespace = os.readlink(f"/proc/{self.slurm.pid}/ns/pid")

    def start(self) -> None:
        self.slurm.run("mount -t tmpfs none /dev/shm")
        self.slurm.start()
        self._of_slurm = set(self.processes())
        self.matrix.env |= {**self._fs.env, "TMPDIR": str(self.tmp)}
        self._fs.delay(DELAY_S, Calls.METADATA | Calls.REMOVE)
        self.require("add", "alloc", "add", "slurm", *_POLICY, "--", *_NODE)

    def start_spared_allocation(self) -> str:
        options = ("--parsable", f"--job-name={_SPARED}", f"--output={self.said}/{_SPARED}.err")
        work = "exec matrix work --idle 1h"
        return self.slurm.run(shlex.join(["sbatch", *options, *_NODE, "--wrap", work]))

    def require(self, name: str, *arguments: object) -> str:
        """What a `matrix` command prints, which must succeed."""
        if (command := Command(self, name, ("-m", "matrix", *arguments))).wait():
            raise command.failure()
        return command.printed

    def queue(self) -> list[SlurmJob]:
        rows = map(str.split, self.slurm.run("squeue -h -o '%i %T %D %j'").splitlines())
        return [SlurmJob(id, state, int(nodes), name == _SPARED) for id, state, nodes, name in rows]

    def timed_out(self) -> set[str]:
        """The jobs whose nodes left with tasks remaining, though nobody had cancelled them."""
        log = self._slurm_log.read_text()
        cut_off = re.findall(r"JobId=(\d+) WEXITSTATUS 4", log)
        return set(cut_off).difference(re.findall(r"REQUEST_KILL_JOB JobId=(\d+)", log))

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in map(_process, psutil.pids()):
            with suppress(OSError):
                is_inside = (
                    process and os.readlink(f"/proc/{process.pid}/ns/pid") == self._namespace
                )
                if is_inside and not is_dead(process):
                    found.append(process)
        return found

    def newcomers(self) -> list[psutil.Process]:
        """All processes but those that an idle Slurm has."""
        return [process for process in self.processes() if process not in self._of_slurm]

    def say(self, what: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
        print(f"{time.strftime('%T')} ({minutes:2}:{seconds:02}) {what}", flush=True)

    def close(self) -> None:
        self.slurm.close()


def _process(pid: int) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid)
    return None


def allocation_of(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        return process.environ().get("SLURM_JOB_ID")
    return None


def role_of(process: psutil.Process) -> str | None:
    """Which of MATRIX's lasting processes it is, if any."""
    roles = {
        "-m matrix.daemon": "daemon",
        "-m matrix.launcher ": "launcher",
        "-m matrix work": "matrix work",
        "-m matrix.futures.worker": "worker",
    }
    with suppress(psutil.Error):
        program, *words = process.cmdline() or [""]
        if program == sys.executable:
            return next((role for sign, role in roles.items() if sign in " ".join(words)), None)
    return None
