import os
import shlex
from pathlib import Path

import pytest

from matrix.cluster.batch.submit.calls import check_arguments, command
from matrix.cluster.directory import Directory
from matrix.model.errors import InputError
from matrix.model.policies import Policy
from matrix.model.resources import Amount


def request(system, arguments="", after=(), **fields):
    words = tuple(map(os.fsencode, shlex.split(arguments)))
    policy = Policy(
        name="p", token="t", system=system, time_s=90060, max_nodes=8, arguments=words, **fields
    )
    check_arguments(policy)
    return shlex.join(command(policy, Directory(Path("/d")), "job", after))


def test_our_options_for_sbatch_follow_the_users():
    assert request("slurm", "-p short", ("1", "2"), nodes_each=2, budget_s=1e6) == (
        "sbatch --partition=short --parsable --job-name=job --nodes=2 --time=1501 --no-kill "
        "--output=/dev/null --ignore-pbs --exclusive --no-requeue --dependency=afterany:1:2"
    )
    assert "--no-requeue" not in request("slurm", "--requeue")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        *((a, "as --time") for a in ("-t 5", "-t5", "--time=5", "--tim=5", "--time-min 1", "-vt5")),
        *((a, "--nodes-each") for a in ("-N2", "-N 2", "--nodes 2", "-p x -sN2")),
        *((a, "--name") for a in ("-J x", "--job=x")),
        *((a, "--max-nodes") for a in ("-a 1-2", "--arr=1-2", "-d singleton", "--depend=after:1")),
        *((a, "--setup") for a in ("--wrap x", "job.sh", "-p x job.sh", "--", "-", "''")),
        *((a, "Nobody is there") for a in ("-W", "--wait", "-OW", "--made-up --wait")),
        *((a, "one Slurm cluster") for a in ("-M x", "--cluster x", "--clusters=x")),
        *((a, "allocations/") for a in ("-o x", "--err=x")),
        ("-H", "alloc pause"),
        ("-p a : -p b", "a policy for each"),
        ("--made-up : -p b", "a policy for each"),
        ("--test-only", "--dry-run"),
        ("--requeue", "--budget"),
        ("-Q", "needs the id"),
        ("--uid 5", "owner"),
        ("-koff", "loss of a node"),
        ("-n 1", "--ntasks-per-node"),
        ("--exclusive user", "type --exclusive=user"),
        ("--partition", "needs a value"),
        ("-Z", "long name"),
    ],
)
def test_sbatch_arguments_that_break_a_bound_are_refused_with_advice(arguments, advice):
    with pytest.raises(InputError, match=advice):
        request("slurm", arguments, nodes_each=2, budget_s=1e6)


@pytest.mark.parametrize("name", [b"SLURM_CLUSTERS", b"SBATCH_CLUSTERS"])
def test_a_variable_that_names_another_cluster_is_refused(name):
    with pytest.raises(InputError, match=f"unset {name.decode()}"):
        request("slurm", environment={name: b"other"})


@pytest.mark.parametrize(
    ("arguments", "passed"),
    [
        ("--comment --wait -A -N2", "--comment=--wait --account=-N2"),
        ("-pWide -Cnew -k", "--partition=Wide --constraint=new --no-kill"),
        ("--wait-all-nodes 1 --nodel a", "--wait-all-nodes=1 --nodel=a"),
        ("--cluster-constraint x --tmp 1G", "--cluster-constraint=x --tmp=1G"),
        ("--site-flag --site-option job.sh", "--site-flag --site-option=job.sh"),
        ("--mem-bind local --nice", "--mem-bind=local --nice"),
    ],
)
def test_each_value_reaches_sbatch_in_the_word_of_its_option(arguments, passed):
    words = request("slurm", arguments)
    assert words.startswith(f"sbatch {passed} --parsable")
    assert words.endswith("--exclusive")


@pytest.mark.parametrize(
    "arguments", ["-c4", "-n 4", "--mem 1G", "--gres=gpu:1", "-G1", "-s", "--cpus-per-t=2"]
)
def test_a_job_that_the_user_sizes_is_not_exclusive(arguments):
    assert "--exclusive" not in request("slurm", arguments)


def test_our_options_for_qsub_follow_the_users():
    assert request("pbs", "-qshort -V --", ("1.s", "2.s"), nodes_each=2, budget_s=1e6) == (
        "qsub -q short -V -f -N job -S /bin/bash -V -o /dev/null -e /dev/null -l walltime=25:01:00 "
        "-l select=2 -l place=scatter:excl -r n -W depend=afterany:1.s:2.s"
    )


def test_chunks_are_as_declared_unless_the_user_selects_them():
    node = Amount({"cores": 4, "memory": 1 << 30, "gpus": 1})
    assert request("pbs", declared=node).endswith(
        "-l select=1:ncpus=4:mem=1048576kb:ngpus=1 -l place=scatter"
    )
    own = request("pbs", "-l select=2:ncpus=2+mem=1gb", nodes_each=3, declared=node)
    assert own.endswith("-l walltime=25:01:00 -l place=scatter")
    assert request("pbs", "-l place=pack -A -h -r y").endswith("-l select=1")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        *((a, "as --time") for a in ("-l walltime=5", "-lfoo=1,Walltime=5", "-l max_walltime=5")),
        *((a, "--nodes-each") for a in ("-l nodes=2", "-l select=2:ncpus=1", "-lselect=1+ncpus=1")),
        *((a, "--max-nodes") for a in ("-J 1-2", "-W umask=7,depend=afterok:1")),
        *((a, "Nobody is there") for a in ("-I", "-VI", "-Wblock=true")),
        *((a, "--setup") for a in ("job.sh", "-- /bin/true", "-S /bin/csh")),
        ("-N x", "--name"),
        ("-h", "alloc pause"),
        ("-z", "needs the id"),
        ("-k oe", "allocations/"),
        ("-r y", "--budget"),
        ("-q a@b", "PBS_SERVER"),
        ("-q", "requires argument"),
        ("-t 1-2", "not recognized"),
    ],
)
def test_qsub_arguments_that_break_a_bound_are_refused_with_advice(arguments, advice):
    with pytest.raises(InputError, match=advice):
        request("pbs", arguments, budget_s=1e6)
