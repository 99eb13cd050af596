"""What tasks see of Slurm, with a stand-in for srun that prints its arguments."""

import pytest

from matrix.model.resources import Demand
from tests.deploy.beds import write_program
from tests.execution.harness import variables

JOB = "export SLURM_JOB_ID=1 SLURMD_NODENAME=a"
RANK = (b"SLURM_NTASKS", b"SLURM_PROCID", b"SLURM_LOCALID", b"SLURM_NTASKS_PER_NODE")


@pytest.mark.parametrize(
    ("more", "values"),
    [("SLURM_NTASKS=8 SLURM_NTASKS_PER_NODE=4", [b"1", b"0", b"0", b"1"]), ("", [None] * 4)],
)
def test_a_plain_task_is_the_only_rank_of_a_step_or_no_rank_at_all(start_daemon, more, values):
    daemon = start_daemon(prelude=f"{JOB} SLURM_CPUS_PER_TASK=16 {more}")
    seen = variables(daemon.run("env", "-0", demand=Demand(cpus=2)))
    assert [seen.get(name) for name in RANK] == values
    assert seen[b"SLURM_CPUS_PER_TASK"] == seen[b"SLURM_CPUS_ON_NODE"] == b"2"


@pytest.mark.parametrize("option", ["it's $(odd)", "\udcff\n*"])
def test_the_arguments_of_srun_stay_text(start_daemon, tmp_path, option):
    write_program(tmp_path / "bin/srun", 'printf "%s|" $SLURM_NTASKS "$@"')
    daemon = start_daemon(prelude=f"{JOB} PATH={tmp_path}/bin:$PATH")
    path = {b"PATH": b"%b/bin:/usr/bin:/bin" % bytes(tmp_path)}
    words = ("srun", "-n2", "-J", option, "prog", option, "", "-n3")
    printed = daemon.run(*words, demand=Demand(cpus=2), environment=path).stdout
    assert printed.decode(errors="surrogateescape").split("|") == ["2", *words[2:], ""]
