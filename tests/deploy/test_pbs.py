"""Under stand-ins for PBS, which do what its manual says. They also serve to end allocations."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from tests.conftest import PATIENCE_S, until
from tests.deploy.beds import install_matrix, require_two_cores, write_program
from tests.faults.support import daemons, lines

TEMPLATE = Path(__file__).parents[2] / "deploy/matrix.pbs"
UP = ("up", "--listen", "127.0.0.1")
RUN = ("run", "--local-nodes", 1, "--cores", 1)
SAVES_ON_TERM = (
    "trap 'echo >> saved; exit 0' TERM; echo >> starts; until flock -s gate true; do :; done"
)
# The program gets no input, and little of the caller's environment.
PBSDSH = """
[[ $1 == -n && $3 == -- ]] || exit 1
exec env -i PBS_JOBID=$PBS_JOBID PBS_VNODENUM=$2 "${@:4}" < /dev/null
"""


@pytest.fixture
def pbs(matrix):
    def enter(*, used_s=0):
        """A job of an hour, of which the margin takes a minute."""
        os.utime(file, (time.time() - used_s,) * 2)

    install_matrix(matrix)
    write_program(matrix.cwd / "bin/pbsdsh", PBSDSH)
    write_program(matrix.cwd / "bin/qstat", "echo '    Resource_List.walltime = 01:00:00'")
    file = matrix.cwd / "nodefile"
    file.write_text("a\na\nb\n")
    matrix.env |= {"PBS_JOBID": "1.server", "PBS_NODEFILE": str(file), "NCPUS": "1"}
    return enter


@pytest.mark.slow
def test_each_host_of_the_node_file_gets_a_node_that_other_jobs_may_not_stop(matrix, pbs):
    require_two_cores()
    assert "up: 2 nodes, 3 cores, for 58m" in matrix(*UP).stderr
    seen = matrix("run", "--nodes", 2, "printenv", "PBS_VNODENUM").stdout
    assert sorted(seen.split()) == ["0", "2"]
    assert "--restartable" in matrix("run", "--timeout", "59m", "true", status=2).stderr
    another = matrix.env | {"PBS_JOBID": "2.server"}
    assert "in use by PBS job 1.server" in matrix("down", env=another, status=3).stderr
    assert len(matrix.json("status", env=another)) == 1
    matrix("down")


def test_a_daemon_that_pbs_cannot_start_shows_its_stderr(matrix, pbs):
    write_program(matrix.cwd / "broken/uvloop.py", "raise SystemExit('libuv is missing')")
    broken = matrix.env | {"PYTHONPATH": str(matrix.cwd / "broken")}
    assert "libuv is missing" in matrix(*UP, env=broken, status=3).stderr


def test_a_host_that_does_not_see_the_directory_says_so(matrix, pbs):
    write_program(matrix.cwd / "bin/pbsdsh", 'set -- "${@/1 files b/404 files b}"' + PBSDSH)
    said = matrix(*UP, status=3).stderr
    assert "node n1 on b did not start" in said
    assert "--dir on a shared file system" in said


@pytest.mark.slow
def test_sigterm_to_run_leaves_the_job_to_the_next_allocation(matrix, pbs, gate):
    client = matrix.start(*RUN, SAVES_ON_TERM)
    until(lambda: lines(matrix.cwd / "starts"))
    client.terminate()
    assert "tasks remain" in client.communicate(timeout=PATIENCE_S)[1]
    assert client.returncode == 4
    assert lines(matrix.cwd / "saved")
    assert matrix.json("wait", 1, status=4) == []
    assert [task["state"] for task in matrix.json("tasks", 1)] == ["ready"]


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("SIGTERM", 4), ("down", 3)])
def test_a_cluster_that_is_cut_off_is_told_from_one_that_is_stopped(matrix, gate, how, status):
    client = matrix.start(*RUN, ":::", "false", SAVES_ON_TERM)
    until(lambda: lines(matrix.cwd / "starts"))
    if how == "down":
        matrix("down")
    else:
        daemons(matrix)["n0"].terminate()
    assert client.wait(PATIENCE_S) == status


def test_no_cluster_starts_within_the_margin(matrix, pbs):
    pbs(used_s=3550)
    assert "about to end" in matrix(*RUN, "true", status=4).stderr


@pytest.mark.slow
def test_the_end_interrupts_tasks_at_no_cost_and_starts_none_that_would_not_finish(
    matrix, pbs, gate
):
    pbs(used_s=3540 - 20)
    matrix(*UP)
    matrix("submit", "--retries", 1, "--restartable", "--timeout", "2h", SAVES_ON_TERM)
    too_long = matrix("run", "--timeout", "1m", "touch started", status=4)
    assert "none would finish" in too_long.stderr
    matrix("wait", 1, status=4)
    assert len(lines(matrix.cwd / "saved")) == 1
    assert not (matrix.cwd / "started").exists()
    assert [job["ready"] for job in matrix.json("status")] == [1, 1]

    gate.open()
    pbs()
    matrix.env["PBS_JOBID"] = "2.server"
    matrix(*UP)
    matrix("wait", 1)
    matrix("wait", 2)
    matrix("down")


@pytest.mark.parametrize(
    ("run", "round", "submitted"),
    [
        ("exit 4", "", ["2 -V -W depend=afterany:1.server"]),
        ("exit 4", "20", []),
        ("exit 1", "", []),
        ("kill $PPID; exit 4", "", []),
    ],
)
def test_the_template_resubmits_itself_only_for_time_and_not_for_ever(
    matrix, pbs, run, round, submitted
):
    write_program(matrix.cwd / "bin/matrix", run)
    write_program(matrix.cwd / "bin/qsub", "echo $MATRIX_ROUND ${@:1:3}")
    variables = matrix.env | {"PBS_O_WORKDIR": str(matrix.cwd), "MATRIX_ROUND": round}
    done = subprocess.run(["bash", TEMPLATE], env=variables, capture_output=True, text=True)
    assert (done.stdout.splitlines(), done.returncode) == (submitted, int(run[-1]))
