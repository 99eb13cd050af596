import os
import pty
import signal
import termios

import pytest

from tests.cli.support import HELD, read_until, release, started

LEAVE_SCREEN = b"\x1b[?1049l"


@pytest.mark.slow
def test_without_a_terminal_it_prints_once_what_runs_waits_and_failed(here):
    here("run", "echo no luck >&2; exit 7", status=1)
    here("submit", "--name", "held", "--array", "1-20", HELD)
    here.until(lambda: started(here) == 8)
    # A sample shows only the nodes and jobs that answered in time.
    wanted = ("4 up   Cores: 8/8 busy   Tasks: 8 running", "held", "exit status 7: no luck")
    here.until(lambda: all(map(here("top", "--interval", "1ms").stdout.count, wanted)))
    here.until(lambda: loads(here.json("top", "--interval", "1ms")) == [(2, 0)] * 4)
    release(here)
    here("wait", "last")


def loads(nodes):
    return [(node["busy_cores"], node["tasks_per_second"]) for node in nodes]


@pytest.mark.parametrize("ending", ["q", signal.SIGINT, signal.SIGTERM])
def test_it_leaves_the_terminal_as_it_was(here, ending):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)
    top = here.start("top", stdin=theirs, stdout=theirs, env={**here.env, "TERM": "xterm"})
    read_until(ours, b"STEALS/S")
    assert termios.tcgetattr(theirs) != before
    if ending == "q":
        os.write(ours, b"q")
    else:
        top.send_signal(ending)
    read_until(ours, LEAVE_SCREEN)
    assert top.communicate()[1].strip() == ""
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


@pytest.mark.slow
def test_it_starts_no_cluster(matrix):
    assert "no cluster is up" in matrix("top", status=3).stderr
