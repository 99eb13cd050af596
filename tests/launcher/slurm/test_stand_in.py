"""The srun of a cluster without Slurm. tests/cli/test_script.py has it in real tasks."""

import os
import subprocess
import sys

from matrix.launcher.slurm.variables import SCRIPT_WRAPPERS

ELEMENT = {
    "MATRIX_PYTHON": sys.executable,
    "MATRIX_PYTHON_LIBRARIES": os.environ.get("LD_LIBRARY_PATH", ""),
    "SLURM_MATRIX_PATH": ":".join(sys.path),
    "SLURM_MATRIX_ELEMENT": "7",
    "SLURM_MATRIX_RANK_SIZE": "1 0",
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "here",
    "SLURM_JOB_CPUS_PER_NODE": "1",
}


def test_an_error_that_concerns_no_file_is_told_in_one_line():
    command = ["bash", "-c", '"$0"/srun true >&-', SCRIPT_WRAPPERS]
    variables = {"PATH": os.environ["PATH"], **ELEMENT}
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (2, "matrix: srun: Bad file descriptor\n")
