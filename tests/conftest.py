"""The real command, run in a scratch directory."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

pytest.register_assert_rewrite("tests.faults.support", "tests.home.harness")

PATIENCE_S = 90

# Tests that are run inside a real allocation must not start daemons all over it.
for _name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_"))]:
    del os.environ[_name]


def until(condition, what="the condition"):
    """Wait for a condition that no event announces, and return its value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Matrix:
    """`matrix("run", "true")` runs the command and checks its exit status."""

    until = staticmethod(until)

    def __init__(self, cwd):
        self.cwd = cwd
        self.dir = cwd / ".matrix"
        self.env = {name: value for name, value in os.environ.items() if "MATRIX_" not in name}
        self._started = []

    def start(self, *arguments, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        words = [word if isinstance(word, bytes) else str(word) for word in arguments]
        process = subprocess.Popen(
            [sys.executable, "-m", "matrix", *words],
            **{"cwd": self.cwd, "env": self.env, "text": True, **pipes, **options},
        )
        self._started.append(process)
        return process

    def __call__(self, *arguments, status=0, input=None, **options):
        if input is not None:
            options["stdin"] = subprocess.PIPE
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(input, timeout=PATIENCE_S)
        assert "Traceback" not in str(stderr), stderr
        assert status is None or process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def json(self, command, *arguments, **options):
        lines = self(command, "--json", *arguments, **options).stdout.splitlines()
        return [json.loads(line) for line in lines]

    def close(self):
        """End whatever the test left running, and fail if a daemon met a bug."""
        for process in self._started:
            if process.poll() is None:
                process.kill()
            process.wait()
        for path in self.cwd.glob("**/epochs/*/n*.beat"):
            with suppress(psutil.Error, OSError):
                daemon = psutil.Process(json.loads(path.read_text())["pid"])
                if str(path.parent) in daemon.cmdline():
                    for launcher in daemon.children():
                        launcher.resume()
                    daemon.kill()
        delete_reserves(self.cwd)
        for log in self.cwd.glob("**/epochs/*/*.log"):
            assert "Traceback" not in log.read_text(errors="replace"), log.read_text()


@pytest.fixture(autouse=True)
def _no_reserves_left(request):
    """pytest keeps each test's directory, and the reserves in them would add up to gigabytes."""
    scratch = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    if scratch:
        delete_reserves(scratch)


def delete_reserves(scratch):
    for folder, _, files in os.walk(scratch):
        if "reserve" in files:
            with suppress(OSError):
                os.unlink(os.path.join(folder, "reserve"))


@pytest.fixture
def matrix(tmp_path):
    command = Matrix(tmp_path)
    yield command
    command.close()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Four nodes of two cores, shared by a module's tests, which must leave it idle."""
    yield from shared_cluster(tmp_path_factory, "--local-nodes", 4, "--cores", 2)


def shared_cluster(tmp_path_factory, *options):
    """The body of a fixture that gives the command on a cluster with these options of `up`."""
    command = Matrix(tmp_path_factory.mktemp("cluster"))
    command("up", *options)
    yield command
    command.close()
