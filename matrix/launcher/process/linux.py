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

libc = ctypes.CDLL(None, use_errno=True)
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


def set_child_subreaper() -> None:
    _checked(libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def signalfd(signals: Iterable[int]) -> int:
    """A non-blocking descriptor that is readable while one of these blocked signals is pending."""
    mask = SignalSet()
    for number in signals:
        _checked(libc.sigaddset(mask, number))
    return _checked(libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK))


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
    pid = libc.wait4(-1, _status, os.WNOHANG, _usage)
    return (pid, os.waitstatus_to_exitcode(_status[0]), _usage[_RU_MAXRSS]) if pid > 0 else None


def unread_bytes(pipe: int) -> int:
    fcntl.ioctl(pipe, termios.FIONREAD, _count)
    return _count[0]
