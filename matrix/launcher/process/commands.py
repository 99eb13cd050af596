"""Attempts that are commands: each is a run of its own."""

import os
from typing import TYPE_CHECKING

from matrix.launcher.errors import LaunchError, Starved
from matrix.launcher.groups import Group
from matrix.launcher.parts import Parts
from matrix.launcher.process.environment import Share
from matrix.launcher.process.runs import Run
from matrix.launcher.process.start import Starter
from matrix.model.launcher_messages import Attempt, Define, Slot

if TYPE_CHECKING:
    from matrix.launcher.mpi.launch_modes import LaunchModes


class Commands:
    def __init__(self, parts: Parts) -> None:
        self._loop, self._site, self._null, self._news, self._supervisor, self._budget = parts
        self._starters: dict[int, Starter] = {}
        """By group."""
        self._teams: LaunchModes | None = None
        self._donor: Run | None = None
        """A finished run whose pipes wait for the next of its group."""

    def define(self, definition: Define) -> None:
        self._starters[definition.group] = Starter(self._loop, self._site, self._null, definition)

    def undefine(self, group: int) -> None:
        del self._starters[group]
        # Staying in the job's directory would keep its file system from being unmounted.
        os.chdir("/")
        self._replace_donor(None)
        if not self._starters:
            self.tidy()

    def start(self, group: Group, slot: Slot, attempt: Attempt) -> None:
        starter, rank_map = self._starters[group.definition.group], attempt.rank_map
        run = starter.new_run(slot, attempt)
        extra = self._load_teams().descriptors(run.spec.demand.launch, rank_map) if rank_map else 0
        if not self._budget.reserve(attempt.id, extra):
            raise Starved
        if self._donor is not None and self._donor.group == run.group:
            run.inherit_pipes(self._donor)
            self._donor = None
        try:
            starter.open(run)
            if rank_map:
                self._load_teams().begin(starter, run, rank_map)
            else:
                share = Share(slot.cores, slot.cpu_ids, slot.gpu_ids)
                self._supervisor.lead(run, starter.spawn(run, share))
        except (LaunchError, Starved) as error:
            if isinstance(error, LaunchError):
                run.remark = error.line
            run.discard()
            self._budget.release(attempt.id)
            raise
        self._supervisor.add(run)
        self._news.started(attempt.id, run.started)

    def on_over(self, run: Run) -> None:
        """Its last process is dead."""
        self._news.ended(run.finish())
        self._budget.release(run.attempt.id)
        if run.may_pass_pipes():
            self._replace_donor(run)
        else:
            run.discard()

    def tidy(self) -> None:
        """Remove the teams' scratch files. No attempt may be running."""
        if self._teams is not None:
            self._teams.tidy()

    def _replace_donor(self, run: Run | None) -> None:
        if self._donor is not None:
            self._donor.discard()
        self._donor = run

    def _load_teams(self) -> "LaunchModes":
        """Most launchers never see a rank, and start sooner without this package."""
        if self._teams is None:
            from matrix.launcher.mpi.launch_modes import LaunchModes

            self._teams = LaunchModes(self._loop, self._supervisor, self._news)
        return self._teams
