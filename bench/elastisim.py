"""`python -m bench.elastisim RUN...`: times `matrix simulate`, and checks it against ElastiSim.

Each RUN is a directory with data/input/configuration.json, as in EPCCed/mira-cirrus-elastisim. If
it has ElastiSim's data/output/job_statistics.csv, every start and end is compared with that.
"""

import csv
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.harness import RUNS, report


def _times(path: Path) -> list[float]:
    rows = csv.DictReader(path.read_text().splitlines())
    return [float(row[column]) for row in rows for column in ("Start Time", "End Time")]


def _cpu_s() -> float:
    return os.times().children_user + os.times().children_system


def measure(root: Path) -> None:
    walls, cpus = [], []
    with tempfile.TemporaryDirectory(prefix="matrix-bench-") as out:
        arguments = [root / "data/input/configuration.json", "--root", root, "--out", out]
        for _ in range(RUNS):
            began, cpu_before = time.perf_counter(), _cpu_s()
            command = [sys.executable, "-m", "matrix", "simulate", *arguments]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr)
            walls.append(time.perf_counter() - began)
            cpus.append(_cpu_s() - cpu_before)
        ours = _times(Path(out, "job_statistics.csv"))
    report("jobs", [len(ours) / 2], 0)
    report("seconds", walls)
    report("CPU seconds", cpus)
    if (reference := root / "data/output/job_statistics.csv").exists():
        pairs = zip(ours, _times(reference), strict=True)
        wrong = sum(not math.isclose(a, b, rel_tol=1e-5) for a, b in pairs)
        report("starts and ends that differ from ElastiSim's by over 1e-5", [wrong], 0)


if __name__ == "__main__":
    for name in sys.argv[1:] or sys.exit(__doc__):
        print(f"{name}:", flush=True)
        measure(Path(name))
