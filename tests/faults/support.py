"""A job that logs every start, and ways to do harm to the processes that run it."""

import fcntl
import os
import shlex
import sys
from collections import defaultdict
from contextlib import suppress

import psutil

from matrix.client import access
from matrix.client.query.reader import read_job
from matrix.cluster.directory import Directory
from matrix.model.states import StateCode
from matrix.peers import settings_of
from tests.conftest import PATIENCE_S, until
from tests.faults.bed import cut_power, skip_unless_allowed

IS_FULL = os.environ.get("FULL_FAULTS") == "1"
TASKS = 20_000 if IS_FULL else 300
SHORT_LEASE = () if IS_FULL else ("--lease", "2s")
"""For tests that hold even if a loaded machine makes a healthy node lose its lease."""

_LINE_BYTES = 11
# The file's position after the append counts the starts so far. Past the limit, tasks wait.
_SCRIPT = """
exec 3>> starts; printf '%6d %3s\\n' $MATRIX_TASK $MATRIX_NODE >&3
read -r _ position < /proc/self/fdinfo/3
if ((position > LIMIT)); then flock -s gate true; fi
echo $MATRIX_TASK; : {}
"""


class Gate:
    """Holds every task that runs `flock -s gate true`, until it is opened."""

    def __init__(self, path):
        self._file = path.open("w")
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def open(self):
        self._file.close()


class Drill:
    """One job under a live `matrix run`. It cannot finish before `finish` opens the gate."""

    def __init__(self, matrix, gate):
        self.matrix = matrix
        self.gate = gate
        self._snapshots = []

    def begin(self, *options, nodes=5, cores=2):
        """Returns while tasks are ending, or at the latest when they have reached the gate."""
        self.matrix("up", "--local-nodes", nodes, "--cores", cores, *options)
        self._run()
        self._await_starts(TASKS // 3)
        until(lambda: len(self.recorded()) >= TASKS // 4, "a quarter of the results")

    def _run(self):
        self._free = TASKS * 2 // 3
        script = _SCRIPT.replace("LIMIT", str(self._free * _LINE_BYTES))
        # Long values make small chunks, so that a small job too has its homes on every node.
        value = "x" * (1 if IS_FULL else 16_000)
        (self.matrix.cwd / "values").write_text(f"{value}\n" * TASKS)
        with (self.matrix.cwd / "printed").open("w") as printed:
            self.client = self.matrix.start("run", "--each", "values", script, stdout=printed)

    def _await_starts(self, count):
        log = self.matrix.cwd / "starts"
        until(lambda: log.exists() and log.stat().st_size >= count * _LINE_BYTES, f"{count} starts")

    def starts(self):
        """For each task, the nodes on which it has started."""
        found = defaultdict(list)
        for line in lines(self.matrix.cwd / "starts"):
            index, node = line.split()
            found[int(index)].append(node)
        return found

    def await_gate(self, cores):
        """Until every core holds a task that waits at the gate."""
        self._await_starts(self._free + cores)

    def recorded(self):
        with access.require(Directory(self.matrix.dir)) as session:
            return {
                task.index
                for task in read_job(session, 1).tasks()
                if task.code == StateCode.SUCCEEDED
            }

    def note_recorded(self):
        """Call before each fault. What is recorded now must never start again."""
        recorded = self.recorded()
        starts = self.starts()
        self._snapshots.append({index: len(starts[index]) for index in recorded})

    def finish(self, *, reruns_from=(), has_client=True):
        """Every task has one result, and ran again only after a start on a harmed node."""
        self.gate.open()
        everything = list(range(1, TASKS + 1))
        if has_client:
            _, said = self.client.communicate(timeout=PATIENCE_S)
            assert self.client.returncode == 0, said
            assert sorted(map(int, lines(self.matrix.cwd / "printed"))) == everything
        [status] = self.matrix.json("wait", 1)
        assert (status["total"], status["succeeded"]) == (TASKS, TASKS)
        with access.require(Directory(self.matrix.dir)) as session:
            reader = read_job(session, 1)
            stored = [
                int(result.outcome.stdout)
                for chunk in range(reader.job.chunks)
                for batch in reader.batches(chunk)
                for result in batch
            ]
        assert sorted(stored) == everything
        starts = self.starts()
        assert sorted(starts) == everything
        for snapshot in self._snapshots:
            assert not {index for index, count in snapshot.items() if len(starts[index]) > count}
        repeated = {index: nodes for index, nodes in starts.items() if len(nodes) > 1}
        for index, nodes in repeated.items():
            assert set(nodes[:-1]) <= set(reruns_from), (index, nodes)
            assert len(nodes) <= 1 + len(self._snapshots), (index, nodes)
        return repeated


def lines(path):
    """The complete ones."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def epoch(matrix):
    return Directory(matrix.dir).bootstrapped()


def view(matrix):
    return next(filter(None, (epoch.view() for epoch in Directory(matrix.dir).epochs())))


def daemons(matrix):
    """The members' processes, by name."""
    found = {}
    for member in view(matrix).members:
        with suppress(psutil.NoSuchProcess):
            found[member.name] = psutil.Process(settings_of(member).pid)
    return found


def await_eviction(matrix, node):
    """And then until every partition has its copies again."""
    until(lambda: node not in (now := view(matrix)).by_name and now.is_protected, "the eviction")


def await_members(matrix, names):
    """Until they are the only ones, and every partition has its copies among them."""

    def is_settled():
        now = view(matrix)
        is_whole = now.is_protected and not now.stranded and not any(now.learners)
        return is_whole and now.by_name.keys() == set(names) and not now.is_failover

    until(is_settled, f"a cluster of {' '.join(names)}")


def family(processes):
    return [each for process in processes for each in (process, *process.children(recursive=True))]


def tasks_of(daemon):
    everything = daemon.children(recursive=True)
    launchers = daemon.children()
    return [process for process in everything if process not in launchers and not is_dead(process)]


def is_dead(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def await_death(processes):
    until(lambda: all(map(is_dead, processes)), "processes to die")


def kill(*processes):
    """At one instant, as far as any of them can tell."""
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                act(process)
    await_death(processes)


def kill_nodes(matrix, names):
    """As a power cut does: daemons, launchers and tasks."""
    members = daemons(matrix)
    await_death(cut_power(members[name] for name in names))


def kill_everything(matrix):
    await_death(cut_power(daemons(matrix).values()))


def python_under(path, *prefix):
    """Options that make the `matrix` fixture run its command behind this prefix."""
    words = shlex.join([*map(str, prefix), sys.executable])
    path.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    path.chmod(0o700)
    return {"executable": path}


def on_host(matrix, name):
    """Options that run the command under another host name."""
    prefix = ("unshare", "--map-root-user", "--uts", "sh", "-c", f'hostname {name} && exec "$@"')
    skip_unless_allowed(*prefix, "sh", "true")
    return python_under(matrix.cwd / f"on-{name}", *prefix, "sh")
