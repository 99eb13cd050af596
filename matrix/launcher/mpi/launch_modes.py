"""Choosing a piece's launch mode from the job's --launch.

This is the entry to the package.
"""

from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.once import Once
from matrix.launcher.mpi.per_node import PerNode
from matrix.launcher.mpi.per_rank import PerRank
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.mpi.script import ScriptElement
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.services import Services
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

    def descriptors(self, launch: Launch, rank_map: RankMap) -> int:
        """The most descriptors that a piece has open at once, beyond those of a plain command."""
        return _MODES[launch].descriptors(rank_map)

    def begin(self, starter: ProcessStarter, execution: Execution, rank_map: RankMap) -> None:
        make = ScriptElement if execution.spec.script else _MODES[execution.spec.demand.launch]
        mode = execution.mode = make(self._services, starter, execution, rank_map)
        mode.begin()

    def remove_scratch_files(self) -> None:
        """Remove every scratch file. No attempt may be running."""
        self._services.scratch.clear()
