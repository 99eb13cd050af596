"""`python -m bench.plans [FILE...]`: every method of `matrix plan`, one JSON line per run.

Without files it plans generated instances, and then sets anneal against exact on small ones.
The tests' judge checks each schedule and computes its figures.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import click

from tests.planning.moldable.support import instance, judge

Json = dict[str, Any]

METHODS = ("start", "climb", "anneal", "exact")
MAX_IDLE, MAX_OVER_KNOWN, MAX_OVER_EXACT = 0.031, 0.025, 0.01
SMALL_LIMIT_S = 30


def plan(name: str, problem: Json, method: str, seconds: float, **references: float) -> Json:
    """`references` are losses to compare with."""
    command = [sys.executable, "-m", "matrix", "plan", "-", "--json", "--method", method]
    began, cpu_before = time.perf_counter(), _cpu_s()
    done = subprocess.run(
        [*command, "--seconds", str(seconds)],
        input=json.dumps(problem),
        capture_output=True,
        text=True,
    )
    wall_s, cpu_s = time.perf_counter() - began, _cpu_s() - cpu_before
    if done.returncode:
        sys.exit(f"{name}: {done.stderr}")
    schedule = json.loads(done.stdout)
    idle, loss = judge(problem, schedule)
    row = {
        "instance": name,
        "method": method,
        "tasks": len(problem["tasks"]),
        "placed": len(schedule["placed"]),
        "idle": round(idle, 5),
        "loss": round(loss, 5),
        **{key: round(loss - other, 5) + 0.0 for key, other in references.items()},
        "optimal": "(optimal)" in done.stderr,
        "wall_s": round(wall_s, 1),
        "cpu_s": round(cpu_s, 1),
    }
    print(json.dumps(row), flush=True)
    return row


def _cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def meets_known(name: str, problem: Json, known: Json | None, seconds: float) -> bool:
    references = {"over_known": judge(problem, known)[1]} if known else {}
    rows = {method: plan(name, problem, method, seconds, **references) for method in METHODS}
    annealed = rows["anneal"]
    return not known or (annealed["idle"] <= MAX_IDLE and annealed["over_known"] <= MAX_OVER_KNOWN)


def meets_exact(seed: int) -> bool:
    """By turns, all the tasks only just fit, and there are three too many."""
    spare = 3 * (seed % 2)
    name, (problem, _) = f"small-{seed}", instance(seed, 8 + seed % 3 - spare, 8, spare)
    exact = plan(name, problem, "exact", SMALL_LIMIT_S)
    annealed = plan(name, problem, "anneal", SMALL_LIMIT_S, over_exact=exact["loss"])
    return bool(annealed["over_exact"] <= MAX_OVER_EXACT)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--seconds", default=5.0, show_default=True, help="Of each run on the large and files."
)
@click.option("--large", default=8, show_default=True, help="Instances of 128 tasks on 64 cores.")
@click.option("--small", default=6, show_default=True, help="Instances of 8 to 10 tasks on 8.")
def main(files: tuple[Path, ...], seconds: float, large: int, small: int) -> None:
    met = []
    for file in files:
        beside = file.with_suffix(".known.json")
        known = json.loads(beside.read_bytes()) if beside.exists() else None
        met.append(meets_known(file.name, json.loads(file.read_bytes()), known, seconds))
    if not files:
        met += [meets_known(f"large-{seed}", *instance(seed), seconds) for seed in range(large)]
        met += [meets_exact(seed) for seed in range(small)]
    if not all(met):
        sys.exit(f"anneal missed its targets on {met.count(False)} of {len(met)} instances")


if __name__ == "__main__":
    main()
