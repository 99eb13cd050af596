"""Tasks that call srun, under a real Slurm whose nodes a, b and c have 2, 1 and 1 CPUs."""

import os
import shutil
import sys
from collections import Counter

import pytest

from tests.conftest import until
from tests.deploy.beds import write_program
from tests.faults.support import kill, lines

pytestmark = pytest.mark.slow

WHOLE = ("-N3", "-n4")
UP = "set -e; matrix up --lease 3s; trap 'matrix down' EXIT\n"


@pytest.fixture
def where(matrix):
    """`./where NAME` notes where it runs."""
    line = 'echo "${SLURM_PROCID-}/${SLURM_NTASKS-} $SLURMD_NODENAME" >> "$1"'
    write_program(matrix.cwd / "where", line)
    return lambda name: sorted(lines(matrix.cwd / name))


def test_srun_starts_the_tasks_ranks_on_the_tasks_nodes(matrix, slurm, where):
    srun = shutil.which("srun")
    slurm.output(
        f"""{UP}
        matrix run --ranks 3 srun ./where plain
        matrix run --ranks 3 'cd . && {srun} ./where path'
        matrix run --ranks 3 srun -n 3 --export=NONE --cpu-bind=cores ./where options
        matrix run --nodes 2 srun ./where nodes
        matrix run --cpus 2 srun -n2 ./where cores
        matrix run --ranks 3 'srun --jobid $SLURM_JOB_ID -w $SLURM_NODELIST ./where named'
        matrix run --ranks 3 'srun -N1 -n1 ./where each'
        SLURM_MPI_TYPE=pmi2 matrix run --ranks 2 srun printenv PMI_SIZE > size""",
        *WHOLE,
    )
    for job, name in enumerate(["plain", "path", "options"], 1):
        [task] = matrix.json("tasks", job)
        assert where(name) == ["0/3 a", "1/3 a", f"2/3 {task['hosts'][1]}"]
    assert where("nodes") == [
        f"{n}/2 {h}" for n, h in enumerate(matrix.json("tasks", 4)[0]["hosts"])
    ]
    assert [line[:3] for line in where("named")] == ["0/3", "1/3", "2/3"]
    assert where("each")[:2] == ["0/1 a"] * 2 != where("each")
    assert where("cores") == ["0/2 a", "1/2 a"]
    assert lines(matrix.cwd / "size") == ["2", "2"]


def test_each_step_runs_on_its_tasks_node_and_cores(matrix, slurm):
    place = "echo $SLURMD_NODENAME $(grep Cpus_allowed_list /proc/self/status)"
    write_program(matrix.cwd / "place", place)
    wait = "echo >> starts; until (($(wc -l < starts) == 4)); do sleep 0.02; done"
    task = f"{wait}; ./place > task{{}}; srun --exclusive -N1 -n1 ./place > step{{}}"
    slurm.output(f"matrix run --array 1-4 '{task}'", *WHOLE)
    tasks, steps = (
        [lines(matrix.cwd / f"{x}{n}")[0] for n in range(1, 5)] for x in ("task", "step")
    )
    assert steps == tasks
    assert Counter(line.split()[0] for line in steps) == {"a": 2, "b": 1, "c": 1}
    if len(os.sched_getaffinity(0)) == 2:  # Only then is a the whole machine, and pins its tasks.
        assert len(set(steps)) == 4


def test_steps_that_run_together_spread_over_their_tasks_nodes(matrix, slurm, where):
    step = "srun -N1 -n1 bash -c './where seen; until (($(wc -l < seen) == 2)); do sleep .02; done'"
    write_program(matrix.cwd / "script", f"{step} & {step} & wait")
    slurm.output("matrix run --nodes 2 --launch once ./script", "-N2", "--nodelist=b,c")
    assert where("seen") == ["0/1 b", "0/1 c"]


def test_a_step_that_is_larger_than_its_task_runs_as_in_the_batch_script(matrix, slurm, where):
    said = slurm.output(
        f"""{UP}
        matrix run srun -N3 ./where nodes
        matrix run srun -N1 -n1 --nodelist=c ./where named
        matrix run --ranks 3 --launch once 'sbatch --wrap "env > job" -o /dev/null'""",
        *WHOLE,
    )
    assert where("nodes") == ["0/4 a", "1/4 a", "2/4 b", "3/4 c"]
    assert where("named") == ["0/1 c"]
    assert said.count("srun asks for more than this task's 1 core") == 1
    until(lambda: not slurm.run("squeue -h"), "the job that the task submitted")
    seen = dict(line.partition("=")[::2] for line in lines(matrix.cwd / "job"))
    assert seen["SLURM_JOB_NUM_NODES"] == "1"
    assert not seen.keys() & {"SLURM_TASK_PROLOG", "HYDRA_HOST_FILE", "MASTER_ADDR"}


@pytest.mark.parametrize(
    ("options", "srun", "advice"),
    [
        ("", "srun", "add --launch once"),
        ("", shutil.which("srun"), "task-prolog failed"),
        ("--launch once", "srun --gres=gpu:1", "outside this task's 3 cores and 0 GPUs"),
    ],
)
def test_srun_does_not_start_another_number_of_ranks_than_the_tasks(
    matrix, slurm, options, srun, advice
):
    write_program(matrix.cwd / "script", f"{srun} true")
    status, said = slurm.finish(slurm.submit(f"matrix run --ranks 3 {options} ./script", *WHOLE))
    assert status == 1
    assert advice in said


def test_a_users_own_task_prolog_still_runs(matrix, slurm):
    write_program(matrix.cwd / "prolog", "echo export FROM=prolog")
    script = "SLURM_TASK_PROLOG=$PWD/prolog matrix run srun printenv FROM"
    assert "prolog" in slurm.output(script).splitlines()


def test_ranks_and_functions_see_a_consistent_set_of_variables(matrix, slurm):
    names = ("PROCID", "NTASKS", "LOCALID", "NODEID", "NNODES", "TASKS_PER_NODE")
    write_program(matrix.cwd / "show", "echo " + " ".join(f"$SLURM_{name}" for name in names))
    (matrix.cwd / "program.py").write_text(
        "import matrix, subprocess\n"
        "with matrix.Executor() as pool:\n"
        "    command = ['srun', 'printenv', 'SLURM_NTASKS']\n"
        "    print(pool.submit(subprocess.check_output, command).result().decode(), end='')"
    )
    script = f"{UP} matrix run --ranks 3 ./show > ranks; {sys.executable} program.py > function"
    slurm.output(script, *WHOLE)
    assert sorted(lines(matrix.cwd / "ranks")) == [
        "0 3 0 0 2 2,1",
        "1 3 1 0 2 2,1",
        "2 3 0 1 2 2,1",
    ]
    assert lines(matrix.cwd / "function") == ["1"]


@pytest.mark.parametrize("end", ["cancel", "srun", "daemon"])
def test_the_ranks_of_a_step_end_with_their_task(matrix, slurm, end):
    write_program(matrix.cwd / "rank", "echo >> starts; exec -a long-rank sleep 600")
    script = f"""{UP}
        matrix submit --nodes 2 srun ./rank
        until [[ -e done ]]; do sleep 0.05; done"""
    job = slurm.submit(script, "-N2", "--nodelist=b,c", "--no-kill")
    until(lambda: len(slurm.processes("long-rank")) == 2, "both ranks")
    if end == "cancel":
        matrix("cancel", 1, **slurm.options)
    elif end == "srun":
        kill(*slurm.processes("srun ./rank"))
        matrix("wait", 1, status=1, **slurm.options)
    else:
        kill(*slurm.processes("matrix.daemon"))
        until(lambda: not slurm.processes("long-rank"), "the end of the ranks")
    assert not slurm.processes("long-rank")
    slurm.run(f"scancel {job}")


def test_the_ranks_of_a_step_count_against_their_tasks_memory(matrix, slurm):
    greedy = f"{sys.executable} -c 'import time; x = b\"x\" * (200 << 20); time.sleep(600)'"
    status, _ = slurm.finish(slurm.submit(f"matrix run --mem 100M srun {greedy}", "--nodelist=b"))
    assert (status, matrix.json("tasks", 1)[0]["reason"]) == (1, "memory")
