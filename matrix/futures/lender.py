"""In a worker: decides when its task is waiting, and when it needs its cores again.

The main thread lends at once in a wait that we know of. All else is up to the lender's own thread,
which takes a task for waiting if it has unfinished futures and uses next to no CPU.
"""

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from matrix.launcher.process import tree
from matrix.launcher.workers.loan import CoreLoan, LoanState

FIRST_LOOK_S, SLOWEST_HELD_S, SLOWEST_LENT_S = 0.01, 0.1, 0.4
"""Each look that changes nothing doubles the time until the next."""
BUSY, STIRRING = 0.25, 0.05
"""Parts of a core. A task computes if it uses the first, or the second and still wants a CPU."""
UNPAUSED_S = 0.1
"""For this long a task may compute without its cores, as to act on a timeout."""
_PAUSE = signal.SIGRTMAX - 2
"""It is never sent, but only simulated, so that no system call is interrupted."""

_lenders: dict[CoreLoan, "Lender"] = {}
_creation = threading.Lock()


def lender_of(loan: CoreLoan) -> "Lender":
    with _creation:
        if loan not in _lenders:
            _lenders[loan] = Lender(loan)
        return _lenders[loan]


class Lender:
    def __init__(self, loan: CoreLoan) -> None:
        self._loan = loan
        self._watched: dict[object, Callable[[], object]] = {}
        self._waiting: set[int] = set()
        """The threads that are in `waiting`."""
        self._main = threading.main_thread().ident
        self._is_main_here = False
        """The main thread may have the loan's lock, so it must not be paused."""
        self._may_pause = threading.get_ident() == self._main and not signal.getsignal(_PAUSE)
        if self._may_pause:
            signal.signal(_PAUSE, self._pause)
        threading.Thread(target=self._run, name="matrix-lender", daemon=True).start()

    def watch(self, has_unfinished: Callable[[], object]) -> Callable[[], None]:
        key = object()

        def end() -> None:
            self._watched.pop(key, None)

        with self._here(), self._loan.changed:
            self._watched[key] = has_unfinished
            self._loan.changed.notify_all()
        return end

    @contextlib.contextmanager
    def waiting(self, timeout_s: float | None) -> Iterator[None]:
        loan, thread, began = self._loan, threading.get_ident(), time.monotonic()
        with self._here():
            try:
                with loan.changed:
                    self._waiting.add(thread)
                    if thread == self._main:
                        loan.lend()
                    if len(self._waiting) == 1 and not self._watched:
                        loan.changed.notify_all()
                yield
            except (TimeoutError, KeyboardInterrupt, SystemExit):
                # It may only wait again, or kill the very task that has its cores.
                timeout_s = 0.0
                raise
            finally:
                self._waiting.discard(thread)
                if timeout_s != 0 and self._main not in self._waiting:
                    loan.reclaim()
                    loan.await_answer(timeout_s and began + timeout_s - time.monotonic())

    @contextlib.contextmanager
    def _here(self) -> Iterator[None]:
        if threading.get_ident() != self._main or self._is_main_here:
            yield
            return
        self._is_main_here = True
        try:
            yield
        finally:
            self._is_main_here = False

    def _pause(self, *_: object) -> None:
        if not self._is_main_here and self._loan.is_in_call:
            with self._here():
                self._loan.await_answer()

    def _may_be_waiting(self) -> bool:
        return bool(self._waiting) or any(each() for each in list(self._watched.values()))

    def _run(self) -> None:
        loan = self._loan
        while True:
            state = loan.state
            if state in (LoanState.RECLAIMING, LoanState.FORGONE):
                self._receive()
            elif not self._rest(state, FIRST_LOOK_S):
                self._look_while(state)

    def _receive(self) -> None:
        loan = self._loan
        loan.receive(FIRST_LOOK_S)
        while loan.is_unanswered:
            meter = _CpuMeter()
            loan.receive(UNPAUSED_S)
            if loan.is_unanswered and self._may_pause and meter.is_computing():
                _thread.interrupt_main(_PAUSE)  # type: ignore[arg-type]

    def _look_while(self, state: LoanState) -> None:
        """Until anything happens."""
        rest_s, meter = FIRST_LOOK_S, _CpuMeter()
        slowest_s = SLOWEST_HELD_S if state is LoanState.HELD else SLOWEST_LENT_S
        while not self._rest(state, rest_s):
            self._look(state, meter)
            rest_s, meter = min(2 * rest_s, slowest_s), _CpuMeter()

    def _rest(self, state: LoanState, seconds: float) -> bool:
        """Returns whether anything has happened meanwhile."""
        loan = self._loan
        with loan.changed:
            is_needed = self._watched or self._waiting or state is not LoanState.HELD
            return loan.state is not state or loan.changed.wait(seconds if is_needed else None)

    def _look(self, state: LoanState, meter: "_CpuMeter") -> None:
        if state is LoanState.HELD:
            if self._may_be_waiting() and meter.is_idle():
                self._loan.lend()
        elif not self._may_be_waiting() or meter.is_computing():
            self._loan.reclaim()


class _CpuMeter:
    """What this process and its descendants have used since it was made, but for this thread."""

    def __init__(self) -> None:
        self._since, self._used_s = time.monotonic(), self._read()

    def is_computing(self) -> bool:
        share = self._share()
        return share > BUSY or (share > STIRRING and self._wants_cpu())

    def is_idle(self) -> bool:
        return self._share() < BUSY and not self._wants_cpu()

    def _share(self) -> float:
        return (self._read() - self._used_s) / (time.monotonic() - self._since)

    def _read(self) -> float:
        others_s = sum(map(tree.cpu_seconds, _descendants()))
        return time.process_time() - time.thread_time() + others_s

    def _wants_cpu(self) -> bool:
        return any(map(tree.is_busy, _descendants())) or any(map(_is_running, _other_threads()))


def _descendants() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return tree.trees(tree.children(os.getpid()))


def _other_threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}


def _is_running(thread: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[:1] == [b"R"]
    return False
