"""A directory that is as slow, stalled, lockless or full as a test or a benchmark says."""

import ctypes
import errno
import mmap
import shutil
import subprocess
from contextlib import contextmanager, suppress
from enum import IntFlag
from pathlib import Path
from unittest import SkipTest  # pytest honours it, and the benchmarks run without pytest.


class Calls(IntFlag):
    OPEN = 1
    MKDIR = 2
    RENAME = 4
    SYNC = 8
    REMOVE = 16
    LOOK = 32
    """stat, access, readlink, chdir, and changes to a file's attributes."""
    EXEC = 64
    DATA = 128
    """read, write, copy, truncate and close."""
    METADATA = OPEN | MKDIR | RENAME | SYNC
    ALL = 255


class _Conditions(ctypes.Structure):
    _NUMBERS = "delayed delay_us stalled space_error lock_error clock_step_s stall waiting"
    _fields_ = (
        *((name, ctypes.c_int32) for name in _NUMBERS.split()),
        ("node", ctypes.c_char * 36),
    )


def compile_library(scratch):
    if not shutil.which("gcc"):
        raise SkipTest("gcc is not installed")
    source, library = Path(__file__).with_name("preload.c"), scratch / "preload.so"
    flags = ("-shared", "-fPIC", "-O1", "-U_FORTIFY_SOURCE", "-w")
    subprocess.run(["gcc", *flags, "-o", library, source, "-ldl"], check=True)
    return library


class FileSystem:
    """Affects the processes that have `env`, in their calls on `root`, as soon as it is changed.

    `outside` is a directory for files that must stay quick, such as a log of the tasks' starts.
    """

    def __init__(self, library, root, outside):
        self.root, self.outside = root, outside
        with (outside / "conditions").open("w+b") as file:
            file.truncate(ctypes.sizeof(_Conditions))
            self._now = _Conditions.from_buffer(mmap.mmap(file.fileno(), 0))
        self.env = {"LD_PRELOAD": str(library), "BED_ROOT": str(root), "BED_CONDITIONS": file.name}

    def delay(self, seconds, calls=Calls.METADATA):
        self._now.delay_us, self._now.delayed = round(seconds * 1e6), calls if seconds else 0

    @contextmanager
    def stalled(self, calls=Calls.ALL, *, node=""):
        """With `node`, only that node's daemon and launchers are affected."""
        self._now.stall, self._now.waiting = self._now.stall + 1, 0
        self._now.node, self._now.stalled = node.encode(), calls
        try:
            yield
        finally:
            self._now.stalled = 0

    @property
    def waiting(self):
        """How many calls the present stall holds, or held until their process was killed."""
        return self._now.waiting if self._now.stalled else 0

    @contextmanager
    def over_quota(self):
        """Every write and every new file is refused, and `statvfs` still shows free space."""
        self._now.space_error = errno.EDQUOT
        try:
            yield
        finally:
            self._now.space_error = 0

    def refuse_locks(self, error=errno.ENOSYS):
        self._now.lock_error = error

    def step_clock(self, seconds):
        """Moves every process's wall clock. BED_CLOCK_OFFSET in its environment moves one's."""
        self._now.clock_step_s += seconds


@contextmanager
def small_disk(path, megabytes):
    """Mounts a real file system of this size, which deleting a file gives space back to."""
    mount = ("mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", path)
    if (done := subprocess.run(mount, capture_output=True, text=True)).returncode:
        raise SkipTest(f"cannot mount a tmpfs here: {done.stderr.strip()}")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    """Takes all the free space, with the file that it returns."""
    with (filler := disk / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(1 << 16))
    return filler
