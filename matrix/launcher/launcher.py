"""The launcher's side of the contract in matrix.model.launcher_messages: orders, and the lease."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import assert_never

from matrix.launcher import file_checks
from matrix.launcher.framing import Frames
from matrix.launcher.groups import Group
from matrix.launcher.loop import BufferedSocket, Loop, Timer, clock, watch_children
from matrix.launcher.output import writer
from matrix.launcher.output.excerpts import excerpts_for
from matrix.launcher.output.files import OutputDirectory
from matrix.launcher.process import tree
from matrix.launcher.process.commands import CommandRunner
from matrix.launcher.process.descriptors import DescriptorBudget
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.launcher.services import Services
from matrix.launcher.slurm.server import StepServer
from matrix.launcher.threads import Threads
from matrix.launcher.workers.functions import FunctionRunner
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import (
    SLOTS_PER_LAUNCHER,
    Define,
    Feed,
    FromPiece,
    Gauge,
    Kill,
    LauncherOrder,
    Lease,
    ReadExcerpts,
    Retire,
    Shed,
    Stamp,
    Undefine,
)

_THREADS = 4 * SLOTS_PER_LAUNCHER
"""Each slot may have a start under way, an earlier attempt's files to close, and remote shells."""
_TIDYING_S = 1.0
"""Once its daemon has gone, a launcher waits this long for each of two rounds of tidying."""


class Launcher:
    """Obeys the daemon's orders, and passes a slot on when the processes in it are dead."""

    def __init__(self, fd: int, node: NodeInfo, boot_time: float) -> None:
        budget = DescriptorBudget()
        self._loop = loop = Loop()
        watch_children(loop, self._on_signal)
        self._frames: Frames[LauncherOrder] = Frames(LauncherOrder)
        self._orders: deque[LauncherOrder] = deque()
        """Read in this turn of the loop, and not yet obeyed."""
        self._daemon = BufferedSocket(loop, fd, self._on_data)
        self._has_daemon = True
        self._reporter = Reporter(loop, self._daemon.send, boot_time)
        self._timer = Timer(loop, self._on_timer)
        # Apart, so that output that cannot be written holds up no start.
        self._threads, self._writing = Threads(loop, _THREADS), Threads(loop, writer.THREADS)
        self._checking = Threads(loop, file_checks.THREADS)
        self._file_checks = file_checks.FileChecker(self._checking, self._reporter, node)
        self._supervisor = Supervisor(
            loop,
            self._timer,
            self._threads,
            self._on_child,
            lambda: self._lease or 0.0,
            self._reporter.gauged,
        )
        self._output_directory = OutputDirectory(node.output_dir, node.name)
        services = Services(
            loop,
            node,
            os.open(os.devnull, os.O_RDWR),
            self._reporter,
            self._supervisor,
            budget,
            self._threads,
            writer.OutputWriter(self._writing, self._output_directory),
        )
        self._commands = CommandRunner(services)
        self._functions = FunctionRunner(services, self._check_lease)
        self._step_server = StepServer(services) if node.step_address else None
        self._groups: dict[int, Group] = {}
        self._lease: float | None = None

    def serve(self) -> None:
        """Serve until the daemon is gone. Not even a crash leaves a task running."""
        try:
            while self._has_daemon:
                self._turn()
            self._end_lease()
            self._tidy_until(lambda: not self._supervisor.executions)
            self._commands.launch_modes.remove_scratch_files()
            if self._step_server is not None:
                self._step_server.remove_scratch_files()
            self._tidy_until(lambda: not (self._threads.unfinished or self._writing.unfinished))
        finally:
            self._supervisor.abandon_all()
            tree.kill_descendants()

    def _tidy_until(self, is_done: Callable[[], bool]) -> None:
        deadline = clock() + _TIDYING_S
        while not is_done() and clock() < deadline:
            self._timer.fire_by(deadline)
            self._turn()

    def _turn(self) -> None:
        self._threads.hand_over()
        self._writing.hand_over()
        self._checking.hand_over()
        self._loop.turn()
        while True:
            self._checking.take_results()
            self._writing.take_results()
            self._threads.take_results()
            if not self._orders:
                break
            while self._orders:
                self._on_order(self._orders.popleft())
        # With nothing to kill, the end of the lease need not be noticed until the next order.
        if self._lease is not None and self._supervisor.executions:
            self._timer.fire_by(self._lease)
        self._reporter.end_turn()

    def _on_data(self, data: bytes) -> None:
        if not data:
            self._has_daemon = False
            self._daemon.stop()
            self._orders.clear()
        for order in self._frames.feed(data):
            # A renewal counts from when it is read, ahead of the orders that wait before it.
            if isinstance(order, Lease):
                self._lease = order.until
            self._orders.append(order)

    def _on_order(self, order: LauncherOrder) -> None:
        self._check_lease()
        match order:
            case Feed():
                self._feed(order)
            case Lease():
                self._reporter.mark_urgent()
            case Kill(attempts, at_once):
                self._kill(set(attempts), at_once)
            case FromPiece(attempt, piece, data):
                # The piece may have ended while this was on its way.
                if (execution := self._supervisor.executions.get(attempt)) and execution.mode:
                    execution.mode.on_forwarded(piece, data)
            case Stamp():
                self._file_checks.stamp(order)
            case ReadExcerpts():
                streams = [*self._commands.live_streams(), *self._functions.live_streams()]
                read = excerpts_for(order, streams, self._output_directory, self._reporter.now())
                self._checking.run(read, partial(self._reporter.excerpts, order))
            case Retire(job):
                self._functions.retire(job)
            case Gauge(room_bytes):
                self._supervisor.gauge.set_room(room_bytes)
            case Shed(attempt):
                self._supervisor.gauge.shed(attempt)
            case Define():
                self._define(order)
            case Undefine(number):
                group = self._groups.pop(number)
                assert not group.slots
                if not _has_workers(group.definition.spec):
                    self._commands.undefine(number)
            case _:
                assert_never(order)

    def _on_signal(self) -> None:
        # First, so that the child's pid is known.
        self._threads.take_results()
        self._on_child()

    def _on_child(self) -> None:
        self._check_lease()
        for execution in self._supervisor.reap():
            if execution.spec.python is None:
                self._commands.on_finished(self._groups[execution.group], execution)
            else:
                self._functions.on_finished(execution)

    def _on_timer(self) -> None:
        self._on_child()
        self._supervisor.enforce_deadlines()
        for group in self._groups.values():
            group.return_overdue()

    def _define(self, definition: Define) -> None:
        if not _has_workers(definition.spec):
            self._commands.define(definition)
            start = self._commands.start
        else:
            start = self._functions.start
        group = Group(definition, start, self._reporter, self._timer, self._check_lease)
        self._groups[definition.group] = group

    def _feed(self, feed: Feed) -> None:
        self._groups[feed.group].feed(feed)  # First, as it takes the idle workers that it can use.
        if feed.slots and feed.slots[0].gpu_ids:
            self._functions.free_gpus(self._groups.values())

    def _kill(self, attempts: set[int], at_once: bool) -> None:
        for group in self._groups.values():
            group.return_some(attempts)
        self._supervisor.interrupt(attempts, at_once)
        self._functions.kill(attempts, at_once)

    def _check_lease(self) -> bool:
        """Whether tasks may run. The first call after the lease runs out kills them."""
        # A renewal may be waiting in the socket. If that is valid now, the node has not been
        # evicted, so no other node has been given these tasks.
        while self._lease is not None and self._lease <= clock():
            if not self._daemon.read():
                self._end_lease()
        return self._lease is not None

    def _end_lease(self) -> None:
        self._lease = None
        self._supervisor.abandon_all()
        for group in self._groups.values():
            group.return_all()


def _has_workers(spec: JobSpec) -> bool:
    """A function with ranks gets fresh processes for each call, as a command does."""
    return spec.python is not None and not spec.demand.ranks
