"""The batch script of docs/tutorial.md, run as it stands under a real Slurm."""

import re
import sys

import pytest

from tests.cli import tutorial

pytestmark = pytest.mark.slow


def comparable(output):
    """Without the lines of progress, and the figures that depend on how fast the tasks started."""
    output = re.sub(r"(?m)^matrix: job \d+: \d+/\d+ done.*\n| in \S+s$", "", output)
    return re.sub(r"\d+", "N", output).split()


def test_the_script_runs_out_of_time_and_finishes_when_submitted_again(matrix, slurm):
    tutorial.save_scripts(matrix.cwd)
    for typed, shown in tutorial.examples(tutorial.LAPTOP):
        if not shown:  # It makes input files.
            slurm.run(typed)
    (matrix.cwd / "job.sh").write_text(re.search(r"```sh\n(.*?)```", tutorial.SLURM, re.DOTALL)[1])
    (matrix.cwd / "venv").symlink_to(sys.prefix)
    matrix.env["HOME"] = str(matrix.cwd)

    statuses = []
    for typed, shown in tutorial.examples(tutorial.SLURM):
        said = slurm.run(f"{typed} 2>&1")
        assert comparable(said) == comparable(shown), typed
        if typed.startswith("sbatch"):
            statuses.append(slurm.finish(said.split()[-1])[0])
    assert statuses == [4, 0]
    means = [(matrix.cwd / f"results/s{n}.txt").read_text() for n in range(1, 37)]
    assert means == [f"data/run{n}.txt {n * 50}.5\n" for n in range(1, 37)]
