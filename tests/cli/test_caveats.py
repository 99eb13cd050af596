"""What the closing summary says of tasks that succeeded, and the memory that they show."""

import resource
import sys

import pytest

from matrix import Executor

pytestmark = pytest.mark.slow

WRITER = "seq 3 | tee >(sleep %d; cat > out)"
HOW = "For `>(...)`, write `(COMMAND) 3>&1 | cat`."


def test_the_summary_names_what_was_killed(here):
    (here.cwd / "lines").write_text(f"true\n{WRITER % 300}\nsleep 301 &\n")
    for said in (here("run", "--quiet", "--file", "lines").stderr, here("wait", "last").stderr):
        assert "killed the processes that 2 tasks left running" in said and HOW in said
        assert "  task 2: sleep 300 (2 processes in all)\n  task 3: sleep 301\n" in said


def test_so_it_does_for_a_failure_and_for_ranks_on_any_node(here):
    assert "  task 1: sleep 300\n" in here("run", "sleep 300 & false", status=1).stderr
    said = here("run", "--ranks", 3, "sleep 300 &").stderr
    assert "  task 1: sleep 300 (3 processes in all)\n" in said


@pytest.mark.parametrize("command", [f"({WRITER % 2}) 3>&1 | cat", "seq 3 > >(cat > out)"])
def test_a_writer_that_is_waited_for_or_about_to_end_raises_no_alarm(here, command):
    assert here("run", "--quiet", command).stderr == ""
    assert (here.cwd / "out").read_text() == "1\n2\n3\n"


def test_the_summary_says_once_that_a_limit_could_not_be_given(matrix):
    def lower():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 32, 1 << 32))

    matrix("up", preexec_fn=lower)
    ran = matrix("run", "--quiet", "--array", "1-3", "true")
    assert ran.stderr.count("file size (ulimit -f): 4,294,967,296 bytes, not unlimited") == 1
    assert matrix("run", "--quiet", "true", preexec_fn=lower).stderr == ""


@pytest.mark.parametrize("ranks", [(), ("--ranks", 3)])
def test_the_memory_shown_is_the_one_to_size_mem_by(here, ranks):
    hog = f"{sys.executable} -Sc 'import time; held = b\"x\" * (50 << 20); time.sleep(3)'"
    [task] = here.json("run", *ranks, pipeline := f"{hog} | {hog}")
    mebibytes = task["max_rss_bytes"] >> 20
    here("run", *ranks, "--mem", f"{mebibytes * 11 // 10}M", pipeline)
    [task] = here.json("run", *ranks, "--mem", f"{mebibytes * 8 // 10}M", pipeline, status=1)
    assert task["reason"] == "memory"


def test_an_executor_warns_of_what_was_killed(here, caplog):
    with Executor(here.dir) as pool:
        assert pool.shell("sleep 300 &").result().returncode == 0
    assert "left running: sleep 300." in caplog.text
