"""This tree against the released commit, on MATRIX's part of `spawn`, `functions` and `wide`."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import matrix
from bench.functions import CALLS, map_rate, round_trip_ms, submit_rate
from bench.harness import report, spawn_rate, up, wide_rate

RELEASED = "f3bd066"
ROUNDS = 20
"""Even, as each side goes first in half of them."""
_ROOT = Path(__file__).parents[1]


def release() -> None:
    """MATRIX's part of `spawn`, `functions` and `wide`, taking turns with the released commit."""
    with tempfile.TemporaryDirectory() as released:
        archive = ["git", "archive", RELEASED, "matrix", "novht", "zht"]
        files = subprocess.check_output(archive, cwd=_ROOT)
        subprocess.run(["tar", "-xC", released], input=files, check=True)
        compileall.compile_dir(released, quiet=1)
        rounds: dict[str, list[dict[str, float]]] = {released: [], str(_ROOT): []}
        for number in range(ROUNDS):
            for tree in reversed(rounds) if number % 2 else rounds:
                rounds[tree].append(_measure_in(tree))
    theirs, ours = rounds.values()
    for what in ours[0]:
        report(f"{what}, released", [one[what] for one in theirs])
        ratios = [new[what] / old[what] for old, new in zip(theirs, ours, strict=True)]
        report("  this tree over that", ratios)


def _measure_in(tree: str) -> dict[str, float]:
    """Daemons, launchers and workers inherit the path, so all run that tree's code."""
    env = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{_ROOT}"}
    command = [sys.executable, "-P", "-m", "bench.release", tree]
    return json.loads(subprocess.check_output(command, env=env))


def _measure() -> dict[str, float]:
    with up(2, 2) as cluster:
        figures = {"spawn, tasks/s": spawn_rate(cluster)}
    with up(2, 1) as cluster, matrix.Executor(cluster.cwd / ".matrix") as pool:
        submit_rate(pool, 1000)
        figures["submit, calls/s"] = submit_rate(pool, CALLS)
        figures["map, items/s"] = map_rate(pool)
        figures["one call, round trip, ms"] = round_trip_ms(pool)
    with up(6, 8) as cluster:
        figures["wide, tasks/s"] = wide_rate(cluster)
    return figures


if __name__ == "__main__":
    assert Path(matrix.__file__).parents[1] == Path(sys.argv[1])
    print(json.dumps(_measure()))
