import resource
import signal
import socket

import psutil
import pytest

from matrix.launcher.loop import clock
from matrix.model.launcher_messages import SLOTS_PER_LAUNCHER, Kill, Lease, Report
from tests.launcher.harness import eventually, exists

FAMILY = "trap '' TERM; (env -i setsid sh -c 'echo $$ >orphan; exec sleep 300' &>/dev/null &); "
FAMILY += "echo $$ >leader; exec sleep 300"


def start_family(daemon):
    attempt = daemon.start(FAMILY, grace_s=300)
    return attempt, [daemon.process("leader"), daemon.process("orphan")]


def pause(daemon):
    daemon.launcher.suspend()
    eventually(lambda: daemon.launcher.status() == psutil.STATUS_STOPPED)


def test_every_attempt_and_slot_comes_back_once_and_slots_bound_what_runs(daemon):
    job = daemon.define("echo", "{}")
    attempts = daemon.feed(job, [str(n) for n in range(1, 41)], slots=2)
    daemon.settle(attempts)
    daemon.until(lambda: len(daemon.freed) == 2)
    outcomes = {attempt: ended.outcome for attempt, ended in daemon.ended.items()}
    assert sorted(outcomes) == attempts[: len(outcomes)]
    assert all(outcome.stdout == b"%d\n" % attempt for attempt, outcome in outcomes.items())
    for moment in (outcome.started for outcome in outcomes.values()):
        assert sum(o.started <= moment < o.ended for o in outcomes.values()) <= 2
    assert daemon.launcher.cwd() == "/"


def test_a_spare_slot_is_freed_and_a_backlog_without_a_slot_is_returned(daemon):
    job = daemon.define("sleep", "300")
    slotless = daemon.feed(job, ["a", "b"], slots=0)
    daemon.feed(job, [], slots=1)
    daemon.until(lambda: daemon.freed)
    assert daemon.returned == slotless


def test_a_start_is_reported_and_a_backlog_that_waits_is_returned(daemon):
    first, *rest = daemon.feed(daemon.define("sleep", "300"), "abc", slots=1)
    daemon.until(lambda: daemon.returned)
    assert (list(daemon.started), daemon.returned, daemon.freed) == ([first], rest, [])


def test_a_launch_failure_passes_its_slot_on(daemon):
    feed = daemon.prepare(daemon.define("{}", "x"), ["no-such-program", "echo"], slots=1)
    daemon.send(feed)
    assert [daemon.end(attempt.id).outcome.reason for attempt in feed.attempts] == ["launch", None]


def test_a_kill_returns_what_waits_and_ignores_what_is_unknown(daemon):
    feed = daemon.prepare(daemon.define("sleep", "300"), "abc", slots=1)
    first, second, third = (attempt.id for attempt in feed.attempts)
    daemon.send(feed, Kill([third, 999]))
    daemon.settle([second, third])
    assert daemon.returned == [third, second]
    assert first not in daemon.ended


def test_nothing_starts_before_the_first_lease(start_daemon):
    daemon = start_daemon(lease=False)
    attempt = daemon.start("touch ran")
    daemon.until(lambda: daemon.freed)
    assert daemon.returned == [attempt]
    assert not (daemon.work / "ran").exists()


def test_when_the_lease_runs_out_everything_dies_and_nothing_starts_until_the_next(daemon):
    attempt, family = start_family(daemon)
    daemon.lease(0.05)
    assert daemon.end(attempt).interrupted
    assert not any(map(exists, family))
    refused = daemon.start("true")
    daemon.until(lambda: len(daemon.freed) == 2)
    assert daemon.returned == [refused]
    daemon.lease(3600)
    assert daemon.run("true").reason is None


def test_a_renewed_lease_keeps_tasks_running_past_the_old_one(daemon):
    attempt, family = start_family(daemon)
    old = clock() + 0.5
    daemon.send(Lease(old), Lease(old + 3600))
    eventually(lambda: clock() > old)
    daemon.run("true", "x")
    assert attempt not in daemon.ended
    assert all(map(exists, family))


@pytest.mark.parametrize("is_valid", [True, False])
def test_a_renewal_that_waited_during_a_pause_keeps_the_tasks_if_it_is_valid(daemon, is_valid):
    attempt, family = start_family(daemon)
    until = clock() + 0.5
    daemon.send(Lease(until))
    daemon.settle(daemon.feed(daemon.define("true"), slots=0))
    pause(daemon)
    # Its timer is due first, and the renewal is behind more than one read of the socket.
    eventually(lambda: clock() > until)
    feed = daemon.prepare(daemon.define("touch ran"), ["x" * 70_000], slots=1)
    late = feed.attempts[0].id
    daemon.send(feed, Lease(until + (3600 if is_valid else 0.001)))
    eventually(lambda: clock() > until + 0.001)
    daemon.launcher.resume()
    daemon.settle([late] if is_valid else [late, attempt])
    assert (daemon.work / "ran").exists() == is_valid
    assert [exists(process) for process in family] == [is_valid] * 2


def test_every_lease_is_answered(daemon):
    daemon.until(lambda: daemon.reports)
    daemon.lease(3600)
    assert daemon.receive() == [Report()]


def test_a_daemon_that_reads_nothing_blocks_nothing_and_loses_nothing(daemon):
    _, family = start_family(daemon)
    count = 2 * daemon.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 32_000 + 1
    job = daemon.define("head -c 16000 /dev/zero; head -c 16000 /dev/zero >&2; touch done-{}")
    descriptors = daemon.launcher.num_fds()
    attempts = daemon.feed(job, [str(n) for n in range(count)])
    eventually(lambda: len(list(daemon.work.glob("done-*"))) == count)
    # An attempt's two pipes are closed as it is reported, unless they are kept for the next.
    eventually(lambda: daemon.launcher.num_fds() <= descriptors + 4)
    daemon.lease(0.05)
    eventually(lambda: not any(map(exists, family)))
    daemon.settle(attempts)
    assert sum(daemon.ended[a].outcome.stderr == bytes(16000) for a in attempts) >= count - 1


def test_sigterm_is_left_to_the_daemon(daemon):
    _, family = start_family(daemon)
    daemon.launcher.terminate()
    assert daemon.run("true").reason is None
    assert all(map(exists, family))


def test_the_launcher_exits_last_when_its_daemon_dies(daemon):
    _, family = start_family(daemon)
    daemon.start("head -c 3000000 /dev/zero; sleep 300")
    eventually(lambda: list(daemon.output_dir.glob("*/*")))
    daemon.socket.close()
    assert daemon.launcher.wait(30) == 0
    assert not any(map(exists, family))
    assert not list(daemon.output_dir.glob("*/*"))


def test_a_child_left_by_a_wrapper_is_killed_without_its_process_group(start_daemon):
    daemon = start_daemon(prelude="sleep 300 &")
    assert daemon.run("true").reason is None
    eventually(lambda: not daemon.launcher.children())
    assert daemon.run("true").reason is None


def test_signals_meant_for_the_daemon_leave_the_launcher_serving(daemon):
    daemon.run("true")
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        daemon.launcher.send_signal(number)
    assert daemon.run("true").reason is None


def test_an_idle_launcher_sleeps_through_the_end_of_its_lease(daemon):
    daemon.settle(daemon.feed(daemon.define("true"), slots=0))
    before = daemon.launcher.num_ctx_switches().voluntary
    until = clock() + 0.3
    daemon.send(Lease(until))
    eventually(lambda: clock() > until + 0.1)
    # Going to sleep after the report, and again after the Lease.
    assert daemon.launcher.num_ctx_switches().voluntary - before <= 2


def test_a_low_descriptor_limit_is_raised(start_daemon):
    daemon = start_daemon(prelude="ulimit -Sn 40")
    attempts = daemon.feed(daemon.define("sleep", "300"), [""] * SLOTS_PER_LAUNCHER)
    daemon.until(lambda: len(daemon.started) + len(daemon.returned) == len(attempts))
    assert not daemon.returned


def test_a_hard_descriptor_limit_throttles_and_blames_no_task(start_daemon):
    daemon = start_daemon(prelude="ulimit -n 48")
    attempts = daemon.feed(daemon.define("sleep", "300"), [""] * SLOTS_PER_LAUNCHER)
    daemon.until(lambda: len(daemon.started) + len(daemon.returned) == len(attempts))
    assert daemon.started and not daemon.ended
    assert len(daemon.freed) == len(daemon.returned) > 0
    assert any(report.starved for report in daemon.reports)
    daemon.send(Kill(attempts))
    daemon.until(lambda: len(daemon.freed) == len(attempts))


def test_a_shortage_during_a_start_blames_no_task(daemon):
    daemon.run("true")
    limits = daemon.launcher.rlimit(resource.RLIMIT_NOFILE)
    daemon.launcher.rlimit(resource.RLIMIT_NOFILE, (daemon.launcher.num_fds() + 2, limits[1]))
    attempts = daemon.feed(daemon.define("true"), "ab", slots=1)
    daemon.settle(attempts)
    assert (daemon.returned, daemon.reports[-1].starved, len(daemon.freed)) == (attempts, True, 2)
