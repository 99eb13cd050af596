"""Tasks that are queued with nothing up, and a policy that works them off under the real Slurm."""

import json
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import psutil

from tests.deploy.beds import SBIN, write_program
from tests.faults.support import kill, lines

TASK = """echo $MATRIX_TASK $SLURM_JOB_ID.${SLURM_RESTART_COUNT-0} $EPOCHREALTIME >> starts
sleep 1; echo $MATRIX_TASK"""


class Start(NamedTuple):
    task: int
    run: str
    """A Slurm job's id, and how often it had been requeued."""
    time: float


class Campaign:
    """After `queue`, nothing here runs a MATRIX command until `results`."""

    def __init__(self, matrix, slurm):
        self._matrix, self._slurm = matrix, slurm
        self.outsiders = set()
        """The command lines of MATRIX's processes that were seen outside any Slurm job."""
        self.most_nodes = 0
        for program in ("sbatch", "squeue", "scancel"):
            real = shutil.which(program, path=SBIN)
            note = f'echo {program} "$*" >> {matrix.cwd}/calls'
            write_program(matrix.cwd / "bin" / program, f'{note}\nexec {real} "$@"')
        self._squeue = shutil.which("squeue", path=SBIN)

    def __call__(self, *arguments, **options):
        return self._matrix(*arguments, **options, **self._slurm.options)

    def json(self, *arguments):
        return self._matrix.json(*arguments, **self._slurm.options)

    def policies(self):
        listed = self("alloc", "list", "--json").stdout
        return [json.loads(line) for line in listed.splitlines()]

    def queue(self, tasks, *policy):
        self("submit", "--queue", "--array", f"1-{tasks}", TASK)
        self("alloc", "add", "slurm", *policy)
        # On a busy machine, the daemon that a command has written through may outlast it a little.
        self.until(lambda: not self._outside(), 15)

    def jobs(self, states="all"):
        """The ids of the jobs in Slurm's queue. It also looks for processes outside them."""
        self.outsiders.update(self._outside())
        listed = self._slurm.run(f"{self._squeue} -h -o '%i %T %D'")
        rows = [row.split() for row in listed.splitlines()]
        nodes = sum(int(count) for _, state, count in rows if state != "PENDING")
        self.most_nodes = max(self.most_nodes, nodes)
        return [job for job, state, _ in rows if states in ("all", state)]

    def _outside(self):
        found = []
        for process in self._slurm.processes("-m matrix"):
            with suppress(psutil.Error):
                variables, command = process.environ(), " ".join(process.cmdline())
                # It may have been a child that has become sbatch since.
                if variables and "SLURM_JOB_ID" not in variables and "-m matrix" in command:
                    found.append(command)
        return found

    def until(self, condition, within_s):
        deadline = time.monotonic() + within_s
        while not (value := condition()):
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.25)
        return value

    def working(self):
        """The running Slurm jobs that have started a task in the last few seconds."""
        recent = {one.run.split(".")[0] for one in self.starts() if one.time > time.time() - 2}
        return [job for job in self.jobs("RUNNING") if job in recent]

    def kill_running(self):
        def is_in_job(process):
            with suppress(psutil.Error):
                return "SLURM_JOB_ID" in process.environ()

        kill(*filter(is_in_job, self._slurm.processes()))

    def starts(self):
        rows = (line.split() for line in lines(self._matrix.cwd / "starts"))
        return [Start(int(task), run, float(at)) for task, run, at in rows]

    def spans(self):
        """By run of a Slurm job: its first and its last start of a task."""
        times = defaultdict(list)
        for start in self.starts():
            times[start.run].append(start.time)
        return {run: (min(each), max(each)) for run, each in times.items()}

    def most_at_once(self):
        spans = self.spans().values()
        return max(sum(first <= at <= last for first, last in spans) for at, _ in spans)

    def restarts(self):
        """Each start that was not its task's last, and for how long its Slurm job went on."""
        starts, spans = sorted(self.starts(), key=lambda one: one.time), self.spans()
        last = {one.task: one for one in starts}
        return {one: spans[one.run][1] - one.time for one in starts if one != last[one.task]}

    def calls(self, program, word=""):
        found = lines(self._matrix.cwd / "calls")
        return [line for line in found if line.startswith(program) and word in line]

    def results(self):
        """The tasks, and what they printed."""
        return self.json("tasks", 1), self("logs", 1).stdout.split()

    def logs(self):
        files = sorted((self._matrix.dir / "allocations").glob("*.log"))
        return "\n".join(f"{file.name}:\n{file.read_text()}" for file in files)
