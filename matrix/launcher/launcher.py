"""The launcher's side of the contract in matrix.model.launcher_messages: orders, and the lease."""

import os
from typing import TYPE_CHECKING, assert_never

from matrix.launcher.framing import Frames
from matrix.launcher.groups import Group
from matrix.launcher.loop import BufferedSocket, Loop, Timer, clock, watch_children
from matrix.launcher.process import tree
from matrix.launcher.process.commands import CommandRunner
from matrix.launcher.process.descriptors import DescriptorBudget
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import (
    Define,
    Feed,
    Kill,
    LauncherOrder,
    Lease,
    Relayed,
    Undefine,
)

if TYPE_CHECKING:
    from matrix.launcher.slurm.server import StepServer
    from matrix.launcher.workers.functions import FunctionRunner


class _DaemonGone(Exception):
    """Ends `serve`: the daemon has closed its socket."""


class Launcher:
    """Obeys the daemon's orders, and passes a slot on when the processes in it are dead."""

    def __init__(self, fd: int, node: NodeInfo) -> None:
        self._node = node
        self._budget = DescriptorBudget()
        self._loop = loop = Loop()
        watch_children(loop, self._on_child)
        self._orders: Frames[LauncherOrder] = Frames(LauncherOrder)
        self._reporter = Reporter(loop, BufferedSocket(loop, fd, self._on_data).send)
        self._timer = Timer(loop, self._on_timer)
        self._supervisor = Supervisor(loop, self._timer)
        self._null = os.open(os.devnull, os.O_RDWR)
        self._commands = CommandRunner(
            loop, node, self._null, self._reporter, self._supervisor, self._budget
        )
        self._functions: FunctionRunner | None = None
        self._groups: dict[int, Group] = {}
        self._lease: float | None = None
        self._step_server: StepServer | None = None
        if node.step_address:
            from matrix.launcher.slurm import server

            self._step_server = server.StepServer(loop, node, self._supervisor)

    def serve(self) -> None:
        """Serve until the daemon is gone. Not even a crash leaves a task running."""
        try:
            while True:
                self._loop.turn()
                self._reporter.end_turn()
        except _DaemonGone:
            pass
        finally:
            self._supervisor.abandon_all()
            tree.kill_descendants()
            self._commands.remove_scratch_files()
            if self._step_server is not None:
                self._step_server.close()
        for execution in self._supervisor.executions.values():
            execution.discard()
        if self._functions is not None:
            self._functions.close()

    def _on_data(self, data: bytes) -> None:
        if not data:
            raise _DaemonGone
        for order in self._orders.feed(data):
            self._on_order(order)

    def _on_order(self, order: LauncherOrder) -> None:
        # A lease that ran out during a pause is not revived by a renewal waiting in the socket:
        # the tasks may have been given to another node in between.
        self._check_lease()
        match order:
            case Feed():
                self._feed(order)
            case Lease(until):
                self._lease = until
                self._watch_lease()
            case Kill(attempts, at_once):
                self._kill(set(attempts), at_once)
            case Relayed(attempt, piece, data):
                # The piece may have ended while this was on its way.
                if (execution := self._supervisor.executions.get(attempt)) and execution.mode:
                    execution.mode.on_relay(piece, data)
            case Define():
                self._define(order)
            case Undefine(number):
                group = self._groups.pop(number)
                assert not group.slots
                if group.definition.spec.python is None:
                    self._commands.undefine(number)
            case _:
                assert_never(order)

    def _on_child(self) -> None:
        self._check_lease()
        for execution in self._supervisor.reap():
            if execution.spec.python is None:
                self._commands.on_finished(execution)
                self._groups[execution.group].fill(execution.slot)
            else:
                self._load_functions().on_finished(execution)

    def _on_timer(self) -> None:
        self._on_child()
        self._supervisor.enforce_deadlines()
        for group in self._groups.values():
            group.return_overdue()
        self._watch_lease()

    def _define(self, definition: Define) -> None:
        if definition.spec.python is None:
            self._commands.define(definition)
            start = self._commands.start
        else:
            start = self._load_functions().start
        group = Group(definition, start, self._reporter, self._timer, self._check_lease)
        self._groups[definition.group] = group

    def _feed(self, feed: Feed) -> None:
        group = self._groups[feed.group]
        if self._functions is not None and group.definition.spec.python is None:
            self._functions.free_gpus(feed.slots)
        group.feed(feed)
        self._watch_lease()

    def _kill(self, attempts: set[int], at_once: bool) -> None:
        for group in self._groups.values():
            group.return_some(attempts)
        self._supervisor.interrupt(attempts, at_once)
        if self._functions is not None:
            self._functions.kill(attempts, at_once)

    def _load_functions(self) -> "FunctionRunner":
        """Most launchers never see a function call, and start sooner without this package."""
        if self._functions is None:
            from matrix.launcher.workers.functions import FunctionRunner
            from matrix.launcher.workers.pool import WorkerPool

            pool = WorkerPool(
                self._loop, self._node, self._null, self._reporter, self._supervisor, self._budget
            )
            self._functions = FunctionRunner(self._loop, pool, self._reporter, self._check_lease)
        return self._functions

    def _check_lease(self) -> bool:
        """Whether tasks may run. The first call after the lease runs out kills them."""
        if self._lease is None:
            return False
        if clock() < self._lease:
            return True
        self._lease = None
        self._supervisor.abandon_all()
        for group in self._groups.values():
            group.return_all()
        return False

    def _watch_lease(self) -> None:
        # With nothing to kill, the end of the lease need not be noticed until the next order.
        if self._supervisor.executions and self._lease is not None and self._check_lease():
            self._timer.fire_by(self._lease)
