import os
import subprocess

import pytest

from matrix.cluster.batch.submit.calls import script
from matrix.cluster.directory import Directory
from matrix.model.policies import Policy
from tests.deploy.beds import write_program

ODD = os.fsdecode(b'it\'s "$(touch x)" `a` %j\n#PBS -h\\ \xff')


@pytest.fixture
def directory(tmp_path):
    (tmp_path / ODD / "cluster/allocations").mkdir(parents=True)
    return Directory(tmp_path / ODD / "cluster")


def run(directory, /, system="pbs", **fields):
    """The exit status, and the log if there is one."""
    odd = directory.path.parent
    write_program(odd / "python", 'printf "%s|" "$PWD" "$LOADED" "$@"; echo oops >&2')
    fields = {"python": bytes(odd / "python"), "directory": bytes(odd), **fields}
    policy = Policy(name="p", token="t", system=system, time_s=60, max_nodes=1, **fields)
    (odd / "job").write_bytes(script(policy, directory, "a job"))
    variables = {"BASH_FUNC_module%%": "() { export LOADED=$2; }"}
    done = subprocess.run(["/bin/bash", odd / "job"], cwd=odd.parent, env=variables)
    log = directory.allocation_log("a job")
    return done.returncode, os.fsdecode(log.read_bytes()) if log.exists() else None


@pytest.mark.parametrize(("idle_s", "idle"), [(60, "60s"), (0, "0s"), (0.5, "0.5s")])
def test_odd_paths_arrive_whole_and_a_second_run_appends(directory, idle_s, idle):
    words = [str(directory.path.parent), "x y", "-P", "-m", "matrix", "work", "--dir"]
    words += [str(directory.path), "--idle", idle, "--batch-job", "a job", "oops\n"]
    for runs in (1, 2):
        result = run(directory, idle_s=idle_s, setup=b"module load 'x y' # note")
        assert result == (0, "|".join(words) * runs)


@pytest.mark.parametrize(
    ("setup", "status"),
    [(b"false", 1), (b"exit 7", 7), (b"set -e\n(exit 5)\ntrue", 5), (b"echo 'open", 2)],
)
def test_a_setup_that_fails_says_so_and_starts_nothing(directory, setup, status):
    found, log = run(directory, setup=setup)
    assert found == status
    assert log.endswith(f"matrix: --setup failed with status {status}.\n")
    assert "oops" not in log


def test_a_missing_python_is_not_blamed_on_the_setup(directory):
    status, log = run(directory, "slurm", setup=b"true", python=b"/no/python")
    assert status == 127
    assert "--setup" not in log


def test_a_job_whose_directory_is_gone_runs_in_the_clusters(directory):
    status, log = run(directory, directory=b"/gone")
    assert status == 0
    assert f"No such file or directory\n{directory.path}||-P" in log


def test_a_job_that_cannot_make_its_log_does_nothing(directory):
    directory.allocation_log("a job").parent.rmdir()
    assert run(directory, setup=b"exit 7") == (1, None)
