"""What `run` prints, and what it does when it is interrupted or its output has nowhere to go."""

import fcntl
import hashlib
import os
import pty
import random
import re
import signal
import struct
import subprocess
import termios
from contextlib import suppress

import psutil
import pytest

from tests.cli.support import (
    HELD,
    counts,
    daemons,
    interruptible,
    peak_bytes,
    release,
    started,
    words,
)
from tests.faults.support import await_death


@pytest.mark.slow
def test_output_is_exact_whole_and_on_its_own_stream(here):
    script = r"printf '{}\377\0'; sleep 0.05; printf '\r\n{}'; printf 'e{}\376' >&2"
    said = here("run", "-k", script, ":::", 1, 2, text=False)
    assert said.stdout == b"1\xff\0\r\n12\xff\0\r\n2"
    assert re.search(b"e1\xfe.*e2\xfe\nmatrix: job", said.stderr, re.DOTALL)
    assert here("logs", "last", text=False).stdout == said.stdout
    assert here("logs", "last", 2, "--stderr", text=False).stdout == b"e2\xfe"
    [logged] = here.json("logs", "last", 1)
    assert os.fsencode(logged["stdout"]) == b"1\xff\0\r\n1"


@pytest.mark.slow
def test_a_hundred_megabytes_are_kept_exactly_in_flat_memory(here):
    block = random.Random(1).randbytes(1_000_003)
    (here.cwd / "block").write_bytes(block)
    expected = hashlib.sha1(block * 100).digest()
    nodes = daemons(here)
    processes = [*nodes, *(launcher for node in nodes for launcher in node.children())]
    before = [peak_bytes(process.pid) for process in processes]
    for arguments in (("run", "cat", *["block"] * 100), ("logs", "last")):
        command = here.start(*arguments, text=False)
        assert hashlib.file_digest(command.stdout, "sha1").digest() == expected
        assert command.wait() == 0
    for process, peak in zip(processes, before, strict=True):
        assert peak_bytes(process.pid) - peak < 30 << 20
    here("forget", "last")


@pytest.mark.slow
def test_a_million_lines_are_submitted_in_little_memory(matrix):
    matrix("up", "--cores", 1)
    submit = matrix.start("submit", "--each", "-", "sleep 600; echo", stdin=subprocess.PIPE)
    peaks = []
    for start, stop in ((0, 100_000), (100_000, 1_000_000)):
        submit.stdin.writelines(f"some/directory/sample-{n}.fastq\n" for n in range(start, stop))
        peaks.append(peak_bytes(submit.pid))
    assert submit.communicate()[0] == "1\n"
    assert peaks[1] - peaks[0] < 20 << 20
    assert matrix.json("status")[0]["total"] == 1_000_000


@pytest.mark.slow
def test_quiet_prints_only_failures_also_in_order(here):
    said = here("run", "--quiet", "-k", "echo {#}; exit {}", ":::", 1, 0, 1, status=1)
    assert said.stdout == "1\n3\n"


@pytest.mark.slow
def test_a_reader_that_leaves_ends_the_job_quietly(here):
    run = here.start("run", "--array", "1-1000000", "echo", "{}")
    run.stdout.readline()
    run.stdout.close()
    assert run.wait() == 141
    assert all(re.match(r"matrix: job .* done", line) for line in run.stderr)
    assert counts(here).keys() == {"succeeded", "cancelled"}


@pytest.mark.slow
def test_a_full_standard_output_cancels_the_job_and_a_full_standard_error_does_not(here):
    with open("/dev/full", "w") as full:
        said = here("run", "echo; sleep {}", ":::", 0, 600, stdout=full, status=1)
        assert "cannot write to standard output: No space left" in said.stderr
        assert counts(here) == {"succeeded": 1, "cancelled": 1}
        assert here("run", "echo a; echo b >&2", stderr=full).stdout == "a\n"


def test_closed_streams_discard_the_output(here):
    here("run", "echo kept; echo b >&2", preexec_fn=lambda: os.closerange(0, 3))
    assert here("logs", "last").stdout == "kept\n"


def test_a_non_blocking_pipe_loses_nothing(here):
    said = here("run", "seq", 500_000, preexec_fn=lambda: os.set_blocking(1, False))
    assert said.stdout.split() == list(map(str, range(1, 500_001)))


def test_ctrl_c_cancels_the_job_and_all_its_descendants(here):
    script = "(sleep 600 & echo $! >> pids; wait) & setsid sleep 600 & echo $! $$ >> pids; wait"
    run = here.start("run", script, preexec_fn=interruptible)
    here.until(lambda: len(words(here.cwd / "pids")) == 3)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert not any(psutil.pid_exists(int(pid)) for pid in words(here.cwd / "pids"))
    assert counts(here) == {"cancelled": 1}


def test_a_second_ctrl_c_returns_without_waiting_for_the_grace(here):
    run = here.start("run", "--grace", "1h", f"trap '' TERM; {HELD}", preexec_fn=interruptible)
    here.until(lambda: started(here))
    run.send_signal(signal.SIGINT)
    assert any("cancelling job" in line for line in run.stderr)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert "Traceback" not in run.stderr.read()
    release(here)
    assert here.json("wait", "last", status=1)[0]["cancelled"] == 1


@pytest.mark.slow
def test_ctrl_c_during_submission_submits_nothing(here):
    before = here.json("status")
    run = here.start("run", stdin=subprocess.PIPE, preexec_fn=interruptible)
    run.stdin.write("touch ran\n" * 50_000)
    run.stdin.flush()
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert here.json("status") == before
    assert not (here.cwd / "ran").exists()


@pytest.mark.slow
def test_ctrl_c_while_the_cluster_starts_leaves_a_usable_directory(matrix):
    run = matrix.start("run", "--local-nodes", 2, HELD, preexec_fn=interruptible)
    matrix.until(lambda: list(matrix.dir.glob("epochs/*/n1.log")))
    run.send_signal(signal.SIGINT)
    assert "Traceback" not in run.communicate()[1]
    assert run.returncode == 130
    assert matrix("run", "echo", "a").stdout == "a\n"


@pytest.mark.slow
def test_a_suspended_run_prints_the_output_after_its_cluster_has_stopped(matrix):
    run = matrix.start("run", "-k", f"{HELD}; echo {{}}", ":::", "a", "b")
    matrix.until(lambda: started(matrix))
    [daemon] = daemons(matrix)
    run.send_signal(signal.SIGSTOP)
    release(matrix)
    await_death([daemon])
    run.send_signal(signal.SIGCONT)
    assert (run.communicate()[0], run.returncode) == ("a\nb\n", 0)


def test_the_bar_fits_a_narrow_terminal_and_leaves_only_the_output(here):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    run = here.start(
        *("run", "-k", f"echo {{}}; test {{}} = a || {{ {HELD}; }}", ":::", "a", "b"),
        stdout=theirs,
        stderr=theirs,
        env=here.env | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(2, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    seen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while block := terminal.read(4096):
            if re.search(rb"\[#+\.+\] 1/2 done.* left", seen := seen + block):
                release(here)
    assert run.wait() == 0
    lines = [line.split("\r\x1b[K") for line in seen.decode().split("\r\n")]
    assert all(len(version) < 50 for line in lines for version in line)
    assert re.fullmatch(r"a\nb\nmatrix: job .*\n", "\n".join(line[-1] for line in lines))
