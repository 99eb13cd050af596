import signal

import pytest

from matrix.model.launcher_messages import Kill
from matrix.model.resources import Demand
from tests.launcher.harness import eventually, exists

HANG = "os.system('setsid sleep 600 & echo $! >child'); print('hung'); wait_for('never')"


@pytest.mark.parametrize(
    ("source", "reason", "code"),
    [
        ("os.kill(os.getpid(), 9)", "signal", 137),
        ("os._exit(3)", "exit", 3),
        ("os._exit(0)", "exit", 0),
    ],
)
def test_a_crash_fails_only_the_call_in_progress(calls, source, reason, code):
    group = calls.define()
    calls.batch(group)
    sources = ["note('ran', 0)", f"print('last words'); {source}", "note('ran', 2)"]
    before, crashed, after = calls.finish(group, sources)
    assert (before.reason, after.reason) == (None, None)
    assert (crashed.reason, crashed.exit_code, crashed.value) == (reason, code, None)
    assert crashed.stdout == b"last words\n"
    assert b"the Python worker" in crashed.stderr
    assert calls.notes("ran") == ["0", "2"]


def test_a_timeout_ends_the_worker_and_its_processes(calls, daemon):
    group = calls.define(timeout_s=1)
    worker = calls.worker(group)
    [hung] = calls.feed(group, HANG)
    child = daemon.process("child")
    ended = daemon.end(hung)
    assert (ended.outcome.reason, ended.outcome.stdout) == ("timeout", b"hung\n")
    assert not ended.interrupted
    assert not exists(worker)
    assert not exists(child)
    assert calls.call(group, "").reason is None


def test_a_timeout_counts_neither_the_start_nor_idle_time(calls, daemon):
    group = calls.define("time.sleep(0.6)", timeout_s=0.5)
    worker = calls.worker(group)
    daemon.run("sleep", "0.6")
    assert calls.worker(group) == worker


def test_a_call_that_survives_its_timeout_has_still_timed_out(calls):
    setup = "import signal; signal.signal(signal.SIGTERM, lambda *_: note('go'))"
    outcome = calls.call(calls.define(setup, timeout_s=0.3, grace_s=600), "wait_for('go')")
    assert (outcome.reason, outcome.value) == ("timeout", None)


def test_a_kill_interrupts_only_the_call_in_progress(calls, daemon):
    quick, hung, behind = calls.stick(calls.define(), HANG, "note('ran')")
    child = daemon.process("child")
    daemon.send(Kill([hung]))
    assert daemon.end(hung).interrupted
    assert not exists(child)
    assert not daemon.ended[quick].interrupted
    assert behind in daemon.returned
    assert not calls.notes("ran")


def test_killing_a_call_that_has_not_begun_spares_the_one_in_progress(calls, daemon):
    running, behind = calls.batch(calls.define(), "wait_for('go')", "note('ran')")
    daemon.send(Kill([behind]))
    daemon.settle([behind])
    calls.touch("go")
    ended = daemon.end(running)
    assert (ended.interrupted, ended.outcome.reason) == (False, None)
    assert not calls.notes("ran")


def test_killing_the_call_of_a_worker_that_never_starts_frees_its_slot(calls, daemon):
    [call] = calls.feed(calls.define("note('worker'); wait_for('never')"), "")
    worker = daemon.process("worker")
    daemon.send(Kill([call]))
    daemon.until(lambda: daemon.freed)
    assert daemon.returned == [call]
    assert not exists(worker)


def test_losing_the_lease_ends_busy_and_idle_workers(calls, daemon):
    idle_group = calls.define()
    idle = calls.worker(idle_group)
    _, hung, behind = calls.stick(calls.define(), HANG, "note('ran')")
    child = daemon.process("child")
    daemon.lease(-1)
    assert daemon.end(hung).interrupted
    assert behind in daemon.returned
    assert not exists(child)
    eventually(lambda: not exists(idle))
    daemon.lease(3600)
    assert calls.call(idle_group, "").reason is None


def test_a_worker_over_its_memory_fails_the_call_in_progress(calls):
    group = calls.define(demand=Demand(memory_bytes=60 << 20))
    hog, after = calls.finish(group, ["kept = b'x' * (90 << 20); wait_for('never')", ""])
    assert (hog.reason, after.reason) == ("memory", None)
    assert b"--mem" in hog.stderr


def test_a_worker_that_died_while_idle_fails_no_call(calls):
    group = calls.define()
    calls.worker(group).send_signal(signal.SIGKILL)
    assert calls.finish(group, [""])[0].reason is None


def test_a_worker_that_dies_preparing_fails_a_call_instead_of_being_restarted(calls):
    assert calls.call(calls.define("def prepare(): os._exit(5)"), "").exit_code == 5


def test_a_setup_that_raises_fails_calls_without_a_worker_for_each(calls):
    outcomes = calls.finish(calls.define("note('starts'); import absent"), [""] * 200)
    assert {outcome.reason for outcome in outcomes} == {"launch"}
    assert all(b"No module named 'absent'" in outcome.stderr for outcome in outcomes)
    assert len(calls.notes("starts")) < 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"executable": "/absent/python"}, b"/absent/python"),
        ({"executable": "/bin/true"}, b"exited with code 0 as it started"),
        ({"executable": "/bin/false", "stderr": "none"}, b"exited with code 1 as it started"),
        ({"directory": b"/absent"}, b"cannot enter the directory"),
    ],
)
def test_a_worker_that_cannot_start_says_why(calls, daemon, options, message):
    outcome = calls.call(calls.define(**options), "")
    assert outcome.reason == "launch"
    assert message in outcome.stderr
    assert daemon.freed
