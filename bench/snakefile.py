"""Snakemake on a real Slurm. It needs root, and the test bed of tests/deploy."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness import real_cores, report, wait_until
from tests.conftest import Matrix
from tests.deploy.beds import Slurm, install_matrix, write_program
from tests.deploy.campaign import Campaign
from tests.deploy.snakefile import Workflow

JOBS, MAX_NODES = 200, 2
_CPUS = (1, 1, 1)
"""Each side may use MAX_NODES of these nodes, so that both have the machine's two cores."""
_LIMIT_S = 1800

_UNTHROTTLED = ("--max-jobs-per-timespan", "1000/1s")
_EAGER = ("--seconds-between-status-checks", "1", "--max-status-checks-per-second", "1000")
_MATRIX = ("--executor", "matrix", *_UNTHROTTLED)
# With no status command it looks for files, which costs less than asking Slurm.
_GENERIC = ("--executor", "cluster-generic", "--cluster-generic-submit-cmd", "sbatch --parsable")
_SLURM = (
    *("--executor", "slurm", "--slurm-status-command", "squeue", "--slurm-no-account"),
    *("--slurm-init-seconds-before-status-checks", "1"),
    *("--default-resources", "mem_mb=300", "runtime=10"),
)


def snakefile(jobs: int = JOBS) -> None:
    """200 short Snakemake jobs on Slurm: under a policy, and with one `sbatch` for each."""
    ours = _under_policy("--executor matrix", jobs, kills=False)
    _under_policy("--executor matrix, with a killed node", jobs, kills=True)
    for name, options in ("cluster-generic", _GENERIC), ("slurm", _SLURM):
        with _bed(jobs) as (matrix, slurm, workflow):
            if name == "slurm":
                matrix.env["PYTHONPATH"] = _install_slurm_plugin(matrix.cwd / "plugin")
            # The Slurm plugin hides SLURM_CONF from srun, and the bed has no /etc/slurm.
            conf, srun = matrix.env["SLURM_CONF"], shutil.which("srun")
            write_program(matrix.cwd / "bin/srun", f'SLURM_CONF={conf} exec {srun} "$@"')
            slurm.run("scontrol update nodename=c state=drain reason=unused")
            began = _start(workflow, *options, *_EAGER, *_UNTHROTTLED)
            theirs = _finish(f"--executor {name}", workflow, began)
        report("  MATRIX's time, as a share of that", [ours / theirs])
    start_s = _snakemake_start_s()
    report("CPU seconds of `snakemake --version`, which each job pays at least", [start_s])
    report("seconds of those starts alone, on all cores", [jobs * start_s / real_cores()], 0)


@contextmanager
def _bed(jobs: int) -> Iterator[tuple[Matrix, Slurm, Workflow]]:
    with TemporaryDirectory() as cwd, TemporaryDirectory() as root:
        install_matrix(matrix := Matrix(Path(cwd)))
        with closing(matrix), closing(Slurm(matrix, Path(root), cpus=_CPUS)) as slurm:
            slurm.start()
            yield matrix, slurm, Workflow(matrix, slurm, jobs)


def _install_slurm_plugin(folder: Path) -> str:
    """For its own run only. Every Snakemake would import it, and pandas with it."""
    plugins = "snakemake-executor-plugin-slurm", "snakemake-executor-plugin-slurm-jobstep"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder
    subprocess.run([*pip, *plugins], check=True, capture_output=True)
    return str(folder)


def _under_policy(title: str, jobs: int, *, kills: bool) -> float:
    with _bed(jobs) as (matrix, slurm, workflow):
        campaign = Campaign(matrix, slurm)
        campaign("alloc", "add", "slurm", "--time", "1h", "--max-nodes", MAX_NODES)
        began = _start(workflow, *_MATRIX)
        if kills:
            wait_until(lambda: len(workflow.starts()) >= jobs // 3, _LIMIT_S, 0.25)
            wait_until(workflow.kill_node)
        seconds = _finish(title, workflow, began)
        tasks = campaign.json("tasks", 1)
        first, last = min(one["started"] for one in tasks), max(one["ended"] for one in tasks)
        report("  seconds before the first job", [first - began], 1)
        report("  seconds after the last", [began + seconds - last], 1)
        report("  seconds of one job", [one["seconds"] for one in tasks])
        busy_s = sum(one["seconds"] for one in tasks) / MAX_NODES
        report("  share of the time in which the cores ran jobs", [busy_s / seconds])
        return seconds


def _start(workflow: Workflow, *options: str) -> float:
    began = time.time()
    workflow.start(*options)
    return began


def _finish(title: str, workflow: Workflow, began: float) -> float:
    if workflow.process.wait(_LIMIT_S) or not workflow.is_complete():
        raise RuntimeError(workflow.said())
    seconds = time.time() - began
    print(f"  {title}")
    report("  seconds", [seconds], 0)
    print(f"    Slurm jobs: {len(workflow.ran())} ran, of {len(workflow.submitted())} submitted")
    return seconds


def _snakemake_start_s() -> float:
    before = sum(os.times()[2:4])
    subprocess.run(
        [sys.executable, "-m", "snakemake", "--version"], check=True, capture_output=True
    )
    return sum(os.times()[2:4]) - before
