"""How long short commands take, from the start of the interpreter to its exit."""

import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.harness import command
from bench.trees import THIS_TREE, environment_of, released_tree, take_turns

ROUNDS = 60
COMMANDS = ("status", "submit true", "run true")


def commands() -> None:
    """`status`, `submit true` and `run true`, taking turns with the released commit."""
    with released_tree() as released, _up(released) as theirs, _up(THIS_TREE) as ours:
        folders = {released: theirs, THIS_TREE: ours}
        for typed in COMMANDS:
            take_turns(released, partial(_measure, folders, typed), ROUNDS)


@contextmanager
def _up(tree: Path) -> Iterator[str]:
    """The tree's own cluster, in which one job has run. That is all that `status` lists."""
    with tempfile.TemporaryDirectory(prefix="matrix-bench-") as folder:
        try:
            _run(tree, folder, "up --local-nodes 2 --cores 1")
            _run(tree, folder, "run true")
            yield folder
        finally:
            _run(tree, folder, "down")


def _measure(folders: dict[Path, str], typed: str, tree: Path) -> dict[str, float]:
    cpu_s, began = _children_cpu_s(), time.perf_counter()
    _run(tree, folders[tree], typed)
    seconds, cpu_s = time.perf_counter() - began, _children_cpu_s() - cpu_s
    return {f"{typed}, ms": 1000 * seconds, f"{typed}, ms of its own CPU": 1000 * cpu_s}


def _run(tree: Path, folder: str, typed: str) -> None:
    done = subprocess.run(
        command(*typed.split()),
        cwd=folder,
        env=environment_of(tree),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{typed} failed in {tree}: {done.stderr}")


def _children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
