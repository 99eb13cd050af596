import itertools
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from matrix import Executor
from tests.conftest import PATIENCE_S, Matrix

_numbers = itertools.count()


class Sweep:
    """A durable job on the shared cluster. Each call of it opens the job for another run."""

    def __init__(self, cluster, folder):
        self.name = f"sweep{next(_numbers)}"
        self.dir, self.folder, self.log = cluster.dir, folder, folder / "log"
        self.matrix = Matrix(folder)
        self.matrix.env["MATRIX_DIR"] = str(cluster.dir)

    def __call__(self, **arguments):
        return Executor(self.dir, name=self.name, resume=True, **arguments)

    def ran(self):
        """What `noted` has been called with since this was last asked."""
        lines = self.log.read_text().split() if self.log.exists() else []
        self.log.unlink(missing_ok=True)
        return sorted(lines)

    def counts(self):
        [row] = self.matrix.json("status", self.name)
        states = "waiting", "ready", "running", "succeeded", "failed", "cancelled", "skipped"
        assert row["total"] == sum(row[state] for state in states)
        return {state: row[state] for state in states if row[state]}


@pytest.fixture
def sweep(local, tmp_path):
    yield Sweep(local, tmp_path)
    (tmp_path / "open").touch()


class Script:
    """A program in a directory of its own, as its user runs it."""

    def __init__(self, matrix):
        self.matrix, self.path, self._started = matrix, matrix.cwd / "sweep.py", []
        self._env = matrix.env | {"PYTHONPATH": str(Path(__file__).parents[3])}

    def write(self, source):
        self.path.write_text(textwrap.dedent(source))

    def edit(self, old, new):
        source = self.path.read_text()
        assert old in source
        self.path.write_text(source.replace(old, new))

    def start(self, *arguments, **variables):
        process = subprocess.Popen(
            [sys.executable, self.path, *map(str, arguments)],
            cwd=self.matrix.cwd,
            env=self._env | variables,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._started.append(process)
        return process

    def run(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        stdout, stderr = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def close(self):
        for process in self._started:
            process.kill()
            process.communicate()


@pytest.fixture
def script(matrix):
    program = Script(matrix)
    yield program
    program.close()
