"""Tasks that a test can hold up and watch."""

import os
import signal
from typing import get_args

import psutil

from matrix.model.states import State

HELD = "touch started.{#}; until [ -e go ]; do sleep 0.05; done"


def started(matrix):
    return len(list(matrix.cwd.glob("started.*")))


def release(matrix):
    (matrix.cwd / "go").touch()


def counts(matrix, job="last"):
    """A job's states that have tasks."""
    [row] = matrix.json("status", job)
    return {state: row[state] for state in get_args(State) if row[state]}


def words(path):
    return path.read_text().split() if path.exists() else []


def daemons(matrix):
    return [psutil.Process(node["pid"]) for node in matrix.json("nodes")]


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        seen += os.read(terminal, 4096)


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def interruptible():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
