"""This tree against the released commit, on MATRIX's part of `spawn`, `functions` and `wide`."""

import json
import subprocess
import sys
from pathlib import Path

import matrix
from bench.functions import CALLS, map_rate, round_trip_ms, submit_rate
from bench.harness import spawn_rate, up, wide_rate
from bench.trees import THIS_TREE, environment_of, released_tree, take_turns

ROUNDS = 20
"""Even, as each side goes first in half of them."""


def release() -> None:
    """MATRIX's part of `spawn`, `functions` and `wide`, taking turns with the released commit."""
    with released_tree() as released:
        take_turns(released, _measure_in, ROUNDS)


def _measure_in(tree: Path) -> dict[str, float]:
    command = [sys.executable, "-P", "-m", "bench.release", str(tree)]
    return json.loads(subprocess.check_output(command, env=environment_of(tree, THIS_TREE)))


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
