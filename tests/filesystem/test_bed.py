"""Each of the bed's conditions bites, or the tests that rest on it would prove nothing."""

import errno
import subprocess
import sys
import time

import pytest

from tests.conftest import PATIENCE_S, until
from tests.filesystem.bed import Calls

PRELUDE = """
import ctypes, fcntl, os, shutil, sqlite3, subprocess, sys, time
file, folder = os.open("file", os.O_RDWR | os.O_CREAT), os.scandir(".")

def spawn(action, *arguments):
    libc, actions = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.posix_spawn_file_actions_adddup2(actions, 1, 2)
    getattr(libc, f"posix_spawn_file_actions_add{action}")(actions, *arguments)
    return libc.posix_spawn(None, b"/bin/true", actions, None, (ctypes.c_char_p * 2)(b"x"), None)

for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except (OSError, sqlite3.Error) as error:
        print("refused", getattr(error, "errno", error), flush=True)
"""
CALLS = {
    Calls.OPEN: [
        "open('file')",
        "os.listdir()",
        "sqlite3.connect('db')",
        "spawn('open', 0, b'file', 0, 0)",
    ],
    Calls.MKDIR: ["os.mkdir('new')"],
    Calls.RENAME: ["os.replace('file', 'file')", "os.symlink('file', 'link')"],
    Calls.SYNC: ["os.fsync(file)", "os.fdatasync(file)"],
    Calls.REMOVE: ["os.rmdir('new')", "os.unlink('db')"],
    Calls.LOOK: [
        *("os.stat('file')", "os.lstat('file')", "os.fstat(file)", "os.readlink('link')"),
        *("os.statvfs('.')", "os.utime('file')", "os.chdir('.')", "next(folder)"),
        "spawn('chdir_np', b'.')",
    ],
    Calls.EXEC: ["subprocess.run('./missing')", "os.posix_spawn('./missing', ['x'], {})"],
    Calls.DATA: [
        *("os.write(file, b'x')", "os.pread(file, 1, 0)", "os.writev(file, [b'x'])"),
        *("os.sendfile(file, file, 0, 1)", "os.ftruncate(file, 0)", "os.close(file)"),
    ],
}


class Python:
    """An interpreter in the bed, which evaluates one expression at a time."""

    def __init__(self, process):
        self._process = process

    def begin(self, expression):
        print(expression, file=self._process.stdin, flush=True)

    def answer(self):
        return self._process.stdout.readline().strip()

    def __call__(self, expression):
        self.begin(expression)
        return self.answer()


@pytest.fixture
def python(fs):
    command = [sys.executable, "-c", PRELUDE, "n1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = fs.env | {"BED_CLOCK_OFFSET": "-7200"}
    with subprocess.Popen(command, cwd=fs.root, env=env, **pipes) as process:
        assert Python(process)("'ready'") == "ready"
        yield Python(process)
        process.communicate(timeout=PATIENCE_S)


def test_a_stall_holds_each_call_of_its_kind(fs, python):
    for kind, calls in CALLS.items():
        for call in calls:
            with fs.stalled(kind):
                python.begin(call)
                until(lambda: fs.waiting, f"{call} to stall")
            assert python.answer()


def test_a_stall_spares_other_kinds_nodes_and_directories(fs, python):
    with fs.stalled(Calls.ALL & ~Calls.SYNC):
        assert python("os.fsync(file)") == "None"
        assert python(f"os.mkdir('{fs.outside}/new')") == "None"
    with fs.stalled(node="n0"):
        assert python("os.fsync(file)") == "None"
    with fs.stalled(node="n1"):
        python.begin("os.fsync(file)")
        until(lambda: fs.waiting)


def test_a_delayed_call_takes_no_less_than_its_delay(fs, python):
    fs.delay(0.1)
    began = time.monotonic()
    python("os.mkdir('new')")
    assert time.monotonic() - began >= 0.1


def test_a_quota_refuses_what_takes_space_and_nothing_else(fs, python):
    python("os.write(file, b'x'), open('copy', 'w')")
    with fs.over_quota():
        for call in (
            *("open('new', 'w')", "os.mkdir('new')", "os.write(file, b'x')"),
            *("shutil.copyfile('file', 'copy')", "os.posix_fallocate(file, 0, 9)"),
        ):
            assert python(call) == f"refused {errno.EDQUOT}", call
        assert python("open('file').read(), os.unlink('copy')") == "('x', None)"
    assert python("os.write(file, b'x')") == "1"


def test_locks_are_refused(fs, python):
    fs.refuse_locks()
    for call in ("lockf", "flock"):
        assert python(f"fcntl.{call}(file, fcntl.LOCK_EX)") == f"refused {errno.ENOSYS}"
    assert python("sqlite3.connect('db').execute('create table t (x)')").startswith("refused")


def test_the_wall_clock_has_its_offset_and_its_steps(fs, python):
    fs.step_clock(-3600)
    in_sqlite = "sqlite3.connect('').execute(\"select strftime('%s')\").fetchone()[0]"
    for call in ("time.time()", in_sqlite):
        assert round((float(python(call)) - time.time()) / 3600) == -3
