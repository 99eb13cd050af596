"""The code that runs in a worker process: its side of matrix.launcher.workers.protocol."""

import ctypes
import io
import os
import select
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from matrix.launcher.framing import Frames, Message, frame
from matrix.launcher.workers import loan
from matrix.launcher.workers.loan import CoreLoan, LoanState
from matrix.launcher.workers.protocol import DRAIN, READY, CallResult, WorkerDescriptors
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import FUSE_S, Attempt
from matrix.model.outcome import INLINE_BYTES
from matrix.model.values import ValueFile

_READ_BYTES = 64 * 1024
_libc = ctypes.CDLL(None)
_putenv = ctypes.PyDLL(None).putenv
"""It keeps the interpreter's lock."""
_c_stdout = ctypes.c_void_p.in_dll(_libc, "stdout")

last_log = -1
"""As in `WorkerDescriptors`. A launcher of the first release gives none."""

Answer = tuple[bool, bytes, ValueFile | None, tuple[ValueFile, ...]]
"""A `CallResult` without its times."""


class CallHandler(Protocol):
    log: bytes | None
    """That of the latest call, as in `Outcome`."""

    def prepare(self, batch: list[Attempt]) -> None:
        """Prepare for calls that are about to be made. The launcher may yet take any back."""

    def call(self, attempt: Attempt) -> Answer:
        """Make a call. Its value has at most INLINE_BYTES."""

    def call_and_keep(self, attempt: Attempt) -> Answer:
        """The value of a success stays in memory, for a later call or for `store`."""

    def store(self, attempt: Attempt) -> Answer | None:
        """The answer of a call whose value was kept, or None if a later call has taken that."""


def serve(fd: int, make_handler: Callable[[JobSpec | bytes], CallHandler]) -> None:
    """Make calls until the launcher has no more. An exception ends the process."""
    global last_log
    try:
        launcher = _LauncherSocket(fd)
        last_log = launcher.pipes.last_log
        caller = _Caller(launcher)
        setup = launcher.receive(Frames(JobSpec | bytes))
        if isinstance(setup, JobSpec):
            loan.current = launcher.loan
        handler = make_handler(setup)
        batches = Frames(list[Attempt])
        while True:
            launcher.send(READY)
            caller.make_calls(handler, launcher.receive(batches))
    except _LauncherHungUp:
        return
    except BaseException:
        traceback.print_exc()
        # An orderly exit would wait for any threads that a function has left.
        os._exit(1)


class _LauncherHungUp(Exception):
    """Ends `serve`: the launcher has closed the socket."""


class _LauncherSocket:
    def __init__(self, fd: int) -> None:
        # The socket may have come as standard input, which functions must find empty.
        self._socket = socket.socket(fileno=os.dup(fd))
        self._socket.setblocking(True)
        with open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), fd)
        _, fds, _, _ = socket.recv_fds(self._socket, 1, len(WorkerDescriptors._fields))
        for pipe in fds:
            os.set_inheritable(pipe, False)
        self.pipes = WorkerDescriptors(*fds)
        self.loan = CoreLoan(self._socket)

    def send(self, byte: bytes) -> None:
        try:
            self._socket.send(byte, socket.MSG_NOSIGNAL)
        except ConnectionError as error:
            raise _LauncherHungUp from error

    def receive(self, frames: Frames[Message]) -> Message:
        while not (messages := frames.feed(self._read())):
            pass
        return messages[0]

    def drain(self) -> None:
        """Wait until the launcher has read all that is now in the pipes."""
        self.send(DRAIN)
        self._read()

    def _read(self) -> bytes:
        try:
            data = self._socket.recv(_READ_BYTES)
        except ConnectionError as error:
            raise _LauncherHungUp from error
        if not data:
            raise _LauncherHungUp
        return data


class _Variable:
    """An environment variable that is changed in place, for Python and for C.

    An assignment to os.environ is several times slower, and the C library keeps every value that
    it was ever given.
    """

    def __init__(self, name: bytes) -> None:
        self._name = name
        self._mirror: dict[bytes, bytes] = vars(os.environb)["_data"]
        # Never freed: the environment points to it until the process ends.
        _libc.malloc.restype = ctypes.c_void_p
        self._entry = (ctypes.c_char * 64).from_address(_libc.malloc(64))

    def set(self, number: int) -> None:
        value = b"%d" % number
        if self._mirror.get(self._name) != value:
            self._mirror[self._name] = value
            self._entry.value = b"%b=%b" % (self._name, value)
            # Each time, as a function that restores os.environ replaces the entry with a copy.
            _putenv(self._entry)


class _Caller:
    def __init__(self, launcher: _LauncherSocket) -> None:
        self._launcher = launcher
        self._loan = launcher.loan
        self._pid = os.getpid()
        self._task, self._attempt = _Variable(b"MATRIX_TASK"), _Variable(b"MATRIX_ATTEMPT")
        self._output = select.poll()
        self._output.register(launcher.pipes.stdout, select.POLLIN)
        self._output.register(launcher.pipes.stderr, select.POLLIN)
        self._streams = (sys.stdout, sys.stderr)
        assert isinstance(sys.stdout, io.TextIOWrapper)
        # So that a call which crashes or is killed keeps the lines that it printed.
        sys.stdout.reconfigure(line_buffering=True)

    def make_calls(self, handler: CallHandler, batch: list[Attempt]) -> None:
        tickets = self._launcher.pipes.tickets
        started = time.time()
        boot_time = started - time.clock_gettime(time.CLOCK_BOOTTIME)
        handler.prepare(batch)
        for attempt in batch:
            try:
                if not os.read(tickets, 1):
                    raise _LauncherHungUp
            except BlockingIOError:
                return
            self._loan.is_in_call = True
            if attempt.fused:
                result = self._call_fused(handler, attempt, started, boot_time)
                self._end_call(succeeded=True)
                self._write(frame(result))
                started = (result.fused[-1] if result.fused else result).ended
                continue
            self._task.set(attempt.index)
            self._attempt.set(attempt.number)
            succeeded, value, written, read = handler.call(attempt)
            self._end_call(succeeded=succeeded)
            assert len(value) <= INLINE_BYTES
            ended = boot_time + time.clock_gettime(time.CLOCK_BOOTTIME)
            # The bytes of a CallResult, without the cost of making one.
            if written or read or handler.log:
                rest = written, read, (), handler.log
                self._write(frame((succeeded, started, ended, value, *rest)))
            else:  # A launcher of the first release takes no further fields.
                self._write(frame((succeeded, started, ended, value)))
            started = ended

    def _call_fused(
        self, handler: CallHandler, attempt: Attempt, started: float, boot_time: float
    ) -> CallResult:
        calls, deadline = (attempt, *attempt.fused), time.monotonic() + FUSE_S
        results: list[CallResult] = []
        for call in calls:
            self._task.set(call.index)
            self._attempt.set(call.number)
            succeeded, value, written, read = handler.call_and_keep(call)
            self._exit_if_forked(succeeded=succeeded)
            ended = boot_time + time.clock_gettime(time.CLOCK_BOOTTIME)
            results.append(
                CallResult(succeeded, started, ended, value, written, read, (), handler.log)
            )
            started = ended
            if not succeeded or time.monotonic() > deadline:
                break
            if self._loan.state is not LoanState.HELD:
                break
        for call, result in zip(calls, results, strict=False):
            if result.succeeded:
                stored = handler.store(call) or (True, None, None, ())
                result.succeeded, result.value, result.value_file, _ = stored
        read = tuple(dict.fromkeys(file for result in results for file in result.read))
        return replace(results[0], read=read, fused=tuple(results[1:]))

    def _end_call(self, *, succeeded: bool) -> None:
        self._flush()
        self._exit_if_forked(succeeded=succeeded)
        self._loan.is_in_call = False
        if self._loan.was_used:
            self._loan.end_call()
        if self._output.poll(0):
            self._launcher.drain()

    def _exit_if_forked(self, *, succeeded: bool) -> None:
        """The function may have forked, and its child have returned too."""
        if os.getpid() != self._pid:
            self._flush()
            os._exit(0 if succeeded else 1)

    def _flush(self) -> None:
        for stream in self._streams:
            try:  # noqa: SIM105 - contextlib.suppress costs more than the flush.
                stream.flush()
            except (ValueError, OSError):
                pass  # A function has closed it.
        _libc.fflush(_c_stdout)

    def _write(self, data: bytes) -> None:
        while True:
            try:
                if not (data := data[os.write(self._launcher.pipes.results, data) :]):
                    return
            except BlockingIOError:
                pass
            self._launcher.drain()
