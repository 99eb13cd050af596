"""The batch scripts of the README and of docs/deploy.md, run as they stand under a real Slurm."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests import mpis
from tests.deploy.beds import write_program
from tests.mpis import TOOLS, installed

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def scripts(heading):
    section = (ROOT / "docs/deploy.md").read_text().split(f"\n### {heading}\n")[1].split("\n##")[0]
    return re.findall(r"```sh\n#!/bin/bash\n(.*?)```", section, re.DOTALL)


def results(said):
    return sorted(line.removeprefix("=> ") for line in said.splitlines() if line.startswith("=> "))


def test_the_readmes_batch_script(matrix, start_slurm):
    slurm = start_slurm(cpus=(4, 4, 4))
    script = re.search(
        r"In a batch script.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    )
    (matrix.cwd / "commands.txt").write_text("echo '=> a'\necho '=> b'\n")
    (matrix.cwd / "pipeline.toml").write_text('[[task]]\nname = "c"\ncommand = "echo \'=> c\'"')
    (matrix.cwd / "job.sh").write_text("#!/bin/sh\n#SBATCH -a 1-2 -o %a.out\necho ran\n")
    os.rename(mpis.build("mpich", matrix.cwd), matrix.cwd / "mpi_program")
    # A node has no more cores than this machine, unless it is told so.
    said = slurm.output(f"set -e; matrix up --cores 4\n{script[1]}matrix down", "-N3", "-n12")
    assert results(said) == ["a", "b", "c"]
    assert "size=10 sum=55" in said
    assert [(matrix.cwd / f"{index}.out").read_text() for index in (1, 2)] == ["ran\n"] * 2


def test_the_readmes_commands_for_a_login_node(matrix, start_slurm):
    slurm = start_slurm(cpus=(4, 4, 4))
    slurm.run("scontrol create PartitionName=short Nodes=a,b,c")
    script = re.search(r"On a cluster.*?```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    # A node has no more cores than this machine.
    lines = script[1].replace("--cpus 4", "--cpus 2").splitlines(keepends=True)
    today, tomorrow = "".join(lines[:2]), "".join(lines[2:])
    (matrix.cwd / "samples.csv").write_text("id\ngood\nbad\n")
    write_program(matrix.cwd / "align", "echo $1 >> ran; test $1 != bad")
    slurm.run(f"{today}! matrix wait last")
    (matrix.cwd / "samples.csv").write_text("id\ngood\nbad\nnew\n")
    write_program(matrix.cwd / "align", "echo $1 >> ran")
    slurm.run(f"{tomorrow}matrix wait last")
    assert sorted((matrix.cwd / "ran").read_text().split()) == ["bad", "bad", "good", "new"]
    assert "./align bad" in (matrix.cwd / "report.html").read_text()


def test_modules(matrix, slurm):
    if not (lmod := Path("/usr/share/lmod/lmod/init/bash")).exists():
        pytest.skip("Lmod is not installed")
    home, modules = matrix.cwd, matrix.cwd / "modules"
    modules.mkdir()
    for name in ("python", "bwa", "samtools"):
        write_program(home / name / name, 'echo "=> ${0##*/} $*"')
        (modules / f"{name}.lua").write_text(f'prepend_path("PATH", "{home / name}")\n')
    (home / "venv").symlink_to(sys.prefix)
    (home / "bin/matrix").unlink()
    matrix.env |= {"HOME": str(home), "MODULEPATH": str(modules), "BASH_ENV": str(lmod)}
    [script] = scripts("Modules")
    commands = ("bwa index", "samtools faidx")
    assert results(slurm.output(script)) == [f"{c} {f}.fa" for c in commands for f in "ab"]


def test_conda(matrix, slurm):
    (matrix.cwd / "bin/conda").symlink_to(installed(TOOLS / "conda/bin/conda"))
    (matrix.cwd / "bin/matrix").unlink()
    matrix.env["HOME"] = str(matrix.cwd)
    (matrix.cwd / "simulate.py").write_text("import sys; print('=>', sys.argv[1], sys.prefix)")
    [script] = scripts("Conda")
    assert results(slurm.output(script)) == [f"{n} {TOOLS}/conda/envs/sweep" for n in range(1, 5)]


@pytest.fixture
def apptainer(matrix, start_slurm):
    """The image is a directory that borrows this machine's programs, and has a file of its own."""
    program = installed(TOOLS / "apptainer/bin/apptainer")
    image = matrix.cwd / "image.sif"
    for directory in ("usr", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp", "opt/bin"):
        (image / directory).mkdir(parents=True)
    for directory in ("bin", "lib", "lib64", "sbin"):
        (image / directory).symlink_to(f"usr/{directory}")
    (image / "name").write_text("image")
    write_program(image / "opt/bin/matrix", f'exec {shlex.quote(sys.executable)} -m matrix "$@"')
    write_program(
        matrix.cwd / "train", 'echo "=> $(cat /name) $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES"'
    )
    slurm = start_slurm(cpus=(2, 2, 2), gpus=(2, 2, 2))
    matrix.env |= {
        "PATH": f"{matrix.env['PATH']}:{Path(program).parent}",
        "APPTAINER_BIND": f"/usr,/etc,{sys.base_prefix},{sys.prefix},{ROOT}",
        "APPTAINERENV_PREPEND_PATH": "/opt/bin",
        "APPTAINER_NO_PRIVS": "1",  # Or root would want every capability.
    }
    return slurm


def test_a_container_in_each_task(matrix, apptainer):
    os.rename(mpis.build("mpich", matrix.cwd), matrix.cwd / "mpich_program")
    said = apptainer.output(scripts("Containers")[0])
    assert [bool(re.fullmatch("image [abc] [01]", line)) for line in results(said)] == [True] * 4
    assert "size=4 sum=10" in said


def test_matrix_in_a_container(apptainer):
    said = apptainer.output(scripts("Containers")[1])
    assert [line.split()[0] for line in results(said)] == ["image"] * 4
