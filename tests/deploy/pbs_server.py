"""A stand-in for an OpenPBS server, which does what the manual says and really runs its jobs."""

import getopt
import json
import os
import re
import signal
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.conftest import until
from tests.deploy.beds import write_program

CLIENT = """
import json, os, socket, sys
words = sys.argv[2:]
script = os.fsdecode(sys.stdin.buffer.read()) if words[0] == "qsub" else ""
with socket.socket(socket.AF_UNIX) as server:
    server.connect(sys.argv[1])
    request = [words, script, dict(os.environ), os.getcwd(), os.getpid()]
    server.sendall(json.dumps(request).encode() + b"\\n")
    status, stdout, stderr = json.load(server.makefile())
sys.stdout.buffer.write(os.fsencode(stdout))
sys.stderr.buffer.write(os.fsencode(stderr))
sys.exit(status)
"""
# The program gets no input, and little of the caller's environment.
PBSDSH = """
[[ $1 == -n && $3 == -- ]] || exit 1
exec env -i PBS_JOBID=$PBS_JOBID PBS_VNODENUM=$2 "${@:4}" < /dev/null
"""
QSUB_LETTERS = "a:A:c:C:e:fhj:k:l:m:M:N:o:p:P:q:r:R:S:v:VW:"


class Refused(Exception):
    """An exit status and a message."""


@dataclass
class Job:
    id: str
    name: str
    options: dict[str, str]
    resources: dict[str, str]
    chunks: list[dict[str, str]]
    after: list[str]
    variables: dict[str, str]
    is_from_a_job: bool
    state: str = "H"
    """H (held, also by a dependency), Q, R, E (it has had SIGTERM) or F."""
    hosts: list[str] = field(default_factory=list)
    started_at: float | None = None
    signalled_at: float | None = None
    ended_at: float | None = None
    status: int | None = None
    shell: subprocess.Popen | None = None

    def processes(self):
        """Its shell, whatever has its id as PBS_JOBID, and their descendants."""
        found = set()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_shell = self.shell.returncode is None and process.pid == self.shell.pid
                if is_shell or process.environ().get("PBS_JOBID") == self.id:
                    found |= {process, *process.children(recursive=True)}
        return found

    def signal(self, number):
        """How many living processes got it."""
        count = 0
        for process in self.processes():
            with suppress(psutil.Error):
                count += process.status() != psutil.STATUS_ZOMBIE
                process.send_signal(number)
        return count


class PbsServer:
    """Puts qsub, qstat, qdel and pbsdsh into `bin`, which the test must have on its PATH.

        with closing(PbsServer(matrix.cwd / "bin", hosts="abc", cores=2)) as pbs:

    A job has its hosts to itself, and they are all this machine. At its walltime or on qdel, each
    of its processes gets SIGTERM, and `kill_delay_s` later SIGKILL. What outlives its script is
    killed at once, and `close` kills everything. As in PBS, a job is deleted if it depends on one
    that is unknown, or that is deleted before it has run. The only queue is `workq`.

    A test may read these at any time:
        jobs             by id, each `Job` that was ever submitted, oldest first
        calls            the words of each qsub, qstat and qdel so far
        most_hosts       the most hosts that were ever in use at once
    and set these:
        refusal          if not None, qsub prints it and fails
        refusal_in_jobs  likewise, but only for a qsub that descends from a job
        is_scheduling    while False, no job starts
        is_reachable     while False, every command fails to connect
        keeps_history    if False, a finished job is unknown
    """

    def __init__(self, bin, hosts="abc", cores=2, kill_delay_s=10):
        self.jobs, self.calls, self.most_hosts = {}, [], 0
        self.refusal = self.refusal_in_jobs = None
        self.is_scheduling = self.is_reachable = self.keeps_history = True
        self._hosts, self._cores, self._kill_delay_s = list(hosts), cores, kill_delay_s
        # Ids are unique on the machine, because a job's processes are found by theirs.
        self._name = f"server{os.urandom(4).hex()}"
        self._scratch = tempfile.TemporaryDirectory(prefix="pbs")  # A socket needs a short path.
        self._spool = Path(self._scratch.name)
        (self._spool / "client.py").write_text(CLIENT)
        client = f"exec '{sys.executable}' -IS '{self._spool}/client.py' '{self._spool}/socket'"
        for program in ("qsub", "qstat", "qdel"):
            write_program(bin / program, f'{client} {program} "$@"')
        write_program(bin / "pbsdsh", PBSDSH)
        # One thread answers and schedules, so nothing needs a lock.
        self._server = socketserver.UnixStreamServer(f"{self._spool}/socket", self._answer)
        self._server.service_actions = self._schedule
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,))
        self._thread.start()

    def in_state(self, states):
        """The jobs whose state is one of these letters."""
        return [job for job in list(self.jobs.values()) if job.state in states]

    def kill(self, id):
        """SIGKILL for every process of a running job, with no warning."""
        self.jobs[id].signal(signal.SIGKILL)

    def close(self):
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()
        for job in self.in_state("RE"):
            self._finish(job)
        self._scratch.cleanup()

    def _answer(self, connection, *_):
        with connection.makefile() as lines, suppress(OSError, json.JSONDecodeError):
            (program, *words), *context = json.loads(lines.readline())
            self.calls.append([program, *words])
            try:
                if not self.is_reachable:
                    raise Refused(255, f"cannot connect to server {self._name} (errno=15010)")
                if program == "qsub":
                    answer = 0, self._qsub(words, *context) + "\n", ""
                else:
                    answer = self._qstat(words) if program == "qstat" else self._qdel(words)
            except Refused as refused:
                answer = refused.args[0], "", f"{program}: {refused.args[1]}\n"
            self._schedule()
            connection.sendall(json.dumps(answer).encode())

    def _qsub(self, words, script, environment, cwd, pid):
        is_from_a_job = any(p.pid == pid for job in self.in_state("RE") for p in job.processes())
        if refusal := self.refusal or (is_from_a_job and self.refusal_in_jobs):
            raise Refused(32, refusal)
        try:
            pairs, files = getopt.getopt(words, QSUB_LETTERS)
        except getopt.GetoptError as error:
            raise Refused(2, error.msg) from error
        if files:
            raise Refused(2, "this stand-in takes the script only on stdin")
        options, resources, attributes = dict(pairs), _settings(pairs, "-l"), _settings(pairs, "-W")
        if options.get("-q", "workq") != "workq":
            raise Refused(170, "Unknown queue")
        chunks = _chunks(resources.setdefault("select", "1:ncpus=1"))
        if len(chunks) > len(self._hosts) or any(int(c["ncpus"]) > self._cores for c in chunks):
            raise Refused(188, "Job violates queue and/or server resource limits")
        kind, *after = attributes.get("depend", "afterany").split(":")
        if kind != "afterany":
            raise Refused(2, "this stand-in knows only depend=afterany")
        id, name = f"{len(self.jobs) + 1}.{self._name}", options.get("-N", "STDIN")
        (self._spool / f"{id}.SC").write_bytes(os.fsencode(script))
        variables = {"PATH": os.defpath} | (environment if "-V" in options else {})
        variables |= {"PBS_O_WORKDIR": cwd, "PBS_O_PATH": environment.get("PATH", "")}
        job = Job(id, name, options, resources, chunks, after, variables, is_from_a_job)
        if any(self._is_unknown(other) for other in after):
            job.state = "F"
        self.jobs[id] = job
        return id

    def _is_unknown(self, id):
        return id not in self.jobs or (self.jobs[id].state == "F" and not self.keeps_history)

    def _qstat(self, words):
        if words[:1] != ["-f"]:
            raise Refused(2, "this stand-in knows only qstat -f")
        status, stdout, stderr = 0, "", ""
        for id in words[1:] or [job.id for job in self.in_state("HQRE")]:
            if self._is_unknown(id):
                status, stderr = 153, stderr + f"qstat: Unknown Job Id {id}\n"
            elif self.jobs[id].state == "F":
                advice = "use -x or -H to obtain historical job information"
                status, stderr = 35, stderr + f"qstat: {id} Job has finished, {advice}\n"
            else:
                stdout += _full_status(self.jobs[id])
        return status, stdout, stderr

    def _qdel(self, ids):
        status, stderr = 0, ""
        for id in ids:
            if self._is_unknown(id):
                status, stderr = 153, stderr + f"qdel: Unknown Job Id {id}\n"
            elif (job := self.jobs[id]).state == "F":
                status, stderr = 35, stderr + f"qdel: Job has finished {id}\n"
            elif job.state == "R":
                self._terminate(job)
            elif job.state != "E":
                self._delete(job)
        return status, "", stderr

    def _delete(self, job):
        job.state = "F"
        for other in self.in_state("H"):
            if job.id in other.after:
                self._delete(other)

    def _schedule(self):
        now = time.monotonic()
        for job in self.in_state("RE"):
            is_overdue = job.state == "E" and now > job.signalled_at + self._kill_delay_s
            if is_overdue or job.shell.poll() is not None:
                self._finish(job)
            elif job.state == "R" and now > job.started_at + _walltime_s(job):
                self._terminate(job)
        for job in self.in_state("H"):
            if "-h" not in job.options and all(self.jobs[id].state == "F" for id in job.after):
                job.state = "Q"
        for job in self.in_state("Q") if self.is_scheduling else ():
            taken = [host for other in self.in_state("RE") for host in other.hosts]
            free = [host for host in self._hosts if host not in taken]
            if len(free) >= len(job.chunks):
                self.most_hosts = max(self.most_hosts, len(taken) + len(job.chunks))
                self._start(job, free[: len(job.chunks)])

    def _start(self, job, hosts):
        nodes = self._spool / f"{job.id}.nodes"
        ranks = (int(chunk.get("mpiprocs", 1)) for chunk in job.chunks)
        nodes.write_text("".join(f"{host}\n" * n for host, n in zip(hosts, ranks, strict=True)))
        variables = job.variables | {"PBS_JOBID": job.id, "PBS_JOBNAME": job.name}
        variables |= {"PBS_NODEFILE": str(nodes), "PBS_ENVIRONMENT": "PBS_BATCH"}
        variables |= dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), job.chunks[0]["ncpus"])
        number, workdir = job.id.partition(".")[0], Path(job.variables["PBS_O_WORKDIR"])
        out, err = (workdir / job.options.get(f"-{x}", f"{job.name}.{x}{number}") for x in "oe")
        with out.open("ab") as stdout, err.open("ab") as stderr:
            job.shell = subprocess.Popen(
                [job.options.get("-S", "/bin/bash"), self._spool / f"{job.id}.SC"],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=self._spool,  # It stands for the home directory.
                env=variables,
                start_new_session=True,
            )
        job.hosts, job.started_at, job.state = hosts, time.monotonic(), "R"

    def _terminate(self, job):
        job.signalled_at, job.state = time.monotonic(), "E"
        job.signal(signal.SIGTERM)

    def _finish(self, job):
        until(lambda: not job.signal(signal.SIGKILL), f"the end of PBS job {job.id}")
        job.status, job.ended_at, job.state = job.shell.wait(), time.monotonic(), "F"


def _settings(pairs, option):
    values = (part for name, value in pairs if name == option for part in value.split(","))
    return dict(value.partition("=")[::2] for value in values)


def _chunks(select):
    chunks = []
    for text in select.split("+"):
        count = re.match(r"\d*", text)[0]
        chunks += [{"ncpus": "1"} | dict(re.findall(r"(\w+)=([^:]+)", text))] * int(count or 1)
    return chunks


def _walltime_s(job):
    parts = job.resources.get("walltime", "1000:00:00").split(":")
    return sum(int(part) * 60**power for power, part in enumerate(reversed(parts)))


def _full_status(job):
    fields = {"Job_Name": job.name, "job_state": job.state, "queue": "workq"}
    fields["Hold_Types"] = "n" if job.state != "H" else "u" if "-h" in job.options else "s"
    fields["Rerunable"] = job.options.get("-r") != "n"
    fields |= {f"Resource_List.{name}": value for name, value in job.resources.items()}
    fields["Variable_List"] = f"PBS_O_PATH={job.variables['PBS_O_PATH']}"
    if job.state == "H" and job.after:
        fields["depend"] = ":".join(["afterany", *job.after])
    if job.state == "Q":
        fields["comment"] = "Not Running: Insufficient amount of resource: ncpus"
    if job.hosts:
        used = time.gmtime(time.monotonic() - job.started_at)
        fields["resources_used.walltime"] = time.strftime("%H:%M:%S", used)
        placed = list(zip(job.hosts, job.chunks, strict=True))
        fields["exec_host"] = "+".join(f"{host}/0*{chunk['ncpus']}" for host, chunk in placed)
        fields["exec_vnode"] = "+".join(
            f"({':'.join([host, *map('='.join, chunk.items())])})" for host, chunk in placed
        )
    lines = (f"    {name} = {value}" for name, value in fields.items())
    folded = ("\n\t".join(re.findall(".{1,78}", line)) for line in lines)
    return "\n".join([f"Job Id: {job.id}", *folded, "", ""])
