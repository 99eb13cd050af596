"""Running the attempts that are commands, or have ranks. Each has an Execution of its own."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import StartFailure, Starved, start_error
from matrix.launcher.groups import Group
from matrix.launcher.mpi.calls import command_of_ranks
from matrix.launcher.mpi.launch_modes import LaunchModes
from matrix.launcher.output.capture import Capture
from matrix.launcher.output.excerpts import LiveStream
from matrix.launcher.output.spool import Spool
from matrix.launcher.output.writer import has_file
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.services import Services
from matrix.model.launcher_messages import SLOTS_PER_LAUNCHER, Attempt, Define, Ended, Slot
from matrix.model.live_output import DESCRIPTORS
from matrix.model.outcome import INLINE_BYTES, Outcome


class CommandRunner:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._reporter, self._supervisor = services.reporter, services.supervisor
        self._budget, self._writer = services.budget, services.writer
        self._starters: dict[int, ProcessStarter] = {}
        self._jobs: dict[int, int] = {}
        """Both are by group."""
        self.launch_modes = LaunchModes(services)
        self._donor: Execution | None = None
        """A finished execution whose pipes are kept for the next attempt of its group."""
        self._closing = 0
        """How many executions have given up their slots and still have files open."""

    def define(self, definition: Define) -> None:
        if definition.spec.python:
            definition = replace(definition, spec=command_of_ranks(definition.spec))
        self._starters[definition.group] = ProcessStarter(self._services.node, definition)
        self._jobs[definition.group] = definition.job

    def undefine(self, group: int) -> None:
        del self._starters[group], self._jobs[group]
        self._replace_donor(None)
        if not self._starters:
            self.launch_modes.remove_scratch_files()

    def start(self, group: Group, slot: Slot, attempt: Attempt) -> None:
        starter, rank_map = self._starters[group.definition.group], attempt.rank_map
        execution = starter.new_execution(slot, attempt)
        extra = 0
        if rank_map:
            extra = self.launch_modes.descriptors(group.definition.spec, rank_map)
        if not self._budget.reserve(attempt.id, extra):
            raise Starved
        try:
            self._connect(execution, group.definition.job)
        except OSError as error:
            execution.close_pipes()
            self._budget.release(attempt.id)
            raise start_error(error, "open a pipe for", b"output") from error
        self._supervisor.add(execution)
        if rank_map:
            self.launch_modes.begin(starter, execution, rank_map, group.definition.spec)
        else:
            then = partial(self._on_start, execution)
            self._supervisor.start(execution, partial(starter.run, execution), then, quiet=True)

    def live_streams(self) -> Iterator[LiveStream]:
        for execution in self._supervisor.executions.values():
            if execution.spec.python is None and execution.has_started:
                job, captures = self._jobs[execution.group], (execution.stdout, execution.stderr)
                for stream, capture in zip(DESCRIPTORS, captures, strict=True):
                    if source := capture.spool if capture else execution.redirects.get(stream):
                        yield LiveStream(job, execution.attempt, stream, source)

    def on_finished(self, group: Group, execution: Execution) -> None:
        """Report an execution whose last process is dead, and pass its slot on."""
        outcome = execution.finish(self._reporter.boot_time)
        stdout, stderr = execution.take_output()
        if execution.may_pass_pipes():
            self._replace_donor(execution)
        else:
            execution.close_pipes()
        if isinstance(stdout, bytes) and isinstance(stderr, bytes) and not execution.has_files():
            if stdout or stderr:
                outcome = replace(outcome, stdout=stdout, stderr=stderr)
            self._release_and_report(group, execution, outcome)
        elif has_file(stdout) or has_file(stderr) or self._must_keep_slot(group, execution):
            report = partial(self._release_and_report, group, execution)
            self._close_files(
                execution, partial(self._writer.finish, outcome, stdout, stderr, report)
            )
        else:
            report = partial(self._report_late, group, execution)
            write = partial(self._writer.finish, outcome, stdout, stderr, report)
            self._closing += 1
            self._close_files(execution, partial(self._on_closed, execution, write))
            group.fill(execution.slot)

    def _must_keep_slot(self, group: Group, execution: Execution) -> bool:
        """Whether the slot waits until the attempt's files are closed and its output is written."""
        return (
            # The node must hear of a failure before it starts another task, and takes a gang's
            # slot for the end of the piece.
            execution.reason is not None
            or execution.interrupted
            or execution.is_starved
            or bool(execution.spec.outputs)
            or execution.attempt.rank_map is not None
            # Only slots bound what can pile up behind a slow file system.
            or self._closing >= SLOTS_PER_LAUNCHER
            or self._writer.is_congested(group.definition.job)
        )

    def _connect(self, execution: Execution, job: int) -> None:
        """Give the execution a pipe for each stream that is kept."""
        spec, rank_map, null = execution.spec, execution.attempt.rank_map, self._services.null
        if self._donor is not None and self._donor.group == execution.group:
            execution.inherit_pipes(self._donor)
            self._donor = None
        else:
            inline_bytes = INLINE_BYTES // (len(rank_map.pieces) if rank_map else 1)
            loop = self._services.loop
            if spec.stdout == "keep":
                execution.stdout = Capture(loop, Spool(self._writer, job, inline_bytes))
            if spec.stderr == "keep":
                execution.stderr = Capture(loop, Spool(self._writer, job, inline_bytes))
        out, err = execution.stdout, execution.stderr
        execution.fds = [null, out.writer if out else null, err.writer if err else null]

    def _on_start(self, execution: Execution, pid: int, failure: StartFailure | None) -> None:
        if failure is None:
            self._supervisor.start_clock(execution)
            self._reporter.started(execution.attempt.id, execution.started, execution.input_stamps)
        else:
            self._supervisor.fail_to_start(execution, failure)

    def _close_files(self, execution: Execution, then: Callable[[list[str]], None]) -> None:
        if execution.has_files():
            self._services.threads.run(execution.close_files, then)
        else:
            then([])

    def _on_closed(
        self, execution: Execution, write: Callable[[list[str]], None], losses: list[str]
    ) -> None:
        self._closing -= 1
        self._budget.release(execution.attempt.id)
        write(losses)

    def _release_and_report(self, group: Group, execution: Execution, outcome: Outcome) -> None:
        self._budget.release(attempt := execution.attempt.id)
        if execution.has_started or execution.reason is not None:
            outcome = _with_stamps(outcome, execution)
            self._reporter.ended(Ended(attempt, outcome, execution.interrupted))
        else:
            self._reporter.returned([attempt])
        group.pass_on(execution.slot, is_starved=execution.is_starved)

    def _report_late(self, group: Group, execution: Execution, outcome: Outcome) -> None:
        self._reporter.ended(Ended(execution.attempt.id, _with_stamps(outcome, execution)))
        if not group.backlog:
            # The node is waiting for this, as it would for the slot.
            self._reporter.mark_urgent()

    def _replace_donor(self, execution: Execution | None) -> None:
        if self._donor is not None:
            self._donor.close_pipes()
        self._donor = execution


def _with_stamps(outcome: Outcome, execution: Execution) -> Outcome:
    return replace(outcome, files=execution.files.stamps) if execution.files else outcome
