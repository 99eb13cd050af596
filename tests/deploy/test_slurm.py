"""Under a real Slurm of three nodes."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.conftest import until
from tests.deploy.beds import write_program
from tests.faults.support import kill, lines

pytestmark = pytest.mark.slow

TEMPLATE = Path(__file__).parents[2] / "deploy/matrix.sbatch"
TASK = """
trap 'kill $!; sleep 1 && echo >> saved; exit 0' TERM
started=$(flock starts sh -c "echo $1 $SLURMD_NODENAME >> starts; wc -l < starts")
until ((started <= 12)) || { flock -s gate true & wait $!; }; do :; done
echo done $1
"""


def test_a_cancelled_job_is_finished_by_another_on_other_nodes(matrix, slurm, gate):
    # The first twelve to start finish, and the next three occupy the three cores.
    write_program(matrix.cwd / "task", TASK)
    (matrix.cwd / "commands.txt").write_text("".join(f"./task {n}\n" for n in range(20)))
    run = "matrix run --file commands.txt --resume"
    spanning = "matrix run --nodes 2 'echo $MATRIX_RANK $SLURMD_NODENAME >> ranks'"
    first = slurm.submit(f"{spanning}\nexec {run}", "--nodelist=a,b", "-N2", "--exclusive", "-t10")
    until(lambda: len(lines(matrix.cwd / "starts")) == 15, "every core to run a task")
    until(lambda: matrix.json("status", 2, **slurm.options)[0]["succeeded"] == 12, "the results")
    assert {line.split()[1] for line in lines(matrix.cwd / "starts")} == {"a", "b"}
    assert sorted(line.split()[1] for line in lines(matrix.cwd / "ranks")) == ["a", "b"]
    nodes = matrix.json("nodes", **slurm.options)
    assert [(n["cores"], n["memory_bytes"] >> 20) for n in nodes] == [(2, 600), (1, 300)]

    status, said = slurm.finish(slurm.submit("matrix down", "--nodelist=c"))
    assert (status, f"in use by Slurm job {first}" in said) == (3, True)

    slurm.run(f"scancel {first}")
    _, said = slurm.finish(first)
    assert "tasks remain" in said
    assert len(lines(matrix.cwd / "saved")) >= 3
    assert not slurm.processes("matrix.")
    [job] = matrix.json("status", 2)
    assert (job["succeeded"], job["ready"]) == (12, 8)
    interrupted = {int(line.split()[0]) for line in lines(matrix.cwd / "starts")[12:15]}

    gate.open()
    status, said = slurm.finish(slurm.submit(run, "--nodelist=b,c", "-N2"))
    assert status == 0, said
    assert "12 already done, 8 to run" in said
    starts = Counter(int(line.split()[0]) for line in lines(matrix.cwd / "starts"))
    assert starts == {n: 1 + (n in interrupted) for n in range(20)}
    assert matrix("logs", 3).stdout.splitlines() == [f"done {n}" for n in range(20)]


def test_tasks_start_steps_of_their_own_and_an_executor_takes_every_node(matrix, slurm):
    (matrix.cwd / "program.py").write_text(
        "import matrix\n"
        "with matrix.Executor() as pool:\n"
        "    each = pool.options(nodes=3).shell('printenv SLURMD_NODENAME', text=True)\n"
        "    print('on', *sorted(each.result().stdout.split()))"
    )
    script = f"""set -e
        {sys.executable} program.py
        matrix up --margin 2m
        matrix run 'env > seen; srun -N3 -n3 printenv SLURMD_NODENAME | sort | xargs echo step'
        matrix down"""
    status, said = slurm.finish(slurm.submit(script, "-N3", "-n4", "-t10"))
    assert status == 0, said
    assert {"on a b c", "step a b c"} <= set(said.splitlines())
    assert "up: 3 nodes, 4 cores, for 7m" in said
    seen = dict(line.partition("=")[::2] for line in lines(matrix.cwd / "seen"))
    assert [seen[f"SLURM_{x}"] for x in ("NTASKS", "PROCID", "JOB_NUM_NODES")] == ["1", "0", "3"]
    assert not [name for name in seen if name.startswith(("SLURM_STEP", "SLURM_CPU_BIND"))]


@pytest.mark.parametrize("loss", ["daemon", "host"])
def test_one_step_has_every_daemon_and_outlives_one_of_them(matrix, slurm, gate, loss):
    matrix.env["MATRIX_DIR"] = str(matrix.cwd / "it's 100%j $odd")
    task = "echo >> starts; flock -s gate true; echo done {}"
    script = f"""set -e
        matrix up --lease 3s
        squeue -h --steps -o 'step %j %N'
        matrix run --array 1-4 '{task}'
        matrix nodes
        matrix down"""
    job = slurm.submit(script, "-N3", "--exclusive", "--mem=0", "--no-kill")
    until(lambda: len(lines(matrix.cwd / "starts")) == 4, "every core to run a task")
    if loss == "daemon":
        kill(*slurm.processes("files b"))
    else:
        slurm.run("scontrol update nodename=b state=down reason=test")
    until(lambda: not slurm.processes("files b"), "the end of b's daemon")
    gate.open()
    status, said = slurm.finish(job)
    assert status == 0, said
    assert [line for line in said.splitlines() if "step matrix" in line] == ["step matrix a,b,c"]
    assert {f"done {n}" for n in range(1, 5)} <= set(said.splitlines())
    assert "lost" in said.split()


def test_a_daemon_that_cannot_start_ends_the_step_and_is_named(matrix, slurm):
    (matrix.cwd / "broken").mkdir()
    (matrix.cwd / "broken/sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('SLURMD_NODENAME') == 'c':\n"
        "    os.write(2, b'libuv is missing\\n')\n"
        "    os._exit(1)"
    )
    status, said = slurm.finish(slurm.submit("PYTHONPATH=$PWD/broken matrix up", "-N3"))
    assert status == 3, said
    assert "node n2 on c did not start:" in said
    assert "libuv is missing" in said


@pytest.mark.parametrize("mpirun", ["mpirun.openmpi --allow-run-as-root", "mpirun.mpich"])
def test_a_task_may_call_mpirun(slurm, mpirun):
    if not shutil.which(mpirun.split()[0]):
        pytest.skip(f"{mpirun.split()[0]} is not installed")
    script = f"matrix run '{mpirun} -n 2 echo alone' && matrix run --ranks 2 {mpirun} echo together"
    status, said = slurm.finish(slurm.submit(script, "--nodelist=b,c", "-N2"))
    assert status == 0, said
    assert (said.split().count("alone"), said.split().count("together")) == (2, 2)


def test_the_template_resubmits_itself_when_time_runs_out_but_not_when_cancelled(
    matrix, slurm, gate
):
    # Of an allocation's 45 usable seconds, the first task leaves too few for the second.
    (matrix.cwd / "commands.txt").write_text("sleep 15\necho >> starts; flock -s gate true\n")
    script = TEMPLATE.read_text().replace("--time=1:00:00", "--time=1")
    script = script.replace("--nodes=2", "--nodelist=b").replace("run --", "run --timeout 30s --")
    first = int(slurm.submit(script))
    status, said = slurm.finish(first)
    assert status == 4, said
    assert "1 task left, and none would finish" in said
    until(lambda: lines(matrix.cwd / "starts"), "the second round")
    slurm.run(f"scancel {first + 1}")
    _, said = slurm.finish(first + 1)
    assert "1 already done, 1 to run" in said
    assert "tasks remain" in said
    assert not slurm.run("squeue -h")


def test_a_heterogeneous_job_gives_its_first_component_and_says_so(matrix, slurm):
    script = "matrix run --nodes 2 srun printenv SLURMD_NODENAME"
    job = slurm.submit(script, "-N2", "--nodelist=b,c", ":", "--nodelist=a")
    status, said = slurm.finish(job)
    assert status == 0, said
    assert sorted(line for line in said.splitlines() if len(line) == 1) == ["b", "c"]
    assert "only its first component" in said


def test_a_job_has_its_own_memory_and_not_that_of_the_job_that_submitted_it(matrix, slurm):
    matrix.env["SLURM_MEM_PER_NODE"] = "2000"
    script = "matrix up; matrix run srun echo step; matrix down"
    status, said = slurm.finish(slurm.submit(script, "--nodelist=b", "--mem-per-cpu=100"))
    assert (status, said.split().count("step")) == (0, 1), said
    assert [node["memory_bytes"] for node in matrix.json("nodes")] == [100 << 20]


def test_a_failure_is_blamed_on_the_node_as_slurm_names_it(matrix, slurm):
    status, said = slurm.finish(slurm.submit("matrix run false", "--nodelist=c"))
    assert status == 1
    assert "n0 (c)" in said
    assert [(task["nodes"], task["hosts"]) for task in matrix.json("tasks", 1)] == [(["n0"], ["c"])]
