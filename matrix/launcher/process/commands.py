"""Running the attempts that are commands. Each has an Execution of its own."""

import os
from typing import TYPE_CHECKING

from matrix.launcher.errors import LaunchError, Starved
from matrix.launcher.groups import Group
from matrix.launcher.loop import Loop
from matrix.launcher.process.descriptors import DescriptorBudget
from matrix.launcher.process.environment import NodeInfo, ProcessResources
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import Attempt, Define, Slot

if TYPE_CHECKING:
    from matrix.launcher.mpi.launch_modes import LaunchModes


class CommandRunner:
    def __init__(
        self,
        loop: Loop,
        node: NodeInfo,
        null: int,
        reporter: Reporter,
        supervisor: Supervisor,
        budget: DescriptorBudget,
    ) -> None:
        self._loop, self._node, self._null = loop, node, null
        self._reporter, self._supervisor, self._budget = reporter, supervisor, budget
        self._starters: dict[int, ProcessStarter] = {}
        """By group."""
        self._launch_modes: LaunchModes | None = None
        self._donor: Execution | None = None
        """A finished execution whose pipes are kept for the next attempt of its group."""

    def define(self, definition: Define) -> None:
        self._starters[definition.group] = ProcessStarter(
            self._loop, self._node, self._null, definition
        )

    def undefine(self, group: int) -> None:
        del self._starters[group]
        # Staying in the job's directory would keep its file system from being unmounted.
        os.chdir("/")
        self._replace_donor(None)
        if not self._starters:
            self.remove_scratch_files()

    def start(self, group: Group, slot: Slot, attempt: Attempt) -> None:
        starter, rank_map = self._starters[group.definition.group], attempt.rank_map
        execution = starter.new_execution(slot, attempt)
        extra = 0
        if rank_map:
            extra = self._load_launch_modes().descriptors(execution.spec.demand.launch, rank_map)
        if not self._budget.reserve(attempt.id, extra):
            raise Starved
        if self._donor is not None and self._donor.group == execution.group:
            execution.inherit_pipes(self._donor)
            self._donor = None
        try:
            starter.open(execution)
            if rank_map:
                self._load_launch_modes().begin(starter, execution, rank_map)
            else:
                resources = ProcessResources(slot.cores, slot.cpu_ids, slot.gpu_ids)
                self._supervisor.add_leader(execution, starter.spawn(execution, resources))
        except (LaunchError, Starved) as error:
            if isinstance(error, LaunchError):
                execution.remark = error.stderr_line
            execution.discard()
            self._budget.release(attempt.id)
            raise
        self._supervisor.add(execution)
        self._reporter.started(attempt.id, execution.started)

    def on_finished(self, execution: Execution) -> None:
        """Report an execution whose last process is dead."""
        self._reporter.ended(execution.finish())
        self._budget.release(execution.attempt.id)
        if execution.may_pass_pipes():
            self._replace_donor(execution)
        else:
            execution.discard()

    def remove_scratch_files(self) -> None:
        """Remove the scratch files of attempts with ranks. No attempt may be running."""
        if self._launch_modes is not None:
            self._launch_modes.remove_scratch_files()

    def _replace_donor(self, execution: Execution | None) -> None:
        if self._donor is not None:
            self._donor.discard()
        self._donor = execution

    def _load_launch_modes(self) -> "LaunchModes":
        """Most launchers never see a rank, and start sooner without this package."""
        if self._launch_modes is None:
            from matrix.launcher.mpi.launch_modes import LaunchModes

            self._launch_modes = LaunchModes(self._loop, self._supervisor, self._reporter)
        return self._launch_modes
