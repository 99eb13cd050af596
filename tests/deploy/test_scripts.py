"""Batch scripts write the same files under a real sbatch and under --script, in Slurm or not."""

import re
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests import mpis
from tests.conftest import Matrix, until
from tests.deploy.beds import Slurm, install_matrix, require, require_two_cores, write_program

pytestmark = pytest.mark.slow

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.sh"))
ARGUMENTS = shlex.join(["samples.txt", "{} $HOME 'two words'", ""])
PILOT = ("-N2", "-n4", "--gpus-per-node=2", "--mem=1500", "--array=77", "-o", "pilot.out")

# Each variable is shown, unless it is listed here. Of those that name a place, only the name is.
OF_THE_SITE = (
    "CLUSTER_NAME|CONF|JOB_PARTITION|WORKING_CLUSTER|NODE_ALIASES|TOPOLOGY_.*|PRIO_PROCESS"
)
OF_SRUN = (
    "STEP.*|SRUN_.*|LAUNCH_.*|CPU_BIND.*|DISTRIBUTION|UMASK|GTIDS|.*_PACK_GROUP_0|.*_HET_GROUP_0"
    "|OVERLAP|OVERCOMMIT|KILL_BAD_EXIT|OPEN_MODE|EXPORT_ENV|GET_USER_ENV|TASK_PID|MATRIX_.*"
)
OF_THE_PLACE = "JOB_?ID|ARRAY_JOB_ID|(JOB_)?NODELIST|SUBMIT_DIR|JOB_GPUS"
VARIABLES = f"""
env | grep ^SLURM_ | grep -Ev '^SLURM_({OF_THE_SITE}|{OF_SRUN})=|^SLURM_MEM_PER_CPU=300$' |
    sed -E 's/^(SLURM_({OF_THE_PLACE}))=.+/\\1/' | sort
"""


def each_script(way, command):
    """Shell code that gives each script to the command, in a directory of its own."""
    return "".join(f"(cd {way}-{one.stem} && {command} job.sh {ARGUMENTS})\n" for one in SCRIPTS)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A directory in which each script has run in each way."""
    require("slurmctld", "slurmd", "sbatch")
    require_two_cores()
    with closing(Matrix(tmp_path_factory.mktemp("scripts"))) as matrix:
        install_matrix(matrix)
        matrix.env |= {**mpis.SETTINGS, "MATRIX_DIR": str(matrix.dir)}
        # One script is a login shell, whose output must not depend on the user's profile.
        matrix.env["HOME"] = str(matrix.cwd)
        # Open MPI's shared memory cannot tell apart the nodes of one machine.
        matrix.env["OMPI_MCA_btl"] = "self,tcp"
        Path(mpis.build("openmpi4", matrix.cwd)).rename(matrix.cwd / "allreduce")
        write_program(matrix.cwd / "variables", VARIABLES)
        (matrix.cwd / "scratch").mkdir()
        for way in ("sbatch", "allocation", "laptop"):
            for script in SCRIPTS:
                (here := matrix.cwd / f"{way}-{script.stem}").joinpath("logs").mkdir(parents=True)
                shutil.copyfile(script, here / "job.sh")
                (here / "samples.txt").write_text("a b\nc\nd e f\n")
                (here / "logs/scratch.2.log").write_text("an earlier run\n")
        root = tmp_path_factory.mktemp("slurm")
        with closing(Slurm(matrix, root, cpus=(2, 2, 1), gpus=(2, 2, 0))) as slurm:
            slurm.start()
            # srun returns before the controller has heard that its step is over. A next step that
            # may not overlap it would sometimes wait, and say so in the script's output.
            slurm.run(each_script("sbatch", "SLURM_OVERLAP=1 sbatch"))
            until(lambda: not slurm.run("squeue -h"), "the end of the arrays")
            within = "set -e; trap 'matrix down' EXIT; matrix up {}\n{}".format
            slurm.submit(within("", each_script("allocation", "matrix run --script")), *PILOT)
            until(lambda: not slurm.run("squeue -h"), "the end of the allocation")
            assert (said := (matrix.cwd / "pilot.out").read_text()).count("succeeded") == 5, said
            nodes = "--local-nodes 2 --cores 2 --gpus 2"
            slurm.run(within(nodes, each_script("laptop", "matrix run --script")))
        yield matrix.cwd


def files_in(directory):
    """With the array's id, as the name of some output file has it, replaced."""
    files = {
        str(path.relative_to(directory)): path.read_text()
        for path in directory.rglob("*")
        if path.is_file()
    }
    for job in set(re.findall(r"[-_]([0-9]+)_[0-9]+\.out", " ".join(files))):
        files = {
            re.sub(rf"(?<=[-_]){job}(?=_)", "ID", name): text.replace(f"of {job} reads", "of ID")
            for name, text in files.items()
        }
    return files


@pytest.mark.parametrize("way", ["allocation", "laptop"])
@pytest.mark.parametrize("script", [one.stem for one in SCRIPTS])
def test_a_script_writes_the_files_that_it_does_under_sbatch(runs, script, way):
    expected = files_in(runs / f"sbatch-{script}")
    assert sum("SLURM_ARRAY_TASK_ID=" in text for text in expected.values()) >= 2
    assert files_in(runs / f"{way}-{script}") == expected


def test_a_made_up_id_reaches_neither_the_allocation_nor_a_nested_cluster(matrix, slurm):
    (matrix.cwd / "job.sh").write_text(
        f"""#!/bin/bash
        {shutil.which("scancel")} $SLURM_JOB_ID $SLURM_ARRAY_JOB_ID
        scontrol show job $SLURM_JOB_ID || echo unknown
        matrix run --dir inner --quiet true && matrix run true 2> /dev/null && echo nested
        srun echo step
        sbatch -o later.out --wrap 'srun printenv SLURM_STEP_ID'
        scancel $SLURM_JOB_ID
        echo survived"""
    )
    said = slurm.output("matrix run --array 1 --stdout out --script job.sh; echo $?", "-N1", "-n2")
    assert "1 cancelled" in said and said.endswith("1\n")
    written = (matrix.cwd / "out").read_text().splitlines()
    assert written[1:4] == ["unknown", "nested", "step"] and "survived" not in written
    until(lambda: not slurm.run("squeue -h"), "the job that the script submitted")
    assert (matrix.cwd / "later.out").read_text() == "0\n"
