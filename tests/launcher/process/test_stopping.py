import os
import signal

import psutil
import pytest

from matrix.model.launcher_messages import Kill
from tests.launcher.harness import eventually, exists

SLEEPER = "sh -c 'echo $$ >{name}; exec sleep 300'"
STUBBORN = "sh -c 'trap \"\" TERM; echo $$ >{name}; exec sleep 300'"
BY_SESSION = "env -i {} >/dev/null 2>&1"
BY_MARK = "setsid {} >/dev/null 2>&1"
BY_PIPE = "env -i setsid {}"
UNTRACEABLE = "env -i setsid {} >/dev/null 2>&1"


def sleeper(name, disguise="{}", template=SLEEPER):
    return disguise.format(template.format(name=name))


def gated(daemon, script, gate):
    """Start a task that ends when the returned function is called."""
    os.mkfifo(daemon.work / gate)
    attempt = daemon.start(f"{script}; cat {gate}")
    daemon.until(lambda: attempt in daemon.started)

    def finish():
        (daemon.work / gate).write_text("")
        return daemon.end(attempt)

    return finish


def test_a_killed_task_gets_sigterm_and_may_clean_up(daemon):
    script = f"trap 'echo cleaned; exit 0' TERM; {sleeper('child')} & wait"
    attempt = daemon.start(script, grace_s=300)
    daemon.process("child")
    daemon.send(Kill([attempt]))
    ended = daemon.end(attempt)
    assert (ended.interrupted, ended.outcome.stdout) == (True, b"cleaned\n")


def test_a_stopped_task_is_woken_to_die(daemon):
    attempt = daemon.start("echo $$ >pid; kill -STOP $$", grace_s=300)
    task = daemon.process("pid")
    eventually(lambda: task.status() == psutil.STATUS_STOPPED)
    daemon.send(Kill([attempt]))
    assert daemon.end(attempt).outcome.exit_code == 128 + signal.SIGTERM


def test_a_task_that_ignores_sigterm_is_killed_after_the_grace(daemon):
    attempt = daemon.start(f"exec {sleeper('pid', template=STUBBORN)}", grace_s=0.05)
    daemon.process("pid")
    daemon.send(Kill([attempt]), Kill([attempt]))
    assert daemon.end(attempt).outcome.exit_code == 128 + signal.SIGKILL


def test_a_kill_at_once_cuts_the_grace_short(daemon):
    attempt = daemon.start(f"exec {sleeper('pid', template=STUBBORN)}", grace_s=300)
    daemon.process("pid")
    daemon.send(Kill([attempt]), Kill([attempt], at_once=True))
    assert daemon.end(attempt).outcome.exit_code == 128 + signal.SIGKILL


@pytest.mark.parametrize(("template", "grace_s"), [(SLEEPER, 300), (STUBBORN, 0.05)])
def test_children_and_grandchildren_die_before_the_slot_is_freed(daemon, template, grace_s):
    bystander = gated(daemon, "true", "gate")
    family = {
        "child": "{} &",
        "grandchild": f"({UNTRACEABLE} & wait) &",
        "session": f"({BY_SESSION} &);",
        "mark": f"({BY_MARK} &);",
        "pipe": f"({BY_PIPE} &);",
    }
    script = " ".join(sleeper(name, disguise, template) for name, disguise in family.items())
    attempt = daemon.start(f"{script} wait", grace_s=grace_s)
    members = [daemon.process(name) for name in family]
    daemon.send(Kill([attempt]))
    daemon.until(lambda: daemon.freed)
    assert daemon.ended[attempt].interrupted
    assert not any(map(exists, members))
    assert bystander().outcome.reason is None


def test_a_process_that_keeps_forking_does_not_escape(daemon):
    loop = "trap '' TERM; echo $$ >pid; while :; do setsid sleep 300 & sleep 0.002; done"
    attempt = daemon.start(loop, grace_s=0.05)
    daemon.process("pid")
    daemon.send(Kill([attempt]))
    daemon.end(attempt)
    assert daemon.launcher.children(recursive=True) == []


def test_a_timeout_is_the_reason_whatever_the_exit_status(daemon):
    ended = daemon.end(daemon.start("trap 'exit 0' TERM; sleep 300 & wait", timeout_s=0.2))
    assert (ended.outcome.reason, ended.interrupted) == ("timeout", False)


def test_a_task_that_ends_in_time_is_not_timed_out(daemon):
    assert daemon.run("true", timeout_s=1e30).reason is None


def test_what_a_task_leaves_behind_may_finish(daemon):
    wait_for_the_leader = "while [ -e /proc/$$ ]; do sleep 0.01; done"
    outcome = daemon.run(f"echo late > >({wait_for_the_leader}; cat)")
    assert (outcome.reason, outcome.stdout, outcome.caveats) == (None, b"late\n", None)


@pytest.mark.slow
def test_what_a_task_leaves_behind_goes_on_while_it_works_up_to_the_grace(daemon):
    work = "while ((SECONDS < %d)); do :; done; echo done"
    finishes = daemon.start(f"({work % 3}) &", grace_s=300)
    never = daemon.start(f"({work % 300}) &", grace_s=2)
    outcome = daemon.end(finishes).outcome
    assert (outcome.stdout, outcome.caveats) == (b"done\n", None)
    assert daemon.end(never).outcome.caveats.killed.processes == 1


def test_what_a_task_leaves_behind_is_stopped_and_no_other_tasks_orphans_are(daemon):
    disguises = {"session": BY_SESSION, "mark": BY_MARK, "pipe": BY_PIPE}

    def leave(prefix, template):
        return "; ".join(f"({sleeper(prefix + n, d, template)} &)" for n, d in disguises.items())

    finish_first = gated(daemon, leave("a-", SLEEPER), "a")
    gated(daemon, leave("b-", SLEEPER), "b")
    firsts, seconds = ([daemon.process(p + name) for name in disguises] for p in ("a-", "b-"))
    ended = finish_first()
    assert (ended.outcome.reason, ended.interrupted) == (None, False)
    assert ended.outcome.caveats.killed.processes == len(firsts)
    assert not any(map(exists, firsts))
    assert all(map(exists, seconds))


@pytest.mark.slow
def test_an_untraceable_orphan_dies_with_the_last_attempt_that_could_own_it(daemon):
    finish_bystander = gated(daemon, "true", "a")
    finish_owner = gated(daemon, f"({sleeper('orphan', UNTRACEABLE)} &)", "b")
    orphan = daemon.process("orphan")
    finish_bystander()
    assert exists(orphan)
    # It is older than this one, which therefore does not keep it alive.
    gated(daemon, "true", "c")
    finish_owner()
    assert not exists(orphan)
