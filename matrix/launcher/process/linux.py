"""The system calls that Python's os module lacks, or makes slow."""

import ctypes
import fcntl
import os
import termios
import time
from array import array
from collections.abc import Iterable

SIGNAL_RECORD_BYTES = 128
"""What a signalfd gives for each signal."""

_PR_SET_CHILD_SUBREAPER = 36
_TFD_TIMER_ABSTIME = 1
_CLONE_FS = 0x200

libc = ctypes.CDLL(None, use_errno=True)
_quick_libc = ctypes.PyDLL(None)
"""For calls that never block. It keeps the interpreter's lock, which is costly to get back."""
SignalSet = ctypes.c_uint64 * 16
_TimerSetting = ctypes.c_long * 4
_count = array("i", [0])
_status = (ctypes.c_int * 1)()
_usage = (ctypes.c_long * 18)()
_RU_MAXRSS = 4


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


class Semaphore:
    """Posting this gives up the interpreter's lock, which releasing one of Python's locks does not.

    So the thread that wakes can run at once, instead of going back to sleep to wait for that lock.
    """

    def __init__(self) -> None:
        self._memory = (ctypes.c_long * 8)()
        _checked(libc.sem_init(self._memory, 0, 0))

    def post(self) -> None:
        libc.sem_post(self._memory)

    def wait(self) -> None:
        while libc.sem_wait(self._memory):
            pass  # It was interrupted.


def set_child_subreaper() -> None:
    _checked(libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def unshare_directory_and_umask() -> bool:
    """Give this thread its own, for good. Returns False if a container refuses that."""
    return not libc.unshare(_CLONE_FS)


def signal_set(signals: Iterable[int]) -> "ctypes.Array[ctypes.c_uint64]":
    """Unlike sigaddset, this also takes the two signals that the C library keeps for itself."""
    return SignalSet(sum({1 << (number - 1) for number in signals}))


def signalfd(signals: Iterable[int]) -> int:
    """A non-blocking descriptor that is readable while one of these blocked signals is pending."""
    return _checked(libc.signalfd(-1, signal_set(signals), os.O_CLOEXEC | os.O_NONBLOCK))


def timerfd() -> int:
    """A non-blocking timer on the boot clock."""
    return _checked(libc.timerfd_create(time.CLOCK_BOOTTIME, os.O_CLOEXEC | os.O_NONBLOCK))


def set_timerfd(fd: int, at: float) -> None:
    """Make the timer readable from `at` on, and not before. Zero disarms it."""
    setting = _TimerSetting(0, 0, int(at), int(at % 1 * 1e9))
    _checked(libc.timerfd_settime(fd, _TFD_TIMER_ABSTIME, setting, None))


def reap_child() -> tuple[int, int, int] | None:
    """A dead child's pid, exit code and ru_maxrss, if there is one.

    Finding none is cheaper than with os.wait4, which builds a whole record or an exception.
    """
    pid = _quick_libc.wait4(-1, _status, os.WNOHANG, _usage)
    return (pid, os.waitstatus_to_exitcode(_status[0]), _usage[_RU_MAXRSS]) if pid > 0 else None


def unread_bytes(pipe: int) -> int:
    fcntl.ioctl(pipe, termios.FIONREAD, _count)
    return _count[0]
