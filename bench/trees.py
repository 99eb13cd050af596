"""This tree and the released commit, for benchmarks that take turns between the two."""

import compileall
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from bench.harness import report

RELEASED = "f3bd066"
THIS_TREE = Path(__file__).parents[1]
_PACKAGES = ("matrix", "novht", "zht")


@contextmanager
def released_tree() -> Iterator[Path]:
    """Unpacks it, and compiles the bytecode of both trees."""
    with tempfile.TemporaryDirectory() as released:
        files = subprocess.check_output(["git", "archive", RELEASED, *_PACKAGES], cwd=THIS_TREE)
        subprocess.run(["tar", "-xC", released], input=files, check=True)
        for package in _PACKAGES:
            for tree in Path(released), THIS_TREE:
                compileall.compile_dir(tree / package, quiet=1)
        yield Path(released)


def environment_of(*trees: Path) -> dict[str, str]:
    """Daemons, launchers and workers inherit the path, so all run the first tree's code."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, trees))}


def take_turns(released: Path, measure: Callable[[Path], Mapping[str, float]], rounds: int) -> None:
    """Reports the released figures and the ratios. Each tree goes first in every other round."""
    figures: dict[Path, list[Mapping[str, float]]] = {released: [], THIS_TREE: []}
    for number in range(rounds):
        for tree in reversed(figures) if number % 2 else figures:
            figures[tree].append(measure(tree))
    theirs, ours = figures.values()
    for what in ours[0]:
        report(f"{what}, released", [one[what] for one in theirs])
        ratios = [new[what] / old[what] for old, new in zip(theirs, ours, strict=True)]
        report("  this tree over that", ratios)
