"""What tasks see of Slurm, with a stand-in for srun that prints its arguments."""

import pytest

from matrix.model.resources import Demand
from tests.deploy.beds import write_program
from tests.launcher.harness import variables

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


def test_the_wrapper_changes_no_variable_of_the_users_and_lets_a_sites_wrapper_find_srun(
    start_daemon, tmp_path
):
    write_program(tmp_path / "bin/srun", "echo $name $real $found $changes")
    others = 'for x in $(type -ap srun); do [[ $x -ef $0 ]] || exec $x "$@"; done'
    write_program(tmp_path / "site/srun", others)
    daemon = start_daemon(prelude=f"{JOB} PATH={tmp_path}/bin:$PATH")
    mine = dict.fromkeys((b"name", b"real", b"found", b"changes"), b"mine")
    mine[b"PATH"] = f"{tmp_path}/site:{tmp_path}/bin:/usr/bin:/bin".encode()
    assert daemon.run("srun", "prog", environment=mine).stdout == b"mine mine mine mine\n"


def test_a_step_in_a_container_has_no_prolog_and_says_what_that_costs(start_daemon, tmp_path):
    write_program(tmp_path / "bin/srun", 'echo "$SLURM_TASK_PROLOG" $(cat $SLURM_HOSTFILE) "$@"')
    daemon = start_daemon(prelude=f"{JOB} PATH={tmp_path}/bin:$PATH")
    path = {b"PATH": b"%b/bin:/usr/bin:/bin" % bytes(tmp_path)}
    outcome = daemon.run("srun", "--container-image", "x", "-n1", "prog", environment=path)
    assert outcome.stdout == b" a --container-image x prog\n"
    assert b"not to its CPUs and GPUs" in outcome.stderr
