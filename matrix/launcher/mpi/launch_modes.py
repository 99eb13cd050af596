"""Choosing a piece's launch mode from the job's --launch.

This is the entry to the package.
"""

from matrix.launcher.errors import StartFailure, as_launch_error
from matrix.launcher.loop import Timer
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.calls import CallOfRanks
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.once import Once
from matrix.launcher.mpi.per_node import PerNode
from matrix.launcher.mpi.per_rank import PerRank
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.mpi.script import ScriptElement
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.services import Services
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import RankMap
from matrix.model.resources import Launch

_MODES: dict[Launch, type[BaseLaunchMode]] = {"rank": PerRank, "node": PerNode, "once": Once}


class LaunchModes:
    """Starts attempts that have ranks, on behalf of CommandRunner."""

    def __init__(self, services: Services) -> None:
        loop, threads = services.loop, services.threads
        self._services = MpiServices(
            loop,
            services.supervisor,
            services.reporter,
            Scratch(threads),
            MpiDetector(loop, threads),
        )
        self._timer = Timer(loop, self._on_timer)

    def descriptors(self, spec: JobSpec, rank_map: RankMap) -> int:
        """The most descriptors that a piece has open at once, beyond those of a plain command."""
        for_call = rank_map.pieces[rank_map.here].ranks + 1 if spec.python else 0
        return _MODES[spec.demand.launch].descriptors(rank_map) + for_call

    def begin(
        self, starter: ProcessStarter, execution: Execution, rank_map: RankMap, spec: JobSpec
    ) -> None:
        """`spec` is the task's, which for a function is not that of its processes."""
        make = ScriptElement if execution.spec.script else _MODES[execution.spec.demand.launch]
        mode = execution.mode = make(self._services, starter, execution, rank_map)
        if spec.python:
            try:
                execution.mode = CallOfRanks(
                    self._services, self._timer, mode, execution, rank_map, spec
                )
            except StartFailure as failure:
                self._services.supervisor.await_piece(execution)
                self._services.supervisor.fail_to_start(execution, as_launch_error(failure))
                return
        mode.begin()

    def remove_scratch_files(self) -> None:
        """Remove every scratch file. No attempt may be running."""
        self._services.scratch.clear()

    def _on_timer(self) -> None:
        for execution in list(self._services.supervisor.executions.values()):
            if isinstance(execution.mode, CallOfRanks):
                execution.mode.enforce_deadline()
