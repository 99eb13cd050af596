import sys

import pytest

from matrix.launcher.mpi.mpirun import host_names
from matrix.model.launcher_messages import Piece, RankMap

THERE = "$MATRIX_REMOTE_SHELL $(tail -1 $MATRIX_HOSTFILE)"


def test_the_command_runs_on_piece_0_and_the_others_wait_for_its_success(cluster):
    script = "echo $MATRIX_NODE $MATRIX_SIZE $MATRIX_CPUS $(uniq -c $MATRIX_HOSTFILE)"
    task = cluster.define([2, 1], script, launch="once", cpus=3).start(1)
    task.until(lambda: cluster.daemons[1].started)
    assert task.start(0).output() == "n0 3 3 2 127.0.0.1 1 127.77.0.1\n"


def test_a_remote_command_runs_in_its_piece_with_its_callers_directory_and_variables(cluster):
    (cluster.work / "sub").mkdir()
    command = "'echo $MATRIX_NODE $X ${PWD##*/}; exit 5'"
    script = f"cd sub; for h in $(cat $MATRIX_HOSTFILE); do X=1 $MATRIX_REMOTE_SHELL $h {command}"
    outcomes = cluster.start([1, 1], f"{script}; echo $?; done", launch="once").finish()
    assert [(outcome.reason, outcome.stdout) for outcome in outcomes] == [
        (None, b"n0 1 sub\n5\n5\n"),
        (None, b"n1 1 sub\n"),
    ]


def test_callers_beyond_the_capacity_wait_to_be_accepted(cluster):
    script = (
        f"for n in 1 2 3 4 5 6; do {THERE} 'touch '$n'; until [ -e go ]; do sleep .01; done' & "
    )
    task = cluster.start([1, 1], f"{script} done; wait", launch="once")
    task.until(lambda: len(list(cluster.work.iterdir())) >= 3)
    (cluster.work / "go").touch()
    task.output()
    assert len(list(cluster.work.iterdir())) == 7


def test_what_still_runs_on_other_pieces_ends_with_the_command(cluster):
    script = f"{THERE} 'touch ready; exec sleep 300' & until [ -e ready ]; do sleep .01; done"
    cluster.start([1, 1], script, launch="once").output()
    assert not any(daemon.launcher.children() for daemon in cluster.daemons)


@pytest.mark.slow
def test_a_remote_command_that_ends_just_after_the_command_leaves_nothing_to_kill(cluster):
    remote = '"touch ready; while [ -e /proc/$$ ]; do sleep .01; done"'
    script = f"{THERE} {remote} & until [ -e ready ]; do sleep .01; done"
    outcomes = cluster.start([1, 1], script, launch="once").finish()
    assert [(outcome.reason, outcome.caveats) for outcome in outcomes] == [(None, None)] * 2


def test_a_failed_command_leaves_the_other_pieces_to_be_aborted(cluster):
    task = cluster.start([1, 1], "exit 4", launch="once")
    assert task.failure().exit_code == 4
    assert task.ended[1].interrupted


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("$MATRIX_REMOTE_SHELL elsewhere true", b"'elsewhere' is not in $MATRIX_HOSTFILE"),
        ("$MATRIX_REMOTE_SHELL -x", b"needs a host and a command"),
        (f"x=$(printf %100000s); A=$x B=$x C=$x D=$x E=$x F=$x {THERE} true", b"shell failed"),
    ],
)
def test_a_bad_call_fails_as_ssh_would(cluster, script, complaint):
    failure = cluster.start([1], script, launch="once").failure()
    assert failure.exit_code == 255
    assert complaint in failure.stderr


def test_only_the_user_can_reach_the_socket(cluster):
    script = "d=${MATRIX_REMOTE_SHELL%/*}; test -S $d/socket && stat -c %a $d $d/.."
    assert cluster.start([1], script, launch="once").output() == "700\n700\n"


def test_every_piece_has_a_name_of_its_own_and_real_hosts_keep_theirs():
    hosts = ["a", "a", "127.77.0.1", "b", "::1"]
    rank_map = RankMap([Piece(f"n{n}", host, 1) for n, host in enumerate(hosts)], 0, 1)
    assert host_names(rank_map) == ["a", "127.77.0.2", "127.77.0.1", "b", "127.77.0.3"]


def test_the_remote_shell_outlives_the_unloading_of_the_module_that_our_python_needs(cluster):
    cluster.prelude = "export LD_LIBRARY_PATH=/ours:$LD_LIBRARY_PATH"
    python = cluster.work / "python"
    python.write_text(
        f'#!/bin/bash\n[[ $LD_LIBRARY_PATH == /ours:* ]] && exec {sys.executable} "$@"'
    )
    python.chmod(0o700)
    script = f"MATRIX_PYTHON={python} LD_LIBRARY_PATH=/theirs {THERE} printenv LD_LIBRARY_PATH"
    assert cluster.start([1, 1], script, launch="once").output() == "/theirs\n"
