"""Under a real Slurm of three nodes, each with four GPUs that are only device files."""

import re

import pytest

from matrix.formats.hosts import expand
from matrix.formats.number_lists import expand_numbers
from tests.conftest import until
from tests.deploy.beds import write_program
from tests.faults.support import lines

pytestmark = pytest.mark.slow

# The first tasks wait until every GPU has one. Two on one device would fail to lock it.
TASK = """
exec 9> "lock-$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES"
flock --nonblock 9 || exit
echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >> used
until (($(wc -l < used) >= $1)); do sleep 0.02; done
"""


@pytest.fixture
def slurm(start_slurm):
    """Another job has the first GPU of node a."""
    bed = start_slurm(cpus=(8, 8, 8), gpus=(4, 4, 4))
    bed.run("sbatch --nodelist=a --gres=gpu:1 --mem=1 --output=/dev/null --wrap 'sleep 600'")
    until(lambda: bed.run("squeue -h -t running"), "the other job")
    return bed


def given(details):
    allotted = re.findall(r"Nodes=(\S+) CPU_IDs.*IDX:([\d,-]+)", details)
    return {
        f"{n} {gpu}"
        for nodes, ids in allotted
        for n in expand(nodes)
        for gpu in expand_numbers(ids)
    }


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("-N1 -w a --gres=gpu:2", 2),
        ("-N2 -w a,b --gres=gpu:3", 6),
        ("-N1 -w a --gpus=3", 3),
        ("-N2 -w b,c --gpus=8", 8),
        ("-N2 -w a,b --gpus=5", 5),
        ("-N1 -w a --gpus-per-node=2", 2),
        ("-N3 --gpus-per-node=3", 9),
        ("-N1 -w a -n3 --gpus-per-task=1", 3),
        ("-N2 -w b,c --ntasks-per-node=4 --gpus-per-task=1", 8),
        ("-N2 -w a,b -n3 --gpus-per-task=2", 6),
        ("-N1 -w a -n4 --ntasks-per-gpu=2", 2),
        ("-N2 -w a,b -n8 --ntasks-per-gpu=2", 4),
        ("-N2 -w b,c --exclusive", 8),
        ("-N2 -w b,c --exclusive --gres=gpu:1", 8),
    ],
)
def test_tasks_have_exactly_the_jobs_gpus_and_never_share_one(matrix, slurm, options, gpus):
    write_program(matrix.cwd / "task", TASK)
    script = f"""set -e
        scontrol --details show job $SLURM_JOB_ID > details
        matrix up --cores 6
        matrix run --gpus 1 --array 1-{3 * gpus} --timeout 60s ./task {gpus}
        matrix down"""
    said = slurm.output(script, "--mem=100", *options.split())
    assert f" {gpus} GPUs" in said
    assert set(lines(matrix.cwd / "used")) == given((matrix.cwd / "details").read_text())
    assert len(set(lines(matrix.cwd / "used"))) == gpus


def test_the_ranks_of_srun_have_their_tasks_gpus(matrix, slurm):
    # Each node's first GPU is taken by a task, so the next task has other ones than Slurm's choice.
    show = "sh -c 'echo $0 $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >> seen'"
    script = f"""set -e
        matrix up --cores 3
        matrix submit --ranks 2 --ranks-per-node 1 --gpus 1 'echo >> taken; sleep 600'
        until (($(cat taken | wc -l) == 2)); do sleep 0.02; done
        matrix run --ranks 3 --ranks-per-node 2 --gpus 2 srun {show} all
        matrix run --ranks 4 --ranks-per-node 2 --gpus 2 srun --gpus-per-task=1 {show} each
        matrix down"""
    slurm.output(script, "-N2", "--nodelist=a,b", "--gpus=7")
    seen = sorted(lines(matrix.cwd / "seen"))
    assert (len(seen), set(seen[:3])) == (7, {"all a 2,3", "all b 1,2"})
    assert seen[3:] == ["each a 2", "each a 3", "each b 1", "each b 2"]


def test_gpus_that_the_daemons_cannot_see_are_named(matrix, slurm):
    hide = "import os\nif os.environ.get('SLURMD_NODENAME') == 'c':\n"
    hide += "    os.environ['CUDA_VISIBLE_DEVICES'] = '0'"
    (matrix.cwd / "sitecustomize.py").write_text(hide)
    said = slurm.output("PYTHONPATH=$PWD matrix run true", "-N2", "--nodelist=b,c", "--gres=gpu:2")
    assert "only some of the allocation's GPUs: 1 of 2 on c" in said


@pytest.mark.parametrize("option", ["--gres=gpu:1", "--gpus-per-task=1"])
def test_steps_that_run_together_in_a_task_get_different_gpus(matrix, slurm, option):
    write_program(matrix.cwd / "task", TASK)
    step = f"srun --exclusive -n1 -c1 {option} ./task 2"
    slurm.output(f"matrix run --cpus 2 --gpus 2 '{step} & {step} && wait $!'", "-wa", "-n2", "-G2")
    assert sorted(lines(matrix.cwd / "used")) == ["a 1", "a 2"]


def test_a_job_may_have_nodes_with_gpus_and_nodes_without(matrix, start_slurm):
    slurm = start_slurm(gpus=(0, 2, 0))
    said = slurm.output("matrix run --nodes 3 srun printenv SLURMD_NODENAME", "-N3", "--exclusive")
    assert {"a", "b", "c"} <= set(said.splitlines())
    # Slurm 22.05 gives them to no step.
    gpus = 0 if "slurm-wlm 22." in slurm.run("srun --version") else 2
    assert [node["gpus"] for node in matrix.json("nodes")] == [0, gpus, 0]
    assert ("only some of the allocation's GPUs: 0 of 2 on b" in said) == (gpus == 0)


def test_steps_and_scripts_have_their_tasks_share(matrix, slurm):
    show = "sh -c 'echo $0 $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $MATRIX_GPU_SHARE >> seen'"
    write_program(matrix.cwd / "job.sh", f"#SBATCH --gres=gpu:1\nsrun {show} script")
    script = f"""set -e
        matrix up --cores 3
        matrix submit --ranks 2 --ranks-per-node 1 --gpus 0.75 'echo >> taken; sleep 600'
        until (($(cat taken | wc -l) == 2)); do sleep 0.02; done
        matrix run --ranks 2 --ranks-per-node 1 --gpus 0.25 srun {show} beside
        matrix run --ranks 2 --ranks-per-node 1 --gpus 0.5 --script job.sh
        matrix down"""
    slurm.output(script, "-N2", "--nodelist=a,b", "--gres=gpu:2")
    assert sorted(lines(matrix.cwd / "seen")) == [
        *("beside a 1 0.25", "beside b 0 0.25", "script a 2 0.5", "script b 1 0.5")
    ]
