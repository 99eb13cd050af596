"""Supervising every execution until its last process is dead.

The launcher adopts orphans, so every process of an execution descends from a leader or from an
orphan. A process's children are adopted before it can be reaped. So an execution has finished if,
once its leaders are reaped, one listing of the launcher's children shows no orphan that could be
its own. Only the ranks that Slurm starts descend from neither. They report themselves.

Linux lists a child under the thread that started it, and since 3.19 an orphan under the main one.
That starts nothing, so a child whose pid the loop has yet to hear is not taken for an orphan.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from functools import partial

from matrix.launcher.errors import StartFailure, Starved, as_launch_error
from matrix.launcher.loop import NEVER, Loop, Timer, clock
from matrix.launcher.process import leftovers, linux, memory, tree
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.process.gauge import MemoryGauge
from matrix.launcher.process.leftovers import LINGER_S, LeftoverProcesses
from matrix.launcher.process.orphans import Orphans
from matrix.launcher.process.peaks import PeakMemory
from matrix.launcher.process.sampler import MemorySampler
from matrix.launcher.process.spawn import Start
from matrix.launcher.slurm.daemon_step import was_job_terminated
from matrix.launcher.threads import Threads
from matrix.model.launcher_messages import Gauged
from matrix.model.outcome import Reason

_ADOPTED_POLL_S = 0.02
"""No signal tells of the death of another process's child."""


class Supervisor:
    def __init__(
        self,
        loop: Loop,
        timer: Timer,
        threads: Threads,
        on_ending: Callable[[], None],
        lease_end: Callable[[], float],
        on_gauged: Callable[[Gauged], None],
    ) -> None:
        """`on_ending` must call `reap`. So must the handler of `timer`, and `enforce_deadlines`."""
        self.executions: dict[int, Execution] = {}
        """The unfinished executions, by attempt."""
        self._leaders: dict[int, Execution] = {}
        """By the pid of each leader that is not yet reaped."""
        self._ending: list[Execution] = []
        """The unfinished executions that are no longer active."""
        self._helpers: dict[int, Callable[[int], None]] = {}
        self._starts = 0
        self._early_exits: dict[int, tuple[float, int, int]] = {}
        """By pid: the time, exit code and ru_maxrss of unknown children reaped during starts."""
        self._threads = threads
        self._on_ending = on_ending
        self._lease_end = lease_end
        sampler = MemorySampler(threads, self.executions, self._roots_of_each)
        self._peaks = PeakMemory(loop, sampler)
        self._limits = memory.MemoryLimits(loop, self._members_of_each, self._on_excess)
        self.gauge = MemoryGauge(loop, sampler, on_gauged, self._on_excess)
        self._orphans = Orphans()
        self._timer = timer
        self._pid = os.getpid()
        self._listing = os.open(f"/proc/self/task/{self._pid}/children", os.O_RDONLY)

    def add(self, execution: Execution) -> None:
        """Supervise an execution. The caller must go on to `start` or `await_piece`."""
        self.executions[execution.attempt.id] = execution
        if not self._peaks.is_polling:
            self._peaks.start_polling()
        if execution.spec.demand.memory_bytes:
            self._limits.watch(execution)
        if self.gauge.is_asleep:
            self.gauge.wake()

    def start(
        self,
        execution: Execution,
        work: Callable[[Start], None],
        then: Callable[[int, StartFailure | None], None],
        on_helper_exit: Callable[[int], None] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        """Do `work` on a thread, and supervise the child that it may spawn.

        `then` is given the child's pid or 0, and any failure, before the child's exit is handled.
        The child is a leader, or with `on_helper_exit` a *helper*: that is supervised as the
        execution's orphan, so it has no say in the outcome. `quiet` is as for `Threads.run`.
        """
        assert execution.state is ExecutionState.RUNNING
        if not execution.active() and execution in self._ending:
            self._ending.remove(execution)
        execution.starts.append(start := Start(self._lease_end))
        self._starts += 1
        on_result = partial(self._on_start, execution, start, then, on_helper_exit)
        self._threads.run(partial(_try_start, work, start), on_result, quiet=quiet)

    def start_clock(self, execution: Execution) -> None:
        """Count the timeout, now that the execution no longer waits for the file system."""
        execution.has_started = True
        own = execution.attempt.limits
        timeout_s = (own and own.timeout_s) or execution.spec.timeout_s
        if timeout_s is not None and execution.state is ExecutionState.RUNNING:
            self._enter(execution, ExecutionState.RUNNING, execution.started + timeout_s)

    def fail_to_start(self, execution: Execution, failure: StartFailure) -> None:
        if isinstance(failure, Starved) and not execution.has_started:
            execution.is_starved = True
        else:
            error = as_launch_error(failure)
            self.fail(execution, "launch", error.exit_code, error.stderr_line)

    def adopt(self, execution: Execution, process: tree.ProcessIdentity) -> None:
        """Supervise a process that is not our descendant."""
        execution.adopted = [*filter(tree.is_alive, execution.adopted), process]

    def find(self, mark: bytes) -> Execution | None:
        return next(
            (execution for execution in self.executions.values() if execution.mark == mark), None
        )

    def await_piece(self, execution: Execution) -> None:
        """Keep the execution going, even without a leader, until `stop_awaiting`."""
        execution.awaits_piece = True

    def stop_awaiting(self, execution: Execution) -> None:
        """From now on the execution ends with its leaders, or at once if it has none."""
        if execution.awaits_piece:
            execution.awaits_piece = False
            if not execution.active():
                self._ending.append(execution)
                # No child's death will prompt a look at it.
                self._timer.fire_by(clock())

    def fail(self, execution: Execution, reason: Reason, exit_code: int, remark: bytes) -> None:
        """Stop the execution with this outcome, unless it was ending already."""
        if execution.state is ExecutionState.RUNNING:
            execution.reason, execution.exit_code, execution.remark = reason, exit_code, remark
            self._find_orphans()
            self._terminate(execution)

    def reap(self) -> list[Execution]:
        """Reap dead children, and return the executions that have finished."""
        self._collect()
        if self._has_orphans() or any(map(_adopted, self._ending)):
            finished = self._take_finished()
        else:
            finished, self._ending = self._ending, []
        for execution in finished:
            del self.executions[execution.attempt.id]
            if execution.spec.demand.memory_bytes:
                self._limits.forget(execution)
        return finished

    def enforce_deadlines(self) -> None:
        """Call this after `reap`, so that an exit which is noticed late is not a timeout."""
        now = clock()
        due = [execution for execution in self.executions.values() if execution.deadline <= now]
        if due:
            self._find_orphans()
        for execution in due:
            if execution.state is ExecutionState.TERMINATED:
                self._kill(execution)
            elif stalled_s := execution.take_stalled_s():
                execution.deadline = now + stalled_s
            elif execution.state is ExecutionState.LINGERING:
                self._review_leftovers(execution, now)
            else:
                execution.reason = "timeout"
                self._terminate(execution)
        for execution in self.executions.values():
            self._timer.fire_by(execution.deadline)

    def interrupt(self, attempts: Iterable[int], at_once: bool) -> None:
        """Stop whichever of these attempts are running, with their grace unless `at_once`."""
        executions = [
            self.executions[attempt] for attempt in attempts if attempt in self.executions
        ]
        if executions:
            self._find_orphans()
        for execution in executions:
            # A piece's own failure stands: the Kill may be a result of it, by way of another piece.
            execution.interrupted |= execution.mode is None or execution.reason is None
            if at_once:
                self._kill(execution)
            elif execution.state in (ExecutionState.RUNNING, ExecutionState.LINGERING):
                self._terminate(execution)

    def abandon_all(self) -> None:
        """SIGKILL everything, without waiting."""
        # This withdraws the starts, so the listing that follows misses no child that could run.
        for execution in self.executions.values():
            execution.interrupted = execution.abandoned = True
            self._enter(execution, ExecutionState.KILLED, NEVER)
        adopted = [pid for execution in self.executions.values() for pid in _adopted(execution)]
        tree.kill(tree.trees(tree.children(self._pid) + adopted))

    def _on_start(
        self,
        execution: Execution,
        start: Start,
        then: Callable[[int, StartFailure | None], None],
        on_helper_exit: Callable[[int], None] | None,
        failure: StartFailure | None,
    ) -> None:
        pid = start.pid
        early = self._early_exits.pop(pid, None)
        if early and early[0] < start.called:
            early = None  # That was another process with the same pid.
        if on_helper_exit is None:
            execution.started = start.running_since or clock()
        if pid:
            execution.has_started = True
            execution.sessions.add(pid)
            if not early:
                self._add_child(execution, pid, on_helper_exit)
        then(pid, failure)
        if early and on_helper_exit:
            on_helper_exit(early[1])
        elif early:
            self._on_leader_exit(execution, pid, early[1])
        if early:
            self._peaks.record(execution, early[2])
        execution.starts.remove(start)
        self._starts -= 1
        if not self._starts:
            self._early_exits.clear()
        if not execution.active():
            self._ending.append(execution)
            self._on_ending()

    def _add_child(
        self, execution: Execution, pid: int, on_helper_exit: Callable[[int], None] | None
    ) -> None:
        if on_helper_exit is None:
            self._leaders[pid] = execution
            execution.leaders.append(pid)
        else:
            self._helpers[pid] = on_helper_exit
            self._orphans.assign(pid, execution)
        # It may have missed the signal that the rest of its execution got.
        if execution.state is ExecutionState.KILLED:
            self._kill(execution)
        elif execution.state is ExecutionState.TERMINATED:
            tree.signal_groups(tree.trees([pid]), signal.SIGTERM)

    def _collect(self) -> None:
        while child := linux.reap_child():
            pid, code, ru_maxrss = child
            if execution := self._leaders.pop(pid, None):
                execution.leaders.remove(pid)
                if not execution.active():
                    self._ending.append(execution)
                self._on_leader_exit(execution, pid, code)
            else:
                execution = self._orphans.reaped(pid)
                if on_exit := self._helpers.pop(pid, None):
                    on_exit(code)
                elif self._starts:
                    self._early_exits[pid] = (clock(), code, ru_maxrss)
                    self._threads.hurry()
            if execution:
                self._peaks.record(execution, ru_maxrss)

    def _on_leader_exit(self, execution: Execution, pid: int, code: int) -> None:
        if execution.mode is not None:
            execution.mode.on_exit(pid, code)
        execution.note_exit(code)

    def _on_excess(self, execution: Execution, remark: bytes) -> None:
        if execution.reason is None:
            execution.reason, execution.exit_code, execution.remark = (
                "memory",
                128 + signal.SIGKILL,
                remark,
            )
        # With a grace it could take the memory that the node has promised to other tasks.
        self._kill(execution)

    def _has_orphans(self) -> bool:
        return bool(self._helpers or os.pread(self._listing, 1, 0))

    def _find_orphans(self) -> None:
        adopted = tree.children_of_thread(self._pid, self._pid)
        self._orphans.update(adopted, self.executions.values(), clock())

    def _take_finished(self) -> list[Execution]:
        """Remove and return the inactive executions that have no process left to wait for."""
        self._find_orphans()
        tree.kill(tree.trees(self._orphans.unowned()))
        now = clock()
        finished, waiting = [], []
        for execution in self._ending:
            uncertain_until = self._orphans.uncertain_until(execution)
            if now < uncertain_until:
                self._timer.fire_by(uncertain_until)
            elif _adopted(execution):
                self._timer.fire_by(now + _ADOPTED_POLL_S)
            elif not self._orphans.of(execution):
                self._orphans.release(execution)
                finished.append(execution)
                continue
            waiting.append(execution)
            if execution.state is ExecutionState.RUNNING:
                self._linger(execution, now)
            elif execution.state is ExecutionState.KILLED:
                # What was forked during the last round of signals has been adopted by now.
                self._kill(execution)
        self._ending = waiting
        return finished

    def _linger(self, execution: Execution, now: float) -> None:
        execution.take_stalled_s()  # What is left behind gets no credit for earlier stalls.
        until = min(now + execution.spec.grace_s, execution.deadline)
        execution.leftovers = LeftoverProcesses(self._trees(execution), until)
        self._enter(execution, ExecutionState.LINGERING, now + LINGER_S)

    def _review_leftovers(self, execution: Execution, now: float) -> None:
        left, pids = execution.leftovers, self._trees(execution)
        assert left is not None
        if now < left.until and left.are_working(pids):
            execution.deadline = min(now + LINGER_S, left.until)
        else:
            execution.killed = leftovers.describe(pids)
            self._terminate(execution)

    def _terminate(self, execution: Execution) -> None:
        members = self._members(execution)
        if not was_job_terminated():  # A second SIGTERM might cut a checkpoint short.
            tree.signal_groups(members, signal.SIGTERM)
        # A stopped process could not use its grace.
        tree.signal_groups(members, signal.SIGCONT)
        self._enter(execution, ExecutionState.TERMINATED, clock() + execution.spec.grace_s)

    def _kill(self, execution: Execution) -> None:
        tree.kill(self._members(execution))
        self._enter(execution, ExecutionState.KILLED, NEVER)

    def _members(self, execution: Execution) -> list[int]:
        members = self._trees(execution)
        # A signal is about to cut the ancestry that ties some of them to the execution.
        execution.sessions |= tree.sessions(members)
        return members

    def _members_of_each(self, executions: Collection[Execution]) -> list[list[int]]:
        return list(map(tree.trees, self._roots_of_each(executions)))

    def _roots_of_each(self, executions: Collection[Execution]) -> list[list[int]]:
        self._find_orphans()
        return list(map(self._roots, executions))

    def _trees(self, execution: Execution) -> list[int]:
        return tree.trees(self._roots(execution))

    def _roots(self, execution: Execution) -> list[int]:
        return execution.leaders + self._orphans.of(execution) + _adopted(execution)

    def _enter(self, execution: Execution, state: ExecutionState, deadline: float) -> None:
        execution.state, execution.deadline = state, deadline
        self._timer.fire_by(deadline)
        if state is not ExecutionState.RUNNING:
            for start in execution.starts:
                start.withdraw()
                self._threads.hurry()
            self.stop_awaiting(execution)


def _try_start(work: Callable[[Start], None], start: Start) -> StartFailure | None:
    try:
        work(start)
    except StartFailure as failure:
        return failure
    return None


def _adopted(execution: Execution) -> list[int]:
    return [process.pid for process in execution.adopted if tree.is_alive(process)]
