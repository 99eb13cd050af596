import os
import sys

import pytest

from matrix.model.launcher_messages import Lease, Undefine
from matrix.model.outcome import INLINE_BYTES, OutputFile
from tests.launcher.harness import eventually, pattern, variables
from tests.launcher.mpi.cluster import PORT

PLACE = "echo $MATRIX_RANK/$MATRIX_SIZE $MATRIX_LOCAL_RANK $MATRIX_CPUS $OMP_NUM_THREADS"
TORCH = "$RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR:$MASTER_PORT"


def test_ranks_are_numbered_piece_by_piece(cluster):
    output = cluster.start([2, 1], f"{PLACE} {TORCH}", cpus=2).output()
    assert sorted(output.splitlines()) == [
        f"0/3 0 2 2 0/3 0/2 0 127.0.0.1:{PORT}",
        f"1/3 1 2 2 1/3 1/2 0 127.0.0.1:{PORT}",
        f"2/3 0 2 2 2/3 0/1 1 127.0.0.1:{PORT}",
    ]


def test_launching_by_node_gives_each_piece_one_process_and_needs_no_message(cluster):
    task = cluster.start([3, 1], f"{PLACE} {TORCH} $MATRIX_NODE_RANKS", launch="node", cpus=2)
    assert task.output().splitlines() == [
        f"0/2 0 6 6 0/2 0/1 0 127.0.0.1:{PORT} 3",
        f"1/2 0 2 2 1/2 0/1 1 127.0.0.1:{PORT} 1",
    ]
    assert task.forwarded == 0


def test_each_rank_is_pinned_to_its_own_part_of_the_slot(cluster):
    first, *_, last = [*sorted(os.sched_getaffinity(0))] * 2
    script = "echo $RANK $(grep Cpus_allowed_list /proc/$$/status | cut -f2)"
    output = cluster.start([2], script, slots=[{"cpu_ids": (last, first)}]).output()
    assert sorted(output.splitlines()) == [f"0 {last}", f"1 {first}"]


def test_a_host_file_is_reused_replaced_if_deleted_and_removed_with_the_last_job(cluster):
    show = "echo $MATRIX_HOSTFILE; cat $MATRIX_HOSTFILE"
    scripts = [show, f"{show}; rm -r $TMPDIR/*", show]
    first, second, third = (cluster.start([2], s, launch="node").output().split() for s in scripts)
    assert first == second
    assert first[1:] == third[1:] == ["127.0.0.1"] * 2
    cluster.daemons[0].send(*map(Undefine, (1, 2, 3)))
    eventually(lambda: not list(cluster.scratch.iterdir()))


def test_the_next_launcher_removes_the_files_of_a_killed_one_but_not_of_a_living(cluster):
    def folder_of(task):
        return os.path.dirname(task.output().strip())

    show = "echo $MATRIX_HOSTFILE"
    killed = folder_of(cluster.start([1], show, launch="node"))
    daemon = cluster.daemons.pop()
    living = folder_of(cluster.start([1], show, launch="node"))
    assert os.path.exists(killed)
    daemon.launcher.kill()
    daemon.launcher.wait()
    daemon.close = lambda: 0
    folder_of(cluster.start([1, 1], "true", launch="node"))
    assert (os.path.exists(killed), os.path.exists(living)) == (False, True)


@pytest.mark.parametrize("launch", ["rank", "node", "once"])
def test_a_job_submitted_by_a_rank_inherits_none_of_its_rank_variables(cluster, launch):
    [outcome] = cluster.start([1], "env", "-0", launch=launch).finish()
    daemon = cluster.daemons[0]
    nested = daemon.run("env", "-0", environment=variables(outcome))
    assert variables(nested).keys() == variables(daemon.run("env", "-0")).keys()


@pytest.mark.parametrize(
    ("failure", "reason", "code"), [("exit 3", "exit", 3), ("kill -KILL $$", "signal", 137)]
)
def test_the_first_failure_of_a_rank_ends_the_others_and_is_the_outcome(
    cluster, failure, reason, code
):
    task = cluster.start([1, 3], f"[ $RANK = 2 ] && {failure}; exec sleep 300")
    outcome = task.failure()
    assert (outcome.reason, outcome.exit_code) == (reason, code)
    assert outcome.stderr.startswith(b"matrix: rank 2 ")
    assert [task.ended[piece].interrupted for piece in (0, 1)] == [True, False]


def test_a_kill_does_not_hide_a_failure_that_came_first(cluster):
    survivor = "trap 'touch stopping' TERM; touch ready; until [ -e go ]; do sleep 0.01; done"
    culprit = "until [ -e ready ]; do sleep 0.01; done; exit 3"
    task = cluster.start([2], f"if [ $RANK = 0 ]; then {survivor}; else {culprit}; fi")
    task.until((cluster.work / "stopping").exists)
    task.kill()
    cluster.daemons[0].run("touch go; true")
    task.ended[0] = cluster.daemons[0].end(task.attempts[0])
    assert task.failure().exit_code == 3


def test_a_piece_that_succeeds_ends_without_the_others(cluster):
    task = cluster.start([1, 1], "[ $RANK = 0 ] || exec sleep 300")
    task.until(lambda: task.ended)
    assert [(piece, e.outcome.reason) for piece, e in task.ended.items()] == [(0, None)]


def test_the_memory_limit_is_for_all_the_ranks_of_a_piece(cluster):
    script = "import time; held = b'x' * (30 << 20); time.sleep(300)"
    task = cluster.start([2], sys.executable, "-Sc", script, memory_bytes=25 << 20)
    assert task.failure().reason == "memory"
    assert b"50.0 MiB for its 2 ranks on this node" in task.failure().stderr


def test_pieces_share_the_room_for_inline_output(cluster):
    outcomes = cluster.start([1, 1], f"head -c $(({INLINE_BYTES // 2} + RANK)) /dev/zero").finish()
    assert [type(outcome.stdout) for outcome in outcomes] == [bytes, OutputFile]


@pytest.mark.parametrize("launch", ["rank", "node"])
@pytest.mark.parametrize("early", [0, 1])
def test_pieces_share_an_emptied_file_whichever_starts_first(cluster, launch, early):
    (cluster.work / "out").write_text("an earlier attempt\n")
    task = cluster.define([1, 1], "echo $RANK", launch=launch, stdout=pattern("out")).start(early)
    task.until(lambda: task.ended or cluster.daemons[early].started)
    task.start(1 - early).output()
    assert sorted((cluster.work / "out").read_text().splitlines()) == ["0", "1"]


def test_a_piece_that_cannot_start_after_waiting_fails_its_launch(cluster):
    (cluster.work / "prog").symlink_to("/bin/true")
    task = cluster.define([1, 1], "./prog", "x", stderr=pattern("err")).start(0)
    task.until(lambda: task.ended)
    (cluster.work / "prog").unlink()
    failure = task.start(1).failure()
    assert (failure.reason, failure.exit_code) == ("launch", 127)
    assert (cluster.work / "err").read_bytes() == failure.stderr


def test_a_piece_without_processes_still_obeys_timeout_and_lease(cluster):
    task = cluster.define([1, 1], "true", launch="once", timeout_s=0.01).start(1)
    task.until(lambda: task.ended)
    assert task.ended[1].outcome.reason == "timeout"
    task = cluster.define([1, 1], "true", launch="once").start(1)
    task.until(lambda: task.attempts[1] in cluster.daemons[1].started)
    cluster.daemons[1].send(Lease(0.0))
    task.until(lambda: task.ended)
    assert task.ended[1].interrupted


def test_no_descriptor_outlives_an_attempt_with_ranks(cluster):
    cluster.start([1, 1], "true").finish()
    before = [daemon.launcher.num_fds() for daemon in cluster.daemons]
    for launch in ("rank", "node", "once"):
        cluster.start([2, 2], "true", launch=launch, stdout=pattern("out")).output()
        assert cluster.start([2, 2], "absent", "x", launch=launch).failure().reason == "launch"
    assert [daemon.launcher.num_fds() for daemon in cluster.daemons] == before


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("printf 'cmd=\\xff\\0\\n'", b"broke the PMI protocol"),
        ("cat /dev/zero", b"broke the PMI protocol"),
        ("yes cmd=get_appnum", b"does not read the answers"),
    ],
)
def test_a_rank_that_garbles_pmi_fails_only_its_own_task(cluster, script, complaint):
    assert complaint in cluster.start([1], f"{script} >&$PMI_FD; sleep 300").failure().stderr
    assert cluster.start([1], "echo served").output() == "served\n"


@pytest.mark.parametrize("absent", [0, 1, 2])
def test_a_rank_that_never_joins_does_not_hang_those_that_wait(cluster, absent):
    script = f"[ $RANK = {absent} ] || {{ echo cmd=barrier_in >&$PMI_FD; read <&$PMI_FD; }}"
    failure = cluster.start([1, 1, 1], script).failure()
    assert b"rank %d exited while other ranks wait" % absent in failure.stderr


def test_a_ranks_socket_reaches_no_process_that_starts_at_the_same_time(cluster):
    task = cluster.start([16], "ls /proc/$$/fd | grep -vx $PMI_FD; true")
    daemon = cluster.daemons[0]
    others = daemon.feed(daemon.define("ls /proc/$$/fd; true"), [""] * 16)
    task.until(lambda: task.ended)
    # Each shell may still have an end of its own pipeline open.
    assert max(map(int, task.ended[0].outcome.stdout.split())) < 10
    assert {daemon.end(other).outcome.stdout for other in others} == {b"0\n1\n2\n"}
