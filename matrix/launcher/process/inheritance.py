"""Giving a task the umask, limits, niceness and signals of its submitter.

All of it is in place before the task's program is loaded. posix_spawn is fast, but its child has
the umask of the calling thread, and the limits and ignored signals of the launcher. So a thread
takes on the umask, and the launcher the few soft limits that it can live with. For anything else,
the launcher forks, and the child changes itself.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from matrix.launcher.process import linux
from matrix.launcher.process.state import LIMITS, own_state, set_limit
from matrix.model.process import UNLIMITED, ProcessState

_PORTABLE = ("CORE", "FSIZE", "NOFILE", "STACK")
"""These limits say how a program is to run. The others, and niceness, say how a site shares out one
machine: a login node's would kill long tasks, or starve MPI of locked memory."""
_SHARED = ("NOFILE", "STACK", "CORE")
"""The soft limits that the launcher may take on."""
_SPARE_DESCRIPTORS = 512
_LEAST_STACK_BYTES = 2 << 20
_OF_TERMINALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT),
    *(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
)
"""nohup, a script's `&` and `$(...)` at a prompt ignore some of these. So the launcher ignores them
all, for its children to inherit."""
_UNITS = {"CPU": " s", "RTTIME": " µs"} | dict.fromkeys(
    ("AS", "CORE", "DATA", "FSIZE", "MEMLOCK", "MSGQUEUE", "RSS", "STACK"), " bytes"
)

Revoke = Callable[[], None]


class LauncherState:
    """The state that the launcher began with, and the soft limits that it has now.

    Those change only while no spawn has them on loan, or after the loans are revoked.
    """

    def __init__(self) -> None:
        self.initial = replace(own_state(), ignored=(), blocked=())
        """What a task gets whose spec has no state."""
        for number in _OF_TERMINALS:
            signal.signal(number, signal.SIG_IGN)
        # `watch_children` will stop ignoring that one.
        self.ignored = frozenset(own_state().ignored) - {signal.SIGCHLD}
        self._soft = _shared_part(self.initial)
        self._descriptors = 0
        """How many the launcher may need."""
        self.loans: set[Revoke] = set()
        """A borrower removes its own."""
        self._lock = threading.Lock()

    def allow_descriptors(self, count: int) -> bool:
        """Let the launcher open so many from now on. Returns False if its hard limit is lower."""
        soft, hard = self.initial.limits["NOFILE"]
        if count > hard:
            return False
        with self._lock:
            self._descriptors = count
            if not self._can_live_with(self._soft):
                for revoke in self.loans.copy():
                    revoke()
                self._change((max(soft, count), *self._soft[1:]))
        return True

    def lend(self, soft: tuple[int, ...], revoke: Revoke) -> bool:
        """Have these soft limits while `revoke` is among the loans, if possible.

        `revoke` must see to it that no child which is made after the call runs its program.
        """
        with self._lock:
            if soft != self._soft:
                if self.loans or not self._can_live_with(soft):
                    return False
                self._change(soft)
            self.loans.add(revoke)
        return True

    def _can_live_with(self, soft: tuple[int, ...]) -> bool:
        (files, stack, _), (own_files, own_stack, _) = soft, _shared_part(self.initial)
        wanted = max(self._descriptors, min(own_files, self._descriptors + _SPARE_DESCRIPTORS))
        return files >= wanted and stack >= min(own_stack, _LEAST_STACK_BYTES)

    def _change(self, soft: tuple[int, ...]) -> None:
        for name, old, new in zip(_SHARED, self._soft, soft, strict=True):
            if new != old:
                set_limit(name, new, self.initial.limits[name][1])
        self._soft = soft


launcher_state = cache(LauncherState)
"""There is one, as limits belong to the process. The main thread must be the first to ask."""


class TaskInheritance:
    """What the processes of one spec inherit on this node. Several threads may use it at once."""

    def __init__(self, submitter: ProcessState | None) -> None:
        self._launcher = launcher = launcher_state()
        own = launcher.initial
        self.state, self.unmet = granted(submitter or own, own, _may_have_niceness)
        state = self.state
        self._has_other_umask = state.umask != own.umask
        self._soft = _shared_part(state)
        self._limits = {
            name: pair
            for name, pair in state.limits.items()
            if name in _SHARED or pair != own.limits[name]
        }
        self._needs_fork = (
            state.niceness != own.niceness
            or not launcher.ignored.issuperset(state.ignored)
            or any(
                name not in _SHARED or hard != own.limits[name][1]
                for name, (_, hard) in self._limits.items()
            )
        )

    def enter_umask(self) -> bool:
        """Give this thread the umask until `leave_umask`. A container may refuse a thread that."""
        if self._has_other_umask:
            if not linux.unshare_directory_and_umask():
                return False
            os.umask(self.state.umask)
        return True

    def leave_umask(self) -> None:
        if self._has_other_umask:
            os.umask(self._launcher.initial.umask)

    def enter(self, revoke: Revoke) -> bool:
        """Whether, until `leave`, a child that this thread spawns inherits it all.

        `revoke` is as for `LauncherState.lend`.
        """
        if self._needs_fork or not self._launcher.lend(self._soft, revoke):
            return False
        if self._has_other_umask and not self.enter_umask():
            self.leave(revoke)
            return False
        return True

    def leave(self, revoke: Revoke) -> None:
        self._launcher.loans.remove(revoke)
        if self._has_other_umask:
            self.leave_umask()

    def impose(self) -> None:
        """Make it this process's own. Only for a forked child, just before it execs."""
        state = self.state
        os.umask(state.umask)
        if state.niceness is not None:
            os.setpriority(os.PRIO_PROCESS, 0, state.niceness)
        for number in {*self._launcher.ignored, *state.ignored, signal.SIGPIPE, signal.SIGXFSZ}:
            linux.libc.signal(number, int(number in state.ignored))  # SIG_IGN, or SIG_DFL.
        linux.libc.sigprocmask(signal.SIG_SETMASK, linux.signal_set(state.blocked), None)
        # Last, as a limit on memory may leave Python none.
        for name, (soft, hard) in reversed(self._limits.items()):
            set_limit(name, soft, hard)


def granted(
    wanted: ProcessState, node: ProcessState, may_have_niceness: Callable[[int], bool]
) -> tuple[ProcessState, tuple[str, ...]]:
    """The state that a node gives a submitter's tasks, and in words what it cannot give."""
    is_here = wanted.machine == node.machine
    limits, unmet = dict(node.limits), []
    for name, (_, ceiling) in node.limits.items():
        if name in wanted.limits and (is_here or name in _PORTABLE):
            soft, hard = wanted.limits[name]
            hard = min(hard, ceiling) if is_here else ceiling
            limits[name] = min(soft, hard), hard
            if soft > hard:
                got, asked = _amount(name, hard), _amount(name, soft)
                unmet.append(f"{LIMITS[name]}: {got}, not {asked}")
    niceness = node.niceness
    if is_here and wanted.niceness not in (None, niceness):
        assert wanted.niceness is not None
        if may_have_niceness(wanted.niceness):
            niceness = wanted.niceness
        else:
            unmet.append(f"niceness: {niceness}, not {wanted.niceness}")
    if is_here and wanted.group not in (None, node.group):
        unmet.append(f"group: {node.group}, not {wanted.group}")
    return replace(wanted, limits=limits, niceness=niceness, group=node.group), tuple(unmet)


def _amount(name: str, limit: int) -> str:
    return "unlimited" if limit == UNLIMITED else f"{limit:,}{_UNITS.get(name, '')}"


def _shared_part(state: ProcessState) -> tuple[int, ...]:
    return tuple(state.limits[name][0] for name in _SHARED)


def _may_have_niceness(niceness: int) -> bool:
    """Anyone may be nicer. Whether we may be less nice is known only by trying, on this thread."""
    if niceness > (own := os.getpriority(os.PRIO_PROCESS, 0)):
        return True
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
        os.setpriority(os.PRIO_PROCESS, 0, own)
        return True
    return False
